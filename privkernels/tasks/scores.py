"""Scores, each beside that of a model which ignores its input, from exact or noised statistics."""

import math
from collections.abc import Callable

import numpy as np

from ..data.statistics import Statistics
from .estimates import DRAWS, TINY, Estimate, Survey, Units, either_way, ratio, summary
from .task import Scores

TEMPERATURES = 2.0 ** np.array([0, -0.5, 0.5, 1, 1.5, 2, 2.5, 3, 4])
LARGEST_LOSS = 7.0  # in a noised mean: a probability of about a thousandth
LARGEST_ERROR = 20.0  # likewise, in eighths of the target's range
LOGIT_EDGES = np.sinh(np.linspace(-4.3, 4.3, 33))
CALIBRATION_EDGES = np.array([0, 0.01, 0.03, 0.08, 0.2, 0.35, 0.5, 0.65, 0.8, 0.92, 0.98, 1])


def temperature(
    squared_errors: Callable[[float], np.ndarray],
    units: Units,
    statistics: Statistics,
    share: float,
) -> float:
    """The temperature with the best Brier score, which unlike the log loss is bounded. It must beat
    a temperature of 1 by more than the noise."""
    errors = np.stack([squared_errors(each) for each in TEMPERATURES], 1)
    changes = statistics.total(errors[:, 1:] - errors[:, :1], units, 1, share)
    margin = max(2 * statistics.noise(1, share), 0.25)
    return float(TEMPERATURES[np.r_[-margin, changes].argmin()])


def _calibration(
    p: np.ndarray, hits: np.ndarray, units: Units, statistics: Statistics, share: float
) -> list[list[float]]:
    size, bins = len(CALIBRATION_EDGES) - 1, CALIBRATION_EDGES[1:-1].searchsorted(p)
    counts = statistics.histogram(2 * bins + hits, 2 * size, units, share).reshape(size, 2)
    centres = (CALIBRATION_EDGES[:-1] + CALIBRATION_EDGES[1:]) / 2
    if not statistics.noised:
        centres = np.bincount(bins, p, size) / counts.sum(1).clip(min=1)
    shown = counts.sum(1) >= 5 + 8 * statistics.noise(1, share)
    return np.c_[centres, ratio(counts[:, 1], counts.sum(1)).clip(0, 1)][shown].tolist()


