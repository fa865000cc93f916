"""A finished run, opened again: its model, its recipe and its data."""

import dataclasses
import functools
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from .. import _storage
from ..data.examples import Examples
from ..models.classifier import Classifier
from ..ops._dispatch import choose_device
from .config import TrainConfig
from .run_folder import RunFolder
from .setup import FROM_PYTHON, build_model, check_like, make_task, split
from .task import Task

Config = TypeVar("Config", bound=TrainConfig)


class FinishedRun:
    def __init__(
        self, path: str | Path, *, model: str | None = None, device: str | None = None
    ) -> None:
        self.folder = RunFolder(path)
        self.settings: Any = SimpleNamespace(**self.folder.read_config())
        if not self.folder.finished:
            raise ValueError(f"{self.folder.path} is unfinished: train it on with --resume")
        self.settings.model = model or self.settings.model
        self.settings.device = str(choose_device(device))
        self.shape = tuple(self.settings.input_shape)
        if self.settings.model == FROM_PYTHON:
            raise ValueError("the run's model was given in Python: name it with --model")

    def config(self, kind: type[Config]) -> Config:
        """The run's settings, as far as `kind` has them."""
        names = {field.name for field in dataclasses.fields(kind)}
        return kind(**{k: v for k, v in vars(self.settings).items() if k in names})

    def checkpoint(self) -> dict[str, Any]:
        return _storage.load(self.folder.checkpoint)

    def fresh(self, seed: int) -> Classifier:
        """The untrained model."""
        return build_model(self.settings, self.shape, len(self.settings.classes), seed)

    @functools.cached_property
    def classifier(self) -> Classifier:
        merged = SimpleNamespace(**{**vars(self.settings), "lora_rank": 0})
        classifier = build_model(merged, self.shape, len(self.settings.classes), 0)
        self.folder.load_weights(classifier.module)
        classifier.module.eval()
        return classifier

    def task(self, examples: Examples, classifier: Classifier | None = None) -> Task:
        check_like(examples, self.shape, self.settings.input_dtype)
        classifier = classifier or self.classifier
        return make_task(classifier, examples, self.settings.classes, self.settings, self.fresh)

    def splits(self) -> dict[str, Examples]:
        """The data, cut as it was for training."""
        if FROM_PYTHON in (self.settings.data, self.settings.test_data):
            raise ValueError("the run's data was given in Python, so it cannot be read again")
        splits = split(self.settings, None, None)
        if not self.folder.checkpoint.exists():
            print("The run has no checkpoint to check the data against.", file=sys.stderr)
        elif splits["train"].fingerprint() != self.checkpoint()["data"]:
            raise ValueError(
                f"{self.settings.data} has changed since {self.folder.path} was trained"
            )
        return splits
