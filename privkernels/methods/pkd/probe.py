"""What a network's blocks put out on the probe set, a batch at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...models.blocks import evaluating, find_blocks, tap
from ...tasks.supervised import Classify


def probe_rows(labels: np.ndarray, per_class: int, words: np.ndarray) -> np.ndarray:
    """Up to `per_class` rows of each class, in random order."""
    order = words.argsort()
    kept = [np.flatnonzero(labels[order] == label)[:per_class] for label in np.unique(labels)]
    return order[np.sort(np.concatenate(kept))]


@dataclass
class Network:
    task: Classify
    blocks: list[str]
    masks: dict[str, Tensor] | None = None  # the informative features of each block

    @classmethod
    def of(cls, task: Classify, named: Sequence[str]) -> "Network":
        rows = np.zeros(2, np.int64)
        network = cls(
            task, list(named) or find_blocks(task.classifier.module, lambda: task.logits(rows))
        )
        network.read(rows)  # a wrong name fails here, before anything is written
        return network

    def tap(
        self, names: Sequence[str], rows: np.ndarray, words: np.ndarray | None, stop: bool
    ) -> tuple[list[Tensor], Tensor]:
        module = self.task.classifier.module
        outputs, logits = tap(module, names, lambda: self.task.logits(rows, words), stop=stop)
        return self.masked(names, outputs), logits

    def masked(self, names: Sequence[str], outputs: list[Tensor]) -> list[Tensor]:
        if self.task.texts is not None:  # texts differ in length, so only means are comparable
            outputs = [output.mean(1) if output.ndim == 3 else output for output in outputs]
        if self.masks is None:
            return outputs
        pairs = zip(names, outputs, strict=True)
        return [output * self.masks[name].view(output.shape[1:]) for name, output in pairs]

    @torch.no_grad()
    def read(self, rows: np.ndarray, names: Sequence[str] | None = None) -> list[Tensor]:
        with evaluating(self.task.classifier.module):
            return self.tap(names or self.blocks, rows, None, stop=True)[0]


def in_batches(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Even batches, none under the four samples that CKA needs unless there are no more."""
    yield from np.array_split(rows, max(1, min(-(-len(rows) // size), len(rows) // 4)))
