"""The only questions that are asked of a whole data set. dp/statistics.py adds the noise."""

import numpy as np

NOBODY = -1  # the unit of a row that has none


class Statistics:
    """Exact answers, by row. `units` numbers each row's unit, or is None if each row is one, and
    `share` is the part of a privacy budget that a question may use."""

    noised = False

    def noise(self, bound: float, share: float) -> float:
        """The standard deviation in each value of an answer."""
        return 0.0

    def total(
        self, values: np.ndarray, units: np.ndarray | None, bound: float, share: float
    ) -> np.ndarray:
        """The sum of the rows of `values`, whose norms should be at most `bound`."""
        return values.sum(0, dtype=np.float64)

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


def by_count(keys: np.ndarray, counts: np.ndarray) -> dict[int, float]:
    order = np.argsort(-counts, kind="stable")
    return dict(zip(keys[order].tolist(), counts[order].tolist(), strict=True))


EXACT = Statistics()
