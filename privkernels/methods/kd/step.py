import dataclasses

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...losses import dist_loss, dkd_loss, kd_loss, ofa_loss
from ...models.blocks import as_map, evaluating, find_blocks, tap
from ...tasks.supervised import Classify
from ...training.plain import Plain
from ...training.trainer import Method, seeded
from ..teaching import Distillation, with_larger_teacher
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


class KD(Distillation[KDConfig]):
    def __init__(self, config: KDConfig, task: Classify, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(config, task, optimizer)
        self._stages: list[str] = []
        self._branches = nn.ModuleList()
        if config.loss == "ofa":
            self._attach_branches()

    def _attach_branches(self) -> None:
        module, rows = self.task.classifier.module, np.zeros(2, np.int64)
        blocks = find_blocks(module, lambda: self.task.logits(rows))
        self._stages = [str(part[-1]) for part in np.array_split(blocks, min(STAGES, len(blocks)))]
        with evaluating(module), torch.no_grad(), seeded(self.config.seed):
            outputs, logits = tap(module, self._stages, lambda: self.task.logits(rows))
            self._branches.extend(Branch(as_map(out).shape[1], logits.shape[1]) for out in outputs)
        self.optimizer.add_param_group(
            {"params": self._branches.to(self.config.device).parameters()}
        )
        self.saved = {"branches": self._branches}

    def loss(self, rows: np.ndarray, words: np.ndarray | None) -> Tensor:
        config, module, heat = self.config, self.task.classifier.module, self.teaching.temperature
        outputs, logits = tap(module, self._stages, lambda: self.task.logits(rows, words))
        teacher, labels = self.targets(rows, words), self.task.labels(rows)
        if config.loss == "kd":
            term = kd_loss(logits, teacher, heat)
        elif config.loss == "dkd":
            term = dkd_loss(logits, teacher, labels, heat)
        elif config.loss == "dist":
            term = dist_loss(logits, teacher, heat)
        else:
            exits = [logits, *(f(out) for f, out in zip(self._branches, outputs, strict=True))]
            terms = [
                ofa_loss(z, teacher, labels, heat, exponent=config.ofa_exponent) for z in exits
            ]
            term = torch.stack(terms).sum()
        return F.cross_entropy(logits, labels) + term


def _complete(config: KDConfig, task: Classify) -> KDConfig:
    temperature = config.temperature or (4.0 if config.loss in ("kd", "dkd") else 1.0)
    return with_larger_teacher(dataclasses.replace(config, temperature=temperature), task)


METHOD = Method(Plain, _complete, KD)
