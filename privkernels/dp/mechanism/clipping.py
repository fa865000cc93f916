"""Turns per-example gradients into a clipped sum, under one of four rules for the factors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...ops import _checks as check
from ...ops.clipping.reference import margin
from ...ops.layers.weights import Weights, cast
from ...ops.noise import NoiseStream
from ...runtime import torch_internals
from ..errors import PrivacyError
from ..gradients import grouped_norms
from ..gradients.collector import Entry
from ..gradients.units import Gradients

# Values of weights whose sums one call makes. Until it ends, their terms cannot be freed.
SUMMED_AT_ONCE = {"cpu": 2**18, "cuda": 2**25}


class FlatClipping:
    """Scales each example's whole gradient down to the bound."""

    whole = True  # one factor serves all of an example's parameters

    def norms(self, entries: list[Entry]) -> Tensor:
        """[groups, B], for the groups of parameters that are clipped together."""
        return grouped_norms.sq_norms([entry.term for entry in entries]).sqrt()[None]

    def group(self, parameter: Tensor) -> int:
        return 0

    def factors(self, norms: Tensor, bound: float) -> Tensor:
        return (bound / norms).clamp(max=1)

    def gradient_noise(self, noise_multiplier: float) -> float:
        """The part of a step's noise multiplier that goes on the gradient."""
        return noise_multiplier

    def tally(self, examples: int) -> float:
        """What this rank's examples add to the sum that `next_bound` takes."""
        return 0.0

    def next_bound(self, bound: float, tally: float, expected: float, stream: NoiseStream) -> float:
        return bound

    def reset(self) -> None:
        """Forgets the examples since the last step."""


class AutomaticClipping(FlatClipping):
    """Normalises every example, which leaves no bound to tune."""

    def __init__(self, *, stability: float = 0.01) -> None:
        check.positive("stability", stability)
        self._stability = stability

    def factors(self, norms: Tensor, bound: float) -> Tensor:
        return bound / (norms + self._stability)


class PerLayerClipping(FlatClipping):
    """One bound for each parameter; the total bound is their Euclidean norm."""

    whole = False

    def __init__(self, parameters: list[Tensor], bounds: Sequence[float]) -> None:
        if len(bounds) != len(parameters):
            raise ValueError(
                f"max_grad_norm has {len(bounds)} bounds for {len(parameters)} trainable parameters"
            )
        for bound in bounds:
            check.positive("max_grad_norm", bound)
        self._groups = {parameter: index for index, parameter in enumerate(parameters)}
        self._shares = torch.tensor(bounds, dtype=torch.float64)[:, None] / math.hypot(*bounds)

    def group(self, parameter: Tensor) -> int:
        if parameter not in self._groups:
            raise PrivacyError(
                "a parameter was unfrozen that has no bound in max_grad_norm: unfreeze it before "
                "make_private, or use flat clipping"
            )
        return self._groups[parameter]

    def norms(self, entries: list[Entry]) -> Tensor:
        parts = [entry.term.sq_norms() for entry in entries]
        total = parts[0].new_zeros(len(self._groups), len(parts[0]))
        for entry, part in zip(entries, parts, strict=True):
            total[self.group(entry.parameter)] += part.to(total.device)
        return total.sqrt()

    def factors(self, norms: Tensor, bound: float) -> Tensor:
        self._shares = self._shares.to(norms.device)
        return (bound * self._shares / norms).clamp(max=1)


