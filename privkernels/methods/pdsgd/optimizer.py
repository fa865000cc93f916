"""PD-SGD around any optimizer."""

import copy
import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from ...dp import spending
from ...dp.accounting import Accountant
from ...dp.accounting.run_ledger import charge_pdsgd
from ...dp.errors import PrivacyError
from ...ops import add_noise_, plausibility_log_ratios
from ...ops.noise import NoiseStream
from ...runtime import torch_internals
from ...runtime.ranks import ALONE
from . import tallies
from .criterion import Criterion
from .gradients import BatchGradients, BatchLoss
from .sketch import Sketch

EARLY = 50  # attempts after which a test that decides nothing is pointed out
SPENT_BEFORE = (
    "the initial weights have taken private steps, whose ε cannot be combined with PD-SGD's"
)


@dataclass
class Attempt:
    """Only `accepted` may be released. The rest depends on the data outside the guarantee."""

    seed_rows: Tensor
    needed: float
    offset: float
    gamma: float
    accepted: bool = False
    loss: Tensor | None = None  # the seed batch's
    alternatives: list[tuple[Tensor, float]] = field(default_factory=list)  # rows and log ratio

    def __bool__(self) -> bool:
        return self.accepted


class PDSGD:
    """Steps an optimizer with a noised batch gradient, if enough other batches explain it as well.

    By default this is an empirical defence. The ε of `privacy` assumes that the loss reads only its
    own rows, and that `records` is public: it is for replacing one record.

    Args:
        optimizer: The optimizer to step.
        model: The module whose parameters it holds.
        records: The size of the data set.
        batch_size: Records in each batch.
        attempts: The number of calls to `step`, fixed in advance.
        sigma: The noise's standard deviation on each coordinate of the gradient.
        gamma: The largest log likelihood ratio of two similar batches.
        threshold: Similar batches that a step needs, the seed included.
        target_rejection: Moves gamma towards this rejection rate.
        counting: "clique", "bins" or "simple".
        candidates: Batches in an attempt. By default all.
        threshold_epsilon: The rate of the threshold's noise, which an ε needs.
        ceiling: The most that a step's chance can be. An ε needs it under 1.
        group: The number of batches whose gradients are computed in one pass.
        sketch_rank: Tests sketches of this rank, which gives no ε.
        stream: A seeded one is for tests.
        other_people: The initial weights' private training was on other people's data.

    Raises:
        ValueError: A setting is out of range.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: nn.Module,
        *,
        records: int,
        batch_size: int,
        attempts: int,
        sigma: float,
        gamma: float,
        threshold: int,
        target_rejection: float | None = None,
        counting: str = "clique",
        candidates: int | None = None,
        threshold_epsilon: float | None = None,
        ceiling: float = 1.0,
        group: int = 1,
        sketch_rank: int = 0,
        stream: NoiseStream | None = None,
        other_people: bool = False,
    ) -> None:
        _check_count("records", records, 1)
        _check_count("batch_size", batch_size, 1, records)
        _check_count("attempts", attempts, 1)
        _check_count("group", group, 1)
        _check_count("sketch_rank", sketch_rank, 0)
        candidates = records // batch_size if candidates is None else candidates
        _check_count("candidates", candidates, 1, records // batch_size)
        if target_rejection is not None and not (0 < target_rejection < 1 and ceiling == 1):
            raise ValueError("target_rejection must lie between 0 and 1, and needs a ceiling of 1")
        self._target = target_rejection if threshold != 1 else None
        self.optimizer, self.attempts = optimizer, attempts
        self.attempted = self.accepted = 0  # loaded states' attempts included
        self._loaded: tallies.Tallies = {}
        self._token = os.urandom(8).hex()
        self._ledger, self._other_people = Accountant(), other_people
        self._model, self._records, self._batch_size = model, records, batch_size
        self._criterion = Criterion(
            sigma, gamma, threshold, candidates, counting, threshold_epsilon, ceiling
        )
        self._group, self._stream = group, stream or NoiseStream()
        self._ranks = ALONE  # the trainer's, which share the key and take the batches in turn
        self._distrusts_model = True  # a user's model may write into its parameters
        self._parameters = [
            p for part in optimizer.param_groups for p in part["params"] if p.requires_grad
        ]
        if not self._parameters or not set(self._parameters) <= set(model.parameters()):
            raise ValueError("optimizer must hold trainable parameters, all of them the model's")
        self._sketch = (
            Sketch(self._parameters, sketch_rank, self._stream._child("sketch"))
            if sketch_rank
            else None
        )

    def step(self, loss: BatchLoss) -> Attempt:
        """Makes one attempt.

        Args:
            loss: Maps a tensor of row numbers to those records' loss.

        Returns:
            An attempt that is true if the step was taken. `p.grad` is then the noised gradient.
            Otherwise nothing has changed, and `p.grad` is None.

        Raises:
            PrivacyError: All the attempts have been made.
        """
        # A draw, not the attempt's number: two optimizers may share a stream.
        attempt = self._attempt(loss, self._stream._child(self._stream._words(4).tobytes().hex()))
        if self.attempted == min(EARLY, self.attempts) and (advice := self._advice()):
            warnings.warn(advice, stacklevel=2)
        return attempt

    def _attempt(self, loss: BatchLoss, stream: NoiseStream) -> Attempt:
        self._check_ready()
        self._charge()
        self.attempted += 1
        self.optimizer.zero_grad()
        criterion, words = self._criterion, stream._words(self._records + 5)
        # Equal batches in a uniform order, so the first is a uniform seed.
        order = words[5:].argsort()[: criterion.candidates * self._batch_size]
        batches = torch.from_numpy(order).view(criterion.candidates, -1)
        attempt = Attempt(batches[0], *criterion.draw(words[:4]), criterion.gamma)
        if attempt.needed > criterion.candidates:
            return attempt
        gradients = BatchGradients(self._model, self._parameters, loss, int(words[4]))
        compute = gradients.single if self._group == 1 else gradients.together
        try:
            noisy = self._test(attempt, batches, compute, stream)
        finally:
            if self._distrusts_model:
                gradients.check_parameters()
        if noisy is not None:
            for parameter, gradient in zip(self._parameters, noisy, strict=True):
                # In the weight's own layout, which a fused optimizer takes for granted.
                parameter.grad = torch.empty_like(parameter).copy_(gradient)
            self.optimizer.step()
            attempt.accepted = True
            self.accepted += 1
        if self._target:  # from the released outcome alone; quickly at first, to find the scale
            pace = max(0.1, 3 / self.attempted**0.75)
            gamma = self.gamma * math.exp(pace * (1 - attempt.accepted - self._target))
            self._set_gamma(min(max(gamma, 1e-12), 1e12))
        return attempt

    @property
    def _wants_epsilon(self) -> bool:
        return bool(self._criterion.threshold_epsilon) and self._criterion.ceiling < 1

    def _charge(self) -> None:
        """Records the attempts in the weights' ledger, so that no later run starts its ε from
        zero."""
        if not self._wants_epsilon:
            return
        if not self._ledger.has_spent():
            spending.look_up(self._ledger, self._model, other_people=self._other_people)
            spending.attach(self._ledger, self._model, other_people=self._other_people)
        charge_pdsgd(self._ledger, self._name)

    def _has_uncounted_steps(self) -> bool:
        """Whether the weights have spent more than this optimizer and its loaded states know of."""
        ledger = copy.deepcopy(self._ledger)
        spending.look_up(ledger, self._model, other_people=self._other_people)
        state = ledger.state_dict()
        return bool({*state["signed"], *state.get("runs", ())} - self._tallies().keys())

    @property
    def gamma(self) -> float:
        """The current γ."""
        return self._criterion.gamma

    def _set_gamma(self, gamma: float) -> None:
        self._criterion = dataclasses.replace(self._criterion, gamma=gamma)

    def _test(
        self,
        attempt: Attempt,
        batches: Tensor,
        compute: Callable[[Tensor], tuple[list[Tensor], Tensor]],
        stream: NoiseStream,
    ) -> list[Tensor] | None:
        """The noised seed gradient, if it passes."""
        criterion, ranks, testing = self._criterion, self._ranks, attempt.needed > 1
        batches = batches if testing else batches[:1]
        done = each_round = self._group * ranks.size

        def own(start: int) -> Tensor:
            return batches[start + ranks.rank * self._group :][: self._group]

        stacks, losses = compute(own(0)) if len(own(0)) else ([], None)
        if ranks.first:
            attempt.loss = losses[0]  # type: ignore[index]
        else:  # room for the seed's gradient, ahead of this rank's alternatives
            blanks = [p.new_empty(1, *p.shape) for p in self._parameters]
            stacks = [torch.cat(pair) for pair in zip(blanks, stacks, strict=False)] or blanks
        ranks.copy_first_([stack[0] for stack in stacks])
        noisy, tested, seed, stacks = self._noise(stacks, stream)

        def ratios(others: list[Tensor]) -> Tensor:
            if not others or not len(others[0]):
                return seed[0].new_empty(0, dtype=torch.float64)
            return plausibility_log_ratios(tested, seed, others, criterion.sigma)

        if not testing:  # its ratio to itself shows whether the seed is finite, as any other would
            return noisy if math.isfinite(ratios([part[None] for part in seed])) else None
        parts = ranks.stacked([ratios([stack[1:] for stack in stacks])])
        count, found = criterion.count(torch.cat(parts), attempt.offset)
        # One more batch raises any of the counts by at most one.
        while 0 < (missing := int(attempt.needed) - count) <= (left := len(batches[done:])):
            # So fewer than these can neither pass nor fail it, and the host need not wait for them.
            for _ in range(0, min(missing, left - missing + 1), each_round):
                others = self._sketched(compute(own(done))[0]) if len(own(done)) else []
                parts += ranks.stacked([ratios(others)])
                done += each_round
                del others  # before the next ones are made
            count, found = criterion.count(torch.cat(parts), attempt.offset)
        attempt.alternatives = [
            (batches[i], ratio) for i, ratio in enumerate(found, 1) if abs(ratio) <= criterion.gamma
        ]
        return noisy if count >= attempt.needed else None

    def _sketched(self, stacks: list[Tensor]) -> list[Tensor]:
        return self._sketch.gradients(stacks) if self._sketch else stacks

    def _noise(self, stacks: list[Tensor], stream: NoiseStream) -> tuple[list[Tensor], ...]:
        """The noised seed gradient; and it, the seed's and the stacks as the test sees them."""
        sketch, seen = self._sketch, self._sketched(stacks)
        seed = [stack[0] for stack in seen]
        noisy = [
            stack[0].to(torch.promote_types(stack.dtype, torch.float32), copy=not sketch)
            for stack in stacks
        ]
        clean = sketch.unscaled(noisy) if sketch else []
        tested = add_noise_(noisy, self._criterion.sigma, stream=stream)
        if sketch:
            parts = zip(seed, sketch.unscaled(noisy), clean, strict=True)
            tested = [scaled + (after - before) for scaled, after, before in parts]
        return noisy, tested, seed, seen

    def _check_ready(self) -> None:
        if self.attempted >= self.attempts:
            raise PrivacyError(
                f"all {self.attempts} attempts have been made, and the budget allows no more: "
                "stop training, or plan for more with PDSGD's attempts"
            )
        held = sum(p.requires_grad for part in self.optimizer.param_groups for p in part["params"])
        if held != len(self._parameters):
            raise ValueError("the trainable parameters have changed: make a new PDSGD for them")
        for name, layer in self._model.named_modules() if not self.attempted else ():
            if (
                isinstance(layer, torch_internals.NormBase)
                and layer.training
                and layer.track_running_stats
            ):
                warnings.warn(
                    f"the running statistics of {name} would take in data without noise, so they "
                    "stay as they are: put it in eval mode, or use GroupNorm",
                    stacklevel=4,
                )
                break
        for name, tensor in (*self._model.named_parameters(), *self._model.named_buffers()):
            if nn.parameter.is_lazy(tensor):
                raise PrivacyError(
                    f"{name} would be initialised from a private batch: first call the model on "
                    "made-up rows"
                )

    @property
    def rejection_rate(self) -> float:
        """The share of the attempts so far that were rejected."""
        return 1 - self.accepted / self.attempted if self.attempted else 0.0

    def _advice(self) -> str | None:
        """Uses only what has been released."""
        if not self.accepted:
            return (
                f"All {self.attempted} attempts were rejected, so nothing is learned: raise sigma "
                "or gamma, lower threshold, or use larger batches."
            )
        if self.accepted == self.attempted and self._criterion.threshold > 1:
            return (
                f"None of {self.attempted} attempts was rejected, so this is only noisy SGD: lower "
                "gamma or sigma, or raise threshold."
            )
        return None

    def privacy(self, delta: float) -> dict[str, Any]:
        """The guarantee over all `attempts`, or over more if loaded states brought more.

        Args:
            delta: The whole run's δ.

        Returns:
            `epsilon` and `delta`, one attempt's `step_epsilon` and `step_delta`, and `neighbours`.

        Raises:
            PrivacyError: The theorem does not apply to these settings.
        """
        if self._target:
            raise PrivacyError("an ε needs a fixed gamma, threshold_epsilon, and a ceiling under 1")
        if self._sketch:
            raise PrivacyError("the test saw only sketches of the gradients that were released")
        if difference := self._other_settings():
            raise PrivacyError(difference)
        bound = self._criterion.privacy(max(self.attempts, self.attempted), delta)
        if self._has_uncounted_steps():
            raise PrivacyError(
                f"{SPENT_BEFORE}. Load the state of the PDSGD that took them, or, if they were on "
                "other people's data, pass other_people=True."
            )
        return bound

    def _settings(self) -> dict[str, Any]:
        """What an attempt's bound depends on. σ and the batches' size are not among them."""
        criterion = self._criterion
        return {
            "gamma": None if self._target else float(criterion.gamma),
            "threshold": int(criterion.threshold),
            "candidates": int(criterion.candidates),
            "counting": criterion.counting,
            "threshold_epsilon": float(criterion.threshold_epsilon or 0),
            "ceiling": float(criterion.ceiling),
            "sketch": self._sketch is not None,
        }

    def _other_settings(self) -> str | None:
        for name, value in self._settings().items():
            if any(tally["settings"].get(name) != value for tally in self._loaded.values()):
                return f"a loaded state made attempts with another {name} setting"
        return None

    @property
    def _name(self) -> str:
        return f"{self._token}-{os.getpid()}"  # a forked process makes attempts of its own

    def _tallies(self) -> tallies.Tallies:
        return tallies.completed(
            self._loaded, self._name, self.attempted, self.accepted, self._settings()
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy makes attempts of its own."""
        older = {
            "_loaded": {},
            "_token": tallies.UNNAMED,
            "_ledger": Accountant(),
            "_other_people": False,
            "_distrusts_model": True,
        }
        vars(self).update(older | state)
        self._loaded, self._token = self._tallies(), os.urandom(8).hex()

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state and the attempts that were made. It holds no key."""
        return {**self._spent(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the inner optimizer, and adds the state's attempts that are not yet counted.

        No attempt is ever taken back: not by an older state, nor by another optimizer's.
        """
        if state["attempted"] > max(self.attempts, self.attempted):
            raise ValueError(f"state has made {state['attempted']} of {self.attempts} attempts")
        self.optimizer.load_state_dict(state["optimizer"])
        self._add_spent(state)
        if self._wants_epsilon:
            if difference := self._other_settings():
                warnings.warn(f"privacy() will raise: {difference}", stacklevel=2)
            elif state["attempted"] and "tallies" not in state:
                warnings.warn(
                    "the state does not record its settings: privacy() holds only if they were "
                    "this optimizer's",
                    stacklevel=2,
                )

    def _spent(self) -> dict[str, Any]:
        counts = {"attempted": self.attempted, "accepted": self.accepted, "gamma": self.gamma}
        return {**counts, "tallies": self._tallies()}

    def _add_spent(self, state: Mapping[str, Any]) -> None:
        # Of the settings behind attempts without a tally, a state shows only gamma.
        assumed = self._settings() | ({} if self._target else {"gamma": float(state["gamma"])})
        theirs = tallies.completed(
            state.get("tallies", {}),
            tallies.UNNAMED,
            state["attempted"],
            state["accepted"],
            assumed,
        )
        self._loaded = tallies.merged(self._tallies(), theirs)
        self.attempted, self.accepted = tallies.totals(self._loaded)
        if self._target:
            self._set_gamma(state["gamma"])


def _check_count(name: str, value: Any, least: int, most: float = math.inf) -> None:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a whole number {span}, not {value}")
