"""Every unit's gradient in a replay, as a few random projections, and how two replays compare."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....ops._checks import compute_dtype
from ....runtime import torch_internals
from ...gradients.units import Gradients
from ..tolerances import change
from .rounding import Arrivals

DIRECTIONS = 4  # for each parameter


class Sketcher:
    """The projections keep a gradient's norm, on average."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._places = {id(p): i for i, p in enumerate(parameters)}
        self._directions: dict[int, tuple[Tensor, Tensor]] = {}

    def blank(self, units: int) -> Tensor:
        return torch.zeros(units, len(self._places), DIRECTIONS, dtype=torch.float64, device="cpu")

    def add(self, sketches: Tensor, gradients: Gradients) -> None:
        scale = torch.as_tensor(gradients.scale, dtype=torch.float64, device="cpu").view(-1, 1)
        while gradients.entries:
            parameter, rows, term = gradients.entries.pop()
            with torch_internals.no_torch_function():  # a replay has no true randomness
                left, right = self._for(parameter)
            part = term.sketch(left if rows is None else left[rows.start : rows.stop], right)
            sketches[gradients.units, self._places[id(parameter)]] += part.cpu() * scale

    def _for(self, parameter: Tensor) -> tuple[Tensor, Tensor]:
        place = self._places[id(parameter)]
        if place not in self._directions:
            generator = torch.Generator(parameter.device).manual_seed(place)
            options: Any = {"dtype": compute_dtype(parameter), "device": parameter.device}
            left, right = (
                torch.randn(size, DIRECTIONS, generator=generator, **options)
                for size in (math.prod(parameter.shape[:1]), math.prod(parameter.shape[1:]))
            )
            self._directions[place] = left / DIRECTIONS**0.5, right
        return self._directions[place]


@dataclass
class Replay:
    sources: np.ndarray  # the unit of the original batch that stands in each place, or -1
    sketches: Tensor  # [units, projections]
    rows: int
    extent: dict[Hashable, Any]
    shapes: Any  # equal for two runs whose tensors have equal shapes
    guessed: bool  # sizes were fitted that may have meant something else
    random: bool
    arrivals: Arrivals
    half_precision: bool
    operations: set[tuple[str, ...]]
    flips_coins: bool  # by which it may have chosen those


def reshaped_among(*runs: Replay) -> bool:
    return any(run.shapes != runs[0].shapes for run in runs)


def doubtful(*runs: Replay) -> bool:
    """Whether a difference between these may be the replay's own doing."""
    return any(run.guessed or (run.random and reshaped_among(*runs)) for run in runs)


def _nearest(base: Replay, sketches: Tensor) -> tuple[Tensor, Tensor]:
    own = sketches[:256]
    distances = torch.cdist(own, base.sketches, compute_mode="donot_use_mm_for_euclid_dist")
    return base.sketches[distances.argmin(1)], own


@dataclass
class Scale:
    """What counts as a change, and not as rounding, in shares of a unit's gradient."""

    fine: float  # for most units at once
    coarse: float  # for a few, whose ReLU or maximum may have tipped over
    floor: float  # a gradient this small is noise
    gain: float = 1.0  # at most, for parameters whose gradients are small now and may grow

    def _shares(self, before: Tensor, after: Tensor, typical: Tensor) -> Tensor:
        before, after = (s.unflatten(1, (-1, DIRECTIONS)) for s in (before, after))
        if self.gain > 1 and (sizes := before.square().sum((0, 2)).sqrt()).any():
            weights = 1 / sizes.clamp(min=sizes.norm() / self.gain)
            weights *= sizes.norm() / (weights * sizes).norm()
            before, after = before * weights[:, None], after * weights[:, None]
        before, after = before.flatten(1), after.flatten(1)
        size = torch.maximum(before.norm(dim=1), after.norm(dim=1))
        shares = change(before, after, size.clamp(min=max(float(typical), self.floor)))
        return shares[size > 0]

    def differ(self, before: Tensor, after: Tensor, *, exact: bool) -> bool:
        """`exact`: the same rows had the same places and shapes, so rounding may repeat."""
        shares = self._shares(before, after, before.norm(dim=1).median())
        if not len(shares):
            return False
        if exact and shares.median() == 0:
            return bool(shares.max() > self.fine)
        most = len(shares) >= 2 and shares.median() > self.fine  # of two, the smaller
        return bool(most or (shares > self.coarse).sum() > len(shares) // 20)

    def moved(self, base: Replay, run: Replay, *, copies: bool) -> bool:
        """Whether a unit's gradient changed in its own place, or with `copies` in any place."""
        places = np.arange(len(run.sources))
        exact = not reshaped_among(base, run)
        kept, everywhere = places[run.sources == places], places[run.sources >= 0]
        return self.differ(base.sketches[kept], run.sketches[kept], exact=exact) or (
            copies
            and self.differ(
                base.sketches[run.sources[everywhere]], run.sketches[everywhere], exact=False
            )
        )

    def unexplained(self, base: Replay, run: Replay) -> bool:
        """For a loop that reorders its rows: whether some gradient is none of the original ones."""
        return self.differ(*_nearest(base, run.sketches), exact=False)

    def repeats(self, base: Replay, sketches: Tensor) -> bool:
        """Whether each gradient is, beyond doubt, one of the original ones."""
        shares = self._shares(*_nearest(base, sketches), torch.zeros(()))
        return bool(len(shares) and shares.max() < 10 * self.fine and shares.median() < self.fine)

    def unbalanced(self, base: Replay, halves: list[Replay]) -> bool:
        """Likewise: whether the two halves fail to hold each original gradient twice."""
        twice, found = base.sketches.repeat(2, 1), torch.cat([run.sketches for run in halves])
        return self.differ(twice.sort(0).values, found.sort(0).values, exact=False)
