"""What the methods with a frozen teacher share."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import models
from .._transfer import sent
from ..models.classifier import Classifier
from .finished import FinishedRun
from .loop import fit
from .method import seeded
from .setup import build_model, try_out
from .shuffled import Shuffled
from .task import Task


def frozen_outputs(task: Task, config: Any) -> Callable[[np.ndarray, np.ndarray | None], Tensor]:
    """(rows, augmentation) -> the model's outputs, computed once if the inputs never vary."""
    if not config.augment:
        cached = task.outputs(config.micro_batch_size)
        return lambda rows, _: sent(cached[rows], config.device)
    task.classifier.module.eval()
    return torch.no_grad()(task.logits)


class Taught(Shuffled):
    """`config.teacher` is a run folder, or the name of a model that is first trained here."""

    def __init__(self, config: Any, task: Task, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(config, task, optimizer)
        self._notices: list[str] = []
        self._own = self._untrained = task.teacher is None and not _is_folder(config.teacher)
        self.teacher = task.with_model(task.teacher or self._find_teacher())
        if self.teacher.classifier.module is task.classifier.module:
            raise ValueError("the teacher and the student must be two modules")
        with seeded(config.seed):
            try_out(self.teacher, config.teacher)
        if self.teacher.width() != task.width():
            raise ValueError(
                f"the teacher has {self.teacher.width()} logits, and the student {task.width()}"
            )
        self._ready = False

    @classmethod
    def complete(cls, config: Any, records: int, pretrained: bool) -> Any:
        if _is_folder(config.teacher):
            config = dataclasses.replace(
                config, teacher=str(Path(config.teacher).expanduser().resolve())
            )
        return super().complete(config, records, pretrained)

    def _find_teacher(self) -> Classifier:
        config, task = self.config, self.task
        if self._own:
            if config.teacher == config.model:
                return task.fresh(config.seed + 1)
            settings = dataclasses.replace(config, model=config.teacher, lora_rank=0)
            try:
                return build_model(settings, task.shape, len(task.classes), config.seed + 1)
            except ValueError as error:
                raise ValueError(f"teacher is no run folder, nor a model: {error}") from error
        run = FinishedRun(config.teacher, device=config.device)
        if (run.settings.classes, run.shape) != (task.classes, task.shape):
            raise ValueError(f"{config.teacher} was trained on other classes, or another shape")
        if (run.settings.data, run.settings.test_data) == (config.data, None) and (
            run.settings.seed != config.seed
        ):
            self._notices.append(
                f"The teacher had --seed {run.settings.seed}. Unless the data has its own test "
                "part, it trained on records that this run holds out."
            )
        return run.classifier

    def notices(self) -> list[str]:
        return self._notices

    def start_training(self) -> None:
        if self._untrained:
            config = self.config
            self.say(f"Training the teacher, {config.teacher}.")
            pretrained = models.is_pretrained(config.teacher)
            recipe = dataclasses.replace(
                config,
                model=config.teacher,
                lora_rank=0,
                epochs=config.teacher_epochs or (None if pretrained else config.epochs),
                optimizer=None,
                lr=None,
            )
            fit(Shuffled.complete(recipe, len(self.task), pretrained), self.teacher, kind=Shuffled)
            self._untrained = False
        if not self._ready:
            self.meet_teacher()
            self._ready = True
        super().start_training()

    def meet_teacher(self) -> None:
        """Runs once in a process, when the teacher is trained."""
        self.targets = frozen_outputs(self.teacher, self.config)

    def metrics(self, test: Task) -> dict[str, Any]:
        teacher = test.with_model(self.teacher.classifier)
        accuracy = teacher.accuracy(self.config.micro_batch_size)
        return {**super().metrics(test), "teacher_accuracy": accuracy}

    def state_dict(self) -> dict[str, Any]:
        weights = self.teacher.classifier.module.state_dict() if self._own else None
        return {**super().state_dict(), "teacher": weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self._own:
            self.teacher.classifier.module.load_state_dict(state["teacher"])
            self._untrained = False


def _is_folder(name: str) -> bool:
    return Path(name).expanduser().is_dir()


class Distilled(Taught):
    """A small student of a larger teacher."""

    @classmethod
    def complete(cls, config: Any, records: int, pretrained: bool) -> Any:
        larger = {"resnet8": "resnet14", "cnn": "resnet14", "mlp-2": "mlp-4"}.get(
            config.model, config.model
        )
        config = dataclasses.replace(config, teacher=config.teacher or larger)
        return super().complete(config, records, pretrained)
