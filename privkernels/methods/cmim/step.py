import contextlib
import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.spill import check_fits
from ...tasks.supervised import Classify
from ...training.plain import Plain, complete
from ...training.settings import BatchSettings, resolve
from ...training.trainer import Method, Objective, seeded
from . import FITTED, CMIMConfig
from .loss import CMIMLoss


class CMIM(Objective[CMIMConfig, Classify]):
    def __init__(
        self, config: CMIMConfig, task: Classify, optimizer: torch.optim.Optimizer
    ) -> None:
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
        self._loss.to(config.device).eval()  # the centroids move once, for the whole batch
        self.saved = {"loss": self._loss}
        self._seen = self._loss.seen.cpu()  # the host's copy, read again only for a new class
        self._by_class = task.y.argsort(stable=True).numpy()
        self._sizes = task.y.bincount().numpy()

    @contextlib.contextmanager
    def stepping(self, index: int, rows: np.ndarray) -> Iterator[None]:
        if self._balanced:
            self._place(self._draw(rows, index), index)
        elif not self._seen[labels := self.task.y[rows]].all():
            self._seen = self._loss.seen.cpu()
            if (new := ~self._seen[labels].numpy()).any():
                self._place(rows[new], index)
        self._answers: list[tuple[Tensor, Tensor]] = []
        self._rows = len(rows)
        yield
        if self._answers:
            self._move_centroids()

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
        seeds = self.stream._child(f"centroid views {index}")._words(len(rows))
        logits, labels = [self._loss.log_centroids[:0, 0]], [task.labels(rows[:0])]
        with seeded(int(seeds[0])):
            for p in filter(len, task.pieces(rows, task.micro_batch_size, self.ranks)):
                logits.append(task.logits(rows[p], seeds[p] if config.augment else None))
                labels.append(task.labels(rows[p]))
        # The ranks exchange logits, which are far smaller than the centroids.
        self._loss.update(*self.ranks.stacked([torch.cat(logits), torch.cat(labels)]))  # type: ignore[arg-type]

    def phase(self) -> Hashable:
        """A step with several micro-batches collects their logits in Python, which forbids a
        graph."""
        return () if self._balanced or self._is_whole() else None

    def _is_whole(self) -> bool:
        return self.ranks.size == 1 and len(self.positions) == self._rows

    def loss(self, fetched: tuple[Tensor, Tensor]) -> Tensor:
        logits, labels = self.together(self.task.call(fetched[0]), fetched[1])
        loss = self._loss(logits, labels)
        if not self._balanced and self.config.centroid_momentum < 1:
            self._answers.append((logits.detach(), labels))
            if self._is_whole():
                self._move_centroids()
        return loss

    def _move_centroids(self) -> None:
        logits, labels = map(torch.cat, zip(*self._answers, strict=True))
        self._loss.update(logits, labels, self.config.centroid_momentum)
        self._answers = []

    def metrics(self, test: Classify) -> dict[str, Any]:
        fit = self.task.accuracy()
        if fit < FITTED:
            self.say(
                f"The teacher is right on {fit:.1%} of its training set. The defence works only "
                "on examples that the teacher fits: raise --epochs, or use a larger model."
            )
        return {"train_accuracy": fit}


def _complete(config: CMIMConfig, task: Classify) -> CMIMConfig:
    usual = complete(config, task)
    enough_to_fit = 6 if task.pretrained else 30
    epochs = config.epochs or max(resolve(BatchSettings, usual).epochs, enough_to_fit)
    return dataclasses.replace(usual, epochs=epochs)


METHOD = Method(Plain, _complete, CMIM)
