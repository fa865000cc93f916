"""Ordinary training on images, which are generated unless the user has public ones."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import TypeVar

from torch import Tensor

from ...tasks.task import Batch
from ...tasks.vision import VisionTask
from ...training.captioned import SMALL
from ...training.config import VisionConfig
from ...training.plain import Plain
from ...training.trainer import Method, Objective
from . import SyntheticConfig

Config = TypeVar("Config", bound=VisionConfig)


def with_recipe(config: Config, batch_size: int, steps: int, lr: float) -> Config:
    return dataclasses.replace(
        config,
        batch_size=config.batch_size or batch_size,
        steps=config.steps or (None if config.epochs else steps),
        optimizer=config.optimizer or "adamw",
        lr=config.lr or lr,
    )


def complete(config: Config, task: VisionTask) -> Config:
    return with_recipe(config, min(len(task), 64), 600, 3e-3 if config.model in SMALL else 3e-4)


class OnImages(Objective[Config, VisionTask]):
    def fetched(self, batches: Iterable[Batch]) -> Iterator[tuple[Tensor, ...]]:
        return self.task.fetched(batches)


class Pretraining(OnImages[SyntheticConfig]):
    def guarantee(self) -> str | None:
        generated = self.task.loader.pairs.generated
        return (
            "None, and none is needed: the training images were generated." if generated else None
        )


METHOD = Method(Plain, complete, Pretraining)
