"""Detects columns that identify people.

Without --unit a private run protects single rows, and publishes any value that many rows share. So
the user must decide how such a column is treated.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import overlap, wording
from .ids import named_units, splits, units_of
from .manifest import Rule
from .statistics import NOBODY
from .tables.cells import Cells, normal
from .tables.table import typed

MOST_CATEGORIES = 5  # under a header that may name people
LARGEST_COUNT = 20  # of children, or of a household's members
LONGEST_ID = 100


def _some(cells: Cells) -> Cells:
    return Cells(cells.distinct[: wording.FEWEST_SHORT_SERIALS + 1])


def _texts(cells: Cells) -> list[str]:
    """A sample of a column's distinct texts, without numbers, dates and missing values."""
    if not cells.is_text:
        return []
    some = _some(cells)
    undated = np.isnan(some.dates.read("day-first")) & np.isnan(some.dates.read("month-first"))
    texts = some.spelled.filter(np.isnan(some.values(None)) & ~some.missing & undated)
    return [text[:LONGEST_ID] for text in texts.to_pylist()]


def _rows_per_id(cells: Cells) -> np.ndarray:
    digests, named = units_of(cells)
    return np.unique(digests[cells.codes[named[cells.codes]]], return_counts=True)[1]


def _holds_names(name: str, cells: Cells) -> bool:
    return wording.is_persons_name(name) or wording.are_names(name, _texts(cells))


def _looks_personal(name: str, cells: Cells) -> bool:
    if wording.names_people(name):
        return True
    texts = _texts(cells)
    if len(texts) > 2 and wording.are_personal(texts):
        return True
    if len(cells) <= MOST_CATEGORIES:
        return False
    if len(texts) > len(some := _some(cells)) / 2:
        headed = wording.may_name_people(name) and np.median([t.count(" ") for t in texts]) < 3
        return bool(headed) or wording.are_names(name, texts) or wording.are_codes(name, texts)
    numbers = some.values(None)
    if wording.may_count_people(name) and not (numbers > LARGEST_COUNT).any():
        return False
    return wording.may_name_people(name, by_numbers=True) and not (numbers % 1 > 0).any()


def lists_people(name: str, rule: Rule) -> bool:
    """Whether a column's learnt categories look like people. This reads only the header and the
    noised rule, so the answer may affect what is published."""
    values = [*map(str, rule.get("categories", ()))] if isinstance(rule, dict) else []
    return (
        (len(values) > MOST_CATEGORIES and wording.may_name_people(name))
        or any(wording.are_personal([value]) for value in values)
        or wording.are_names(name, values)
    )


def refuse_as_classes(where: object, name: str, labels: Cells) -> None:
    texts = _texts(labels)
    headed = name != "name" and wording.names_people(name)
    # By given names alone, since two capitalised words are a usual shape for classes too.
    named = wording.are_names(name, texts) and wording.are_names("", [*map(str.lower, texts)])
    if headed or (len(texts) > 2 and (wording.are_personal(texts) or named)):
        raise ValueError(
            f"{where}: the labels look like people's ids or names, and classes are published. If "
            'they are public, declare them in --schema FILE, as {"manifest": 1, "classes": [...]}'
        )


def _open(columns: Mapping[str, Cells], rules: Mapping[str, Rule]) -> list[str]:
    decided = {normal(name) for name, rule in rules.items() if rule != "auto"}
    return [n for n, cells in columns.items() if n not in decided and _looks_personal(n, cells)]


def _spans_units(cells: Cells, units: np.ndarray) -> bool:
    digests, named = units_of(cells)
    rows = named[cells.codes] & (units != NOBODY)
    return splits(digests[cells.codes[rows]], units[rows])


def undecided(
    columns: Mapping[str, Cells],
    rules: Mapping[str, Rule],
    unit: str | None = None,
    units: np.ndarray | None = None,
) -> list[str]:
    """The columns that look like people's ids, repeat, and have no rule, the likeliest unit first.
    This reads every cell without noise, so the result may only be used to raise an error.

    If `units` is given, from the column `unit`, only the columns whose people are spread over
    several units count, as patients are over visits or doctors. None counts if the unit already
    names the subjects, as patient_id does.
    """
    if units is not None:
        others = {
            name: cells
            for name, cells in columns.items()
            if wording.names_subjects(name) and not wording.is_persons_name(name)
        }
        found = [] if wording.names_subjects(unit or "") else _open(others, rules)
        return [name for name in found if _spans_units(columns[name], units)]
    found = [n for n in _open(columns, rules) if _rows_per_id(columns[n]).max(initial=0) > 1]
    found.sort(
        key=lambda name: (not wording.is_persons_number(name), not wording.names_subjects(name))
    )
    for name in filter(wording.is_persons_number, columns):
        if len(_rows_per_id(columns[name])) == len(columns[name].codes):
            # Each row has a person's number of its own, so equal names are namesakes'.
            return [name for name in found if not _holds_names(name, columns[name])]
    return found


def refuse_shared(
    train: Mapping[str, Cells], test: Mapping[str, Cells], rules: Mapping[str, Rule]
) -> None:
    """Refuses people who are in both parts, for a run without --unit. Names are skipped, since
    people may share one, and so is `id`, which may just number each file's rows."""
    for name in _open({name: own for name, own in train.items() if name in test}, rules):
        if name != "id" and not _holds_names(name, train[name]):
            overlap.refuse_shared_people(named_units(train[name]), named_units(test[name]), name)


def short_fields(record: Mapping[Any, Any], prefix: str = "", depth: int = 4) -> dict[str, object]:
    """A record's fields that could be an id. A nested one is named by its path, as
    metadata.user_id."""
    found: dict[str, object] = {}
    for key, value in record.items():
        name = prefix + normal(key)
        if isinstance(value, Mapping):
            found |= short_fields(value, f"{name}.", depth - 1) if depth else {}
        elif wording.may_name_people(name) or (isinstance(value, str) and len(value) < LONGEST_ID):
            found[name] = value
    return found


def id_columns(
    records: Sequence[Mapping[str, object]], but: Sequence[str] = ()
) -> dict[str, Cells]:
    """Gathers the fields of these records into columns, except those in `but`. A field that few
    records have is kept only if its name suggests people."""
    counts = Counter(name for record in records for name in record if name not in but)
    names = [
        n for n in sorted(counts) if counts[n] > len(records) / 10 or wording.may_name_people(n)
    ]
    return {name: Cells(typed([record.get(name) for record in records])) for name in names}


def finding(names: Sequence[str]) -> str:
    others = f" So does {', and '.join(map(repr, names[1:6]))}." if len(names) > 1 else ""
    return f"{names[0]!r} looks like a person's id, and repeats.{others}"


def refuse_undecided(where: object, names: Sequence[str], *, takes_unit: bool = True) -> None:
    if not names:
        return
    name = names[0]
    remedy = f"pass --unit {name!r} (unit= in Python)" if takes_unit else "keep one record of each"
    raise ValueError(
        f"{where}: {finding(names)} To protect each person, {remedy}. If it names no person, or "
        "not those whom you mean to protect, give it a rule in --schema FILE, such as "
        f'{{"{name}": "ignore"}}'
    )


def of_file(path: Path) -> str:
    """A code such as patient_17 in a file's path within its folder, or else nothing."""
    found = wording.CODE_IN_A_PATH.search(path.as_posix().lower())
    return found[0] if found else ""
