"""Finds the range and the quantiles of a numeric column, with no bound known in advance, from
statistics that may be noised.

Each query may depend on the earlier answers. Together they use at most the given share of the
budget.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .statistics import Statistics

LOWEST, OCTAVES = -40, 104  # sizes from 2^-40 to 2^64
SPREAD = 4  # standard deviations on each side of the mean
FOR_OCTAVES, FOR_A_ZOOM, FOR_KNOTS = 0.4, 0.06, 0.6  # shares of the budget (knots: of the rest)
MOST_ZOOMS, ZOOM_BINS = 4, 256
FEWEST_PIECES, MOST_PIECES, MOST_BINS = 3, 32, 256
TAIL = 0.005  # the share of the values that lies beyond each outer knot


class Spread(NamedTuple):
    low: float
    high: float
    knots: list[float]  # empty where too few values were seen
    zeros: float  # their share of the values


class _Density(NamedTuple):
    """A histogram, taken to be uniform within each bin."""

    edges: np.ndarray
    counts: np.ndarray

    def below(self, points: np.ndarray) -> np.ndarray:
        return np.interp(points, self.edges, np.r_[0, self.counts.cumsum()])

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        reached = self.below(self.edges)
        return np.interp(levels * reached[-1], reached, self.edges)

    def mixed(self, other: "_Density") -> "_Density":
        edges = np.union1d(self.edges, other.edges)
        return _Density(edges, np.diff(self.below(edges) + other.below(edges)))


def _window(counts: np.ndarray, toll: float) -> tuple[int, int, float]:
    """(start, end, sum) of the run of bins with the greatest sum of `counts - toll`."""
    sums = np.r_[0, (counts - toll).cumsum()]
    end = int((sums - np.minimum.accumulate(sums)).argmax())
    start = int(sums[: end + 1].argmin())
    return start, end, sums[end] - sums[start]


def _rounded(value: float, gap: float) -> float:
    """Rounds to a hundredth of `gap`, or finer."""
    return round(float(value), 2 - math.floor(math.log10(gap)))


class _Numbers:
    """One column, and the share of the budget that it has left."""

    def __init__(
        self, values: np.ndarray, units: np.ndarray | None, statistics: Statistics, share: float
    ) -> None:
        self._values, self._units, self._statistics = values, units, statistics
        self._sizes, self._share, self._left = np.abs(values), share, share

    def _histogram(
        self, values: np.ndarray, edges: np.ndarray, share: float
    ) -> tuple[np.ndarray, float]:
        """The counts, and the deviation of their noise. Zeros are not counted, nor are values
        beyond the edges."""
        bins, size = edges.searchsorted(values, "right") - 1, len(edges) - 1
        bins[(bins < 0) | (values == 0)] = size  # where NaN is too
        self._left -= share
        counts = self._statistics.histogram(bins, size + 1, self._units, share)[:-1]
        return counts, self._statistics.noise(1, share)

    def octaves(self, present: float) -> _Density | None:
        """A histogram of the values' magnitudes by powers of two, or None if the noise hides
        them."""
        edges = 2.0 ** np.arange(LOWEST, LOWEST + OCTAVES + 1)
        sizes = np.where(self._sizes > 0, self._sizes.clip(edges[0], 0.75 * edges[-1]), 0)
        counts, noise = self._histogram(sizes, edges, FOR_OCTAVES * self._share)
        start, end, weight = _window(counts, max(1.3 * noise, counts.sum().clip(0, present) / 1000))
        if weight <= 3 * noise:
            return None
        return _Density(edges[start : end + 1], counts[start:end].clip(min=1e-3))

    def narrowed(self, sizes: _Density) -> tuple[float, float]:
        """Zooms in on the interval that holds nearly all the magnitudes. Years or timestamps fill
        only a small part of an octave."""
        (small, large), total = sizes.edges[[0, -1]], sizes.counts.sum()
        share = FOR_A_ZOOM * self._share
        if len(sizes.counts) > 2 or total < 8 * self._statistics.noise(1, share):
            return small, large
        for _ in range(MOST_ZOOMS):
            edges = np.linspace(small, large, ZOOM_BINS + 1)
            counts, noise = self._histogram(self._sizes, edges, share)
            start, end, _ = _window(counts, max(2 * noise, total / 5000))
            if counts[start:end].sum() < 0.9 * total - 2 * noise:
                break
            margin = math.ceil((end - start) / 2)
            small, large = edges[max(0, start - margin)], edges[min(ZOOM_BINS, end + margin)]
            if end - start > ZOOM_BINS / 16:
                break
        return small, large

    def knots(self, guess: _Density, pieces: int) -> list[float]:
        """Quantiles of the values other than zero. Each round counts in bins that the last one
        expects to be equally full. The knots are edges of bins, so many equal values take two."""
        total, share = guess.counts.sum(), FOR_KNOTS * self._left / 2
        fits = total / max(1, 4 * self._statistics.noise(1, share))
        for _ in range(2):
            levels = np.linspace(0, 1, int(np.clip(fits, 2 * pieces, MOST_BINS)) + 1)
            edges = np.unique(guess.quantiles(levels))
            counts, _ = self._histogram(self._values, edges, share)
            guess = _Density(edges, counts.clip(min=1e-3))
        reached = guess.below(edges) / guess.counts.sum()
        levels = np.linspace(TAIL, 1 - TAIL, pieces + 1)
        nearest = abs(reached - levels[:, None]).argmin(1)
        return edges[nearest.clip(1, len(edges) - 2)].tolist()  # the outer bins may be very wide

    def moments(self, low: float, high: float, present: float) -> tuple[float, float]:
        """The mean and `SPREAD` standard deviations, by all the budget that is left. Each round
        narrows the interval, and there are more the less noise there is."""
        statistics, bound = self._statistics, math.hypot(1, 0.5)
        mean, spread = (low + high) / 2, (high - low) / 2
        rounds = 1 + sum(statistics.noise(bound, self._left) < present * x for x in (0.01, 0.003))
        share = self._left / rounds
        error = statistics.noise(bound, share) / present
        for _ in range(rounds):
            z = ((self._values - mean) / spread).clip(-1, 1)
            moments = np.nan_to_num(np.stack([z, z * z - 0.5]), copy=False).T
            first, second = statistics.total(moments, self._units, bound, share) / present
            first = first.clip(-1, 1)
            variance = (second + 0.5 - first**2).clip(0, 1) + max(error, 1e-8)
            mean, spread = mean + spread * first, spread * SPREAD * math.sqrt(variance)
            spread = max(spread, abs(mean) * 1e-9)
        return mean, spread


def _signed(sizes: _Density, narrow: tuple[float, float], signs: Sequence[bool]) -> _Density:
    """A first guess at where the values lie, with room for tails that the octaves did not show."""
    total = sizes.counts.sum()
    edges = np.r_[sizes.edges[0] / 8, sizes.edges, sizes.edges[-1] * 8]
    found = _Density(edges, np.r_[total / 50, sizes.counts, total / 50])
    if narrow[1] - narrow[0] < np.ptp(sizes.edges):
        found = _Density(edges, found.counts / 4).mixed(
            _Density(np.r_[narrow], np.r_[total * 0.75])
        )
    mirrored = _Density(-found.edges[::-1], found.counts[::-1])
    if signs[0] != signs[2]:
        return mirrored if signs[0] else found
    both = found.mixed(mirrored)
    return both._replace(counts=both.counts / 2)


def _tidied(knots: list[float]) -> list[float]:
    points = np.unique(knots)
    gaps = np.diff(points, prepend=-np.inf, append=np.inf)
    nearest = np.minimum(gaps[1:], gaps[:-1])
    return [*map(_rounded, points, nearest)] if len(points) > FEWEST_PIECES else []


def learn(
    values: np.ndarray,
    signs: Sequence[bool],
    present: float,
    units: np.ndarray | None,
    statistics: Statistics,
    share: float,
    pieces: float = 0,
) -> Spread | None:
    """The mean ± four standard deviations, or None if the noise hides them.

    `signs` says whether negative values, zeros and positive ones occur, and `present` about how
    many cells are numbers. The knots cut the values into about so many equally full `pieces`, or
    into fewer if many are zero.
    """
    numbers = _Numbers(values, units, statistics, share)
    if (sizes := numbers.octaves(present)) is None:
        return None
    small, large = numbers.narrowed(sizes)
    knots: list[float] = []
    filled = float(np.clip(sizes.counts.sum() / present, 0.01, 1))
    pieces *= math.sqrt(filled)
    if pieces >= FEWEST_PIECES:
        knots = numbers.knots(_signed(sizes, (small, large), signs), int(min(pieces, MOST_PIECES)))
        knots = _tidied([*knots, 0.0] if signs[1] else knots)
    low = -large if signs[0] or not signs[2] else 0 if signs[1] else small
    high = large if signs[2] or not signs[0] else 0 if signs[1] else -small
    mean, spread = numbers.moments(low, high, present)
    ends = _rounded(mean - spread, spread), _rounded(mean + spread, spread)
    return Spread(*ends, knots, round(1 - filled, 2) if signs[1] else 0.0)
