"""The plain rule: ordinary minibatch descent, which visits every record once an epoch."""

import dataclasses
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..data.statistics import EXACT
from ..ops import power_cmi
from ..ops._gpu.capture import GraphRecorder
from ..tasks.supervised import Classify
from ..tasks.task import Batch, Task
from .config import TrainConfig
from .graphs import LossGraphs, backward_eagerly
from .trainer import C, Method, Objective, Rule, T, seeded

Config = TypeVar("Config", bound=TrainConfig)


class Plain(Rule[C, T]):
    def __init__(self, config: C, task: T, optimizer: Optimizer) -> None:
        super().__init__(config, task, optimizer)
        self._epoch, self._batches = -1, list[np.ndarray]()
        self._graphs: LossGraphs | None = None
        self._may_capture = GraphRecorder.takes(torch.device(self.settings.model.device))

    def start(self) -> None:
        self.task.whiten(EXACT)

    def _shuffled(self, index: int, members: np.ndarray | None) -> np.ndarray:
        count = self.settings.batches.steps_per_epoch(len(self.task))
        if self._epoch != index // count:
            self._epoch = index // count
            rows = np.arange(len(self.task)) if members is None else members
            order = self.stream._child(f"order {self._epoch}")._words(len(rows)).argsort()
            self._batches = np.array_split(np.resize(rows[order], max(len(order), count)), count)
        return self._batches[index % count]

    def step(self, index: int, objective: Objective[C, T]) -> Tensor:
        if (rows := objective.rows(index)) is None:
            rows = self._shuffled(index, objective.members())
        share = self.pieces(index, rows, self.task.micro_batch_size)
        # A rank with nothing to do repeats the first example, so that a loss may communicate.
        pieces = [piece if len(piece) else np.zeros(1, np.int64) for piece in share]
        with objective.stepping(index, rows):
            self.optimizer.zero_grad()
            with self.batches(index, rows, pieces) as batches:
                own = [b._replace(positions=p) for b, p in zip(batches, share, strict=True)]
                parts = self._backward(objective, own, [len(piece) / len(rows) for piece in share])
            self.ranks.sum_gradients(self.optimizer)
            self.optimizer.step()
        return torch.stack(parts).sum() * len(rows) / sum(map(len, share))

    def _backward(
        self, objective: Objective[C, T], batches: list[Batch], shares: list[float]
    ) -> list[Tensor]:
        """Adds up the micro-batches' gradients, and returns their parts of the loss."""
        graphs, parts = self._graphs_for(objective), []
        for fetched, share in zip(objective.fetched(batches), shares, strict=True):
            if graphs:
                parts.append(graphs.backward(fetched, objective.phase(), share))
            else:
                parts.append(backward_eagerly(objective.loss(fetched), share))
        return parts

    def _graphs_for(self, objective: Objective[C, T]) -> LossGraphs | None:
        if not self._may_capture:
            return None
        obstacle: str | None = "its micro-batches keep changing their shapes"
        if self.ranks.size > 1:
            obstacle = "a loss may communicate between the ranks"
        elif self.task.has_fixed_shapes:
            module = self.task.module
            self._graphs = self._graphs or LossGraphs(module, self.optimizer, objective.loss)
            obstacle = self._graphs.obstacle
        if obstacle:
            self.say(f"The step runs eagerly, and not as a CUDA graph: {obstacle}.")
            self._graphs, self._may_capture = None, False
        return self._graphs

    def close(self) -> None:
        self._graphs = None

    def metrics(self, test: T) -> dict[str, Any]:
        if not isinstance(test, Classify):
            return {"private": False}
        with seeded(self.config.seed):  # a link is noisy
            return {"private": False, "cmi": power_cmi(test.outputs(), test.y, [1.0]).item()}

    def guarantee(self) -> str:
        return "None. This model was trained without privacy, and can reveal its training data."


def complete(config: Config, task: Task) -> Config:
    records, optimizer = len(task), config.optimizer or "adamw"
    pretrained = task.pretrained and not task.probe
    fine_tuning = 5e-4 if config.lora_rank else 5e-5
    small = task.probe or config.model in ("mlp", "cnn", "convnet", "words", "table", "linear")
    from_scratch = 3e-3 if small else 1e-3
    return dataclasses.replace(
        config,
        epochs=config.epochs or (3 if pretrained else 10 if records > 10_000 else 30),
        batch_size=config.batch_size
        or min(records, 128 if records > 10_000 and not pretrained else 32),
        optimizer=optimizer,
        lr=config.lr
        or (fine_tuning if pretrained else from_scratch) * (20 if optimizer == "sgd" else 1),
    )


ORDINARY: Method[TrainConfig, Any] = Method(Plain, complete)
