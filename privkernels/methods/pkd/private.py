"""Hinted PKD under DP-SGD's step. The cuts, the pairs and the hints' scale follow public rules."""

import dataclasses
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...losses import dkd_loss, kd_loss
from ...models.blocks import as_map, find_blocks
from ...runtime.snapshot import unchanged
from ...similarity import grouped
from ...tasks.supervised import Classify
from ...training.trainer import seeded
from ..private_student import PrivateStudent, made_up_outputs, row_by_row, tapped
from . import PKDConfig, plan
from .targets import HINT_CHANNELS, places

STUDENT_MODULES = 4


class HintHead(nn.Module):
    """From a student module's output to its hint, [B, H, W, channels]."""

    def __init__(self, width: int, hint: torch.Size) -> None:
        super().__init__()
        self.grid, self.linear = tuple(hint[:2]), nn.Linear(width, hint[2])

    def forward(self, output: Tensor) -> Tensor:
        return self.linear(places(output, self.grid))


def _blocks(task: Classify, named: tuple[str, ...]) -> list[str]:
    with unchanged(task.module):
        return list(named) or find_blocks(task.module, lambda: task.made_up_logits(2))


def _projection(channels: int) -> Tensor:
    if channels <= HINT_CHANNELS:
        return torch.eye(channels)
    return nn.init.orthogonal_(torch.empty(channels, HINT_CHANNELS))


def hint_of(output: Tensor, grid: torch.Size, projection: Tensor) -> Tensor:
    """[B, H × W × channels], with each row standardised by its own values."""
    hint = (places(output, grid) @ projection).flatten(1).float()
    return F.layer_norm(hint, hint.shape[1:])


class PrivatePKD(PrivateStudent[PKDConfig]):
    def __init__(self, config: PKDConfig, task: Classify, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(config, task, optimizer)
        theirs = _blocks(self.teacher, config.teacher_blocks)
        own = _blocks(task, config.student_blocks)
        teacher_ends, student_ends = self._teacher_ends(theirs), self._student_ends(own)
        self._modules = {
            "teacher_modules": grouped(theirs, teacher_ends),
            "student_modules": grouped(own, student_ends),
        }
        count = len(student_ends)
        partners = plan.by_depth([*range(count)], count, len(teacher_ends))
        if config.features == "last":
            partners = [len(teacher_ends) - 1] * count
        taps = [own[end] for end in student_ends]
        self._sources = [theirs[teacher_ends[partner]] for partner in partners]
        outputs = [places(output) for output in made_up_outputs(task, taps)]
        hints = made_up_outputs(self.teacher, self._sources)
        with seeded(config.seed):
            self._projections = [
                _projection(as_map(hint).shape[1]).to(hint.device) for hint in hints
            ]
            self._shapes = [
                (places(hint, output.shape[1:3]) @ projection).shape[1:]
                for output, hint, projection in zip(outputs, hints, self._projections, strict=True)
            ]
            widths = (output.shape[-1] for output in outputs)
            self.attach(taps, nn.ModuleList(map(HintHead, widths, self._shapes)))

    def _teacher_ends(self, blocks: list[str]) -> list[int]:
        if self.config.teacher_boundaries:
            return plan.named_ends(blocks, self.config.teacher_boundaries, "teacher")
        if self.config.partition == "resolution":
            outputs = made_up_outputs(self.teacher, blocks)
            return plan.by_resolution([as_map(output).shape[2:] for output in outputs])
        return plan.evenly(len(blocks))

    def _student_ends(self, blocks: list[str]) -> list[int]:
        if self.config.student_boundaries:
            return plan.named_ends(blocks, self.config.student_boundaries, "student")
        return plan.evenly(len(blocks), STUDENT_MODULES)

    def meet_teacher(self) -> None:
        inner = self.teacher.classifier

        def answer(module: nn.Module, x: Tensor) -> Tensor:
            logits, outputs = tapped(inner, self._sources, x)
            hints = map(hint_of, outputs, (shape[:2] for shape in self._shapes), self._projections)
            return torch.cat([logits.float(), *hints], 1)

        teacher = self.teacher.with_model(dataclasses.replace(inner, call=answer))
        kind = "standardised hints", self._sources, self._shapes, self.config.seed
        self.targets = row_by_row(teacher, self.config.teacher_cache, kind)

    def criterion(self, outputs: list[Tensor], targets: Tensor, labels: Tensor) -> Tensor:
        (logits, *guesses), heat = outputs, self.teaching.temperature
        teacher, *hints = targets.split([logits.shape[1], *map(math.prod, self._shapes)], 1)
        if self.config.loss == "kd":
            losses = kd_loss(logits, teacher, heat, reduction="none")
        else:
            losses = dkd_loss(logits, teacher, labels, heat, reduction="none")
        assert self.config.kd_weight is not None
        losses = self.config.kd_weight * losses
        for guess, hint in zip(guesses, hints, strict=True):
            losses = losses + self.config.hint_weight * (guess.flatten(1) - hint).square().mean(1)
        return losses + F.cross_entropy(logits, labels, reduction="none")

    def metrics(self, test: Classify) -> dict[str, Any]:
        return {**super().metrics(test), **self._modules, "stages": []}
