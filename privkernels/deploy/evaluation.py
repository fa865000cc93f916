"""A finished run's scores and predictions."""

import heapq
import itertools
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from .. import report
from ..data.source import Arrays
from ..data.statistics import EXACT
from ..data.tables.cells import as_text
from ..data.tabular import Tabular
from ..methods.dpcap.finished import VisionRun
from ..runtime import storage
from ..training.config import FROM_PYTHON, TrainConfig
from ..training.finished import FinishedRun, LanguageRun, holds_language
from ..training.run_folder import RunFolder
from . import notices
from .predictor import Predictor, config_class
from .writer import Writer

LISTED_CLASSES = 100  # beyond which only the chosen one's probability is written
Rows = tuple[list[str], Iterable[Sequence[Any]]]


def _open(
    run: str | Path, model: str | nn.Module | None, trust_code: bool, device: str | None
) -> FinishedRun | LanguageRun | VisionRun:
    kind = config_class(RunFolder(run).read_config().get("method"), run)
    if holds_language(run):
        return LanguageRun(run, device=device)
    if issubclass(kind, TrainConfig):
        return FinishedRun(run, model=model, trust_code=trust_code, device=device)
    return VisionRun(run, model=model, trust_code=trust_code, device=device)


def _dialect(**settings: Any) -> dict[str, Any]:
    TrainConfig(**settings)  # which checks them
    return settings


def evaluate(
    run: str | Path,
    data: str | None = None,
    *,
    model: str | nn.Module | None = None,
    trust_code: bool = False,
    images: str | None = None,
    device: str | None = None,
    columns: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    multiline: str | None = None,
) -> dict[str, Any]:
    """A run's exact scores. No guarantee covers them.

    Args:
        run: The run folder.
        data: The data to score. If it has a test part, only that is used. By default the run's own
            test data.
        model: The run's architecture, if its model was given in Python: MODULE:FUNCTION, or a
            module, whose copy gets the run's weights.
        trust_code: Allow importing the model code that the run names, even though this machine has
            no record of training it.
        images: The folder of the images that a file of captions lists.
        device: cpu, cuda or cuda:N. By default a GPU if there is one.
        columns: Names for the columns of a file that has no header, separated by commas.
        sheet: The sheet to read, if the workbook has several tables.
        encoding: The encoding of a text file that is not UTF-8.
        decimal: "point" or "comma", if the numbers are ambiguous.
        dates: "day-first" or "month-first", if the dates are ambiguous.
        multiline: "yes" or "no": whether quoted cells may hold line breaks.

    Returns:
        The scores, by the names of metrics.json.

    Raises:
        ValueError: The folder is not a finished run of a suitable kind, or its data has changed.
    """
    dialect = _dialect(
        columns=columns, sheet=sheet, encoding=encoding, decimal=decimal, dates=dates,
        multiline=multiline,
    )  # fmt: skip
    finished = _open(run, model, trust_code, device)
    settings = finished.settings
    if not data and not settings.test_data and finished.prepared.cost is not None:
        print("These scores are exact, so they are not for publishing.", file=sys.stderr)
    if isinstance(finished, VisionRun):
        return finished.evaluate(data and str(data), images, dialect)
    if (data or settings.test_data or settings.data) == FROM_PYTHON:
        raise ValueError("the run's data was given in Python: name it with --data")
    if isinstance(finished, LanguageRun):
        return Writer(finished)._evaluate(data or settings.test_data, dialect)
    if source := data or settings.test_data:
        examples = finished.examples(str(source), **dialect)
        notices.unscored(examples.problems)
    else:
        examples = finished.splits(checked=False)["test"]
    task, outputs = Predictor(finished)._outputs(examples)
    scores = task.scores(outputs, EXACT)
    baselines = task.named("baseline", scores.baselines)
    return {**task.named("test", scores.figures), **baselines, "test_examples": len(examples)}


def _answered(predictor: Predictor, answers: np.ndarray) -> Rows:
    names = predictor.classes
    if predictor.task == "regress":
        return ["prediction"], ([float(f"{value:.8g}")] for value in answers)
    listed = names if len(names) <= LISTED_CLASSES or predictor.task == "multilabel" else []

    def cells(chances: np.ndarray) -> list[Any]:
        shown = chances[: len(listed)].round(6).tolist()
        if predictor.task == "multilabel":
            return [";".join(str(names[i]) for i in np.flatnonzero(chances > 0.5)), *shown]
        return [names[chances.argmax()], chances.max().round(6).item(), *shown]

    first = ["prediction"] if predictor.task == "multilabel" else ["prediction", "confidence"]
    return [*first, *(f"p({name})" for name in listed)], map(cells, answers)


