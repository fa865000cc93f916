"""What a training method gives the loop, and what the loop gives it."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.augment import shift_and_flip
from ..models.classifier import PADDING, Classifier
from ..ops.noise import NoiseStream
from .config import TrainConfig


@dataclass
class Task:
    """A classifier and encoded examples for it."""

    classifier: Classifier
    x: Tensor
    y: Tensor
    bfloat16: bool = False

    def __len__(self) -> int:
        return len(self.y)

    def pieces(self, rows: np.ndarray, most: int) -> list[np.ndarray]:
        """Positions in `rows`, in even runs; texts of like length go together, to save padding."""
        order = np.arange(len(rows))
        if self.classifier.tokenise:
            order = (self.x[rows] != PADDING).sum(1).argsort(stable=True).numpy()
        return np.array_split(order, math.ceil(len(rows) / most)) if len(rows) else []

    def logits(self, rows: np.ndarray, augmentation: np.ndarray | None = None) -> Tensor:
        x = self.classifier.inputs(self.x[rows])
        if augmentation is not None:
            x = shift_and_flip(x, augmentation)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.bfloat16):
            return self.classifier.call(self.classifier.module, x).float()

    def loss(self, rows: np.ndarray, augmentation: np.ndarray | None = None) -> Tensor:
        logits = self.logits(rows, augmentation)
        return F.cross_entropy(logits, self.y[rows].to(logits.device))

    @torch.no_grad()
    def predictions(self, most: int) -> Tensor:
        self.classifier.module.eval()
        found = torch.empty_like(self.y)
        for rows in self.pieces(np.arange(len(self)), most):
            found[rows] = self.logits(rows).argmax(1).cpu()
        return found

    def accuracy(self, most: int) -> float:
        return (self.predictions(most) == self.y).double().mean().item()


class Method(ABC):
    """All randomness comes from children of one stream, named by purpose and step, so that a step
    can be replayed and does not depend on how its batch is cut."""

    def __init__(self, config: Any, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self.config, self.task, self.optimizer = config, task, optimizer
        self.steps = total_steps(config, len(task))
        self.stream = NoiseStream(config.seed)

    @classmethod
    @abstractmethod
    def complete(cls, config: Any, records: int, pretrained: bool) -> TrainConfig:
        """The config with its batch size, epochs, optimizer and learning rate filled in."""

    @abstractmethod
    def step(self, index: int) -> Tensor:
        """Updates the weights, and returns the batch's mean loss."""

    def start_training(self) -> None:
        self.task.classifier.module.train()

    def progress(self, steps: int) -> dict[str, float]:
        """Figures that may be shown after this many steps."""
        return {}

    @abstractmethod
    def metrics(self) -> dict[str, Any]: ...

    @abstractmethod
    def guarantee(self) -> str:
        """In plain words."""

    def close(self) -> None:  # noqa: B027
        """Leaves the module as an ordinary one."""

    def losses(self, index: int, rows: np.ndarray, views: int = 1) -> Iterator[tuple[Tensor, int]]:
        """Each micro-batch's mean loss and its number of examples."""
        words = (
            self.stream._child(f"augmentation {index}")._words(len(rows) * views).reshape(-1, views)
        )
        seed = int(self.stream._child(f"dropout {index}")._words(1)[0])
        with seeded(seed):
            for piece in self.task.pieces(rows, max(1, self.config.micro_batch_size // views)):
                augmentation = words[piece].ravel() if self.config.augment else None
                yield self.task.loss(rows[piece].repeat(views), augmentation), len(piece)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        yield


def steps_per_epoch(config: Any, records: int) -> int:
    return math.ceil(records / config.batch_size)


def total_steps(config: Any, records: int) -> int:
    return config.epochs * steps_per_epoch(config, records)
