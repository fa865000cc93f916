import dataclasses
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ...training.teaching import Taught


class Nasty(Taught):
    @classmethod
    def complete(cls, config: Any, records: int, pretrained: bool) -> Any:
        config = dataclasses.replace(
            config, teacher=config.teacher or config.model, temperature=config.temperature or 4.0
        )
        return super().complete(config, records, pretrained)

    def loss(self, rows: np.ndarray, augmentation: np.ndarray | None) -> Tensor:
        logits, heat = self.task.logits(rows, augmentation), self.config.temperature
        own, usual = ((z / heat).log_softmax(1) for z in (logits, self.targets(rows, augmentation)))
        reward = heat**2 * F.kl_div(usual, own, reduction="batchmean", log_target=True)
        fit = F.cross_entropy(logits, self.task.labels(rows))
        return fit - self.config.divergence_weight * reward
