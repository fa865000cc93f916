"""The banded-inverse family of correlated noise. docs/correlated.md has the mathematics."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

MOST_BANDS = 16  # the GPU kernels' table has room for no more

Spans = tuple[tuple[int, int], ...]  # each a first step, and the one after its last


@dataclass(frozen=True)
class Correlation:
    """Step t takes the units of bin t mod `bins`, and its noise is Σⱼ wⱼ z(t - j), where w holds
    the first `bands` coefficients of (1 - x)^`decay`. C is the inverse of that filter."""

    bins: int
    bands: int
    decay: float

    def __post_init__(self) -> None:
        if self.bins < 1 or not 1 <= self.bands <= MOST_BANDS or not 0 <= self.decay <= 1:
            raise ValueError(f"no guarantee is known for {self}")  # it rests on C ≥ 0

    def weights(self) -> np.ndarray:
        lags = np.arange(1, self.bands)
        return np.r_[1, np.cumprod((lags - 1 - self.decay) / lags)]

    def signal(self, steps: int) -> np.ndarray:
        """C times the steps in which bin 0 takes part. Bin i's is the same, i steps later."""
        from scipy.signal import lfilter

        return lfilter([1.0], self.weights(), (np.arange(steps) % self.bins == 0) * 1.0)

    def sensitivity(self, spans: Spans) -> float:
        """The largest norm of a bin's signal over these steps."""
        signal = self.signal(max(end for _, end in spans))
        sums, delays = np.r_[0, np.cumsum(signal**2)], np.arange(self.bins)
        own = sum(sums[(b - delays).clip(min=0)] - sums[(a - delays).clip(min=0)] for a, b in spans)
        return float(np.max(own)) ** 0.5

    def gram(self, spans: Spans) -> np.ndarray:
        """The inner products of the bins' signals. A step in two spans counts twice."""
        return sum(self._gram(end) - self._gram(first) for first, end in spans)  # type: ignore[return-value]

    def _gram(self, steps: int) -> np.ndarray:
        from scipy.signal import correlate

        bins = self.bins
        gram = np.zeros((bins, bins))
        if not steps:
            return gram
        signal = np.r_[np.zeros(bins), self.signal(steps)]
        gram[0] = gram[:, 0] = correlate(signal, signal[bins:], "valid")[:0:-1]
        cut = signal[::-1][: bins - 1]  # the value that each further delay pushes past the end
        for i in range(1, bins):
            gram[i, 1:] = gram[i - 1, :-1] - cut[i - 1] * cut
        return gram

    def drift(self, steps: int) -> np.ndarray:
        """The deviation of the noise that has piled up in the weights after each step, over σ."""
        return np.cumsum(np.cumsum(np.r_[self.weights(), np.zeros(steps)][:steps]) ** 2) ** 0.5

    def error(self, steps: int) -> float:
        """Its root mean square over a run."""
        return float(np.mean(self.drift(steps) ** 2)) ** 0.5


class Plan(NamedTuple):
    """A run's sampling and noise. Without a correlation, it is DP-SGD on Poisson batches."""

    sigma: float
    rate: float
    steps: int
    correlation: Correlation | None = None

    @property
    def noise(self) -> str:
        return "correlated" if self.correlation else "independent"

    def drift(self) -> np.ndarray:
        """The deviation of the noise that has piled up in the sums after each step, in bounds."""
        return self.sigma * (self.correlation or Correlation(1, 1, 0)).drift(self.steps)

    def error(self) -> float:
        """Its root mean square over the run."""
        if not self.correlation:
            return self.sigma * ((self.steps + 1) / 2) ** 0.5
        return self.sigma * self.correlation.error(self.steps)

    def is_like(self, other: "Plan") -> bool:
        """Another machine's rounding may end a search for the same budget elsewhere."""
        same = (self.rate, self.steps, self.noise) == (other.rate, other.steps, other.noise)
        return same and math.isclose(
            self.error(), other.error(), rel_tol=0.04 * bool(self.correlation) + 1e-9
        )

    def figures(self) -> dict[str, Any]:
        """As the published files have it."""
        found = {"noise": self.noise, "noise_multiplier": self.sigma, "sample_rate": self.rate}
        return found | ({"correlation": asdict(self.correlation)} if self.correlation else {})

    @classmethod
    def of(cls, figures: Mapping[str, Any]) -> "Plan":
        correlation = figures.get("correlation") and Correlation(**figures["correlation"])
        sigma, rate = float(figures["noise_multiplier"]), float(figures["sample_rate"])
        return cls(sigma, rate, int(figures["steps"]), correlation)
