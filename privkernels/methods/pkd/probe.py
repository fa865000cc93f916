"""What a network's blocks put out on the probe set, a batch at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ...models.blocks import evaluating, find_blocks, tap
from ...tasks.supervised import Classify

KEPT_BYTES = 2**28  # of a frozen network's outputs on the probe set


def probe_rows(labels: np.ndarray, per_class: int, order: np.ndarray) -> np.ndarray:
    """The first `per_class` rows of each class in `order`, a permutation of the rows."""
    kept = [np.flatnonzero(labels[order] == label)[:per_class] for label in np.unique(labels)]
    return order[np.sort(np.concatenate(kept))]


@dataclass
class Network:
    task: Classify
    blocks: list[str]
    masks: dict[str, Tensor] | None = None  # the informative features of each block
    frozen: bool = False
    _kept: dict[bytes, list[Tensor]] = field(default_factory=dict)

    @classmethod
    def of(cls, task: Classify, named: Sequence[str]) -> "Network":
        rows = np.zeros(2, np.int64)
        network = cls(
            task, list(named) or find_blocks(task.classifier.module, lambda: task.logits(rows))
        )
        network.read(rows)  # a wrong name fails here, before anything is written
        return network

    def tap(self, names: Sequence[str], x: Tensor, stop: bool) -> tuple[list[Tensor], Tensor]:
        module = self.task.classifier.module
        outputs, logits = tap(module, names, lambda: self.task.call(x), stop=stop)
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
        names = names or self.blocks
        if not (outputs := self._kept.get(rows.tobytes())):
            room = KEPT_BYTES - sum(x.nbytes for own in self._kept.values() for x in own)
            module, run = self.task.module, lambda: self.task.logits(rows)
            with evaluating(module):
                if not self.frozen or room <= 0:
                    return self.masked(names, tap(module, names, run, stop=True)[0])
                outputs = self._kept[rows.tobytes()] = tap(module, self.blocks, run, stop=True)[0]
        return self.masked(names, [outputs[self.blocks.index(name)] for name in names])


def in_batches(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Even batches, none under the four samples that CKA needs unless there are no more."""
    yield from np.array_split(rows, max(1, min(-(-len(rows) // size), len(rows) // 4)))
