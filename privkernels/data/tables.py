"""Labelled tables. The header and the schema alone decide how a column is read."""

import functools
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from . import features, rows, spill
from .cells import MISSING, Cells, spelling
from .examples import Examples, Label

TEXT_NAMES = ("text", "sentence", "review", "content")
ROW_NAMES = re.compile(r"|id|idx|index|unnamed: \d+|__index_level_\d+__")
WHOLE = re.compile(r"([-+]?\d{1,18})([.,]0+(?=e)|[.,]0{1,2})?(e\+?0+)?")
CELLS_AT_ONCE = 2**16


def _choose_columns(path: Path, header: list[str], settings: Any) -> dict[str, Any]:
    """Each column that is used, with its rule. The rule "only text" stands alone."""
    schema = features.read_schema(settings.schema) if settings.schema else {}
    only = settings.text_column and rows.normal(settings.text_column)
    if unknown := [name for name in [*schema, *filter(None, [only])] if name not in header]:
        raise ValueError(f"{path} has no column {unknown[0]!r}: it has {', '.join(header[:12])}")
    if rows.normal(settings.label) == only:
        raise ValueError("label and text_column must be two columns")
    others = sorted(name for name in header if name and name != rows.normal(settings.label))
    numbering = [name for name in others if ROW_NAMES.fullmatch(name) and name not in schema]
    used = [name for name in others if name not in numbering and schema.get(name) != "ignore"]
    if not only and (settings.model == "words" or str(settings.model).startswith("hf:")):
        named = [name for name in used if name in TEXT_NAMES] or used
        if len(named) != 1:
            raise ValueError(f"{path}: model {settings.model} reads one column: give --text-column")
        only = named[0]
    if only or (len(used) == 1 and used[0] in TEXT_NAMES and used[0] not in schema):
        return {only or used[0]: "only text"}
    if not used:
        raise ValueError(f"{path} has no column to learn from beside {settings.label!r}")
    if numbering:
        print(f"{path}: left out {', '.join(numbering)}, which numbers the rows", file=sys.stderr)
    return {name: schema.get(name, "auto") for name in used}


class _Labels:
    def __init__(self) -> None:
        self.values: list[str] = []
        self.spellings: dict[Label, str] = {}

    def add(self, cell: Any, where: str) -> None:
        value = (spelled := spelling(cell)).casefold()
        if value in MISSING - {"none", "-", "na"}:  # these may well be classes
            raise ValueError(f"{where}: the label is missing")
        value = str(int(whole[1])) if (whole := WHOLE.fullmatch(value)) else value
        self.values.append(sys.intern(value))
        self.spellings[value] = min(spelled, self.spellings.get(value, spelled))

    def array(self, path: Path) -> np.ndarray:
        counts = Counter(self.values)
        words = [value for value in counts if not WHOLE.fullmatch(value)]
        if (
            0 < len(words) < len(counts)
            and sum(map(counts.__getitem__, words)) < counts.total() / 10
        ):
            raise ValueError(f"{path}: the labels are whole numbers, except {words[0]!r}")
        if len(counts) > max(50, counts.total() / 2):
            raise ValueError(f"{path}: nearly every row has a label of its own; is --label right?")
        return np.array(self.values, dtype=str if words else np.int64)


def _encoded(
    source: Iterator[rows.Row], places: list[int], columns: dict[str, Any], decimal: str | None
) -> np.ndarray:
    cells, encoded, width = Cells(decimal), spill.Appender(np.float16), 0
    declared = functools.partial(Cells(decimal).value, where="the schema")
    rules = {
        name: {"categories": [*map(declared, rule["categories"])]} if "categories" in rule else rule
        for name, rule in columns.items()
    }
    while batch := list(itertools.islice(source, min(4096, CELLS_AT_ONCE // len(places) + 1))):
        values = [[cells.value(row[place], where) for where, row in batch] for place in places]
        encoded.add(block := features.encode(rules, values))
        width = block.shape[1]
    cells.check()
    return encoded.finish((-1, width) if width else (0, 0))


def read(path: Path, settings: Any, columns: dict[str, Any] | None, labelled: bool) -> Examples:
    """`columns` are those of the training data, if this is other data."""
    label = rows.normal(settings.label)
    wanted = [*(columns or ()), *([label] if labelled else ())]
    try:
        header, source = rows.read(path, wanted)
    except LookupError as error:
        advice = ": name it with --label" if labelled else ""
        raise ValueError(f"{path} has no column {wanted[-1]!r} ({error}){advice}") from None
    if absent := [name for name in wanted if name not in header]:
        raise ValueError(f"{path} has no column {absent[0]!r}, which the training data has")
    columns = columns or _choose_columns(path, header, settings)
    places, labels = [header.index(name) for name in columns], _Labels()
    label_at = header.index(label) if labelled else None

    def records() -> Iterator[rows.Row]:
        first_cells: list[str] = []
        for where, cells in source:
            labels.add(0 if label_at is None else cells[label_at], where)
            first_cells = [*first_cells[-1:], rows.normal(cells[0])]
            yield where, cells
        if first_cells[-1:] == ["total"] and first_cells.count("total") == 1:
            raise ValueError(f"{path} ends with a row of totals: remove it")

    if "only text" in columns.values():
        texts = (cells[places[0]] for _, cells in records())
        x: Any = spill.Texts("" if text is None else str(text).strip() for text in texts)
    else:
        x = _encoded(records(), places, columns, settings.decimal)
    if not len(x):
        raise ValueError(f"{path} holds no examples")
    y = labels.array(path)
    return Examples(x, y, labels.spellings if y.dtype.kind == "U" else {}, columns)
