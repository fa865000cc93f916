"""Where a step's clipped gradients are added up, reduced over the ranks and noised."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...ops import _checks as check
from ...ops.layers.weights import Weights
from ...ops.noise import NoiseStream, noise_and_scale_
from ...runtime.ranks import Ranks
from ..gradients.collector import Entry
from .clipping import add_weighted


class Sums:
    """Keeps each sum whole on every rank, and reduces them once, when the step is released.

    `sums` is the step's own state, which is dropped with the step. Every rank makes the same calls,
    whatever its entries are.
    """

    def __init__(self, ranks: Ranks, group: Callable[[Tensor], int]) -> None:
        self._ranks, self._group = ranks, group

    @torch.no_grad()
    def add(self, sums: dict[Tensor, Tensor], entries: list[Entry], weights: list[Weights]) -> None:
        """Adds the entries' weighted sums and empties the list. A micro-batch may come in parts."""
        if len(weights) == 1:
            add_weighted(sums, entries, weights[0])
        while entries:
            entry = entries.pop()
            add_weighted(sums, [entry], weights[self._group(entry.parameter)])

    def noised(
        self,
        trainable: list[Tensor],
        sums: dict[Tensor, Tensor],
        std: float,
        scale: float,
        stream: NoiseStream,
    ) -> list[Tensor]:
        """(sum over the ranks + noise) × scale, for each trainable parameter."""
        totals = [  # unused parameters get noise too
            sums[p] if p in sums else torch.zeros_like(p, dtype=check.compute_dtype(p))
            for p in trainable
        ]
        self._ranks.sum_(totals)
        # The ranks share the key, so each adds the one draw of noise to its copy of the one sum.
        noise_and_scale_(totals, std, scale, stream)
        return totals
