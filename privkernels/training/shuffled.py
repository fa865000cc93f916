"""Ordinary minibatch descent, which every method without secret sampling builds on."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ops import power_cmi
from .method import Job, Method, steps_per_epoch
from .task import Task


class Shuffled(Method):
    """Visits every record once an epoch. Subclasses change `loss`."""

    piece: np.ndarray  # while `loss` runs, its examples' positions in the batch

    def __init__(self, config: Any, task: Task, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(config, task, optimizer)
        self._rows = self.members(config, len(task))
        self._batches = functools.lru_cache(maxsize=1)(self._shuffled)

    @classmethod
    def complete(cls, config: Any, records: int, pretrained: bool) -> Any:
        optimizer = config.optimizer or "adamw"
        fine_tuning = 5e-4 if config.lora_rank else 5e-5
        from_scratch = 3e-3 if config.model in ("mlp", "cnn", "words") else 1e-3
        return dataclasses.replace(
            config,
            epochs=config.epochs or (3 if pretrained else 10 if records > 10_000 else 30),
            batch_size=config.batch_size
            or min(records, 128 if records > 10_000 and not pretrained else 32),
            optimizer=optimizer,
            lr=config.lr
            or (fine_tuning if pretrained else from_scratch) * (20 if optimizer == "sgd" else 1),
        )

    def _shuffled(self, epoch: int) -> list[np.ndarray]:
        order = self.stream._child(f"order {epoch}")._words(len(self._rows)).argsort()
        count = steps_per_epoch(self.config, len(self.task))
        return np.array_split(np.resize(self._rows[order], max(len(order), count)), count)

    def batch(self, index: int) -> np.ndarray:
        epoch, position = divmod(index, steps_per_epoch(self.config, len(self.task)))
        return self._batches(epoch)[position]

    def pieces(self, rows: np.ndarray, most: int) -> list[np.ndarray]:
        """A rank with nothing to do repeats the first example, which `step` gives no weight, so
        that a loss may communicate."""
        self._share = super().pieces(rows, most)
        return [piece if len(piece) else np.zeros(1, np.int64) for piece in self._share]

    def job_losses(self, jobs: Iterable[Job]) -> Iterator[Tensor]:
        for piece, job in zip(self._share, jobs, strict=True):
            self.piece = piece
            yield self.loss(*job)

    def counts(self) -> np.ndarray:
        """Each rank's examples in the micro-batch in hand."""
        return self.ranks.table(len(self.piece))[:, 0].astype(int)

    def together(self, *tensors: Tensor) -> list[Tensor]:
        """All ranks' rows of the micro-batch in hand, for a loss that compares examples. This
        rank's rows get the gradient that one process would give them."""
        if self.ranks.size == 1:
            return list(tensors)
        counts, own = self.counts(), [t[: len(self.piece)] for t in tensors]
        scale = counts.sum() / max(1, len(self.piece))  # `step` weights by this rank's rows alone
        joined = []
        for whole, rows in zip(self.ranks.stacked(own), own, strict=True):
            parts = list(whole.split(counts.tolist()))
            if rows.requires_grad:
                parts[self.ranks.rank] = rows.detach() + (rows - rows.detach()) * scale
            joined.append(torch.cat(parts))
        return joined

    def keep_in_step(self, helper: torch.optim.Optimizer) -> None:
        """For an optimizer that steps inside `loss`: it takes the mean gradient of all ranks."""
        if self.ranks.size > 1:
            helper.register_step_pre_hook(
                lambda *_: self.ranks.sum_gradients(helper, len(self.piece) / self.counts().sum())
            )

    def step(self, index: int) -> Tensor:
        rows, parts = self.batch(index), []
        self.optimizer.zero_grad()
        for number, (loss, _) in enumerate(self.losses(index, rows)):
            (share := loss * (len(self._share[number]) / len(rows))).backward()
            parts.append(share.detach())
        self.ranks.sum_gradients(self.optimizer)
        self.optimizer.step()
        return torch.stack(parts).sum() * len(rows) / sum(map(len, self._share))

    def metrics(self, test: Task) -> dict[str, Any]:
        cmi = power_cmi(test.outputs(self.config.micro_batch_size), test.y, [1.0])
        return {"private": False, "cmi": cmi.item()}
