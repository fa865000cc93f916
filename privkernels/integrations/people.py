"""Whose the rows of another library's data set are."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..data import people, wording
from ..data.ids import number_units
from ..data.statistics import NOBODY
from ..data.tables.cells import normal
from ..dp import PrivacyError

MOST_READ = 4096  # of the records of a data set that may be slow to load
MOST_SCANNED = 2**16  # of those that are quick to read
CONTENT = ("text", "prompt", "completion", "chosen", "rejected", "label", "labels")  # never an id


def column(dataset: Any, name: str) -> list[Any] | None:
    """None if the records have no such field."""
    if hasattr(dataset, "column_names") and name in dataset.column_names:
        return list(dataset.with_format(None)[name])
    try:
        return [dataset[row][name] for row in range(len(dataset))]
    except (KeyError, TypeError, IndexError, ValueError):
        return None


def unit_ids(dataset: Any, name: str) -> list[Any]:
    """Each row's id. The engine joins the spellings of one."""
    if (ids := column(dataset, name)) is None:
        raise ValueError(f"the training data has no column {name!r}, which unit names")
    if len(missing := np.flatnonzero(number_units(ids) == NOBODY)):
        raise PrivacyError(
            f"row {missing[0]} has {ids[missing[0]]!r:.40} in {name!r}, which identifies nobody. "
            "Such rows could belong to anyone, so they cannot be protected: fill in their ids, "
            "or filter them out of the training data."
        )
    return ids


def refuse_undecided(dataset: Any) -> None:
    """Without a unit, a field that looks like a person's id, and repeats, needs a decision."""
    stored = isinstance(dataset, list) or hasattr(dataset, "column_names")
    dataset = dataset.with_format(None) if hasattr(dataset, "column_names") else dataset
    if not isinstance(first := dataset[0], Mapping):
        return
    keys = [key for key in first if key not in CONTENT and _possible_ids(first, [key])]
    # Records that may be slow to load are read only if a name gives cause.
    if not (keys and (stored or any(map(wording.may_name_people, _possible_ids(first, keys))))):
        return
    rows = range(min(len(dataset), MOST_SCANNED if stored else MOST_READ))
    if hasattr(dataset, "select_columns"):
        dataset = dataset.select_columns(keys).select(rows).to_list()
    columns = people.id_columns([_possible_ids(dataset[row], keys) for row in rows])
    if found := people.undecided(columns, {}):
        name = min(found, key=lambda own: not wording.is_persons_number(own))
        name = next((key for key in keys if normal(key) == name), name)
        remedy = f"pass unit={name!r}" if name in keys else "make it a column, and pass it as unit"
        raise PrivacyError(
            f"{name!r} looks like a person's id, and repeats. To protect each person, {remedy} to "
            "Privacy. If it names no person, or single rows are what you mean to protect, remove "
            "it from the training data."
        )


def _possible_ids(record: Mapping[Any, Any], keys: list[Any]) -> dict[str, object]:
    fields: dict[str, Any] = people.short_fields(
        {key: record.get(key) for key in keys if isinstance(key, str)}
    )
    return {
        name: value.item() if hasattr(value, "item") else value
        for name, value in fields.items()
        if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0)
    }


def share_people(training: Any, held: Any, name: str) -> bool:
    if not (others := column(held, name)) or not (own := column(training, name)):
        return False
    people = number_units([*own, *others])
    return bool({*people[: len(own)].tolist()} & {*people[len(own) :].tolist()} - {NOBODY})