class AdaptiveClipping(FlatClipping):
    """Moves the bound towards a quantile of the norms, by a noised count of unclipped examples."""

    def __init__(
        self,
        *,
        target_unclipped_quantile: float,
        clipbound_learning_rate: float,
        max_clipbound: float,
        min_clipbound: float,
        unclipped_num_std: float,
    ) -> None:
        if not 0 <= target_unclipped_quantile <= 1:
            raise ValueError("target_unclipped_quantile must lie between 0 and 1")
        check.positive("min_clipbound", min_clipbound)
        check.positive("max_clipbound - min_clipbound", max_clipbound - min_clipbound)
        check.non_negative("clipbound_learning_rate", clipbound_learning_rate)
        check.non_negative("unclipped_num_std", unclipped_num_std)
        self._target, self._rate = target_unclipped_quantile, clipbound_learning_rate
        self._limits, self._count_std = (min_clipbound, max_clipbound), unclipped_num_std
        self.reset()

    def reset(self) -> None:
        self._unclipped: Tensor | float = 0.0

    def factors(self, norms: Tensor, bound: float) -> Tensor:
        self._unclipped = self._unclipped + (norms <= bound).sum()
        return super().factors(norms, bound)

    def gradient_noise(self, noise_multiplier: float) -> float:
        # Each example adds ±1/2 to the count. Together with the gradient that is one Gaussian
        # mechanism with the step's whole multiplier, which is what the accountant charges.
        if noise_multiplier == 0:
            return 0.0
        if 2 * self._count_std <= noise_multiplier:
            raise ValueError(
                f"unclipped_num_std must exceed noise_multiplier / 2 = {noise_multiplier / 2}"
            )
        return (noise_multiplier**-2 - (2 * self._count_std) ** -2) ** -0.5

    def tally(self, examples: int) -> float:
        return float(self._unclipped) - examples / 2

    def next_bound(self, bound: float, tally: float, expected: float, stream: NoiseStream) -> float:
        share = stream._noised(tally, self._count_std) / expected + 0.5
        moved = bound * math.exp(min(50, -self._rate * (share - self._target)))
        return min(max(moved, self._limits[0]), self._limits[1])


def example_weights(gradients: Gradients, rule: FlatClipping, bound: float) -> list[Weights]:
    """The clipping factors, for each group of parameters."""
    entries = gradients.entries
    dtype = (
        torch.float64 if all(e.parameter.dtype == torch.float64 for e in entries) else torch.float32
    )
    norms, scale = rule.norms(entries), gradients.scale
    if gradients.rest:
        norms = (norms.square() + gradients.rest.sq_norms().to(norms.device)).sqrt()
    scale = scale.to(norms.device) if isinstance(scale, Tensor) else scale
    norms = norms * scale
    finite = norms.isfinite().all(0)
    factors = rule.factors(norms, bound * margin(dtype)).where(finite, 0) * scale
    # Looking at a GPU's flags would stall it, so there every example is masked.
    mask = None if finite.is_cpu and finite.all() else finite
    return [Weights(row, mask) for row in factors.to(dtype)]


def add_terms(sums: dict[Tensor, Tensor], entries: list[Entry], parts: list[Tensor]) -> None:
    """No two entries may cover the same part of a parameter."""
    totals, addends = [], []
    for (parameter, rows, _), given in zip(entries, parts, strict=True):
        part = cast(given, torch.float64 if parameter.dtype is torch.float64 else torch.float32)
        if rows is None and sums.setdefault(parameter, part) is part:
            continue
        if parameter not in sums:
            sums[parameter] = part.new_zeros(parameter.shape)
        totals.append(sums[parameter] if rows is None else sums[parameter][rows.start : rows.stop])
        addends.append(part)
    if totals:
        torch_internals.foreach_add_(totals, addends)


@torch.no_grad()
def add_weighted(sums: dict[Tensor, Tensor], entries: list[Entry], weights: Weights) -> None:
    """Adds the entries' weighted sums to `sums`, and empties the list as it goes."""
    most = SUMMED_AT_ONCE["cpu" if weights.factors.is_cpu else "cuda"]
    while entries:
        some, size = [], 0
        while entries and size < most:
            some.append(entries.pop())
            size += some[-1].parameter.numel()
        terms, devices = [e.term for e in some], [e.parameter.device for e in some]
        add_terms(sums, some, grouped_norms.weighted_sums(terms, devices, weights))
