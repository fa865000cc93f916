"""Scores, each beside that of a model which ignores its input, from exact or noised statistics."""

import math
from collections.abc import Callable

import numpy as np

from ..data.statistics import Statistics
from .task import Scores

TEMPERATURES = 2.0 ** np.array([0, -0.5, 0.5, 1, 1.5, 2, 2.5, 3, 4])
LARGEST_LOSS = 7.0  # in a noised mean: a probability of about a thousandth
LOGIT_EDGES = np.linspace(-9, 9, 25)
FALSE_RATES = np.array([0, 0.001, 0.005, 0.02, 0.05, 0.12, 0.25, 0.5, 1])
CALIBRATION_EDGES = np.array([0, 0.01, 0.03, 0.08, 0.2, 0.35, 0.5, 0.65, 0.8, 0.92, 0.98, 1])
Units = np.ndarray | None


def temperature(
    squared_errors: Callable[[float], np.ndarray],
    units: Units,
    statistics: Statistics,
    share: float,
) -> float:
    """The one with the best Brier score, which unlike the log loss is bounded. It must beat 1 by
    more than the noise."""
    errors = np.stack([squared_errors(each) for each in TEMPERATURES], 1)
    changes = statistics.total(errors[:, 1:] - errors[:, :1], units, 1, share)
    margin = max(2 * statistics.noise(1, share), 0.25)
    return float(TEMPERATURES[np.r_[-margin, changes].argmin()])


def _ratio(part: float, whole: float) -> float:
    return float(np.clip(part / max(whole, 1e-9), 0, 1))


def _calibration(
    p: np.ndarray, hits: np.ndarray, units: Units, statistics: Statistics, share: float
) -> list[list[float]]:
    size, bins = len(CALIBRATION_EDGES) - 1, CALIBRATION_EDGES[1:-1].searchsorted(p)
    counts = statistics.histogram(2 * bins + hits, 2 * size, units, share).reshape(size, 2)
    centres = (CALIBRATION_EDGES[:-1] + CALIBRATION_EDGES[1:]) / 2
    if not statistics.noised:
        centres = np.bincount(bins, p, size) / counts.sum(1).clip(min=1)
    shown = np.flatnonzero(counts.sum(1) >= 5 + 8 * statistics.noise(1, share))
    return [[float(centres[i]), _ratio(counts[i, 1], counts[i].sum())] for i in shown]


def _noised_ranking(
    p: np.ndarray, hits: np.ndarray, prevalence: float, units: Units, statistics: Statistics,
    share: float,
) -> tuple[float, float]:  # fmt: skip
    """AUC and average precision. The negatives' histogram says where the false-positive rate
    reaches a few fixed values, and the positives, which may be scarce, are counted in between."""
    from scipy.special import logit, ndtr, ndtri

    def counted(bins: np.ndarray, size: int, rows: np.ndarray, own: float) -> np.ndarray:
        found = statistics.histogram(bins[rows], size, None if units is None else units[rows], own)
        reached = np.maximum.accumulate(np.r_[0, found.cumsum()].clip(0, max(found.sum(), 1e-9)))
        return reached / max(reached[-1], 1e-9)

    logits = logit(p).clip(LOGIT_EDGES[0], LOGIT_EDGES[-1])
    size = len(LOGIT_EDGES) - 1
    below = counted(LOGIT_EDGES[1:-1].searchsorted(logits), size, ~hits, 0.2 * share)
    rates = ndtr(-np.interp(logits, LOGIT_EDGES, ndtri(below.clip(1e-5, 1 - 1e-5))))
    true = counted(FALSE_RATES[1:-1].searchsorted(rates), len(FALSE_RATES) - 1, hits, 0.8 * share)
    # Between the counts, a ROC curve is nearly straight in normal quantiles.
    known, grid = ndtri(FALSE_RATES[1:-1]), np.linspace(-7, 7, 561)
    lead = np.interp(grid, known, ndtri(true[1:-1].clip(1e-5, 1 - 1e-5)) - known)
    true, false = np.r_[0, ndtr(grid + lead), 1], np.r_[0, ndtr(grid), 1]
    middle, false = ((edges[1:] + edges[:-1]) / 2 for edges in (true, false))
    found, wrong = prevalence * middle, (1 - prevalence) * false
    return float(np.diff(true) @ (1 - false)), float(np.diff(true) @ (found / (found + wrong)))


