"""A table that a trained model is to read, which may be written unlike its training data."""

import sys

import numpy as np
import pyarrow.compute as pc

from ..legacy import conventions_of
from ..manifest import Manifest
from . import features
from .cells import flags, normal
from .dates import DAY_FIRST, MONTH_FIRST
from .numbers import COMMA, POINT
from .table import Table, typed

FEWEST_ROWS = 10  # with fewer, an empty column gets no warning
OPPOSITES = {"point": COMMA, "comma": POINT, "day-first": MONTH_FIRST, "month-first": DAY_FIRST}


def without_disproved(table: Table, manifest: Manifest) -> Manifest:
    """Unsets the manifest's decimal mark or order of dates if a cell contradicts it. A cell that
    could be read either way is then refused."""
    rules = features.used(manifest)
    if manifest.task == "regress":
        rules |= {normal(manifest.label): "number"}
    for name, rule in rules.items():
        if manifest.dates and "dates" in rule:
            if OPPOSITES[manifest.dates] in table.cells(name).dates.shows:
                manifest = manifest.but(dates=None)
        elif manifest.decimal and (rule == "number" or "range" in rule):
            proofs = table.cells(name).numbers.shows
            manifest = (
                manifest.but(decimal=None) if OPPOSITES[manifest.decimal] in proofs else manifest
            )
    return manifest


def check_columns(table: Table, manifest: Manifest) -> None:
    """Refuses, or warns of, a column that its rule mostly cannot read, since it would silently
    count as missing. Unknown categories only get a warning: new data may well have a new one
    throughout, such as its month."""
    for note in table.notes:
        print(note, file=sys.stderr)
    for name, rule in features.used(manifest).items():
        if len(table) >= FEWEST_ROWS and table.cells(name).missing.all():
            print(f"{table.where}: no record has a value for {name!r}.", file=sys.stderr)
        if rule == "number" or "range" in rule:
            kind, read = "number", np.isfinite(table.cells(name).values(manifest.decimal))
        elif "dates" in rule:
            kind, read = "date", np.isfinite(table.cells(name).dates.read(manifest.dates))
        elif isinstance(rule, dict) and "categories" in rule:
            keys = features.category_keys(table.cells(name), manifest.decimal)
            known = features.category_keys(
                table.cell_reader(typed(rule["categories"])), manifest.decimal
            )
            kind, read = "known category", flags(pc.is_in(keys, known))
        else:
            continue
        cells = table.cells(name)
        unread = ~read & ~cells.missing
        if unread[cells.codes].sum() <= 4 * read[cells.codes].sum():
            continue
        row = int(unread[cells.codes].argmax())
        found = f"{table.place(row)}: {table.column(name)[row]!s:.40} is no {kind}"
        if kind != "known category" and unread.sum() > 2 and conventions_of(manifest).refuses_doubt:
            raise ValueError(
                f"{found}, nor are most cells of {name!r}. Write them as in the training data, or "
                "empty the column if it is to count as missing"
            )
        print(f"{found}, so the model makes little or no use of {name!r}.", file=sys.stderr)
