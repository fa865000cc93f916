import dataclasses
import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import brentq
from scipy.special import entr
from torch import Tensor

from ...tasks.supervised import Classify
from ...training.plain import Plain, complete
from ...training.trainer import Method, Objective
from . import HampConfig


def smoothing_for(share: float, classes: int) -> float:
    """The label smoothing whose targets have this share of the uniform distribution's entropy."""

    def excess(smoothing: float) -> float:
        other = smoothing / classes
        entropy = entr(1 - smoothing + other) + (classes - 1) * entr(other)
        return entropy - share * math.log(classes)

    return brentq(excess, 0, 1)


class Hamp(Objective[HampConfig, Classify]):
    def __init__(
        self, config: HampConfig, task: Classify, optimizer: torch.optim.Optimizer
    ) -> None:
        super().__init__(config, task, optimizer)
        self._smoothing = smoothing_for(config.entropy, task.width())

    def loss(self, fetched: tuple[Tensor, Tensor]) -> Tensor:
        logits, labels = self.task.call(fetched[0]), fetched[1]
        entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()
        fit = F.cross_entropy(logits, labels, label_smoothing=self._smoothing)
        return fit - self.config.entropy_bonus * entropy


def ranks_alone(config: HampConfig, task: Classify) -> Tensor:
    """HAMP's test-time defence: each answer gets the logits of a random input, reordered so that
    the classes keep their true ranking."""
    draws, like = np.random.default_rng(config.seed), torch.as_tensor(task.x[np.zeros(1, int)])
    if like.is_floating_point():
        noise = torch.from_numpy(draws.standard_normal(task.x.shape, np.float32))
    else:  # pixels, or token ids that every vocabulary has
        noise = torch.from_numpy(draws.integers(256, size=task.x.shape, dtype=np.uint8))
    scores = dataclasses.replace(task, x=noise.to(like.dtype)).outputs().sort(1).values
    return scores.gather(1, task.outputs().argsort(1).argsort(1))


METHOD = Method(Plain, complete, Hamp, ranks_alone)
