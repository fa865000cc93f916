"""Six membership scores. Each is higher for a record that looks more like a member."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from . import roc

# A record's variance over a few shadow models is pulled towards the pooled one, as if the pooled
# one came from this many models.
PRIOR_MODELS = 16
RECORDS_PER_TERM = 15  # of a regression


def confidence(logits: Tensor, labels: Tensor) -> np.ndarray:
    """ln(p / (1 - p)) of the true class, which keeps its precision where the loss rounds to 0."""
    logits, labels = logits.double(), labels[:, None]
    odds = logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).logsumexp(1)
    if odds.isnan().any():
        raise ValueError("a model's outputs hold NaN, so it cannot be audited")
    return odds.clamp(-1e6, 1e6).cpu().numpy()


@dataclass
class Evidence:
    target: np.ndarray  # confidence, [records]
    labels: np.ndarray
    shadows: np.ndarray  # confidence, [models, records]
    inside: np.ndarray  # whether each shadow model trained on each record
    fold: np.ndarray  # a coin for each record
    population: np.ndarray  # known non-members; a record meets only those of the other fold

    def rank_in_population(self, scores: np.ndarray) -> np.ndarray:
        ranks = np.empty(len(scores))
        for side in (self.fold, ~self.fold):
            ranks[side] = _rank(scores[side], scores[self.population & ~side])
        return ranks


def _rank(scores: np.ndarray, among: np.ndarray) -> np.ndarray:
    among = np.sort(among)
    below = np.searchsorted(among, scores, "left") + np.searchsorted(among, scores, "right")
    return (below + 1) / (2 * len(among) + 2)


def _gaussians(values: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each record's mean and deviation over its chosen models."""
    counts = chosen.sum(0)
    # A record that no model was chosen for is assumed to shift as the others do.
    shifted = values.mean(0) + values[chosen].mean() - values.mean()
    means = np.where(counts, (values * chosen).sum(0) / counts.clip(1), shifted)
    squares, freedom = ((values - means) ** 2 * chosen).sum(0), (counts - 1).clip(0)
    pooled = squares.sum() / max(1, freedom.sum())
    return means, np.sqrt((squares + PRIOR_MODELS * pooled) / (freedom + PRIOR_MODELS)) + 1e-9


def loss(evidence: Evidence) -> np.ndarray:
    return evidence.target


def population(evidence: Evidence) -> np.ndarray:
    return evidence.rank_in_population(evidence.target)


def shadow(evidence: Evidence) -> np.ndarray:
    scores = np.empty(len(evidence.target))
    for label in np.unique(evidence.labels):
        rows = evidence.labels == label
        unseen = evidence.shadows[:, rows][~evidence.inside[:, rows]]
        scores[rows] = _rank(evidence.target[rows], unseen)
    return scores


def reference(evidence: Evidence) -> np.ndarray:
    means, deviations = _gaussians(evidence.shadows, ~evidence.inside)
    return (evidence.target - means) / deviations


def lira(evidence: Evidence) -> np.ndarray:
    """The likelihood ratio of two Gaussians, one for members and one for strangers.

    As published, their means are the shadow models' own. But those train on less data than the
    target, and a few of them give noisy means. So each Gaussian's mean is a regression on both,
    fitted to the target's confidence on the other fold.
    """
    means = (_gaussians(evidence.shadows, own)[0] for own in (~evidence.inside, evidence.inside))
    a, b = ((mean - mean.mean()) / (mean.std() + 1e-12) for mean in means)
    terms, target = np.stack([np.ones_like(a), a, b, a * a, a * b, b * b], 1), evidence.target

    def log_density(known: np.ndarray) -> np.ndarray:
        known = known if known.sum() > 2 else np.ones_like(known)
        used = terms[:, : max(2, known.sum() // RECORDS_PER_TERM)]
        fitted = used @ np.linalg.lstsq(used[known], target[known], rcond=None)[0]
        return stats.norm.logpdf(target, fitted, (target - fitted)[known].std() + 1e-9)

    scores, strangers = np.empty(len(target)), evidence.population
    for side in (evidence.fold, ~evidence.fold):
        scores[side] = (log_density(~side & ~strangers) - log_density(~side & strangers))[side]
    return scores


def _likelihood_ratio(
    target: np.ndarray, shadows: np.ndarray, inside: np.ndarray, slope: float
) -> np.ndarray:
    unseen = _gaussians(special.expit(shadows), ~inside)[0].clip(1e-300, 1)
    return special.log_expit(target) - np.log(((1 + slope) * unseen + (1 - slope)) / 2)


def rmia(evidence: Evidence) -> np.ndarray:
    """Offline. Its slope is the best one for attacking the first shadow model with the others."""
    shadows, inside = evidence.shadows, evidence.inside

    def strength(slope: float) -> float:
        return roc.auc(_likelihood_ratio(shadows[0], shadows[2:], inside[2:], slope), inside[0])[0]

    slope = max(np.linspace(0, 1, 11).tolist(), key=strength)
    return evidence.rank_in_population(_likelihood_ratio(evidence.target, shadows, inside, slope))


Attack = Callable[[Evidence], np.ndarray]
WITHOUT_SHADOWS: dict[str, Attack] = {"loss": loss, "population": population}
ALL = WITHOUT_SHADOWS | {"shadow": shadow, "reference": reference, "lira": lira, "rmia": rmia}
