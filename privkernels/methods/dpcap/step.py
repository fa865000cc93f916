"""Training on images from a public start, with privacy or without."""

import math
from typing import Any, TypeVar

from torch.optim import Optimizer

from ...dp.fsdp import sharding
from ...runtime.deferred import deferring
from ...tasks.vision import VisionTask
from ...training.captioned import SMALL
from ...training.plain import Plain
from ...training.private import Private, with_budget
from ...training.settings import BatchSettings, resolve
from ...training.trainer import Method
from . import PrivateVisionConfig, start
from .synthetic import OnImages, complete, with_recipe

Config = TypeVar("Config", bound=PrivateVisionConfig)
BRIDGE_EPOCHS, BRIDGE_RATE = 2, 4e-2


class FromPublicStart(OnImages[Config]):
    def __init__(self, config: Config, task: VisionTask, optimizer: Optimizer) -> None:
        super().__init__(config, task, optimizer)
        self._pretrains = config.init == "synthetic"
        if config.init not in ("synthetic", "random"):
            with deferring(config.shard):
                stored = start.stored(config, task.model)
            sharding.load_weights(task.model, stored)

    def start(self) -> None:
        if self._pretrains:
            self.say("Pre-training on generated textures.")
            sharding.load_weights(self.task.model, start.synthetic(self.config, self.ranks))
            self._pretrains = False

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pretrains = False


def _for_bridge(config: Config, task: VisionTask, batch: int) -> Config:
    steps = math.ceil(BRIDGE_EPOCHS * task.size / min(task.size, config.batch_size or batch))
    return with_recipe(config, min(task.size, batch), max(steps, 20), BRIDGE_RATE)


def _complete_plain(config: Config, task: VisionTask) -> Config:
    return _for_bridge(config, task, 64) if task.probe else complete(config, task)


def _complete(config: Config, task: VisionTask) -> Config:
    if task.probe:
        config = _for_bridge(config, task, 2 ** round(math.log2(4 * task.size**0.5)))
    small = config.model in SMALL
    # The published run took 5,708 steps on 0.56% of its data.
    batch = min(task.size, 256 if small else max(512, round(task.size * 0.0056)))
    recipe = with_recipe(config, batch, 150 if small else 5708, 1e-2 if small else 5.12e-4)
    if config.simulate > resolve(BatchSettings, recipe).batch_size:
        raise ValueError(f"simulate must be at most the batch size, {recipe.batch_size}")
    return with_budget(recipe, task)


METHOD: Method[Any, VisionTask] = Method(Private, _complete, FromPublicStart)
WITHOUT_PRIVACY: Method[Any, VisionTask] = Method(Plain, _complete_plain, FromPublicStart)
