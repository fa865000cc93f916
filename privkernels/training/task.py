"""A classifier together with encoded examples for it."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.augment import shift_and_flip
from ..data.examples import Label
from ..models.classifier import PADDING, Classifier, Shape


@dataclass
class Task:
    classifier: Classifier
    x: Tensor
    y: Tensor
    classes: list[Label]
    fresh: Callable[[int], Classifier]  # seed -> an untrained model of the same kind
    texts: np.ndarray | None = None  # kept, since another model may cut them into other tokens
    bfloat16: bool = False
    teacher: Classifier | None = None  # one that was given in Python

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: np.ndarray) -> "Task":
        texts = None if self.texts is None else self.texts[rows]
        return dataclasses.replace(self, x=self.x[rows], y=self.y[rows], texts=texts)

    def with_model(self, classifier: Classifier) -> "Task":
        x = self.x
        if self.texts is not None and classifier.tokenise is not self.classifier.tokenise:
            x = classifier.encode(self.texts)
        return dataclasses.replace(self, classifier=classifier, x=x)

    @property
    def shape(self) -> Shape:
        return tuple(self.x.shape[1:]) if self.texts is None else ()

    def pieces(self, rows: np.ndarray, most: int) -> list[np.ndarray]:
        """Positions in `rows`, in even runs; texts of like length go together, to save padding."""
        order = np.arange(len(rows))
        if self.classifier.tokenise and len(rows) > most:
            order = (self.x[rows] != PADDING).sum(1).argsort(stable=True).numpy()
        return np.array_split(order, math.ceil(len(rows) / most)) if len(rows) else []

    def inputs(self, rows: np.ndarray, augmentation: np.ndarray | None = None) -> Tensor:
        x = self.classifier.inputs(self.x[rows])
        return x if augmentation is None else shift_and_flip(x, augmentation)

    def labels(self, rows: np.ndarray) -> Tensor:
        return self.y[rows].to(self.classifier.device)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.classifier.device.type, torch.bfloat16, enabled=self.bfloat16)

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
        pieces = self.pieces(np.arange(len(self)), most)
        found = torch.cat([self.logits(rows).cpu() for rows in pieces])
        return found[np.concatenate(pieces).argsort()]

    def width(self) -> int:
        """The number of logits, which a user's model may make more than the classes."""
        return self[np.zeros(2, np.int64)].outputs(2).shape[1]

    def score(self, logits: Tensor) -> float:
        """The accuracy of these logits, one row for each example."""
        return (logits.argmax(1) == self.y).double().mean().item()

    def accuracy(self, most: int) -> float:
        return self.score(self.outputs(most))
