"""A model together with examples for it."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._ranks import ALONE, Ranks
from .._transfer import sent
from ..data import spill
from ..data.augment import shift_and_flip
from ..data.examples import Label
from ..models.classifier import PADDING, Classifier, Shape


@dataclass(kw_only=True)
class BaseTask(ABC):
    """What the loop needs."""

    bfloat16: bool = False
    ranks: Ranks = ALONE  # those that train on it together

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def module(self) -> nn.Module: ...

    def published(self) -> nn.Module:
        return self.module

    def freeze_statistics(self) -> None:  # noqa: B027
        """Keeps the layers with running statistics from taking in private data."""

    def _order(self, rows: np.ndarray, most: int) -> np.ndarray:
        return np.arange(len(rows))

    def pieces(self, rows: np.ndarray, most: int, ranks: Ranks = ALONE) -> list[np.ndarray]:
        """This rank's positions in `rows`, in even runs. Only with several ranks are any empty."""
        return ranks.cut(self._order(rows, most), most) if len(rows) else []

    def autocast(self) -> torch.autocast:
        device = next(self.module.parameters()).device
        return torch.autocast(device.type, torch.bfloat16, enabled=self.bfloat16)


@dataclass
class Task(BaseTask):
    """Classification."""

    classifier: Classifier
    x: Tensor
    y: Tensor
    classes: list[Label]
    fresh: Callable[[int], Classifier]  # seed -> an untrained model of the same kind
    texts: Any = None  # kept, since another model may cut them into other tokens
    teacher: Classifier | None = None  # one that was given in Python

    def __len__(self) -> int:
        return len(self.y)

    @property
    def module(self) -> nn.Module:
        return self.classifier.module

    def published(self) -> nn.Module:
        return self.classifier.plain(self.module)

    def freeze_statistics(self) -> None:
        self.classifier.freeze_statistics()

    def __getitem__(self, rows: np.ndarray) -> "Task":
        texts = None if self.texts is None else self.texts[rows]
        x = torch.from_numpy(spill.take(self.x.numpy(), np.asarray(rows)))
        return dataclasses.replace(self, x=x, y=self.y[rows], texts=texts)

    def with_model(self, classifier: Classifier) -> "Task":
        x = self.x
        if self.texts is not None and classifier.tokenise is not self.classifier.tokenise:
            x = classifier.encode(self.texts)
        return dataclasses.replace(self, classifier=classifier, x=x)

    @property
    def shape(self) -> Shape:
        return tuple(self.x.shape[1:]) if self.texts is None else ()

    def _order(self, rows: np.ndarray, most: int) -> np.ndarray:
        """Texts of like length go together, to save padding."""
        if not self.classifier.tokenise or len(rows) <= most:
            return np.arange(len(rows))
        lengths = [(self.x[part] != PADDING).sum(1) for part in ALONE.cut(rows, 2**16)]
        return torch.cat(lengths).argsort(stable=True).numpy()

    def inputs(self, rows: np.ndarray, augmentation: np.ndarray | None = None) -> Tensor:
        x = self.classifier.inputs(self.x[rows])
        return x if augmentation is None else shift_and_flip(x, augmentation)

    def labels(self, rows: np.ndarray) -> Tensor:
        return sent(self.y[rows], self.classifier.device)

    def logits(self, rows: np.ndarray, augmentation: np.ndarray | None = None) -> Tensor:
        x = self.inputs(rows, augmentation)
        with self.autocast():
            return self.classifier.call(self.classifier.module, x).float()

    def loss(self, rows: np.ndarray, augmentation: np.ndarray | None = None) -> Tensor:
        return F.cross_entropy(self.logits(rows, augmentation), self.labels(rows))

    @torch.no_grad()
    def outputs(self, most: int) -> Tensor:
        """Every example's logits, on the CPU. Leaves the module in eval mode."""
        self.classifier.module.eval()
        found = torch.empty(0)
        # Filled in place: small results between large inputs would keep the heap from shrinking.
        for rows in self.pieces(np.arange(len(self)), most):
            logits = self.logits(rows).cpu()
            found = found if len(found) else logits.new_empty(len(self), *logits.shape[1:])
            found[rows] = logits
        return found

    def width(self) -> int:
        """The number of logits, which a user's model may make more than the classes."""
        return self[np.zeros(2, np.int64)].outputs(2).shape[1]

    def score(self, logits: Tensor) -> float:
        """The accuracy of these logits, one row for each example."""
        return (logits.argmax(1) == self.y).double().mean().item()

    def accuracy(self, most: int) -> float:
        return self.score(self.outputs(most))
