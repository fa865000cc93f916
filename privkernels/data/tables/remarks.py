"""Notes for a table's owner on how its columns were read. None of them is published."""

import re
from collections.abc import Collection, Iterator

import numpy as np

from ..manifest import ONLY_TEXT, UNUSED, Manifest, Rule
from .cells import normal
from .features import HASHED
from .table import Table

ID_NAMES = re.compile(
    r"(^|[^a-z])(id|uuid|guid|mrn|ssn|nhs|e-?mail)($|[^a-z])|^(name|(patient|customer|person|user|"
    r"subject|member|client|account|case|visit|record)[ _-]?(id|key|no\.?|nr\.?|number|name|#)?)$"
)
MOST_NAMED = 100


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
    return (
        f"{'Columns' if names[1:] else 'Column'} {', '.join(map(repr, names[:MOST_NAMED]))}{more}"
    )


def _as_identifier(table: Table, name: str, rule: Rule, manifest: Manifest) -> Iterator[str]:
    cells = table.cells(name)
    whole = "range" in rule and not (cells.values(manifest.decimal) % 1 > 0).any()
    serial = whole and len(cells) == len(table) > 100
    if rule == "identifier" or ID_NAMES.search(name) or serial:
        use = "left out" if rule in UNUSED else 'a feature unless --schema says "ignore"'
        repeats = len(cells) < len(table) and not manifest.unit
        advice = f" If it names a person, pass --unit {name!r}." if repeats else ""
        yield f"Column {name!r} looks like an identifier, and is {use}.{advice}"


def _unread(table: Table, name: str, rule: Rule, manifest: Manifest) -> Iterator[str]:
    cells = table.cells(name)
    if "range" in rule:
        kind, values = "number", cells.values(manifest.decimal)
    elif "dates" in rule:
        kind, values = "date", cells.dates.read(manifest.dates)
    else:
        return
    if (unread := (np.isnan(values) & ~cells.missing)[cells.codes]).any():
        row = int(unread.argmax())
        yield (
            f"{table.place(row)}: {table.column(name)[row]!s:.40} is not a {kind}, so "
            f"{unread.sum()} such cells of {name!r} count as missing."
        )


def on_cells(table: Table, manifest: Manifest) -> Iterator[str]:
    """Notes on columns that look like identifiers, and on cells that their column's rule cannot
    read."""
    for name, rule in manifest.columns.items():
        if rule != "ignore" and name != normal(manifest.unit) and name in table.spellings:
            yield from _as_identifier(table, name, rule, manifest)
            yield from _unread(table, name, rule, manifest)


def on_columns(table: Table, manifest: Manifest, decided: Collection[str]) -> Iterator[str]:
    """Notes on the columns that are left out or hashed, except those in `decided`."""
    yield from table.notes
    groups: dict[str, list[str]] = {}
    for name in (name for name in table.spellings if name and name not in decided):
        rule = manifest.columns.get(name)
        if rule is None and ONLY_TEXT in manifest.columns.values():
            fate = "left out, since a text model reads one column"
        elif rule is None:
            fate = "left out, since too few records have such a key"
        elif rule not in ("ignore", *HASHED):
            continue
        elif (cells := table.cells(name)).missing.all():
            fate = "empty"
        elif rule == "ignore":
            fate = "left out, since too few records share a value or a word"
        elif rule != "auto" or (np.isnan(cells.values(manifest.decimal)) & ~cells.missing).any():
            fate = "hashed, since no categories could be learnt"
        else:
            continue
        groups.setdefault(fate, []).append(name)
    for fate, names in groups.items():
        advice = " A rule in --schema changes that." * ("share" in fate or "hashed" in fate)
        yield f"{_listed(names)} {'are' if names[1:] else 'is'} {fate}.{advice}"
