"""Examples that are made when they are asked for."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

ROWS_AT_ONCE = 2**15


def scrambled(values: np.ndarray) -> np.ndarray:
    """Hashes each uint64, with SplitMix64's finaliser."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values ^ values >> np.uint64(31)


def sparse_digests(ends: np.ndarray, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Hashes each row of a float32 CSR matrix, given as its indptr, indices and data."""
    parts = []
    for start in range(0, len(ends) - 1, ROWS_AT_ONCE):
        bounds = ends[start : start + ROWS_AT_ONCE + 1]
        entries = slice(bounds[0], bounds[-1])
        keys = columns[entries].astype(np.uint64) << np.uint64(32) | values[entries].view(np.uint32)
        sums = np.r_[np.uint64(0), scrambled(keys).cumsum()]
        parts.append(np.diff(sums[bounds - bounds[0]]))
    return np.concatenate(parts)


@dataclass
class Lazy:
    """An array whose rows are computed on demand.

    `fetch(rows, seeds)` computes them. `seeds` is None, or one uint64 seed per row for its random
    augmentation. `each` is the shape of one row.
    """

    fetch: Callable[[np.ndarray, np.ndarray | None], np.ndarray]
    each: tuple[int, ...]
    dtype: np.dtype
    digests: np.ndarray  # of each row's content
    random: bool = False  # `fetch` uses the seeds
    rows: np.ndarray | None = None
    dataset: Any = None  # the user's Dataset, if the rows come from one
    redundant: tuple[slice, ...] = ()  # features that only show another one in more detail

    def __len__(self) -> int:
        return len(self.digests)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.each

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _sources(self, rows: Any) -> np.ndarray:
        if self.rows is None:
            self.rows = np.arange(len(self))
        return self.rows[rows]

    def drawn(self, rows: Any, seeds: np.ndarray | None) -> np.ndarray:
        return self.fetch(self._sources(rows), seeds)

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.drawn(rows, None)

    def subset(self, rows: np.ndarray) -> "Lazy":
        return dataclasses.replace(self, digests=self.digests[rows], rows=self._sources(rows))

    def padded(self, count: int) -> "Lazy":
        """Appends `count` rows of zeros."""

        def fetch(rows: np.ndarray, seeds: np.ndarray | None) -> np.ndarray:
            found, real = np.zeros((len(rows), *self.each), self.dtype), rows < len(self)
            if real.any():
                found[real] = self.drawn(rows[real], None if seeds is None else seeds[real])
            return found

        digests = np.r_[self.digests, np.zeros(count, self.digests.dtype)]
        return Lazy(fetch, self.each, self.dtype, digests, self.random, dataset=self.dataset)
