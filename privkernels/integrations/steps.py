"""A `PrivateStep` and its batches, for a trainer that keeps its own loop and optimizer. The
optimizer only ever sees the noised gradient in `p.grad`."""

import functools
import itertools
import math
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from ..dp import PrivacyEngine, PrivacyError, spending
from ..dp.accounting import Accountant, composition, planning
from ..dp.accounting.correlation import Plan
from ..dp.loader import PrivateLoader, options_of, own_iteration, refuse_seeded
from ..dp.mechanism import records
from ..dp.mechanism.gaussian import Mechanism
from ..dp.mechanism.sampling import Piece, PoissonSampler, Units
from ..dp.model.forward_wrapper import to_standard_module
from ..dp.optimizer import refuse_settings_from_data
from ..dp.spending.pretrained import wrap_saving
from ..dp.step import TrainerStep
from ..ops.noise import NoiseStream
from ..runtime import torch_internals
from ..runtime.ranks import Ranks
from .people import refuse_copies, refuse_undecided, unit_ids
from .privacy import Privacy


class _NoUpdate(torch.optim.SGD):
    """The trainer steps its own optimizer, and clears the gradients."""

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass

    def zero_grad(self, set_to_none: bool = True) -> None:
        pass


class _AtRate(list[list[int]]):
    """A batch sampler that only names its rate, for the engine to take over."""

    def __init__(self, rows: int, rate: float) -> None:
        super().__init__([[0]])
        self.poisson = PoissonSampler(rows, rate)


class _Without:
    """A collator that never sees the ids."""

    def __init__(self, column: str, collate: Callable[[list[Any]], Any]) -> None:
        self._column, self._collate = column, collate

    def __call__(self, records: list[Any]) -> Any:
        return self._collate([{k: v for k, v in r.items() if k != self._column} for r in records])


def _length(dataset: Any, row: int) -> int:
    record = dataset[row]
    texts = (v for k, v in record.items() if k.endswith("_ids"))
    return sum(len(v) for v in texts if isinstance(v, Sized) and getattr(v, "ndim", 1) > 0)


def with_rows(dataset: Any) -> Any:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise PrivacyError(
            "the training data is a stream, which cannot be sampled: pass a data set that can be "
            "indexed"
        )
    if not len(dataset):
        raise ValueError("the training data is empty")
    return dataset


