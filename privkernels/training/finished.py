"""A finished run, opened again: its model, its recipe and its data."""

import dataclasses
import functools
import sys
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from .. import _storage, data
from ..data.examples import Examples, Splits
from ..models.classifier import Classifier
from ..ops._dispatch import choose_device
from .config import FROM_PYTHON, RunConfig, TrainConfig
from .run_folder import RunFolder
from .setup import build_model, check_like, make_task, split
from .task import Task

Config = TypeVar("Config", bound=RunConfig)


def saved_config(kind: type[Config], settings: Mapping[str, Any]) -> Config:
    """As far as `kind` has these settings. Those that it has gained since keep their defaults."""
    names = {field.name for field in dataclasses.fields(kind)}
    known: Any = {
        k: tuple(v) if isinstance(v, list) else v for k, v in settings.items() if k in names
    }
    return kind(**known)


class OpenedRun:
    def __init__(self, path: str | Path, *, device: str | None = None) -> None:
        self.folder = RunFolder(path)
        self.settings: Any = SimpleNamespace(**self.folder.read_config())
        if not self.folder.finished:
            raise ValueError(f"{self.folder.path} is unfinished: train it on with --resume")
        self.settings.device = str(choose_device(device))

    def config(self, kind: type[Config]) -> Config:
        return saved_config(kind, vars(self.settings))


class FinishedRun(OpenedRun):
    """Of a classifier."""

    def __init__(
        self, path: str | Path, *, model: str | None = None, device: str | None = None
    ) -> None:
        super().__init__(path, device=device)
        if "classes" not in vars(self.settings):
            raise ValueError(f"{path} is a {self.settings.method} run, but this needs a classifier")
        self.settings = SimpleNamespace(**vars(TrainConfig()) | vars(self.settings))
        self.settings.model = model or self.settings.model
        self.shape = tuple(self.settings.input_shape)
        if self.settings.model == FROM_PYTHON:
            raise ValueError("the run's model was given in Python: name it with --model")

    def read(self, source: str, *, labelled: bool = True) -> Splits:
        """Other data, by the rules of the training data."""
        columns = getattr(self.settings, "columns", None)
        return data.read(source, self.settings, columns=columns, labelled=labelled)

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
        splits = split(self.settings)
        if not self.folder.checkpoint.exists():
            print("The run has no checkpoint to check the data against.", file=sys.stderr)
        elif splits["train"].fingerprint() != self.checkpoint()["data"]:
            raise ValueError(
                f"{self.settings.data} has changed since {self.folder.path} was trained"
            )
        return splits
