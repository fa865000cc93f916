"""Examples that are made when they are asked for."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


def scrambled(words: np.ndarray) -> np.ndarray:
    """SplitMix64's last step."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ words >> np.uint64(shift)) * np.uint64(factor)
    return words ^ words >> np.uint64(31)


@dataclass
class Lazy:
    """Acts like an array. `fetch` takes rows, and perhaps a random word for each."""

    fetch: Callable[[np.ndarray, np.ndarray | None], np.ndarray]
    each: tuple[int, ...]
    dtype: np.dtype
    digests: np.ndarray  # of each row's content
    random: bool = False  # it has a use for the words
    rows: np.ndarray | None = None
    dataset: Any = None  # the user's, if it draws random numbers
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

    def drawn(self, rows: Any, words: np.ndarray | None) -> np.ndarray:
        return self.fetch(self._sources(rows), words)

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.drawn(rows, None)

    def subset(self, rows: np.ndarray) -> "Lazy":
        return dataclasses.replace(self, digests=self.digests[rows], rows=self._sources(rows))

    def padded(self, count: int) -> "Lazy":
        """Followed by rows of zeros."""

        def fetch(rows: np.ndarray, words: np.ndarray | None) -> np.ndarray:
            found, real = np.zeros((len(rows), *self.each), self.dtype), rows < len(self)
            if real.any():
                found[real] = self.drawn(rows[real], None if words is None else words[real])
            return found

        digests = np.r_[self.digests, np.zeros(count, self.digests.dtype)]
        return Lazy(fetch, self.each, self.dtype, digests, self.random, dataset=self.dataset)
