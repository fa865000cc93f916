"""The most that a membership attack can find, at each rate of false positives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

FALSE_POSITIVE_RATES = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 0.6)
EPSILONS = (0.0, *np.geomspace(0.03, 12, 120).tolist())  # at which a privacy profile gives δ


def attack_curve(epsilons: Sequence[float], deltas: Sequence[float]) -> list[list[float]]:
    """Pairs of a false-positive rate and the highest true-positive rate, for a mechanism that has
    all these guarantees. Each bounds the curve by two lines (Kairouz, Oh and Viswanath, 2015)."""
    factors, rates = np.exp(np.minimum(epsilons, 100)), np.array(FALSE_POSITIVE_RATES)[:, None]
    lines = np.minimum(factors * rates + deltas, 1 - (1 - rates - deltas) / factors)
    return np.c_[rates, np.ceil(lines.min(1).clip(max=1) * 1e6) / 1e6].tolist()


def figures(profile: Sequence[float], epsilon: float, delta: float) -> dict[str, Any]:
    """For a run's metrics. `profile` has δ at each of `EPSILONS`."""
    curve = attack_curve([*EPSILONS, epsilon], [*profile, delta])
    return {"attack_success": (1 + profile[0]) / 2, "attack_curve": curve}