class PrivateSteps:
    """`batch` is the expected number of units in a step. `whole` is the loader's data set while it
    still has the unit's column."""

    def __init__(
        self, privacy: Privacy, engine: PrivacyEngine, loader: Any, whole: Any, batch: int
    ) -> None:
        self.privacy, self.engine, rows = privacy, engine, len(with_rows(whole))
        if own_iteration(loader):
            raise PrivacyError(
                f"{type(loader).__name__} has its own __iter__, which Poisson sampling would "
                "bypass: move that code into the collate_fn, or into the training step"
            )
        self._ids = unit_ids(whole, privacy.unit) if privacy.unit else None
        refuse_undecided(whole, privacy.unit, self._ids)
        self._people, self._rows = None if self._ids is None else Units(self._ids, rows, 1), rows
        if self._people is None:
            refuse_copies(whole)
        self.units = rows if self._people is None else len(self._people)
        self.rate, self.per_epoch = min(1.0, batch / self.units), math.ceil(self.units / batch)
        refuse_seeded(loader.collate_fn)
        collate = _Without(privacy.unit, loader.collate_fn) if privacy.unit else loader.collate_fn
        self.source = DataLoader(
            loader.dataset,
            batch_sampler=_AtRate(rows, self.rate),
            collate_fn=collate,
            **options_of(loader),
        )
        if privacy.delta * self.units >= 1:
            warnings.warn(
                "delta is at least 1 / units, which permits publishing whole records: lower delta",
                stacklevel=2,
            )

    def refuse_repeats(self, earlier: Any) -> None:
        """Refuses repeated records in an earlier form of the data set, if that has the same
        rows."""
        if isinstance(earlier, Sized) and len(earlier) == self._rows:
            records.refuse_repeats(earlier, self._people)

    def begin(
        self,
        module: nn.Module,
        steps: int,
        done: int,
        saved: Mapping[str, Any] | None,
        *,
        loss: Callable[[Any], Tensor] | None = None,
        most: int | None = None,
        pieces: int = 1,
        scale: float = 1.0,
    ) -> None:
        """A run of `steps`, which goes on after `done` of them, from a checkpoint whose ledger was
        `saved`. Draws come in `pieces` or more micro-batches of at most `most` units. `scale` is
        what the trainer multiplies each one's mean loss by. `loss` gives that mean for a batch, if
        it may be called again."""
        privacy, ledger = self.privacy, self.engine.accountant
        self._module, self._scale, self.steps = module, scale, steps
        self._left = steps - done if privacy.epsilon is not None else math.inf
        ledger.protect("person" if privacy.unit else "row", privacy.unit)
        # The noise depends on what is left of the budget, so this cannot wait for make_private.
        spending.look_up(ledger, module, other_people=privacy.other_people, ranks=Ranks.current())
        if len(ledger) > done:
            warnings.warn(
                f"{len(ledger) - done} other steps on these weights may have been published, so ε "
                "still counts them",
                stacklevel=2,
            )
        position = saved.get("position") if saved and done else None
        ledger.check_models()
        plan, goes_on = Ranks.current().on_first(lambda: self._plan(done, position))
        seed, self.plan = privacy.noise_seed, plan
        _, self._optimizer, loader = self.engine.make_private(
            module=module,
            optimizer=_NoUpdate(module.parameters()),
            data_loader=self.source,
            noise_multiplier=plan.sigma,
            max_grad_norm=privacy.max_grad_norm * scale,
            units=self._ids,
            rows_per_unit=privacy.rows_per_unit,
            noise_generator=None if seed is None else NoiseStream(seed),
            other_people=privacy.other_people,
            trust_loop=privacy.trust_loop,
            _plan=plan,
        )
        wrap_saving(module, privacy.published())
        if goes_on:
            self._optimizer._mechanism.resume({"position": position})
        self.engine._delta, sampler = privacy.delta, loader._sampler
        sampler.steps, sampler.least_pieces = self.per_epoch, pieces
        if isinstance(self.source.dataset[0], Mapping):
            sampler.length_of = functools.cache(functools.partial(_length, self.source.dataset))
        self.step = TrainerStep(self._optimizer, loss, most)
        most = most and most * privacy.rows_per_unit
        cut = PrivateLoader(self.source, sampler, loader._stream, loader._augmentation, most)
        self._pieces = deque[Piece]()  # of the micro-batches that were fetched and have not ended
        self.batches: Iterator[Any] = self._fetch(cut)

    def _fetch(self, loader: PrivateLoader) -> Iterator[Any]:
        for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
            assert loader._sampler.in_hand is not None
            self._pieces.append(loader._sampler.in_hand)
            yield batch

    def _plan(self, done: int, position: Mapping[str, Any] | None) -> tuple[Plan, bool]:
        """The noise plan for the remaining steps, and whether it continues the checkpoint's
        plan."""
        privacy, ledger = self.privacy, self.engine.accountant
        target, delta = privacy.epsilon, privacy.delta
        ledger.has_fixed_total = target is not None

        def planned(before: Accountant, steps: int) -> Plan:
            if target is None or not steps:
                usual = Plan(privacy.noise_multiplier or 0.0, self.rate, steps)
                return (
                    planning.given(privacy.noise, usual, self.per_epoch, delta) if steps else usual
                )
            sizes = {"rate": self.rate, "per_epoch": self.per_epoch, "steps": steps}
            spent = planning.after(before, delta)
            return planning.plan(privacy.noise, spent, epsilon=target, delta=delta, **sizes)  # type: ignore[arg-type]

        left = max(0, self.steps - done)
        if not ledger.has_spent() or not left:
            return planned(ledger, left), False
        whole = planned(Accountant(ledger.mechanism()), self.steps)
        earlier = [Plan(sigma, rate, self.steps) for sigma, rate, _ in ledger._history]
        earlier += [run.plan for run in ledger.runs.values()]
        if position and (target is None or len(earlier) == 1):
            if (run := ledger.runs[position["run"]]).plan.is_like(whole) and not run.is_finished():
                return run.plan, True
        elif done and not whole.correlation and all(each.is_like(whole) for each in earlier):
            return earlier[0], False
        if target and (spent := ledger.epsilon_with((), (), delta)) >= 0.99 * target:
            raise PrivacyError(
                f"this model has already spent ε = {spent:.3g}, which leaves nothing of "
                f"epsilon = {target:g}: that is the total, so raise it to train on. If it was "
                "loaded from a run on other people, pass other_people=True"
            )
        return planned(ledger, left), False

    @property
    def mechanism(self) -> Mechanism:
        return self._optimizer._mechanism

    @property
    def piece(self) -> Piece:
        """The part of the Poisson draw that the current micro-batch holds."""
        return self._pieces[0]

    def begin_micro_batch(self) -> None:
        if not self.piece.first:
            return
        if self._left < 1:
            raise PrivacyError(
                f"the noise was chosen for {self.steps} steps, and one more would exceed epsilon: "
                "set the run's length before it starts"
            )
        self._left -= 1
        self.step.begin()

    def end_micro_batch(self, optimizer: Optimizer) -> bool:
        """Call it after the backward pass. It returns True after a draw's last micro-batch, when
        `p.grad` is ready for the trainer's `optimizer`."""
        refuse_settings_from_data(optimizer.param_groups)  # before it is taken for a schedule
        self._optimizer.param_groups = optimizer.param_groups  # so that the engine checks those
        if not self._pieces.popleft().last:
            self.step.end_micro_batch()
            return False
        self.step.end()
        if self._scale != 1:
            grads = [p.grad for p in self._module.parameters() if p.grad is not None]
            torch_internals.foreach_div_(grads, self._scale)
        return True

    def epsilon(self) -> float:
        """Quicker than the engine's, which matters when every step is logged."""
        ledger, delta = self.engine.accountant, self.privacy.delta
        if ledger.runs or ledger.prepared or len(ledger._history) != 1 or not ledger._history[0][0]:
            return ledger.get_epsilon(delta)
        ledger.check_models()
        sigma, rate, taken = ledger._history[0]
        run = sigma, rate, max(taken, self.steps)
        return composition.epsilon_on_the_way(run, taken, delta, ledger.mechanism())

    def close(self) -> None:
        self.batches = iter(())
        to_standard_module(self._module)
