"""The private and the ordinary step on images, and what their runs report."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import report
from ..._deferred import deferring
from ..._ranks import ALONE
from ...data.pairs.generated import CLASSES, Scenes, labelled_scenes
from ...dp import sharding
from ...training.method import Job, Method
from ...training.private import Private, with_budget
from ...training.shuffled import Shuffled
from . import scoring, start
from .setup import SMALL, unshared_task
from .tasks import Captioning

MOST_SCORED = 2000  # held-out images
GALLERY = 12


def _with_recipe(config: Any, batch_size: int, steps: int, lr: float) -> Any:
    return dataclasses.replace(
        config,
        batch_size=config.batch_size or batch_size,
        steps=config.steps or (None if config.epochs else steps),
        optimizer=config.optimizer or "adamw",
        lr=config.lr or lr,
    )


class _OnImages(Method):
    always_random = True
    task: Any

    def __init__(
        self, config: Any, task: Any, optimizer: torch.optim.Optimizer, **options: Any
    ) -> None:
        init = getattr(config, "init", "random")
        self._pretrains = init == "synthetic"
        if init not in ("synthetic", "random"):
            with deferring(config.shard):
                stored = start.stored(config, task.model)
            sharding.load_weights(task.model, stored)
        super().__init__(config, task, optimizer, **options)
        self._problems = task.loader.pairs.problems(isinstance(task, Captioning))
        self._gallery: list[tuple[np.ndarray, dict[str, str]]] = []
        self._may_show = False

    def start_training(self) -> None:
        if self._pretrains:
            self.say("Pre-training on generated textures.")
            sharding.load_weights(self.task.model, start.synthetic(self.config, self.ranks))
            self._pretrains = False
        super().start_training()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pretrains = False

    def job_losses(self, jobs: Iterable[Job]) -> Iterator[Tensor]:
        return (self.task.losses(batch).mean() for batch in self.task.loader.ahead(jobs))

    def notices(self) -> list[str]:
        if not self._problems:
            return super().notices()
        examples = "; ".join(f"{name}: {why}" for name, why in self._problems[:3])
        return [
            *super().notices(),
            f"{len(self._problems)} images are unreadable or have no caption ({examples}). "
            "They are sampled as usual and add no gradient. private/unusable.csv will list them.",
        ]

    def scores(self, name: str, task: Any) -> dict[str, float]:
        prefix = "" if name == "test" else f"{name}_"
        return {prefix + task.score_name: task.mean_loss(self.config.micro_batch_size, MOST_SCORED)}

    def _findings(self, test: Any) -> dict[str, Any]:
        most = self.config.micro_batch_size
        if problems := test.loader.pairs.problems(isinstance(test, Captioning)):
            self.say(f"{len(problems)} held-out images were not scored; {': '.join(problems[0])}.")
            self._problems += problems
        holders = self.ranks if getattr(self.config, "shard", False) else ALONE
        untrained = unshared_task(self.config, test.loader.pairs, holders)
        found = {f"untrained_{test.score_name}": untrained.mean_loss(most, MOST_SCORED)}
        if not isinstance(test, Captioning):
            return found
        found |= scoring.caption_tests(test, most, MOST_SCORED)
        batch = next(test.batches(GALLERY, GALLERY))
        written = scoring.write_captions(test, batch.pixels)
        self._gallery = [
            (batch.pixels[i], {"model": written[i], "reference": batch.captions[i]})
            for i in np.flatnonzero(batch.readable)
        ]
        # A share that was cut from the private data is as private as the rest.
        self._may_show = bool(self.config.test_data) or test.loader.pairs.generated
        if isinstance(test.loader.pairs, Scenes) and scoring.fits(test, CLASSES, "a"):
            scenes = labelled_scenes(min(480, len(test)), test.model.size.side, "test")
            labels = np.array([CLASSES.index(name) for name in scenes.y])
            pixels = np.array_split(scenes.x, math.ceil(len(labels) / most))
            found |= scoring.zero_shot(test, pixels, labels, CLASSES, "a")
        return found

    def illustrate(self, page: report.Page) -> None:
        if self._may_show:
            page.pictures("Captions of held-out images", self._gallery)
        elif self._gallery:
            page.text(
                "The held-out images were cut from the private data, so their captions are shown "
                "in private/report.html. Those of --test-data are shown here."
            )

    def illustrate_privately(self, page: report.Page) -> None:
        if self._gallery and not self._may_show:
            page.pictures("Captions of held-out images", self._gallery)

    def private_files(self) -> dict[str, Any]:
        problems = self._problems
        return {"unusable.csv": report.csv(["image", "cause"], problems)} if problems else {}


class PlainVision(_OnImages, Shuffled):
    @classmethod
    def complete(cls, config: Any, records: int, pretrained: bool) -> Any:
        small = config.model in SMALL
        return _with_recipe(config, min(records, 64), 600, 3e-3 if small else 3e-4)

    def metrics(self, test: Any) -> dict[str, Any]:
        return {"private": False, **self._findings(test)}

    def guarantee(self) -> str:
        if self.task.loader.pairs.generated:
            return "None, and none is needed: the training images were generated."
        return super().guarantee()


class PrivateVision(_OnImages, Private):
    unit = "one training image with all its captions"

    def __init__(self, config: Any, task: Any, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(config, task, optimizer, shrink=config.simulate)
        self._simulated = config.simulate > 1
        self.public = "The number of images counts as public."
        if config.init not in ("synthetic", "random"):
            self.public += f" So do the initial weights, from {config.init}, and all they reveal."

    @classmethod
    def complete(cls, config: Any, records: int, pretrained: bool) -> Any:
        small = config.model in SMALL
        # The published run took 5,708 steps on 0.56% of its data.
        batch = min(records, 256 if small else max(512, round(records * 0.0056)))
        recipe = _with_recipe(config, batch, 150 if small else 5708, 1e-2 if small else 5.12e-4)
        if config.simulate > recipe.batch_size:
            raise ValueError(f"simulate must be at most the batch size, {recipe.batch_size}")
        return with_budget(recipe, records, epsilon=8.0)

    def notices(self) -> list[str]:
        return [*super().notices(), *([self.guarantee()] if self._simulated else [])]

    def progress(self, steps: int) -> dict[str, float]:
        return {} if self._simulated else super().progress(steps)

    def metrics(self, test: Any) -> dict[str, Any]:
        own = super().metrics(test)
        if self._simulated:
            own = {"private": False, "simulated": {k: v for k, v in own.items() if k != "private"}}
        return own | self._findings(test)

    def guarantee(self) -> str:
        if not self._simulated:
            return super().guarantee()
        return (
            f"None. This run is not private: it is a TAN simulation, with the batch and the noise "
            f"of a private run divided by {self.config.simulate:g}."
        )
