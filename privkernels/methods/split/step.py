import dataclasses
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.split import SplitModel
from ...training.splitting import Split
from ...training.task import Task
from .channels import CHANNELS, Channel


class Baseline(Split):
    @classmethod
    def complete(cls, config: Any, records: int, pretrained: bool) -> Any:
        if config.defence != "none" and config.strength is None:
            config = dataclasses.replace(config, strength=CHANNELS[config.defence][1])
        return super().complete(config, records, pretrained)

    @classmethod
    def deployed(cls, config: Any, task: Task) -> SplitModel:
        split = super().deployed(config, task)
        if config.defence != "none":
            split.head = nn.Sequential(split.head, Channel(config.defence, config.strength))
        return split

    def loss(self, rows: np.ndarray, augmentation: np.ndarray | None) -> Tensor:
        config, x = self.config, self.task.inputs(rows, augmentation)
        split: Any = self.splits[self.turn]
        with self.task.autocast():
            if config.defence == "none":
                return F.cross_entropy(split(x).float(), self.task.labels(rows))
            head, channel = split.head
            clean = head(x)
            z = split.encoder(channel(clean)).clone()
            if config.defence != "mid":
                z.register_hook(channel.on_gradient)
            loss = F.cross_entropy(split.classifier(z).float(), self.task.labels(rows))
        # KL(N(r, I) ‖ N(0, I)), for each value of r.
        return (
            loss + config.strength * clean.square().mean() / 2 if config.defence == "mid" else loss
        )
