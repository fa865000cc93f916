"""Finds where columns of numbers lie, with no bound known, from statistics that may be noised."""

import math
from collections.abc import Sequence

import numpy as np

from .statistics import Statistics

LOWEST, OCTAVES = -40, 104  # sizes from 2^-40 to 2^64
SPREAD = 4  # standard deviations on each side of the mean


def _window(counts: np.ndarray, toll: float) -> tuple[int, int, float]:
    """The run of bins with the greatest sum when each must pay a toll, and that sum."""
    sums = np.r_[0, (counts - toll).cumsum()]
    end = int((sums - np.minimum.accumulate(sums)).argmax())
    start = int(sums[: end + 1].argmin())
    return start, end, sums[end] - sums[start]


def _rounded(mean: float, spread: float) -> tuple[float, float]:
    spread = max(spread, abs(mean) * 1e-9)
    digits = 2 - math.floor(math.log10(spread))
    return round(float(mean - spread), digits), round(float(mean + spread), digits)


def learn(
    values: np.ndarray,
    signs: Sequence[bool],
    present: float,
    units: np.ndarray | None,
    statistics: Statistics,
    share: float,
) -> tuple[float, float] | None:
    """The mean ± four standard deviations, or None if the noise hides them.

    `signs` says whether negative values, zeros and positive ones occur, and `present` about how
    many cells are numbers. A histogram of sizes gives a first interval, and the moments within it
    narrow it, more often the less noise there is.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        octaves = np.floor(np.log2(np.abs(values))) - LOWEST
    bins = np.where(np.isfinite(octaves), octaves.clip(0, OCTAVES - 1), OCTAVES).astype(int)
    counts = statistics.histogram(bins, OCTAVES + 1, units, 0.4 * share)[:-1]
    noise = statistics.noise(1, 0.4 * share)
    start, end, weight = _window(counts, max(1.3 * noise, counts.sum().clip(0, present) / 1000))
    if weight <= 3 * noise:
        return None
    small, large = 2.0 ** (start + LOWEST), 2.0 ** (end + LOWEST)
    low = -large if signs[0] or not signs[2] else 0 if signs[1] else small
    high = large if signs[2] or not signs[0] else 0 if signs[1] else -small
    mean, spread = (low + high) / 2, (high - low) / 2
    bound = math.hypot(1, 0.5)
    rounds = 1 + sum(statistics.noise(bound, 0.6 * share) < present * x for x in (0.01, 0.003))
    error = statistics.noise(bound, 0.6 * share / rounds) / present
    for _ in range(rounds):
        z = ((values - mean) / spread).clip(-1, 1)
        moments = np.nan_to_num(np.stack([z, z * z - 0.5]), copy=False).T
        first, second = statistics.total(moments, units, bound, 0.6 * share / rounds) / present
        first = first.clip(-1, 1)
        variance = (second + 0.5 - first**2).clip(0, 1) + max(error, 1e-8)
        mean, spread = mean + spread * first, spread * SPREAD * math.sqrt(variance)
    return _rounded(mean, spread)
