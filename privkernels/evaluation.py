"""A finished run's scores and predictions."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import _storage, report
from .methods import CONFIGS
from .methods.dpcap.finished import VisionRun
from .training.config import FROM_PYTHON, TrainConfig
from .training.finished import FinishedRun
from .training.run_folder import RunFolder
from .training.setup import hold_out_test

LISTED_CLASSES = 100  # beyond which only the chosen one's probability is written


def _open(run: str | Path, model: str | None, device: str | None) -> FinishedRun | VisionRun:
    method = RunFolder(run).read_config().get("method")
    if method not in CONFIGS:
        raise ValueError(f"{run} has the unknown method {method!r}: upgrade privkernels")
    if issubclass(CONFIGS[method], TrainConfig):
        return FinishedRun(run, model=model, device=device)
    return VisionRun(run, device=device)


def evaluate(
    run: str | Path,
    data: str | None = None,
    *,
    model: str | None = None,
    images: str | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """The run's scores on `data`: on its test part if it has one, otherwise on all of it.

    Without `data`, on the run's own test data. `model` names the architecture if the run cannot,
    and `images` the folder of the images that a file of captions lists.
    """
    finished = _open(run, model, device)
    if isinstance(finished, VisionRun):
        return finished.evaluate(data and str(data), images)
    settings = finished.settings
    if (source := data or settings.test_data or settings.data) == FROM_PYTHON:
        raise ValueError("the run's data was given in Python: name it with --data")
    whole, examples = finished.read(source)
    if examples is None:
        examples = whole if data or settings.test_data else hold_out_test(whole, settings.seed)[1]
    config = finished.config(CONFIGS[settings.method])
    accuracy = config._method_class().accuracy(config, finished.task(examples))
    return {"test_accuracy": accuracy, "test_examples": len(examples)}


def _classified(run: FinishedRun, data: str) -> tuple[list[str], Iterable[Sequence[Any]]]:
    whole, test = run.read(data, labelled=False)
    examples, classes = test or whole, run.settings.classes
    examples.y = np.full(len(examples), classes[0])
    config = run.config(CONFIGS[run.settings.method])
    logits = config._method_class().answers(config, run.task(examples))
    spelled = zip(classes, getattr(run.settings, "class_names", classes), strict=True)
    names = [name if isinstance(label, str) else label for label, name in spelled]
    listed = names if len(names) <= LISTED_CLASSES else []

    def rows() -> Iterator[list[Any]]:
        parts = (part[:, : len(names)].double().softmax(1).numpy() for part in logits.split(1024))
        for number, chances in enumerate(itertools.chain.from_iterable(parts)):
            name, best = examples.files[number] if examples.files else number, chances.argmax()
            shown = [chances[best], *chances[: len(listed)]]
            yield [name, names[best], *(round(float(p), 6) for p in shown)]

    first = "file" if examples.files else "row"
    return [first, "prediction", "confidence", *(f"p({name})" for name in listed)], rows()


def predict(
    run: str | Path,
    data: str,
    out: str | Path | None = None,
    *,
    model: str | None = None,
    images: str | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Writes a CSV file with a class or a caption for each example of `data`, or of its test part.

    It needs no labels. `out` is never overwritten; by default it is a new predictions.csv.
    """
    path = _storage.new_file(out, "predictions.csv")
    finished, counter = _open(run, model, device), itertools.count()
    header, rows = (
        (["file", "caption", "remark"], finished.captions(str(data), images))
        if isinstance(finished, VisionRun)
        else _classified(finished, str(data))
    )
    with _storage.replacing(path) as file:
        for line, _ in zip(report.csv_lines(header, rows), counter, strict=False):
            file.write(line.encode(errors="replace"))
    return {"predictions": str(path), "examples": next(counter) - 1}
