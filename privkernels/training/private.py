"""The private rule: DP-SGD's step, for any task."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import models
from ..dp import ModuleValidator, PrivateStep, spending
from ..dp.accounting import Accountant, attacks, planning
from ..dp.accounting.composition import calibrate
from ..dp.accounting.correlation import Plan
from ..dp.accounting.run_ledger import column_named
from ..dp.mechanism.clipping import AutomaticClipping, FlatClipping
from ..dp.mechanism.correlated import mechanism_for
from ..dp.mechanism.sampling import PoissonSampler, Units, changes, ranges
from ..dp.mechanism.statistics import NoisedStatistics
from ..dp.model.forward_wrapper import private_models, to_standard_module
from ..dp.optimizer import DPOptimizer, is_sharded
from ..dp.preparation import Preparation, mu_for_scores, total_epsilon
from ..ops.noise import NoiseStream
from ..tasks.task import Batch, Task
from . import inheritance
from .config import FROM_PYTHON, PrivateConfig, RunConfig
from .guarantee import guarantee
from .guard import WriteGuard
from .preparation import budget_of
from .settings import BatchSettings, NoiseSettings, PrivacySettings, resolve
from .trainer import Objective, Rule, T

P = TypeVar("P", bound=PrivateConfig)


WHITENING = 0.05  # its share of the budget, in μ²


def _prepared(task: Task) -> Preparation:
    return task.public.preparation if task.public else Preparation()


def whitening_mu(config: PrivateConfig, task: Task) -> float:
    return budget_of(config) * math.sqrt(WHITENING) if task.probe else 0.0


def _spent(config: PrivateConfig, task: Task) -> Preparation:
    """All that a unit of the training data pays before the first step."""
    if search := task.search:
        return _prepared(task).then(search["mu"], tuple(search["trials"]))
    return _prepared(task).then(whitening_mu(config, task))


def check_delta(config: RunConfig, task: Task) -> None:
    """Refuses a δ of 1 / records or more, unless the run is resumed and began with that δ."""
    delta = resolve(PrivacySettings, config).delta
    if delta and delta * task.size >= 1 and not inheritance.begun_with(config, task.ranks):
        raise ValueError(
            f"delta = {delta:g} is at least 1 / records, which permits publishing whole records: "
            f"leave it out, or keep it well under {1 / task.size:.1g}"
        )


def with_budget(config: P, task: Task) -> P:
    """Fills in the privacy defaults, and sets `task.earlier` to what the initial weights have
    spent. Call it before `plan_of`, which depends on that."""
    check_delta(config, task)
    task.earlier = inheritance.look_up(config, task)
    epsilon = config.epsilon or (None if config.noise_multiplier else config.usual_epsilon)
    delta, average = config.delta_for(task.size), config.average or 0.0
    noise = config.noise or "independent"
    return dataclasses.replace(config, epsilon=epsilon, delta=delta, average=average, noise=noise)


def plan_of(config: PrivateConfig, task: Task) -> Plan:
    batches, budget = resolve(BatchSettings, config), resolve(NoiseSettings, config)
    rate, steps = batches.batch_size / task.size, batches.total_steps(task.size)
    noise, delta, per_epoch = budget.noise, budget.delta, batches.steps_per_epoch(task.size)

    def planned() -> Plan:
        spent, ledger = _spent(config, task), None
        if task.inherited is not None:
            ledger = inheritance.with_preparation(task.inherited, spent)
            inheritance.check_room(ledger, config, delta)
        if config.noise_multiplier:
            return planning.given(
                noise, Plan(config.noise_multiplier, rate, steps), per_epoch, delta
            )
        run: dict[str, Any] = {"rate": rate, "per_epoch": per_epoch, "steps": steps, "delta": delta}
        if ledger is not None:
            return planning.plan(
                noise, planning.after(ledger, delta), epsilon=budget.epsilon, **run
            )
        return planning.prepared(spent, noise, config.accountant, epsilon=config.epsilon, **run)

    return task.ranks.on_first(planned)


class Private(Rule[P, T]):
    """DP-SGD. With `config.simulate` the batch and the noise shrink, which voids the guarantee."""

    def __init__(self, config: P, task: T, optimizer: Optimizer, plan: Plan | None = None) -> None:
        """An audit gives the `plan` of the run that it tests."""
        super().__init__(config, task, optimizer)
        self.stream, self._spent = NoiseStream(config.noise_seed), _spent(config, task)
        self.stream.load_state_dict(self.ranks.broadcast(self.stream.state_dict()))
        self._scores = 0.0  # the μ that noised scores cost a held-out unit
        self.noise = resolve(NoiseSettings, config)
        self._delta, self._shrink = self.noise.delta, self.settings.privacy.simulate
        self.preparation_epsilon = self._spent.epsilon(self._delta)
        if config.shard and task.earlier is not None:  # deferred weights had no values till now
            task.earlier = inheritance.look_up(config, task)
        self._earlier = task.inherited
        # Under a seed, a run that goes on from another must still get a name of its own.
        self._generation = "" if self._earlier is None else f" after {len(self._earlier)} steps"
        self.plan = plan = plan or plan_of(config, task)
        self.needs_checkpoint = bool(plan.correlation or task.probe)
        task.check_records()
        task.check_padding()
        task.module.train()
        task.freeze_statistics()
        module = to_standard_module(task.scaffold or task.module)
        ModuleValidator.validate(module, strict=True)
        units = None if task.owners is None else Units(task.owners, len(task), config.rows_per_unit)
        if units and task.units is None:
            units.kind = "row"  # nothing published may show that some record was cut
        sampler = PoissonSampler(
            len(task) if units is None else len(units),
            plan.rate / self._shrink,
            units=units,
            views=config.augmentation_multiplicity,
            ranks=self.ranks,
        )
        self._mechanism: Any = mechanism_for(
            plan._replace(sigma=plan.sigma / self._shrink),
            sampler,
            self.stream._child(f"correlated{self._generation}"),
            max_grad_norm=self.noise.max_grad_norm,
            clipping=FlatClipping() if config.clipping == "flat" else AutomaticClipping(),
            accountant=Accountant(config.accountant),
            stream=self.stream,
        )
        self._name = self._name_from_key()
        self._sampler: Any = self._mechanism.sampler
        self._sampler.expected = task.size * self._sampler.rate  # the true count is secret
        self._private = DPOptimizer(
            optimizer, module, self._mechanism, loss_reduction="mean", other_people=True
        )
        self._sharded = is_sharded(module)
        self._step: PrivateStep | None = None
        users_own = config.model == FROM_PYTHON or models.is_imported(config.model or "")
        users_own |= self.settings.model.has_own_encoder and not task.probe
        # FSDP2 itself swaps a model's parameters during a step.
        self._guard = WriteGuard(task) if users_own and not self._sharded else None
        # The mechanism's own ledger has neither the preparation nor the steps before a resume.
        self.ledger: Accountant = self._new_ledger()
        for part in inheritance.modules_of(task):
            spending.attach(self.ledger, part, looks_up=False, resumed=bool(config.resume))

    def _new_ledger(self) -> Accountant:
        ledger = Accountant(self.config.accountant)
        ledger.protect(self._mechanism.unit, column_named(self.task.unit))
        if self.task.earlier is not None:
            ledger.load_state_dict(self.task.earlier.state_dict())
        if self.config.other_people:
            ledger.caveats.add("other_people")
        if self.settings.privacy.public_teacher:
            ledger.caveats.add("public_teacher")
        if self.stream.seeded:
            ledger.caveats.add("seeded")
        return ledger

    def _name_from_key(self) -> str:
        """The run's public name in ledgers. It derives from the secret key, so a copy of the run
        that continues with other noise is charged as another run."""
        if self.plan.correlation:
            return self._mechanism.run
        return self.stream._child(f"name{self._generation}")._words(2).tobytes().hex()

    def charge(self, steps: int, *, scored: bool = False) -> None:
        """Records the cost in the ledger. Call it before the weights take these steps, or before
        noised scores are released."""
        self._scores = self.mu_for_scores if scored else 0.0
        scores = self._spent.beyond(self._scores, _prepared(self.task))
        self.ledger.charge_run(self._name, self.plan, steps, self._spent, scores)

    @property
    def noise_multiplier(self) -> float:
        return self.plan.sigma

    def state_dict(self) -> dict[str, Any]:
        plan = (
            {"plan": {**self.plan.figures(), "steps": self.steps}} if self.plan.correlation else {}
        )
        return super().state_dict() | plan | {"name": self._name}

    def secrets(self) -> dict[str, Any]:
        return {"correlated": self._mechanism.secret()} if self.plan.correlation else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if "correlated" in state:
            self._mechanism.load_secret(state["correlated"])
        if self.plan.correlation:
            self.plan = Plan.of(state["plan"])
        self._name = state.get("name") or self._name_from_key()  # the key may be gone

    def notices(self) -> list[str]:
        if self.epsilon(self.steps) == math.inf:
            raise ValueError(
                f"noise_multiplier {self.noise_multiplier:g} is too small for any ε: raise it, or "
                "give epsilon instead"
            )
        notices = super().notices()
        notices += self.task.advice(self.plan)
        if correlation := self.plan.correlation:
            usual = "--noise independent gives DP-SGD's"
            notices.append(f"The noise is correlated over {correlation.bands} steps; {usual}.")
        return notices + ([self.guarantee()] if self._shrink > 1 else [])

    def start(self) -> None:
        task = self.task
        task.freeze_statistics()
        if task.search and task.probe and not task.probe.whitening:
            raise ValueError(
                "the whitening of the features that this run was tuned on is lost with its "
                "checkpoint: tune another run, whose ε adds to what this one has spent"
            )
        mu = whitening_mu(self.config, task)
        task.whiten(NoisedStatistics(mu, 0, self.stream._child("whitening")))

    @contextlib.contextmanager
    def scoring(self) -> Iterator[None]:
        """The task undoes what the model writes meanwhile, so the engine need not refuse that."""
        (model,) = private_models(self.task.module)
        model.evaluating = True
        try:
            yield
        finally:
            model.evaluating = False

    @property
    def _micro_batch_rows(self) -> int:
        """Each row takes up one place for each of its augmented views."""
        return max(1, self.task.micro_batch_size // self._sampler.views)

    def _pieces(self, rows: np.ndarray, counts: np.ndarray, index: int = 0) -> list[np.ndarray]:
        """This rank's micro-batches, as indices into the sampled units."""
        most = self._micro_batch_rows
        if self.task.owners is None:
            parts = self.pieces(index, rows, most, self._sampler.views)
        else:
            parts = self.task.unit_pieces(rows, counts, most, self.ranks)
        if self._step and self._step.has_graphs and not self.task.packed:  # units of one size
            parts = [run for part in parts for run in np.split(part, changes(counts[part]))]
        # A sharded model communicates in every pass, so there no rank may skip an empty piece.
        return [part for part in parts if len(part) or self._sharded]

    def _new_step(self, objective: Objective[P, T]) -> PrivateStep:
        step = PrivateStep(self._private, objective.row_losses, self._micro_batch_rows)
        if packed := self.task.packed:
            step.try_graphs(packed.graph_obstacle())
        else:
            step.try_graphs(None if self.task.has_fixed_shapes else "its rows are padded")
        return step

    def step(self, index: int, objective: Objective[P, T]) -> Tensor:
        sampler = self._sampler
        step = self._step = self._step or self._new_step(objective)
        if self.plan.correlation and sampler.due != index:  # steps were lost
            self._mechanism.seek(index)
        rows, counts = sampler.sample(self.stream._child(f"sampling {index}"))
        parts, starts = self._pieces(rows, counts, index), counts.cumsum() - counts
        places = [ranges(starts[part], counts[part]) for part in parts]
        own = [(rows[place], counts[part]) for place, part in zip(places, parts, strict=True)]
        pieces = sampler.pieces(own or [(rows[:0], counts[:0])])
        sampler.hand_out(pieces[0])
        self._mechanism.use(self.stream._child(f"noise {index}"))

        def again(batch: Batch, positions: np.ndarray) -> Tensor:
            return next(objective.losses([batch.taking(positions)]))

        guard = self._guard.step if self._guard and own else contextlib.nullcontext
        with step.taking():
            with self.batches(index, rows, places, sampler.views) as batches, guard(batches):
                work = [*zip(pieces, batches, strict=False)]
                for piece, batch in work:
                    piece.again = partial(again, batch)
                if packed := self.task.packed:
                    for piece, batch in work:
                        step.add_packed([piece], packed, self.task.fetch(batch))
                elif step.has_graphs:
                    for piece, fetched in zip(pieces, objective.fetched(batches), strict=False):
                        step.add_rows(piece, fetched)
                else:
                    for piece, loss in zip(pieces, objective.losses(batches), strict=False):
                        step.add_loss(piece, loss)
            self._name = self._name_from_key()
            self.charge(index + 1)
        self._average(index)
        return step.mean_loss()

    @torch.no_grad()
    def _average(self, index: int) -> None:
        """Averages the last steps' weights. The mean is kept in the optimizer's state, so that it
        is checkpointed and sharded with that."""
        count = math.ceil((self.config.average or 0) * self.steps)
        taken = index + 1 - (self.steps - count)
        if taken <= 0:
            return
        for p in (p for group in self.optimizer.param_groups for p in group["params"]):
            state = self.optimizer.state[p]
            state["average"] = (
                state["average"].lerp_(p, 1 / taken) if "average" in state else p.clone()
            )
            if taken == count:
                p.copy_(state["average"])

    def epsilon(self, steps: int) -> float:
        """Steps that were lost with a checkpoint stay charged, so ε goes by the step's number."""
        if self._earlier is not None:
            return self._trained_on(steps).get_epsilon(self._delta)
        return total_epsilon(self._spent, self.plan, steps, self._delta, self.config.accountant)

    @cached_property
    def mu_for_scores(self) -> float:
        prepared, epsilon = _prepared(self.task), self.epsilon(self.steps)
        if self._earlier is None:
            return mu_for_scores(prepared, epsilon, self._delta)
        # Each ε is slow to compute, so the search stops within 1% of the budget.
        return 1 / calibrate(
            lambda sigma: self._held_out(1 / sigma).get_epsilon(self._delta), epsilon, 0.01
        )

    def _trained_on(self, steps: int) -> Accountant:
        """The ledger of a unit in the training data, after this many steps."""
        ledger = self._new_ledger()
        ledger.charge_run("this run", self.plan, steps, self._spent)
        return ledger

    def _held_out(self, scores: float) -> Accountant:
        """The ledger of a unit that this run only scores."""
        return inheritance.with_preparation(self._new_ledger(), _prepared(self.task).then(scores))

    def _attacks(self) -> dict[str, Any]:
        """Bounds on attacks, for a training unit or a held-out one, whichever is more exposed."""
        trained = self._trained_on(self.steps)
        deltas = [*map(max, trained._profile(), self._held_out(self._scores)._profile())]
        return attacks.figures(deltas, self.epsilon(self.steps), self.noise.delta)

    def progress(self, steps: int) -> dict[str, float]:
        return {} if self._shrink > 1 else {"epsilon": self.epsilon(steps)}

    def spending(self) -> dict[str, Any]:
        before, earlier = self._spent.as_history(), self._earlier
        return {
            "epsilon": self.epsilon(self.steps),
            "preparation_epsilon": self.preparation_epsilon,
            **({} if earlier is None else {"inherited_epsilon": earlier.get_epsilon(self._delta)}),
            "delta": self._delta,
            **self.plan.figures(),
            **({"bins_name": self._name} if self.plan.correlation else {}),
            "max_grad_norm": self.config.max_grad_norm,
            "accountant": self.config.accountant,
            **({"earlier_releases": [*map(list, before)]} if before else {}),
            "scores_mu": self._scores,
            "ledger_name": self._name,
        }

    def metrics(self, test: T) -> dict[str, Any]:
        figures = self.spending() | self._attacks()
        if self._shrink > 1:
            return {"private": False, "simulated": figures}
        return {"private": "seeded" not in self.ledger.caveats, **figures}

    def guarantee(self) -> str:
        seeded = "seeded" in self.ledger.caveats
        return guarantee(self.config, self.task, self.epsilon(self.steps), seeded=seeded)

    def close(self) -> None:
        to_standard_module(self.task.scaffold or self.task.module)
