"""Refuses columns that exist only because of one unit, since their names would publish what that
unit has. This can only raise an error, so it reads every cell without noise."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .cells import Cells, flags
from .table import Table

FEWEST_ROWS = 50  # among fewer, an ordinary column may have just one value
MOST_VALUES = 20  # of one unit's counts


def _is_zero(cells: Cells) -> np.ndarray:
    keys = cells.keys
    return flags(pc.is_in(keys, pa.array(["0", "0.0", "false"], keys.type)))


def _set_rows(cells: Cells) -> np.ndarray:
    return ~(cells.missing | _is_zero(cells))[cells.codes]


def _is_dummy(table: Table, name: str) -> bool:
    """Whether a column is one of pd.get_dummies': PREFIX_VALUE, with at most one of the group set
    in each row."""
    for prefix in (name[: found.end()] for found in re.finditer("[_=]", name)):
        group = [table.cells(own) for own in table.spellings if own.startswith(prefix)]
        if len(group) > 1 and max(map(len, group)) <= 3 and sum(map(_set_rows, group)).max() == 1:  # type: ignore[union-attr]
            return True
    return False


def _is_numbered(table: Table, name: str) -> bool:
    """Whether a column is one of a numbered series, as pixel7 is beside pixel6, so that its name
    reveals nothing."""
    if not (found := re.fullmatch(r"(.*?)(\d+)", name)):
        return False
    stem, width, number = found[1], len(found[2]), int(found[2])
    beside = (f"{stem}{number + step:0{digits}}" for step in (-1, 1) for digits in (1, width))
    return any(own in table.spellings for own in beside)


def refuse_one_units(table: Table, name: str, units: np.ndarray | None) -> None:
    """Refuses a column that only one unit has a value in. A DataFrame that was made from dicts has
    a column for every key of any of them, and one-hot encoding, counting words and pivoting make
    one for every value."""
    if len(table) < FEWEST_ROWS or name.isdigit():
        return
    cells = table.cells(name)

    def is_one_units(rows: np.ndarray) -> bool:
        return len(np.unique(np.flatnonzero(rows) if units is None else units[rows])) == 1

    if not (table.inferred and is_one_units(rows := ~cells.missing[cells.codes])):
        if len(cells) > MOST_VALUES or not is_one_units(rows := _set_rows(cells)):
            return
        if not (_is_dummy(table, name) or (table.inferred and not _is_numbered(table, name))):
            return
    raise ValueError(
        f"only {table.place(int(rows.argmax()))} has the column {name!r}, and its name would be "
        "published. Drop it, or give it a rule in the schema. Categories and texts need no "
        "encoding, so a column that it was made from can stay as it was"
    )
