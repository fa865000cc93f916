import numpy as np
from torch import Tensor

from ...tasks.supervised import Classify, Supervised
from ...training.plain import Plain, complete
from ...training.trainer import Method, Objective
from . import PlainConfig


class Smoothed(Objective[PlainConfig, Supervised]):
    def loss(self, rows: np.ndarray, words: np.ndarray | None) -> Tensor:
        task, smoothing = self.task, self.config.label_smoothing
        if isinstance(task, Classify):
            return task.criterion(task.logits(rows, words), task.labels(rows), smoothing)
        return task.criterion(task.logits(rows, words), task.labels(rows))


def _complete(config: PlainConfig, task: Supervised) -> PlainConfig:
    if config.label_smoothing and not isinstance(task, Classify):
        raise ValueError("label_smoothing needs the task classify")
    return complete(config, task)


METHOD = Method(Plain, _complete, Smoothed)
