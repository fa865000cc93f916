"""Figures from noised statistics, each with its 95% interval.

Every answer is an array whose first row is the released value. The other rows are what it might
have been under other noise, and with other units held out. They follow from the releases alone, so
they cost no privacy. A formula that is applied to all rows gives a figure and its spread: a
parametric bootstrap. Exact statistics have the first row only.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..data.statistics import Statistics
from .task import Scores

Units = np.ndarray | None
DRAWS = 1000  # bootstrap samples
TINY = 1e-9  # in place of a denominator that the noise has made negative
FOR_THE_VARIANCE = 0.1  # of a mean's budget


class Survey:
    """Makes queries about the held-out rows, and returns each answer with its bootstrap samples.
    `units` is as for `Statistics`."""

    def __init__(self, statistics: Statistics, units: Units, draws: int = DRAWS) -> None:
        self.statistics, self._units = statistics, units
        self._draws = draws if statistics.noised else 0
        self._generator = np.random.default_rng(0)

    def _errors(self, deviation: np.ndarray | float) -> np.ndarray:
        normal = self._generator.standard_normal((1 + self._draws, *np.shape(deviation)))
        normal[0] = 0
        return normal * deviation

    def _total(self, values: np.ndarray, bound: float, share: float) -> np.ndarray:
        found = self.statistics.total(values[:, None], self._units, bound, share)[0]
        return found + self._errors(self.statistics.noise(bound, share))

    def count(self, rows: int, share: float) -> np.ndarray:
        return self._total(np.ones(rows), 1, share)

    def histogram(self, bins: np.ndarray, size: int, share: float) -> np.ndarray:
        counts = self.statistics.histogram(bins, size, self._units, share)
        # Multinomial errors, with four more units as in Agresti and Coull's interval.
        expected = counts.clip(min=0) + 4 / size
        chance = self._errors(np.sqrt(expected))
        chance -= chance.sum(1, keepdims=True) * expected / expected.sum()
        return counts + chance + self._errors(np.full(size, self.statistics.noise(1, share)))

    def mean(self, values: np.ndarray, bound: float, count: np.ndarray, share: float) -> np.ndarray:
        """The mean of values that are not negative. With noise, each is clipped to `bound`."""
        own = FOR_THE_VARIANCE * share
        mean = ratio(self._total(values, bound, share - own), count)
        if not self.statistics.noised:
            return mean
        size, centre = max(1, count[0]), mean[0].clip(0, bound)
        squares = self._total(values**2, bound**2, own)[0] + self.statistics.noise(bound**2, own)
        variance = np.clip(squares / size - centre**2, 0, centre * (bound - centre))
        return mean + self._errors(math.sqrt(variance / size))


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / whole.clip(min=TINY)


def either_way(value: float, errors: np.ndarray) -> np.ndarray:
    """Bootstrap samples for a figure that noise biases, such as a maximum: `value` plus `errors`
    with alternating signs. Its own samples would be biased further the same way, and miss the
    truth."""
    return value + errors * (-1) ** np.arange(len(errors))


@dataclass
class Estimate:
    """A figure, `draws[0]`, with its bootstrap samples. The defaults suit a share from 0 to 1."""

    draws: np.ndarray
    low: float = 0.0  # of the values that are possible
    high: float = 1.0
    widest: float = 0.5  # an interval that is wider says nothing

    @property
    def value(self) -> float:
        return float(self.draws[0].clip(self.low, self.high))

    def interval(self) -> list[float] | None:
        """The 95% interval, or None if the noise swamps the figure. That is judged before the ends
        are clipped to the possible values, or a wild estimate would pass for a sure 0 or 1."""
        ends = np.quantile(self.draws[1:], [0.025, 0.975]) + (self.value - self.draws[0])
        if not ends[1] - ends[0] <= self.widest:
            return None
        low, high = ends.clip(self.low, self.high).tolist()
        return [min(low, self.value), max(high, self.value)]


def summary(
    figures: Mapping[str, Estimate], baselines: Mapping[str, Estimate] | None = None
) -> Scores:
    found = Scores({})
    for estimates, values, intervals in (
        (figures, found.figures, found.intervals),
        (baselines or {}, found.baselines, found.baseline_intervals),
    ):
        for name, estimate in estimates.items():
            if len(estimate.draws) > 1:
                intervals[name] = estimate.interval()
            if intervals.get(name, True):
                values[name] = estimate.value
    return found
