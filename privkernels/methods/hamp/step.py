import dataclasses
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import brentq
from scipy.special import entr
from torch import Tensor

from ...training.shuffled import Shuffled
from ...training.task import Task


def smoothing_for(share: float, classes: int) -> float:
    """The label smoothing whose targets have this share of the uniform distribution's entropy."""

    def excess(smoothing: float) -> float:
        other = smoothing / classes
        entropy = entr(1 - smoothing + other) + (classes - 1) * entr(other)
        return entropy - share * math.log(classes)

    return brentq(excess, 0, 1)


class Hamp(Shuffled):
    def __init__(self, config: Any, task: Task, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(config, task, optimizer)
        self._smoothing = smoothing_for(config.entropy, task.width())

    def loss(self, rows: np.ndarray, augmentation: np.ndarray | None) -> Tensor:
        logits = self.task.logits(rows, augmentation)
        entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()
        fit = F.cross_entropy(logits, self.task.labels(rows), label_smoothing=self._smoothing)
        return fit - self.config.entropy_bonus * entropy

    @classmethod
    def answers(cls, config: Any, task: Task) -> Tensor:
        """The scores of random inputs, put in the order of the real ones."""
        draws = np.random.default_rng(config.seed)
        if task.x.is_floating_point():
            noise = torch.from_numpy(draws.standard_normal(task.x.shape, np.float32))
        else:  # pixels, or token ids that every vocabulary has
            noise = torch.from_numpy(draws.integers(256, size=task.x.shape, dtype=np.uint8))
        decoy = dataclasses.replace(task, x=noise.to(task.x.dtype))
        scores = super().answers(config, decoy).sort(1).values
        return scores.gather(1, super().answers(config, task).argsort(1).argsort(1))