def _exact_ranking(p: np.ndarray, hits: np.ndarray) -> tuple[float, float]:
    from sklearn.metrics import average_precision_score, roc_auc_score

    return float(roc_auc_score(hits, p)), float(average_precision_score(hits, p))


def of_classes(
    p: np.ndarray, y: np.ndarray, right: np.ndarray, units: Units, statistics: Statistics,
    share: float, positive: int | None = None,
) -> Scores:  # fmt: skip
    """Of two classes, the rarer is the positive one. Of more, each counts alike in the recall and,
    if they are exact, in the AUC and the average precision."""
    classes, binary, p = p.shape[1], p.shape[1] == 2, np.nan_to_num(p)
    tally = statistics.histogram(2 * y + right, 2 * classes, units, 0.25 * share).reshape(-1, 2)
    wrong, correct = (
        tally.sum(0) if binary else statistics.histogram(1 * right, 2, units, 0.4 * share)
    )
    total, sizes = max(1.0, wrong + correct), tally.sum(1).clip(min=0)
    shares = sizes / max(sizes.sum(), 1e-9)
    losses = -np.log(p[np.arange(len(y)), y].clip(min=1e-15))
    loss = statistics.total(losses[:, None], units, LARGEST_LOSS, 0.25 * share)[0] / total
    figures = {"accuracy": _ratio(correct, total), "log_loss": max(0.0, float(loss))}
    baselines = {"accuracy": shares.max(), "log_loss": -shares @ np.log(shares.clip(min=1e-15))}
    if binary:
        positive = int(sizes[1] <= sizes[0]) if positive is None else positive
        chosen, chances, hits = [positive], p[:, positive], y == positive
        figures["positive_class"] = positive
    else:
        chosen = np.flatnonzero(sizes > 3 * statistics.noise(1, 0.25 * share)).tolist()
        chances, hits = p.max(1), right
    if chosen:
        figures["recall"] = float(np.mean([_ratio(tally[c, 1], sizes[c]) for c in chosen]))
        baselines["recall"] = np.mean([c == shares.argmax() for c in chosen])
    rankings = []
    if not statistics.noised and (sizes > 0).sum() > 1 and len(chosen) <= 100:
        rankings = [_exact_ranking(p[:, c], y == c) for c in chosen]
    elif statistics.noised and binary:
        rankings = [
            _noised_ranking(chances, hits, shares[positive], units, statistics, 0.4 * share)
        ]
    if rankings:
        figures["auc"], figures["average_precision"] = np.mean(rankings, 0).tolist()
        baselines |= {"auc": 0.5, "average_precision": shares[chosen].mean()}
    curve = _calibration(chances, hits, units, statistics, 0.1 * share)
    return Scores(figures, {k: float(v) for k, v in baselines.items()}, curve)


def of_numbers(
    predicted: np.ndarray, y: np.ndarray, unit: float, units: Units, statistics: Statistics,
    share: float,
) -> Scores:  # fmt: skip
    """Both are in eighths of the range, which is `unit` long."""

    def mean(values: np.ndarray, bound: float, own: float) -> float:
        return float(statistics.total(values[:, None], units, bound, own * share)[0]) / count

    def mean_square(errors: np.ndarray, own: float) -> float:
        """Noised errors count up to four times their mean size, which scales the noise to them."""
        size = mean(abs(errors), 2, 0.15 * own) + statistics.noise(2, 0.15 * own * share) / count
        return mean(errors**2, float(np.clip(4 * size, 0.05, 4)) ** 2, 0.85 * own)

    count = max(1.0, statistics.total(np.ones((len(y), 1)), units, 1, 0.05 * share)[0])
    error = max(0.0, mean_square(predicted - y, 0.45))
    spread = max(1e-12, mean_square(y - mean(y, 4, 0.05), 0.45))
    figures = {"rmse": math.sqrt(error) * unit, "r2": float(1 - error / spread)}
    return Scores(figures, {"rmse": math.sqrt(spread) * unit, "r2": 0.0})
