import dataclasses

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...losses import dist_loss, dkd_loss, kd_loss, ofa_loss
from ...models.blocks import as_map, find_blocks, tap
from ...runtime.snapshot import unchanged
from ...tasks.supervised import Classify
from ...training.trainer import seeded
from ..private_student import PrivateStudent, either_way, made_up_outputs
from ..teaching import Distillation
from . import KDConfig

STAGES = 4


class Branch(nn.Module):
    """OFA-KD's way from a stage to logits: a separable convolution, pooling and a linear layer."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(width, width, 3, stride=2, padding=1, groups=width),
            nn.Conv2d(width, 2 * width, 1),
            nn.GroupNorm(1, 2 * width),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(2 * width, classes),
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(as_map(features).float())


def _branches(config: KDConfig, task: Classify) -> tuple[list[str], nn.ModuleList]:
    """The ends of the student's stages and a branch for each, if the loss has any."""
    if config.loss != "ofa":
        return [], nn.ModuleList()
    with unchanged(task.module):
        blocks = find_blocks(task.module, lambda: task.made_up_logits(2))
    stages = [str(part[-1]) for part in np.array_split(blocks, min(STAGES, len(blocks)))]
    with seeded(config.seed):
        widths = [as_map(output).shape[1] for output in made_up_outputs(task, stages)]
        classes = task.width()
        return stages, nn.ModuleList(Branch(width, classes) for width in widths)


def _row_losses(
    config: KDConfig, exits: list[Tensor], teacher: Tensor, labels: Tensor, heat: float
) -> Tensor:
    """`exits` are the student's logits, and then each branch's."""
    if config.loss == "kd":
        terms = [kd_loss(exits[0], teacher, heat, reduction="none")]
    elif config.loss == "dkd":
        terms = [dkd_loss(exits[0], teacher, labels, heat, reduction="none")]
    else:
        terms = [
            ofa_loss(z, teacher, labels, heat, exponent=config.ofa_exponent, reduction="none")
            for z in exits
        ]
    return sum(terms, F.cross_entropy(exits[0], labels, reduction="none"))


class KD(Distillation[KDConfig]):
    def __init__(self, config: KDConfig, task: Classify, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(config, task, optimizer)
        self._stages, self._branches = _branches(config, task)
        if self._stages:
            optimizer.add_param_group({"params": self._branches.to(config.device).parameters()})
            self.saved = {"branches": self._branches}

    def loss(self, fetched: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        config, module, heat = self.config, self.task.classifier.module, self.teaching.temperature
        x, labels, teacher = fetched
        outputs, logits = tap(module, self._stages, lambda: self.task.call(x))
        if config.loss == "dist":
            return F.cross_entropy(logits, labels) + dist_loss(logits, teacher, heat)
        exits = [logits, *(f(out) for f, out in zip(self._branches, outputs, strict=True))]
        return _row_losses(config, exits, teacher, labels, heat).mean()


class PrivateKD(PrivateStudent[KDConfig]):
    def __init__(self, config: KDConfig, task: Classify, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(config, task, optimizer)
        if config.loss == "ofa":
            self.attach(*_branches(config, task))

    def criterion(self, outputs: list[Tensor], targets: Tensor, labels: Tensor) -> Tensor:
        return _row_losses(self.config, outputs, targets, labels, self.teaching.temperature)


def _fill(config: KDConfig) -> KDConfig:
    temperature = config.temperature or (4.0 if config.loss in ("kd", "dkd") else 1.0)
    return dataclasses.replace(config, temperature=temperature)


METHOD = either_way(KD, PrivateKD, _fill)
