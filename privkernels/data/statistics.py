"""The only queries that are made of a whole data set. `NoisedStatistics` adds the noise."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

NOBODY = -1  # the unit of a row that has none
FOR_UNITS = 0.8  # the share of the size's budget that counts units; the rest counts rows
MOST_ROWS = 16  # the most rows that one unit adds to that count


class Statistics:
    """Exact answers, in which every row counts.

    The other arguments are for the noised subclass: `units` numbers each row's unit, or is None if
    each row is its own, and `share` is the part of the privacy budget that a query may use.
    """

    noised = False

    def noise(self, bound: float, share: float) -> float:
        """The standard deviation in each value of an answer."""
        return 0.0

    def total(
        self, values: np.ndarray, units: np.ndarray | None, bound: float, share: float
    ) -> np.ndarray:
        """The sum of the rows of `values`, whose norms should be at most `bound`."""
        return values.sum(0, dtype=np.float64)

    def moments(
        self, parts: Iterable[Tensor], rows: int, units: np.ndarray | None, share: float
    ) -> Tensor:
        """The sum of x xᵀ over the rows, which come in `parts` of [rows, channels, positions]. Each
        is first scaled to norm 1, so the bound is 1."""
        return weighted_moments(parts, np.ones(rows))

    def histogram(
        self, bins: np.ndarray, size: int, units: np.ndarray | None, share: float
    ) -> np.ndarray:
        """How many rows lie in each of `size` bins. Its bound is 1."""
        return np.bincount(bins, minlength=size).astype(np.float64)

    def frequent(
        self, keys: np.ndarray, owners: np.ndarray, most: int, share: float, least: int = 1
    ) -> dict[int, float]:
        """The keys that enough owners have, with their counts, the commonest first. An owner is a
        unit or a row, and up to `most` of its keys count."""
        counts = np.bincount(keys)
        return by_count(np.flatnonzero(counts >= least), counts[counts >= least])


def weighted_moments(parts: Iterable[Tensor], weights: np.ndarray) -> Tensor:
    total, done = torch.zeros((), dtype=torch.float64, device="cpu"), 0
    for part in parts:
        part, roots = part.double(), torch.from_numpy(weights[done : done + len(part)] ** 0.5)
        factors = roots / part.norm(dim=(1, 2))
        scaled = (part * factors[:, None, None]).nan_to_num_(0, 0, 0).transpose(0, 1).flatten(1)
        total, done = total + scaled @ scaled.T, done + len(part)
    return total


def by_count(keys: np.ndarray, counts: np.ndarray) -> dict[int, float]:
    order = np.argsort(-counts, kind="stable")
    return dict(zip(keys[order].tolist(), counts[order].tolist(), strict=True))


EXACT = Statistics()
