from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.spill import check_fits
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
        )
        self._loss.to(config.device).eval()  # `step` moves the centroids, once for the whole batch
        self.companions = {"loss": self._loss}
        self._by_class = task.y.argsort(stable=True).numpy()
        self._sizes = task.y.bincount().numpy()

    def step(self, index: int) -> Tensor:
        rows = self.batch(index)
        if self._balanced:
            self._place(self._draw(rows, index), index)
        elif (new := ~self._loss.seen.cpu()[self.task.y[rows]].numpy()).any():
            self._place(rows[new], index)
        self._answers: list[tuple[Tensor, Tensor]] = []
        loss = super().step(index)
        if not self._balanced and self.config.centroid_momentum < 1:
            own = [pair for pair, part in zip(self._answers, self._share, strict=True) if len(part)]
            self._move(own, self.config.centroid_momentum)
        return loss

    def _draw(self, rows: np.ndarray, index: int) -> np.ndarray:
        """A few examples of each class that is among `rows`."""
        classes = self.task.y[rows].unique().numpy().repeat(self.config.draws_per_class)
        words = self.stream._child(f"centroids {index}")._words(len(classes))
        starts = (self._sizes.cumsum() - self._sizes)[classes]
        return self._by_class[starts + (words >> np.uint64(1)).astype(int) % self._sizes[classes]]

    @torch.no_grad()
    def _place(self, rows: np.ndarray, index: int) -> None:
        """Puts these examples' classes' centroids at their means."""
        task, config = self.task, self.config
        words = self.stream._child(f"centroid views {index}")._words(len(rows))
        with seeded(int(words[0])):
            answers = [
                (task.logits(rows[p], words[p] if config.augment else None), task.labels(rows[p]))
                for p in task.pieces(rows, config.micro_batch_size, self.ranks)
                if len(p)
            ]
        self._move(answers, 0.0)

    def _move(self, answers: list[tuple[Tensor, Tensor]], momentum: float) -> None:
        """From all ranks' logits and labels, which are far smaller than the centroids."""
        if self.ranks.size > 1:
            gathered = self.ranks.gather([(z.cpu(), y.cpu()) for z, y in answers])
            answers = [pair for own in gathered for pair in own]
        logits, labels = (
            torch.cat(part).to(self.config.device) for part in zip(*answers, strict=True)
        )
        self._loss.update(logits, labels, momentum)

    def loss(self, rows: np.ndarray, augmentation: np.ndarray | None) -> Tensor:
        logits, labels = self.task.logits(rows, augmentation), self.task.labels(rows)
        self._answers.append((logits.detach(), labels))
        return self._loss(logits, labels)
