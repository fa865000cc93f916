"""Whose the rows of another library's data set are."""

from typing import Any

import numpy as np

from ..data.ids import number_units
from ..data.statistics import NOBODY
from ..dp import PrivacyError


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


def share_people(training: Any, held: Any, name: str) -> bool:
    if not (others := column(held, name)) or not (own := column(training, name)):
        return False
    people = number_units([*own, *others])
    return bool({*people[: len(own)].tolist()} & {*people[len(own) :].tolist()} - {NOBODY})
