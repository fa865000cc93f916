import dataclasses

import torch.nn.functional as F
from torch import Tensor

from ...tasks.supervised import Classify
from ...training.plain import Plain
from ...training.trainer import Method
from ..teaching import Distillation, with_teacher
from . import NastyConfig


class Nasty(Distillation[NastyConfig]):
    def loss(self, fetched: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        x, labels, targets = fetched
        logits, heat = self.task.call(x), self.teaching.temperature
        own, usual = ((z / heat).log_softmax(1) for z in (logits, targets))
        reward = heat**2 * F.kl_div(usual, own, reduction="batchmean", log_target=True)
        fit = F.cross_entropy(logits, labels)
        return fit - self.config.divergence_weight * reward


def _complete(config: NastyConfig, task: Classify) -> NastyConfig:
    teacher, temperature = config.teacher or config.model, config.temperature or 4.0
    return with_teacher(dataclasses.replace(config, teacher=teacher, temperature=temperature), task)


METHOD = Method(Plain, _complete, Nasty)
