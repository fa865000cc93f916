import dataclasses

from torch import Tensor
from torch.optim import Optimizer

from ...tasks.language import Language
from ...tasks.supervised import Classify
from ...tasks.task import Task
from ...training.plain import Plain, complete
from ...training.trainer import Method, Objective
from . import PlainConfig

LANGUAGE_BATCH = 8  # records, each of which has many tokens to learn from


class Smoothed(Objective[PlainConfig, Classify]):
    def loss(self, fetched: tuple[Tensor, Tensor]) -> Tensor:
        (x, labels), task = fetched, self.task
        return task.criterion(task.call(x), labels, self.config.label_smoothing).mean()


def _objective(config: PlainConfig, task: Task, optimizer: Optimizer) -> Objective:
    if isinstance(task, Classify):
        return Smoothed(config, task, optimizer)
    return Objective(config, task, optimizer)


def _complete(config: PlainConfig, task: Task) -> PlainConfig:
    if config.label_smoothing and not isinstance(task, Classify):
        raise ValueError("label_smoothing needs the task classify")
    if isinstance(task, Language) and not config.batch_size:
        config = dataclasses.replace(config, batch_size=min(len(task), LANGUAGE_BATCH))
    return complete(config, task)


METHOD = Method(Plain, _complete, _objective)
