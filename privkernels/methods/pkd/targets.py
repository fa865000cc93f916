"""What the student's modules learn from: each teacher module's features, probe and hint."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models import cache
from ...models.blocks import as_map, pooled, tap
from ..teaching import frozen_outputs
from . import linear
from .probe import Network, in_batches

GRID = 2  # features are pooled over this many regions each way
HINT_GRID, HINT_CHANNELS = 4, 64  # at most
MOST_FITTED = 5000  # examples, for a probe


def places(features: Tensor, grid: tuple[int, ...] = (HINT_GRID, HINT_GRID)) -> Tensor:
    """[B, H, W, C]: means over at most `grid` regions."""
    maps = as_map(features).float()
    size = [min(pair) for pair in zip(grid, maps.shape[2:], strict=True)]
    return F.adaptive_avg_pool2d(maps, size).permute(0, 2, 3, 1)  # type: ignore[arg-type]


class Answer(NamedTuple):
    logits: Tensor
    features: list[Tensor]  # of each module, [B, d]
    hints: list[Tensor]  # of each module, [B, H, W, components]


class Targets:
    def __init__(
        self,
        teacher: Network,
        ends: list[str],
        probe: np.ndarray,
        order: np.ndarray,
        *,
        hints: bool,
        folder: str | None,
    ) -> None:
        """`ends` names each module's last block. Components are found on the rows `probe`, and the
        probes are fitted on the first of `order`."""
        inner, self._task, self.rows = teacher.task.classifier, teacher.task, order[:MOST_FITTED]
        maps: list[linear.Affine] = []
        if hints:
            batches = in_batches(probe, teacher.task.micro_batch_size)
            seen = ([places(x) for x in teacher.read(rows, ends)] for rows in batches)
            maps = [linear.principal(torch.cat(x), HINT_CHANNELS) for x in zip(*seen, strict=True)]

        def parts(module: nn.Module, x: Tensor) -> list[Tensor]:
            outputs, logits = tap(module, ends, lambda: inner.call(module, x))
            outputs = teacher.masked(ends, outputs)
            hinted = [places(x) @ w.T + bias for x, (w, bias) in zip(outputs, maps, strict=False)]
            return [logits, *(pooled(x, GRID) for x in outputs), *hinted]

        def call(module: nn.Module, x: Tensor) -> Tensor:
            return torch.cat([part.flatten(1).float() for part in parts(module, x)], 1)

        with torch.no_grad():
            example = parts(inner.module.eval(), teacher.task.inputs(probe[:2]))
        self._shapes, self._count = [part.shape[1:] for part in example], len(ends)
        task = teacher.task.with_model(dataclasses.replace(inner, call=call))
        chosen = [*(teacher.masks or {}).values(), *(weight for weight, _ in maps)]
        self._outputs = frozen_outputs(task, folder, (ends, cache.digest(chosen)))
        self._probes: dict[int, linear.Affine] = {}

    def __call__(self, rows: np.ndarray, seeds: np.ndarray | None) -> Answer:
        flat = self._outputs(rows, seeds).split([math.prod(shape) for shape in self._shapes], 1)
        logits, *rest = (x.unflatten(1, shape) for x, shape in zip(flat, self._shapes, strict=True))
        return Answer(logits, rest[: self._count], rest[self._count :])

    def pieces(self) -> list[np.ndarray]:
        """Micro-batches of the rows that the linear probes are fitted on."""
        return [self.rows[p] for p in self._task.pieces(self.rows, self._task.micro_batch_size)]

    def fit_probes(self, modules: list[int]) -> None:
        """The last module needs none, since its logits are the teacher's own."""
        if not (wanted := sorted({*modules} - {self._count - 1})):
            return
        answers = (self(rows, None).features for rows in self.pieces())
        seen = zip(*([own[module] for module in wanted] for own in answers), strict=True)
        labels = self._task.labels(np.concatenate(self.pieces()))
        for module, features in zip(wanted, seen, strict=True):
            self._probes[module] = linear.logistic(torch.cat(features), labels, self._shapes[0][0])

    def logits(self, answer: Answer, module: int) -> Tensor:
        if module == self._count - 1:
            return answer.logits
        return F.linear(answer.features[module], *self._probes[module])
