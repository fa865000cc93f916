"""What the methods with a frozen teacher share."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .. import models
from ..models import cache
from ..models.classifier import Classifier
from ..runtime.transfer import sent
from ..tasks.supervised import Classify
from ..tasks.task import Batch
from ..training.classifiers import build_model, choose_layout, try_out
from ..training.config import DistillationConfig
from ..training.finished import FinishedRun
from ..training.plain import ORDINARY, complete
from ..training.settings import resolve
from ..training.trainer import Objective, seeded

Config = TypeVar("Config", bound=DistillationConfig)


@dataclasses.dataclass(frozen=True)
class TeacherSettings:
    teacher: str
    temperature: float


def frozen_outputs(
    task: Classify, folder: str | None = None, kind: Any = "logits"
) -> Callable[[np.ndarray, np.ndarray | None], Tensor]:
    """A function from row numbers and their augmentation seeds to the model's outputs.

    If the inputs never vary, the outputs are computed once and cached in `folder`. `kind` is part
    of the cache's key, for a model that is asked for several kinds of output.
    """
    module, path = task.module.eval(), None
    if task.augment or task.takes_seeds:
        return torch.no_grad()(task.logits)
    if folder:
        facts = kind, str(module), task.bfloat16, task.classifier.resolution, task.x.shape
        name = cache.digest(module.state_dict().values(), task.x, facts)
        path = Path(folder, f"{name}.npy").expanduser()
    outputs = cache.read(path, len(task)) if path and path.exists() else task.outputs()
    if path and not path.exists():
        cache.write(path, outputs.numpy())
    return lambda rows, _: sent(outputs[rows], task.classifier.device)


class Distillation(Objective[Config, Classify]):
    """`config.teacher` is a run folder, or the name of a model that is first trained here."""

    targets: Callable[[np.ndarray, np.ndarray | None], Any]  # set by `meet_teacher`

    def __init__(self, config: Config, task: Classify, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(config, task, optimizer)
        self._notices: list[str] = []
        self.teaching = resolve(TeacherSettings, config)
        self._own = self._untrained = task.teacher is None and not _is_folder(self.teaching.teacher)
        self.teacher = task.with_model(task.teacher or self._find_teacher())
        if self.teacher.classifier.module is task.classifier.module:
            raise ValueError(
                "the teacher and the student must be two modules: pass a copy as the teacher"
            )
        with seeded(config.seed):
            try_out(self.teacher, config.teacher)
        choose_layout(self.teacher)
        fitting = int(self.ranks.table(self.teacher.rows_that_fit()).min())
        self.teacher.micro_batch_size = min(task.micro_batch_size, fitting)
        if self.teacher.width() != task.width():
            raise ValueError(
                f"the teacher has {self.teacher.width()} logits, and the student {task.width()}: "
                "use a teacher for the same classes"
            )
        self._ready = False

    def _find_teacher(self) -> Classifier:
        config, task = self.config, self.task
        if self._own:
            if config.teacher == config.model:
                return task.fresh(config.seed + 1)
            settings = dataclasses.replace(
                self.settings.model, model=self.teaching.teacher, lora_rank=0, resolution=0
            )
            try:
                return build_model(settings, task.shape, task.manifest, config.seed + 1)
            except ValueError as error:
                raise ValueError(f"teacher is neither a run folder nor a model: {error}") from error
        run = FinishedRun(self.teaching.teacher, device=config.device, trust_code=config.trust_code)
        if (run.settings.classes, run.shape) != (task.classes, task.shape):
            raise ValueError(
                f"{config.teacher} was trained on other classes, or another shape of input: use a "
                "teacher that matches this data"
            )
        if run.manifest.columns != task.manifest.columns or run.manifest.task != "classify":
            raise ValueError(
                f"{config.teacher} has another task, or reads a table by other rules: use a "
                "classifier that was trained with this data's schema"
            )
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

    def start(self) -> None:
        if self._untrained:
            config = self.config
            self.say(f"Training the teacher, {config.teacher}.")
            pretrained = models.is_pretrained(self.teaching.teacher)
            recipe = dataclasses.replace(
                config,
                model=config.teacher,
                lora_rank=0,
                epochs=config.teacher_epochs or (None if pretrained else config.epochs),
                optimizer=None,
                lr=None,
            )
            teacher = dataclasses.replace(self.teacher, pretrained=pretrained)
            ORDINARY.trainer(complete(recipe, teacher), teacher).fit()
            self._untrained = False
        if not self._ready:
            self.meet_teacher()
            self._ready = True

    def meet_teacher(self) -> None:
        """Sets `targets`. It is called once in each process, when the teacher is ready."""
        self.targets = frozen_outputs(self.teacher, self.config.teacher_cache)

    def fetch(self, batch: Batch) -> tuple[Tensor, Tensor, Any]:
        """The inputs, their labels and the teacher's answers."""
        return *self.task.fetch(batch), self.targets(batch.rows, batch.seeds)

    def metrics(self, test: Classify) -> dict[str, Any]:
        teacher = test.with_model(self.teacher.classifier)
        return {"teacher_accuracy": teacher.accuracy()}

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


def with_teachers_path(config: Config) -> Config:
    if config.teacher and _is_folder(config.teacher):
        return dataclasses.replace(config, teacher=str(Path(config.teacher).expanduser().resolve()))
    return config


def with_teacher(config: Config, task: Classify) -> Config:
    return complete(with_teachers_path(config), task)


def with_larger_teacher(config: Config, task: Classify) -> Config:
    larger = {"resnet8": "resnet14", "cnn": "resnet14", "mlp-2": "mlp-4"}
    teacher = config.teacher or larger.get(config.model or "", config.model)
    return with_teacher(dataclasses.replace(config, teacher=teacher), task)
