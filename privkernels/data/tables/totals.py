"""Rows of totals, which a spreadsheet has among its records. They are refused, since to leave one
out would depend on the rows around it."""

import numpy as np
import pyarrow as pa

from .table import Table
from .texts import matches

WORD = r"(grand|sub|overall|column)?[ -]?totals?"
ALONE = rf"^({WORD}|sum|summe|gesamt\w*|insgesamt|somme|suma|totale|totaal|合计|合計|总计):?$"
WITHIN = rf"(^| ){WORD}\b|^zwischensumme|^sous-total"


def _named(table: Table) -> list[np.ndarray]:
    """The rows that say ALONE in one of their first two cells, and those that say WITHIN."""
    found = np.zeros((2, len(table)), bool)
    for name in [*table.spellings][:2]:
        if not pa.types.is_nested(kind := table.stored(name).type) and "string" in str(kind):
            keys, codes = table.cells(name).keys, table.cells(name).codes
            found |= np.stack([matches(keys, ALONE)[codes], matches(keys, WITHIN)[codes]])
    return [*map(np.flatnonzero, found)]


def _sums_up(values: np.ndarray, fewest: int) -> bool:
    """Whether the last of them is the sum of the others, which chance would seldom give."""
    above, last = np.nan_to_num(values[:-1]), values[-1]
    large = last > max(9, 1.5 * above.max(initial=0))
    return bool(large and np.count_nonzero(above) >= fewest and np.isclose(above.sum(), last))


def refuse(table: Table, rows: np.ndarray, numeric: list[str], decimal: str | None) -> None:
    """Refuses a row of totals among the usable `rows`. A word alone proves little, as in "Subtotal
    colectomy", so the row must be the last one, or hold the sum of those above it."""
    last, (alone, named) = len(table) - 1, _named(table)
    found = [last] if alone.tolist() == [last] else []
    for cells in map(table.cells, numeric):
        values = cells.values(decimal)[cells.codes]
        found += [last] * _sums_up(values, 10)
        groups = np.split(values, named[:2] + 1)[:-1]
        if groups and all(_sums_up(group, 3) for group in groups):
            found += named.tolist()
    if len(usable := rows[np.isin(rows, found)]):
        raise ValueError(f"{table.place(usable[0])} is a row of totals: remove it")
