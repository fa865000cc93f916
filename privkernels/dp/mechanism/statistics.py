"""Counts, sums and frequent values under Gaussian noise, for preparing data and for scoring."""

import math
from collections.abc import Iterable
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from ...data import spill
from ...data.statistics import NOBODY, Statistics, by_count, weighted_moments
from ...ops.noise import NoiseStream, add_noise_


class NoisedStatistics(Statistics):
    """All its answers together are `mu`-GDP for adding or removing one unit, but for a chance of
    `delta`, however each question depends on earlier answers. A unit counts as its rows' mean."""

    noised = True

    def __init__(self, mu: float, delta: float, stream: NoiseStream) -> None:
        self._mu, self._delta, self._stream, self._left = mu, delta, stream, 1.0
        self._weighted: tuple[np.ndarray, np.ndarray] | None = None

    def noise(self, bound: float, share: float) -> float:
        return bound / (self._mu * math.sqrt(share))

    def _release(self, exact: np.ndarray, bound: float, share: float) -> np.ndarray:
        self._left -= share
        if self._left < -1e-9:
            raise RuntimeError("these statistics have used more than their budget")
        values = torch.from_numpy(exact.astype(np.float64))
        return add_noise_(values, self.noise(bound, share), stream=self._stream).numpy()

    def _weights(self, units: np.ndarray | None, rows: int) -> np.ndarray:
        if units is None:
            return np.ones(rows)
        if self._weighted is None or self._weighted[0] is not units:
            self._weighted = units, (units != NOBODY) / np.bincount(units - NOBODY)[units - NOBODY]
        return self._weighted[1]

    def total(
        self, values: np.ndarray, units: np.ndarray | None, bound: float, share: float
    ) -> np.ndarray:
        weights, total = self._weights(units, len(values)), np.zeros(values.shape[1])
        for part in spill.chunks(values):
            own = np.where(np.isfinite(values[part]), values[part], np.float64(0))
            factors = bound / np.sqrt(np.einsum("ij,ij->i", own, own)).clip(min=bound)
            total += (factors * weights[part]) @ own
        return self._release(total, bound, share)

    def moments(
        self, parts: Iterable[Tensor], rows: int, units: np.ndarray | None, share: float
    ) -> Tensor:
        exact = weighted_moments(parts, self._weights(units, rows))
        noised = torch.from_numpy(self._release(exact.numpy(), 1, share))
        return (noised + noised.T) / 2

    def histogram(
        self, bins: np.ndarray, size: int, units: np.ndarray | None, share: float
    ) -> np.ndarray:
        counts = np.bincount(bins, self._weights(units, len(bins)), size)
        return self._release(counts[:size], 1, share)

    def frequent(
        self, keys: np.ndarray, owners: np.ndarray, most: int, share: float, least: int = 1
    ) -> dict[int, float]:
        """The weighted Gaussian mechanism of Gopi et al. (2020). A key that one owner could have
        made is never considered, so one that an owner brings into play has a count of at most 2."""
        keys, owners = _first_keys(keys[owners != NOBODY], owners[owners != NOBODY], most)
        counts = np.bincount(keys, np.bincount(owners)[owners] ** -0.5)
        candidates = np.flatnonzero(counts > 1)
        candidates = candidates[np.argsort(-counts[candidates], kind="stable")]
        noised = self._release(counts[candidates], 1, share)
        chance = self._delta * share / most
        threshold = 2 - (self.noise(1, share) * 1.001) * NormalDist().inv_cdf(chance)
        kept = noised > max(threshold, least)
        return by_count(candidates[kept], noised[kept])


def _first_keys(keys: np.ndarray, owners: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Each owner's first `most` distinct keys. Their numbers, which follow the other records, have
    no say in that."""
    if np.bincount(owners).max(initial=0) <= 1:
        return keys, owners
    pairs = owners.astype(np.int64) * (width := int(keys.max()) + 1) + keys
    ordered = np.sort(pairs)
    everyone, every_key = np.divmod(ordered[np.diff(ordered, prepend=-1) > 0], width)
    if np.bincount(everyone).max() <= most:
        return every_key, everyone
    firsts = np.sort(np.unique(pairs, return_index=True)[1])
    firsts = firsts[owners[firsts].argsort(kind="stable")]
    keys, owners = keys[firsts], owners[firsts]
    kept = np.arange(len(keys)) - owners.searchsorted(owners) < most
    return keys[kept], owners[kept]
