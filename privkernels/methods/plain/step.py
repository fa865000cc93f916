import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ...training.shuffled import Shuffled


class Plain(Shuffled):
    def loss(self, rows: np.ndarray, augmentation: np.ndarray | None) -> Tensor:
        logits, smoothing = self.task.logits(rows, augmentation), self.config.label_smoothing
        return F.cross_entropy(logits, self.task.labels(rows), label_smoothing=smoothing)
