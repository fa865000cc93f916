"""A trained model with its preprocessing."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..data import pictures
from ..data.arrays import from_arrays
from ..data.examples import Examples
from ..data.legacy import conventions_of
from ..data.manifest import Label, Manifest
from ..data.reading import is_table
from ..data.source import Source
from ..methods import CONFIGS
from ..methods.registry import method_of
from ..tasks.supervised import TASKS, Supervised
from ..tasks.supervised import names as spellings
from ..training.config import RunConfig
from ..training.finished import FinishedRun, LanguageRun, holds_language
from .writer import Writer


def config_class(method: str | None, run: str | Path) -> type[RunConfig]:
    if method not in CONFIGS:
        raise ValueError(f"{run} has the unknown method {method!r}: upgrade privkernels")
    return CONFIGS[method]


def names(manifest: Manifest) -> list[Label]:
    """The classes, by their names where the data has both indices and names."""
    classes, known = spellings(manifest), dict[Label, Label](enumerate(manifest.class_names or ()))
    if not conventions_of(manifest).names_indices:
        return classes
    if known.keys() >= set(classes):
        return [known[index] for index in classes]
    return [*known.values()] if len(known) == len(classes) else classes


def decisions(answers: np.ndarray, manifest: Manifest) -> np.ndarray:
    if manifest.task == "classify":
        return np.array(names(manifest))[answers.argmax(1)]
    return answers > 0.5 if manifest.task == "multilabel" else answers


class Predictor:
    """What `load` returns. `data` is a path; for a table a DataFrame, a dict of columns or a list
    of dicts; and otherwise an array, or a list of texts or of PIL images."""

    def __init__(self, run: FinishedRun) -> None:
        self._run = run
        self._config = run.config(config_class(run.settings.method, run.folder.path))
        self.module: nn.Module = run.classifier.module  # alone, so it takes preprocessed inputs

    @property
    def task(self) -> str | None:
        """classify, multilabel or regress."""
        return self._run.manifest.task

    @property
    def classes(self) -> list[Label]:
        """The classes, in the order of the probabilities."""
        return names(self._run.manifest)

    def _outputs(self, examples: Examples) -> tuple[Supervised, Tensor]:
        task = self._run.task(examples)
        return task, method_of(self._config).outputs(self._config, task) / self._run.temperature

    def _answers(self, source: Source, manifest: Manifest) -> np.ndarray:
        outputs = self._outputs(source.examples(manifest))[1]
        return TASKS[manifest.task].answers(outputs.double(), manifest).numpy()

    def _read(self, data: Any) -> tuple[Source, Manifest]:
        run, first = self._run, data[0] if isinstance(data, list) and data else None
        texts = not run.shape and not is_table(data) and not isinstance(first, dict)
        if isinstance(data, str | Path):
            return run.read(str(data), labelled=False)
        if run.manifest.columns and not texts:
            if not (is_table(data) or isinstance(first, dict)):
                raise ValueError("this model reads named columns: pass a DataFrame, or dicts")
            return run.read(_as_columns(data), labelled=False)
        if hasattr(first, "getbands"):
            data = np.stack([pictures.square(pictures.rgb(image), run.shape[-1]) for image in data])
        return from_arrays(data, None, "data"), run.manifest

    def _whole(self, data: Any) -> np.ndarray:
        source, manifest = self._read(data)
        if source.problems:  # the answers would not line up with the records
            raise ValueError(str(source.problems[0]))
        return self._answers(source, manifest)

    def predict_proba(self, data: Any) -> np.ndarray:
        """The probabilities, [rows, classes]. For multilabel, each tag's own probability."""
        if self.task == "regress":
            raise ValueError("a regression has no probabilities: call predict")
        return self._whole(data)

    def predict(self, data: Any) -> np.ndarray:
        """Each row's class or number, or for multilabel its flags [rows, classes]."""
        return decisions(self._whole(data), self._run.manifest)

    __call__ = predict


def _as_columns(data: Any) -> Any:
    if isinstance(data, list):
        keys = dict.fromkeys(key for record in data for key in record)
        return {key: [record.get(key) for record in data] for key in keys}
    return data


def load(
    run: str | Path,
    *,
    model: str | nn.Module | None = None,
    trust_code: bool = False,
    device: str | None = None,
) -> Predictor | Writer:
    """A finished run's model with its preprocessing. It needs nothing under private/.

    Args:
        run: The run folder.
        model: The run's architecture, if its model was given in Python: MODULE:FUNCTION, or a
            module, whose copy gets the run's weights.
        trust_code: Allow importing the model code that the run names, even though this machine has
            no record of training it.
        device: cpu, cuda or cuda:N. By default a GPU if there is one.

    Returns:
        A `Predictor`, or for a language model a `Writer`.

    Raises:
        ValueError: The folder is not a finished run of a suitable kind, or its data has changed.
    """
    if holds_language(run):
        return Writer(LanguageRun(run, device=device))
    return Predictor(FinishedRun(run, model=model, trust_code=trust_code, device=device))
