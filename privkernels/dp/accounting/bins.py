"""The privacy loss of balls-in-bins batches, bounded by Monte Carlo.

The run is dominated by P = meanᵢ N(mᵢ, σ²I) against Q = N(0, σ²I) (Choquette-Choo et al., 2024).
The loss L = ln P/Q is convex and μ-Lipschitz in Gaussian noise, so its probit Φ⁻¹(Q(L ≤ t)) is
concave with a slope of at least 1/μ. Confidence bounds at a few levels thus bound all of it.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from ...ops._dispatch import host_kernels
from ...ops.noise import NoiseStream
from .correlation import Correlation, Spans

MOST_BINS = 4096  # beyond them, too few samples can be afforded, and nothing is amplified
LEVELS = 48
TRIES = 16  # the most bounds that a search for the noise looks at; each one's risk is charged
RISK = 0.01  # of δ, that any of those is wrong
WORK = 3 * 2**27  # the most Gaussian values for a bound: about four seconds
QUICK = WORK // 16  # for a run in progress
PILOT = 2**13  # samples at each tilt of an estimate


class Release(NamedTuple):
    """The steps of one correlated run whose results may have been seen."""

    sigma: float
    correlation: Correlation
    spans: Spans

    def unamplified(self) -> tuple[float, float, int]:
        """The one Gaussian mechanism that it is to someone who knows the bins."""
        return self.sigma / self.correlation.sensitivity(self.spans), 1.0, 1

    def is_amplified(self) -> bool:
        """With far more or less noise, float32 could not hold the samples."""
        return 1 < self.correlation.bins <= MOST_BINS and 0.1 <= self.unamplified()[0] <= 50


def _log_mean_exp(values: np.ndarray) -> np.ndarray:
    """Over the rows. It overwrites them."""
    top = values.max(0)
    values -= top
    return top + np.log(np.exp(values, out=values).sum(0) / len(values))


@functools.lru_cache(maxsize=2)
def _factored(correlation: Correlation, spans: Spans) -> tuple[np.ndarray, np.ndarray]:
    """A larger entry only raises the loss (Kahane's inequality), so the margin covers float32."""
    gram = correlation.gram(spans)
    gram = 1.0001 * gram + 1e-6 * gram.max() * np.eye(len(gram))
    return gram.astype(np.float32), np.linalg.cholesky(gram).astype(np.float32)


class _Mixture:
    """Samples of L under Q(tilt) = meanᵢ N(tilt · mᵢ, σ²I), which is Q at 0 and P at 1."""

    def __init__(self, release: Release, stream: NoiseStream) -> None:
        gram, factor = _factored(release.correlation, release.spans)
        self._gram, self._factor = gram / release.sigma**2, factor / release.sigma
        self._halves, self._stream = self._gram.diagonal()[:, None] / 2, stream
        self.mu = math.sqrt(2 * self._halves.max())

    def sample(self, count: int, tilt: float, *others: float) -> np.ndarray:
        """The loss, and ln Q(other)/Q for each of the others: [1 + others, count]."""
        bins, add_noise = len(self._gram), host_kernels("privkernels.ops.noise").add_noise
        width, tilted, found = max(256, 2**16 // bins), np.float32(tilt) * self._gram, []
        owners = (self._stream._words(count) % np.uint64(bins)).astype(np.intp)
        with threadpool_limits(1):  # or torch's threads and NumPy's would wait on each other
            for start in range(0, count, width):
                own = owners[start : start + width]
                noise = np.zeros((bins, len(own)), np.float32)
                add_noise([torch.from_numpy(noise)], 1.0, 1.0, self._stream._draw())
                logs = self._factor @ noise
                logs += tilted[own].T
                logs -= self._halves
                powers = [t * logs - t * (t - 1) * self._halves for t in map(float, others)]
                found.append([*map(_log_mean_exp, [logs, *powers])])
        return np.concatenate(found, 1, dtype=np.float64)


def _pilot(release: Release) -> tuple[np.ndarray, np.ndarray]:
    """Losses in falling order, and their estimated masses under P. It only guides the search."""
    from scipy.special import logsumexp

    mixture = _Mixture(release, NoiseStream(0))
    tilts = [1.0, *(1 + reach / mixture.mu for reach in (1.5, 3))]
    count = min(PILOT, 2**20 // release.correlation.bins + 256)
    ratios = np.concatenate([mixture.sample(count, tilt, *tilts[1:]) for tilt in tilts], 1)
    masses = np.exp(ratios[0] - logsumexp(ratios, 0)) / count
    order = np.argsort(-ratios[0])
    return ratios[0, order], masses[order]


def estimated_epsilon(release: Release, delta: float) -> float:
    """Quick, and no bound."""
    losses, masses = _pilot(release)
    grid = np.linspace(0, max(losses[0], 1e-3), 1024)
    above = np.searchsorted(-losses, -grid)
    with np.errstate(divide="ignore"):
        under_q = np.r_[-np.inf, np.logaddexp.accumulate(np.log(masses) - losses)][above]
    deltas = np.r_[0, masses.cumsum()][above] - np.exp(grid + under_q)
    return float(np.interp(-math.log(delta), -np.log(deltas.clip(min=1e-300)), grid))


class _Bounds(NamedTuple):
    """On the probit of Q(L ≤ level)."""

    levels: np.ndarray
    low: np.ndarray
    high: np.ndarray
    mu: float

    def above(self, t: np.ndarray) -> np.ndarray:
        """ln of a bound on Q(L > t). The probit lies over its chords, and rises at 1/μ or more."""
        from scipy.special import log_ndtr

        known = np.isfinite(self.low)
        levels = self.levels[known]
        excess = np.maximum.accumulate(self.low[known] - levels / self.mu)
        return log_ndtr(-np.interp(t, levels, excess, left=-np.inf) - t / self.mu)

    def below(self, t: np.ndarray) -> np.ndarray:
        """A bound on Q(L ≤ t). To the left of a chord, the probit lies under it."""
        from scipy.special import ndtr

        probits = np.full(len(t), np.inf)
        for i, (level, high) in enumerate(zip(self.levels, self.high, strict=True)):
            if high < np.inf:
                chords = (self.low[i + 1 :] - high) / (self.levels[i + 1 :] - level)
                line = high - (level - t) * chords.max(initial=1 / self.mu)
                probits = np.where(t <= level, np.minimum(probits, line), probits)
        return ndtr(probits)


@functools.lru_cache(maxsize=64)
def _bounds(release: Release, delta: float, work: int) -> _Bounds:
    """They all hold, but for a chance of RISK · δ / TRIES. The samples follow from the settings,
    so that every rank and every resumed run reports the same ε."""
    from scipy.special import betaincinv, ndtri, ndtri_exp

    bins, aim = release.correlation.bins, estimated_epsilon(release, delta)
    mixture = _Mixture(release, NoiseStream(0)._child(repr((release, delta, work))))
    count = max(2**12, int(work * min(bins / 6144, 1 / (bins + bins**2 / 512))))
    mu, risk = mixture.mu, RISK * delta / TRIES / (4 * LEVELS)
    shares = np.geomspace(3e-4, 0.5, LEVELS // 4)
    bulk = np.quantile(mixture.sample(2**12, 0)[0], np.r_[shares, 1 - shares[:-1]])
    tail = np.linspace(bulk.max(), max(aim, bulk.max()) + 1.5 * mu, LEVELS - len(bulk) + 1)
    levels = np.unique(np.r_[bulk, tail[1:]])

    plain = count // 8  # Clopper and Pearson's bounds
    under = np.sort(mixture.sample(plain, 0)[0]).searchsorted(levels, "right")
    low = ndtri(np.nan_to_num(betaincinv(under, plain - under + 1, risk)))
    high = -ndtri(np.nan_to_num(betaincinv(plain - under, under + 1, risk)))

    for tilt, size in ((1.0, count // 8), (max(0.5 + aim / mu**2, 1 + 0.7 / mu), count * 3 // 4)):
        losses, ratios = mixture.sample(size, tilt, tilt)
        # By Jensen's inequality, no sample beyond a level weighs more than this.
        heaviest = tilt * (tilt - 1) * mu**2 / 2 - tilt * levels
        places = np.asarray(levels.searchsorted(losses))
        chances = _mean_bounds(places, -ratios, heaviest, risk)
        low = np.maximum(low, -ndtri_exp(chances.clip(max=0)))
    return _Bounds(levels, low, high, mu)


def _mean_bounds(
    places: np.ndarray, weights: np.ndarray, heaviest: np.ndarray, risk: float
) -> np.ndarray:
    """For each level, a bound on the mean weight of the samples, where only those beyond it count.
    Weights and bounds are logarithms. For W in [0, 1], exp(-κW - ψW²) ≤ 1 - κW where
    ψ = -ln(1 - κ) - κ (Fan, Grama and Liu, 2015), and Markov's inequality does the rest."""
    count, beyond = len(places), places > 0
    own = places[beyond] - 1
    relative = np.exp(weights[beyond] - heaviest[own])
    falls = np.triu(np.exp((heaviest - heaviest[:, None]).clip(max=0)))
    mean, square = (
        falls**power @ np.bincount(own, relative**power, len(heaviest)) / count for power in (1, 2)
    )
    bets = np.array([[0.95], [0.7], [0.3], [0.1], [0.03]])
    margins = (-np.log1p(-bets) - bets) * square + math.log(len(bets) / risk) / count
    return heaviest + np.log(mean + (margins / bets).min(0))


def loss_distribution(release: Release, delta: float, interval: float, work: int = WORK) -> Any:
    """One that dominates the run's, for dp-accounting. Its mass at infinity has the risk."""
    from dp_accounting.pld import pld_pmf, privacy_loss_distribution
    from scipy.special import ndtr

    bounds = _bounds(release, delta, work)
    far = bounds.levels[-1] + bounds.mu * (bounds.mu + 8)
    first = math.floor(bounds.levels[0] / interval)
    t = np.arange(first, math.ceil(far / interval) + 1) * interval
    # P(L > t) = eᵗ Q(L > t) + ∫ eˢ Q(L > s) ds, where Q falls and so is greatest at a step's start.
    tilted = np.exp((t + bounds.above(t)).clip(max=600))
    beyond = ndtr(bounds.mu / 2 - t[-1] / bounds.mu) * release.correlation.bins  # any one bin's
    removing = tilted + math.expm1(interval) * np.r_[tilted[-2::-1].cumsum()[::-1], 0] + beyond
    least = math.floor(-bounds.levels[bounds.high < np.inf][-1] / interval)
    most = math.ceil((bounds.mu * (bounds.mu + 8) - bounds.levels[0]) / interval)
    adding = bounds.below(-np.arange(least, most + 1) * interval)

    def rounded_up(first: int, survival: np.ndarray) -> Any:
        survival = np.minimum.accumulate((survival + RISK * delta).clip(max=1))
        masses = -np.diff(survival, prepend=1)
        return pld_pmf.DensePLDPmf(interval, first, masses, survival[-1], True)

    return privacy_loss_distribution.PrivacyLossDistribution(
        rounded_up(first, removing), rounded_up(least, adding)
    )
