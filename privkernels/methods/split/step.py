import dataclasses
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...tasks.supervised import Classify
from ...training.plain import Plain, complete
from ...training.trainer import Method
from ..splitting import Split, outputs
from . import SplitConfig
from .channels import CHANNELS


class Baseline(Split[SplitConfig]):
    def loss(self, fetched: tuple[Tensor, Tensor]) -> Tensor:
        config, (x, labels) = self.config, fetched
        split: Any = self.splits[self.turn]
        with self.task.autocast():
            if config.defence == "none":
                return F.cross_entropy(split(x).float(), labels)
            head, channel = split.head
            clean = head(x)
            z = split.encoder(channel(clean)).clone()
            if config.defence != "mid":
                z.register_hook(channel.on_gradient)
            loss = F.cross_entropy(split.classifier(z).float(), labels)
        # KL(N(r, I) ‖ N(0, I)), for each value of r.
        if config.defence == "mid":
            return loss + self.settings.model.strength * clean.square().mean() / 2
        return loss


def _complete(config: SplitConfig, task: Classify) -> SplitConfig:
    if config.defence != "none" and config.strength is None:
        config = dataclasses.replace(config, strength=CHANNELS[config.defence][1])
    return complete(config, task)


METHOD = Method(Plain, _complete, Baseline, outputs)
