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
            f"row {missing[0]} has {ids[missing[0]]!r:.40} in {name!r}, which names nobody. Such "
            "rows may be anybody's, so they cannot be protected: fill in their ids, or filter them "
            "out of the training data.",
            section="batches",
        )
    return ids


def refuse_undecided(dataset: Any) -> None:
    """Without a unit, a column that looks like a person's id, and repeats, needs a decision."""
    if hasattr(dataset, "column_names"):
        dataset, most = dataset.with_format(None), len(dataset)
    else:
        most = len(dataset) if isinstance(dataset, list) else MOST_READ
    if not isinstance(first := dataset[0], Mapping):
        return
    names = {
        normal(name): name
        for name, value in first.items()
        if isinstance(name, str)
        and wording.may_name_people(name)
        and not isinstance(value, list | tuple)
        and not getattr(value, "ndim", 0)
    }
    if not names:
        return
    if hasattr(dataset, "select_columns"):
        dataset = dataset.select_columns([*names.values()]).to_list()
    records = (dataset[row] for row in range(min(most, len(dataset))))
    ids = [{key: _plain(own.get(name)) for key, name in names.items()} for own in records]
    if found := people.undecided(people.id_columns(ids), {}):
        name = names[min(found, key=lambda key: not wording.is_persons_number(key))]
        raise PrivacyError(
            f"{name!r} looks like a person's id, and repeats. To protect each person, pass "
            f"unit={name!r} to Privacy. If it names no person, or single rows are what you mean to "
            "protect, remove the column from the training data, or rename it.",
            section="batches",
        )


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def share_people(training: Any, held: Any, name: str) -> bool:
    if not (others := column(held, name)) or not (own := column(training, name)):
        return False
    people = number_units([*own, *others])
    return bool({*people[: len(own)].tolist()} & {*people[len(own) :].tolist()} - {NOBODY})
