"""A lower bound on ε from one training run (Steinke, Nasr and Jagielski, 2023).

Each canary is a record whose gradient is large on one spare weight of its own and zero elsewhere.
It goes through the trainer's own sampling, clipping and noise, and only final weights are read.
"""

import dataclasses
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import optimize, stats
from torch import Tensor, nn

from ...methods import DPSGDConfig
from ...methods.dpsgd.step import METHOD
from ...models.classifier import Classifier
from ...tasks.supervised import Classify
from ...training.config import chosen

RISK = 0.05
GUESSED = (1, 0.5, 0.2, 0.1, 0.05)  # shares of the canaries to guess about, the surest first
SLOPE = 100  # a canary's gradient over the clip norm, so that missing clipping shows too


def p_value(canaries: int, guesses: int, right: int, epsilon: float, delta: float) -> float:
    """A bound on the chance of this many right guesses against an (ε, δ)-private mechanism."""
    lucky = stats.binom(guesses, 1 / (1 + np.exp(-epsilon)))
    shortfalls = np.arange(1, right + 1)
    near_miss = (lucky.pmf(right - shortfalls).cumsum() / shortfalls).max(initial=0)
    return min(1.0, lucky.sf(right - 1) + 2 * canaries * delta * near_miss)


def lower_bound(canaries: int, guesses: int, right: int, delta: float, risk: float) -> float:
    def excess(epsilon: float) -> float:
        return p_value(canaries, guesses, right, epsilon, delta) - risk

    return 0.0 if excess(0) >= 0 else optimize.brentq(excess, 0, 30)


def best_bound(scores: np.ndarray, included: np.ndarray, delta: float) -> float:
    ordered, bounds = included[scores.argsort()], [0.0]
    for share in GUESSED:
        if each := int(share * len(scores) / 2):
            right = (~ordered[:each]).sum() + ordered[-each:].sum()
            bounds.append(lower_bound(len(scores), 2 * each, right, delta, RISK / len(GUESSED)))
    return max(bounds)


class _WithCanaries(nn.Module):
    def __init__(self, classifier: Classifier, count: int, slope: float) -> None:
        super().__init__()
        self.model, self._call, self._slope = classifier.module, classifier.call, slope
        self.marks = nn.Embedding(count + 1, 1, padding_idx=0)
        nn.init.zeros_(self.marks.weight)

    def forward(self, x: Tensor, canary: Tensor) -> Tensor:
        logits = self._call(self.model, x).float()
        # Class 0 stays hopeless, so the loss is linear in the mark and its gradient never fades.
        hopeless = F.pad(self._slope * (self.marks(canary) - 1e4), (0, logits.shape[1] - 1))
        return torch.where(canary[:, None] > 0, hopeless, logits)


def _planted(task: Classify, numbers: np.ndarray, count: int, slope: float) -> Classify:
    """Canaries take the place of the first records, which keeps the sampling rate and the noise."""
    canary = torch.zeros_like(task.y)
    canary[: len(numbers)] = torch.from_numpy(numbers + 1)
    inner = task.classifier
    module = _WithCanaries(inner, count, slope).to(inner.device)

    class Planted(Classify):
        def logits(self, rows: np.ndarray, words: np.ndarray | None = None) -> Tensor:
            with self.autocast():
                return module(self.inputs(rows, words), canary[rows].to(inner.device))

    classifier = dataclasses.replace(inner, module=module)
    return Planted(**{**vars(task), "classifier": classifier, "y": task.y.where(canary == 0, 0)})


def canary_audit(config: DPSGDConfig, task: Classify, count: int, seed: int) -> dict[str, Any]:
    """Trains `task`'s untrained model once more by the DP-SGD recipe in `config`."""
    count = min(count, len(task))
    included = np.random.default_rng(seed).random(count) < 0.5
    task = _planted(task, np.flatnonzero(included), count, SLOPE * chosen(config.max_grad_norm))
    batch_size = min(len(task), chosen(config.batch_size))
    METHOD.trainer(dataclasses.replace(config, noise_seed=seed, batch_size=batch_size), task).fit()
    module: Any = task.classifier.module
    scores = module.marks.weight[1:, 0].detach().cpu().numpy()
    return {
        "canaries": count,
        "epsilon_lower_bound": best_bound(scores, included, chosen(config.delta)),
        "epsilon_detectable": best_bound(included.astype(float), included, chosen(config.delta)),
    }
