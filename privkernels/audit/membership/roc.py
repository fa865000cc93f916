"""How well a score tells members from non-members, with 95% intervals."""

import math
from typing import Any

import numpy as np
from scipy import stats
from sklearn.metrics import roc_curve

RATES = {"tpr_at_1%_fpr": 0.01, "tpr_at_0.1%_fpr": 0.001}
RISK = 0.05


def auc(scores: np.ndarray, member: np.ndarray, risk: float = RISK) -> tuple[float, list[float]]:
    """With DeLong's interval, from the share of the other side that each record outranks."""
    ranks = stats.rankdata(scores)
    inside, outside = (
        (ranks[side] - stats.rankdata(scores[side])) / (~side).sum() for side in (member, ~member)
    )
    error = math.sqrt(inside.var(ddof=1) / len(inside) + outside.var(ddof=1) / len(outside))
    return float(inside.mean()), _around(inside.mean(), stats.norm.isf(risk / 2) * error)


def curve(scores: np.ndarray, member: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return roc_curve(member, scores, drop_intermediate=False)[:2]


def advantage(scores: np.ndarray, member: np.ndarray) -> tuple[float, list[float]]:
    """The most that true positives exceed false ones. Picking the best threshold flatters it, so
    the interval is Kolmogorov and Smirnov's, which holds for all thresholds at once."""
    false, true = curve(scores, member)
    reach = math.sqrt(math.log(2 / RISK) / 2 * (1 / member.sum() + 1 / (~member).sum()))
    return float((true - false).max()), _around((true - false).max(), reach)


def true_positives(
    scores: np.ndarray, member: np.ndarray, rate: float
) -> tuple[float, list[float]]:
    """At a false-positive rate of at most `rate`. Half of the interval's risk goes to where the
    threshold lies among the non-members, and half to counting the members above it."""
    inside = scores[member]
    falling = np.concatenate([[np.inf], np.sort(scores[~member])[::-1], [-np.inf]])
    outside = len(falling) - 2
    fewest, most = stats.binom.interval(1 - RISK / 2, outside, rate)

    def above(rank: float) -> Any:
        return stats.binomtest(int((inside > falling[int(rank)]).sum()), len(inside))

    low, high = (above(rank).proportion_ci(1 - RISK / 2) for rank in (fewest, most + 1))
    return float(above(rate * outside + 1).statistic), [float(low.low), float(high.high)]


def summary(scores: np.ndarray, member: np.ndarray) -> dict[str, Any]:
    measures = {"auc": auc(scores, member), "advantage": advantage(scores, member)}
    measures |= {name: true_positives(scores, member, rate) for name, rate in RATES.items()}
    result: dict[str, Any] = {}
    for name, (value, interval) in measures.items():
        result |= {name: value, f"{name}_interval": interval}
    return result


def _around(value: float, reach: float) -> list[float]:
    return [float(max(0, value - reach)), float(min(1, value + reach))]