def _predicted(run: FinishedRun, data: str, dialect: dict[str, Any]) -> Rows:
    """The header and the rows of predictions.csv. A record that cannot be read keeps its row, with
    no answer."""
    predictor, (source, manifest) = Predictor(run), run.read(data, labelled=False, **dialect)
    header, answers = _answered(predictor, predictor._answers(source, manifest))
    first, places, copied = "row", range(len(source)), dict[str, list[str]]()
    unread: list[Any] = [problem.row for problem in source.problems]
    if isinstance(source, Tabular):
        table, places = source.table, source.table.rows.tolist()
        for name in source.identifiers(manifest):
            copied[table.spellings[name]] = as_text(table.column(name)).to_pylist()
    elif isinstance(source, Arrays) and source.files:
        first, places = "file", source.files  # type: ignore[assignment]
        unread = [problem.place.removeprefix(f"{source.where}/") for problem in source.problems]
    notices.unanswered(source.problems)
    rows = (
        [place, *cells, *ids]
        for place, cells, *ids in zip(places, answers, *copied.values(), strict=True)
    )
    blanks = ([place, *[""] * (len(header) + len(copied))] for place in unread)
    return [first, *header, *copied], heapq.merge(rows, blanks, key=lambda row: row[0])


def predict(
    run: str | Path,
    data: str,
    out: str | Path | None = None,
    *,
    model: str | nn.Module | None = None,
    trust_code: bool = False,
    images: str | None = None,
    device: str | None = None,
    columns: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    multiline: str | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    seed: int | None = None,
) -> dict[str, Any]:
    """Writes a CSV file with an answer for each example.

    Args:
        run: The run folder.
        data: The data, which needs no labels. If it has a test part, only that is used.
        out: The file, which is never overwritten. By default a new predictions.csv.
        model: The run's architecture, if its model was given in Python: MODULE:FUNCTION, or a
            module, whose copy gets the run's weights.
        trust_code: Allow importing the model code that the run names, even though this machine has
            no record of training it.
        images: The folder of the images that a file of captions lists.
        device: cpu, cuda or cuda:N. By default a GPU if there is one.
        columns: Names for the columns of a file that has no header, separated by commas.
        sheet: The sheet to read, if the workbook has several tables.
        encoding: The encoding of a text file that is not UTF-8.
        decimal: "point" or "comma", if the numbers are ambiguous.
        dates: "day-first" or "month-first", if the dates are ambiguous.
        multiline: "yes" or "no": whether quoted cells may hold line breaks.
        max_new_tokens: The most tokens that a language model writes. By default 128.
        temperature: The temperature at which a language model samples. Without it, the model always
            takes the likeliest token.
        seed: The seed for that sampling.

    Returns:
        The file as `predictions`, and the number of `examples`.

    Raises:
        ValueError: The folder is not a finished run, the data does not fit it, or `out` exists.
    """
    dialect = _dialect(
        columns=columns, sheet=sheet, encoding=encoding, decimal=decimal, dates=dates,
        multiline=multiline,
    )  # fmt: skip
    path = storage.new_file(out, "predictions.csv")
    finished, counter = _open(run, model, trust_code, device), itertools.count()
    how = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    how = {name: value for name, value in how.items() if value is not None}
    rows: Iterable[Sequence[Any]]
    if isinstance(finished, LanguageRun):
        header, rows = ["row", "prediction"], Writer(finished)._rows(str(data), dialect, **how)
    elif how:
        raise ValueError(f"{next(iter(how))} applies to language models only")
    elif isinstance(finished, VisionRun):
        header, rows = ["file", "caption", "remark"], finished.captions(str(data), images, dialect)
    else:
        header, rows = _predicted(finished, str(data), dialect)
    with storage.replacing(path) as file:
        for line, _ in zip(report.csv_lines(header, rows), counter, strict=False):
            file.write(line.encode(errors="replace"))
    return {"predictions": str(path), "examples": next(counter) - 1}
