"""Finds the people behind the rows of another library's data set."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..data import overlap, people, wording
from ..data.ids import number_units
from ..data.statistics import NOBODY
from ..data.tables.cells import normal
from ..dp import PrivacyError

MOST_READ = 4096  # of the records of a data set that may be slow to load
MOST_SCANNED = 2**16  # of those that are quick to read
CONTENT = ("text", "prompt", "completion", "chosen", "rejected", "label", "labels")  # never an id
TEXTS = ("input_ids", "prompt_ids", "chosen_ids", "rejected_ids")


def column(dataset: Any, name: str) -> list[Any] | None:
    """None if the records have no such field."""
    if hasattr(dataset, "column_names") and name in dataset.column_names:
        return list(dataset.with_format(None)[name])
    try:
        return [dataset[row][name] for row in range(len(dataset))]
    except (KeyError, TypeError, IndexError, ValueError):
        return None


def unit_ids(dataset: Any, name: str) -> list[Any]:
    """Each row's id. The engine later merges different spellings of one id."""
    if (ids := column(dataset, name)) is None:
        raise ValueError(f"the training data has no column {name!r}, which unit names")
    if len(missing := np.flatnonzero(number_units(ids) == NOBODY)):
        raise PrivacyError(
            f"row {missing[0]} has {ids[missing[0]]!r:.40} in {name!r}, which identifies nobody. "
            "Such rows could belong to anyone, so they cannot be protected: fill in their ids, "
            "or filter them out of the training data."
        )
    return ids


def refuse_undecided(dataset: Any, unit: str | None, ids: list[Any] | None) -> None:
    """A field that looks like a person's id, and repeats across units, needs a decision."""
    if unit and wording.names_subjects(unit):
        return
    stored = isinstance(dataset, list) or hasattr(dataset, "column_names")
    dataset = dataset.with_format(None) if hasattr(dataset, "column_names") else dataset
    if not isinstance(first := dataset[0], Mapping):
        return
    keys = [key for key in first if key not in (*CONTENT, unit) and _possible_ids(first, [key])]
    # Records that may be slow to load are read only if a name gives cause.
    if not (keys and (stored or any(map(wording.may_name_people, _possible_ids(first, keys))))):
        return
    rows = range(min(len(dataset), MOST_SCANNED if stored else MOST_READ))
    if hasattr(dataset, "select_columns"):
        dataset = dataset.select_columns(keys).select(rows).to_list()
    columns = people.id_columns([_possible_ids(dataset[row], keys) for row in rows])
    units = None if ids is None else number_units(ids[: len(rows)])
    if found := people.undecided(columns, {}, unit, units):
        spelled = {normal(key): key for key in keys}
        name, *_ = found = [spelled.get(own, own) for own in found]
        remedy = f"pass unit={name!r}" if name in keys else "make it a column, and pass it as unit"
        raise PrivacyError(
            f"{people.finding(found)} To protect each person, {remedy} to Privacy. If it names no "
            "person, or not those whom you mean to protect, remove it from the training data.",
        )


def refuse_copies(dataset: Any) -> None:
    """Refuses duplicated texts by their content, since copies that were made before tokenising
    share no memory."""
    if hasattr(dataset, "column_names"):
        first = dataset.with_format(None)[0]
    elif not (isinstance(dataset, list) and isinstance(first := dataset[0], Mapping)):
        return
    if not any(key in first for key in TEXTS):
        return
    keys = [key for key in (*TEXTS, "attention_mask", "labels") if key in first]
    rows = range(0, len(dataset), len(dataset) // MOST_SCANNED + 1)
    if isinstance(dataset, list):
        records = (dataset[row] for row in rows)
    else:
        records = dataset.with_format("numpy").select_columns(keys).select(rows)
    if copies := overlap.copied_texts(map(_tokens, records)):
        raise PrivacyError(
            f"at least {copies} training records are exact copies of others, and ε is for one "
            "copy. Remove them, and weight the loss in place of oversampling; or pass as unit a "
            "column that identifies the person behind each row.",
        )


def _tokens(record: Mapping[str, Any]) -> np.ndarray:
    """Without padding, and with the labels if they are a text of their own."""
    ids = np.concatenate([np.ravel(record[key]) for key in TEXTS if key in record])
    mask, labels = (np.ravel(record.get(key, ())) for key in ("attention_mask", "labels"))
    own = ids[mask != 0] if mask.shape == ids.shape else ids
    return np.r_[own, labels] if 1 < len(labels) != len(ids) else own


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
