import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...training.method import Method, Task, steps_per_epoch
from . import PlainConfig


class Plain(Method):
    def __init__(self, config: PlainConfig, task: Task, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(config, task, optimizer)
        self._batches = functools.lru_cache(maxsize=1)(self._shuffled)

    @classmethod
    def complete(cls, config: PlainConfig, records: int, pretrained: bool) -> PlainConfig:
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
        order = self.stream._child(f"order {epoch}")._words(len(self.task)).argsort()
        return np.array_split(order, steps_per_epoch(self.config, len(self.task)))

    def step(self, index: int) -> Tensor:
        epoch, position = divmod(index, steps_per_epoch(self.config, len(self.task)))
        rows, parts = self._batches(epoch)[position], []
        self.optimizer.zero_grad()
        for loss, count in self.losses(index, rows):
            (share := loss * (count / len(rows))).backward()
            parts.append(share.detach())
        self.optimizer.step()
        return torch.stack(parts).sum()

    def metrics(self) -> dict[str, Any]:
        return {"private": False}

    def guarantee(self) -> str:
        return "None. This model was trained without privacy, and can reveal its training data."
