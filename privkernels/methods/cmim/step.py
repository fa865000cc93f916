from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.examples import check_fits
from ...training.method import seeded
from ...training.shuffled import Shuffled
from ...training.task import Task
from .loss import CMIMLoss


class CMIM(Shuffled):
    def __init__(self, config: Any, task: Task, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(config, task, optimizer)
        classes, self._balanced = task.width(), config.centroids == "balanced"
        check_fits(4 * classes**2 * config.powers, f"a table of {classes} classes' centroids")
        self._loss = CMIMLoss(
            classes,
            weight=config.cmi_weight,
            beta=config.beta,
            powers=config.powers,
            omega=config.omega,
            momentum=1.0 if self._balanced else config.centroid_momentum,
        ).to(config.device)
        self.companions = {"loss": self._loss}
        self._by_class = task.y.argsort(stable=True).numpy()
        self._sizes = task.y.bincount().numpy()

    def step(self, index: int) -> Tensor:
        if self._balanced:
            self._redraw(index)
        return super().step(index)

    @torch.no_grad()
    def _redraw(self, index: int) -> None:
        """Sets the centroids that this step will use from a few examples of each class."""
        config = self.config
        classes = self.task.y[self.batch(index)].unique().numpy().repeat(config.draws_per_class)
        words = self.stream._child(f"centroids {index}")._words(2 * len(classes)).reshape(2, -1)
        starts = (self._sizes.cumsum() - self._sizes)[classes]
        rows = self._by_class[
            starts + (words[0] >> np.uint64(1)).astype(int) % self._sizes[classes]
        ]
        pieces = self.task.pieces(rows, config.micro_batch_size)
        with seeded(int(words[1, 0])):
            logits = [
                self.task.logits(rows[piece], words[1, piece] if config.augment else None)
                for piece in pieces
            ]
        self._loss.update(torch.cat(logits), self.task.labels(rows[np.concatenate(pieces)]))

    def loss(self, rows: np.ndarray, augmentation: np.ndarray | None) -> Tensor:
        return self._loss(self.task.logits(rows, augmentation), self.task.labels(rows))