def _noised_ranking(
    p: np.ndarray, hits: np.ndarray, sizes: np.ndarray, survey: Survey, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """AUC and average precision, from both classes' counts in bins of the score. Two rough rounds
    move the bins to where the scores lie. `sizes` are the bootstrapped class sizes."""
    from scipy.special import logit

    edges = LOGIT_EDGES
    logits, noise = logit(p).clip(edges[0], edges[-1]), survey.statistics.noise(1, 0.8 * share)
    size = int(np.clip(2 * math.sqrt(max(0, sizes[0].min()) / noise), 6, 64))

    def counted(own: float) -> np.ndarray:
        bins = 2 * edges[1:-1].searchsorted(logits) + hits
        return survey.histogram(bins, 2 * len(edges) - 2, own).reshape(-1, len(edges) - 1, 2)

    for _ in range(2):
        counts = counted(0.1 * share)[0]
        counts = np.where(counts > 2 * survey.statistics.noise(1, 0.1 * share), counts, 0)
        # Each class has an equal say, however rare it is, if it stands out of the noise.
        weights = (counts / (counts.sum(0) + 10 * noise)).sum(1) + TINY
        reached = np.r_[0, weights.cumsum()] / weights.sum()
        edges = np.interp(np.linspace(1e-4, 1 - 1e-4, size + 1), reached, edges)
    counts = counted(0.8 * share)
    # A sum over many bins is noisy, so shrink it towards the size, which has three bins' noise.
    counts += (sizes - counts.sum(1))[:, None] / (size + 3)
    wrong, found = counts[:, ::-1].transpose(2, 0, 1)  # from the highest score down
    true, false = (ratio(counts, counts.sum(1, keepdims=True)) for counts in (found, wrong))
    auc = (true * (1 - false.cumsum(1) + false / 2)).sum(1)
    precision = ratio(found.cumsum(1), (found + wrong).cumsum(1)).clip(0, 1)
    # The precision at a bin's end is right for tied scores, and too low for others. The bootstrap
    # samples cover both cases.
    above = (found + wrong).cumsum(1) - found - wrong
    before = np.where(above > 5 * noise, np.roll(precision, 1, 1), np.sqrt(precision))
    precision[0] = (2 * precision[0] + before[0]) / 3
    precision[1::2] = (precision + 3 * before)[1::2] / 4
    return auc, (true * precision).sum(1)


def _exact_ranking(p: np.ndarray, hits: np.ndarray) -> tuple[float, float]:
    from sklearn.metrics import average_precision_score, roc_auc_score

    return float(roc_auc_score(hits, p)), float(average_precision_score(hits, p))


def of_classes(
    p: np.ndarray, y: np.ndarray, right: np.ndarray, units: Units, statistics: Statistics,
    share: float, positive: int | None = None,
) -> Scores:  # fmt: skip
    """A classifier's scores. Of two classes, the rarer is by default the positive one. With more,
    the recall is averaged over the classes, and so are the AUC and the average precision, which
    then need exact statistics."""
    classes, binary, p = p.shape[1], p.shape[1] == 2, np.nan_to_num(p)
    survey = Survey(statistics, units, min(DRAWS, 10**7 // classes))
    tally = survey.histogram(2 * y + right, 2 * classes, 0.25 * share).reshape(-1, classes, 2)
    outcomes = tally.sum(1) if binary else survey.histogram(1 * right, 2, 0.5 * share)
    total, sizes = outcomes.sum(1), tally.sum(2)
    losses = -np.log(p[np.arange(len(y)), y].clip(min=1e-15))
    loss, blind = survey.mean(losses, LARGEST_LOSS, total, 0.2 * share), math.log(classes)
    figures = {
        "accuracy": Estimate(ratio(outcomes[:, 1], total)),
        "log_loss": Estimate(loss, 0, math.inf, max(1, blind)),
    }
    shares = ratio(sizes.clip(min=0), sizes.clip(min=0).sum(1, keepdims=True))
    entropy = -(shares * np.log(shares.clip(min=1e-15))).sum(1)
    commonest, own = shares[0].argmax(), ratio(sizes, total[:, None])
    baselines = {
        "accuracy": Estimate(either_way(own[0].max(), abs(own - own[0]).max(1)), 1 / classes),
        "log_loss": Estimate(either_way(entropy[0], entropy - entropy[0]), 0, blind, blind / 2),
    }
    if binary:
        positive = int(sizes[0, 1] <= sizes[0, 0]) if positive is None else positive
        chosen, chances, hits = [positive], p[:, positive], y == positive
    else:
        chosen = np.flatnonzero(sizes[0] > 3 * statistics.noise(1, 0.25 * share)).tolist()
        chances, hits = p.max(1), right
    if chosen:
        figures["recall"] = Estimate(ratio(tally[:, chosen, 1], sizes[:, chosen]).mean(1))
        baselines["recall"] = Estimate(np.full_like(total, (commonest in chosen) / len(chosen)))
    ranking: tuple[np.ndarray, ...] = ()
    if not statistics.noised and (sizes > 0).sum() > 1 and len(chosen) <= 100:
        ranking = tuple(np.mean([_exact_ranking(p[:, c], y == c) for c in chosen], 0)[:, None])
    elif statistics.noised and binary:
        ordered = sizes if positive else sizes[:, ::-1]
        ranking = _noised_ranking(chances, hits, ordered, survey, 0.5 * share)
    if ranking:
        figures["auc"], figures["average_precision"] = map(Estimate, ranking)
        baselines["auc"] = Estimate(np.full_like(total, 0.5))
        baselines["average_precision"] = Estimate(ratio(sizes[:, chosen].mean(1), total))
    found = summary(figures, baselines)
    found.figures |= {"positive_class": positive} if binary else {}
    found.calibration = _calibration(chances, hits, units, statistics, 0.05 * share)
    return found


def of_numbers(
    predicted: np.ndarray, y: np.ndarray, unit: float, units: Units, statistics: Statistics,
    share: float,
) -> Scores:  # fmt: skip
    """A regression's scores. `predicted` and `y` are in eighths of the target's range, and `unit`
    is the length of one eighth."""
    survey = Survey(statistics, units)
    count = survey.count(len(y), 0.05 * share)

    def rough_mean(values: np.ndarray, bound: float, own: float) -> float:
        return float(statistics.total(values[:, None], units, bound, own)[0]) / max(1, count[0])

    def mean_square(errors: np.ndarray, own: float) -> np.ndarray:
        """With noise, the errors are clipped to a multiple of their mean size, which scales the
        noise to them. The less noise there is, the higher the clip."""
        noise = statistics.noise(1, 0.15 * own) / max(1, count[0])
        size = rough_mean(abs(errors), 2, 0.15 * own) + 2 * noise
        multiple = max(4, math.sqrt(0.03 / max(noise, TINY)))
        largest = float(np.clip(multiple * size, 0.05, LARGEST_ERROR))
        return survey.mean(errors**2, largest**2, count, 0.85 * own)

    def root(squares: np.ndarray) -> np.ndarray:
        return np.sign(squares) * np.sqrt(abs(squares)) * unit

    error = mean_square(predicted - y, 0.45 * share)
    spread = mean_square(y - rough_mean(y, 4, 0.05 * share), 0.45 * share)
    widest = float(root(spread)[0])
    figures = {
        "rmse": Estimate(root(error), 0, math.inf, widest),
        "r2": Estimate(1 - ratio(error, spread), -math.inf, 1, 1),
    }
    baselines = {"rmse": Estimate(root(spread), 0, math.inf, widest), "r2": Estimate(0 * count)}
    return summary(figures, baselines)
