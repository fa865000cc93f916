"""Finds a table's header, and tells it from a record. A header is published, so a record must never
pass for one. Looking at the records can only raise an error, so it needs no noise."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from .cells import Cells, normal
from .table import Table, typed

Row = Sequence[object]

MOST_TITLE_LINES = 20
SAMPLED_ROWS, SAMPLED_COLUMNS = 1000, 60
ALONE = {"text", "messages", "prompt"}  # may be a table's only column, and so are not its title
USUAL_NAMES = re.compile(
    r"(?<![a-z])(label|class|target|id|name|text|sentence|review|content|title|date|messages|prompt"
    r"|completion|caption|image|file)s?(?![a-z])"
)
NAME_COLUMNS = "name its columns with --columns a,b,c"


class NoHeader(LookupError):
    """No line names any of the wanted columns. Its text says what the file has instead."""


class Sign(Enum):
    """The evidence from one column on whether its top cell is a name or a value."""

    VALUE = auto()  # it is like the cells below
    NAME = auto()  # it is of another kind, as a word above numbers
    NEW = auto()  # it is not among the column's few categories, so a name or a rare category
    NONE = auto()


@dataclass(frozen=True)
class Naming:
    """What the user has said of the columns' names."""

    given: Sequence[str] = ()  # by --columns
    optional: Collection[str] = ()  # the labels' columns, which a file to predict for may lack
    declared: Collection[str] = ()  # those that have a rule

    def vouches_for(self, header: Row) -> bool:
        names = set(map(normal, header)) - {""}
        return bool(names & set(map(normal, self.declared))) or names == {*map(normal, self.given)}

    def is_header(self, row: Row) -> bool:
        """Whether this first row names the given columns itself, in any order."""
        names, given = set(map(normal, row)) - {""}, set(map(normal, self.given))
        words = [name for name in names & given if not name.isdigit()]
        return names == given or (len(words) > len(names) / 2 and len(words) > 1)

    def choices(self) -> list[list[str]]:
        return [[*self.given], [name for name in self.given if normal(name) not in self.optional]]


def _is_series(names: np.ndarray, fit: np.ndarray) -> bool:
    """Whether these numbers are positions, years, wavelengths or the like. `fit` says which of them
    lie within their columns' ranges."""
    steps = np.diff(names)
    if not len(names) or not ((steps > 0).all() or (steps < 0).all()):
        return False
    counted = len(names) > 1 and names[0] in (0, 1) and (steps == 1).all()
    regular = len(names) > 2 and np.allclose(steps, steps[0])
    years = ((names >= 1900) & (names <= 2100) & (names % 1 == 0)).all()
    unlike = (years or len(names) > 3) and fit.mean() < 0.5
    return bool(counted or regular or unlike or len(names) >= 12)


def _shape(text: str) -> str:
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", text))


def _sign_of_text(top: str, below: list[str]) -> Sign:
    counts = Counter(below)
    # pandas tells equal names apart as no and no.1. A column may hold its own name as a tick.
    if (counts[top] or counts[re.sub(r"\.\d+$", "", top)]) and len(counts) > 1:
        return Sign.VALUE if len(below) >= 12 else Sign.NONE
    if np.median([text.count(" ") for text in below]) >= 3:
        return Sign.VALUE if top.count(" ") >= 3 else Sign.NAME
    shape, alike = Counter(map(_shape, below)).most_common(1)[0]
    if len(counts) <= len(below) / 5:
        return Sign.NEW
    if alike > len(below) / 2 and shape != "a" and not USUAL_NAMES.search(top):
        if _shape(top) == shape:  # a code, an address, a first name with a surname
            return Sign.VALUE
        return Sign.NAME if _shape(top) == "a" and re.search("[0@]", shape) else Sign.NONE
    return Sign.NONE


def _signs(rows: Sequence[Row]) -> Counter[Sign]:
    """Counts the columns' evidence on the first row."""
    top, places = rows[0], [i for i, name in enumerate(rows[0]) if normal(name)]
    if len(places) > SAMPLED_COLUMNS:
        places = places[: SAMPLED_COLUMNS - 1] + places[-1:]
    body = [[row[i] for i in places] for row in rows[1:] if places and len(row) > places[-1]]
    if not body:
        return Counter()
    cells = Cells(typed([cell for row in ([top[i] for i in places], *body) for cell in row]))
    codes = cells.codes.reshape(-1, len(places)).T
    numbers, days = cells.values(None), cells.dates.read(None)
    values, keys = np.where(np.isnan(numbers), days, numbers), np.array(cells.keys.to_pylist(), "O")
    # Files that were joined end to end have their header again, in a few rows.
    again = (keys[codes[:, 1:]] == keys[codes[:, :1]]).mean(0) > 0.5
    if again.sum() <= max(2, len(again) / 10):
        codes = codes[:, np.r_[True, ~again]]
    signs, names, fit = Counter[Sign](), [], []
    for first, below in ((own[0], own[1:][~cells.missing[own[1:]]]) for own in codes):
        known = values[below][np.isfinite(values[below])]
        if cells.missing[first] or not len(below) or keys[first].startswith("unnamed: "):
            continue
        if np.isfinite(values[first]) and len(known):
            names.append(values[first])
            fit.append(known.min() <= values[first] <= known.max())
        elif len(known) > 0.9 * len(below):
            renamed = re.fullmatch(r"-?\d*\.\d+\.\d+", keys[first])  # a number, by pandas
            again_below = np.count_nonzero(keys[below] == keys[first]) > 1
            signs[Sign.VALUE if renamed or again_below else Sign.NAME] += 1
        else:
            signs[_sign_of_text(keys[first], keys[below].tolist())] += 1
    signs[Sign.VALUE] += 0 if _is_series(np.array(names), np.array(fit)) else len(names)
    return signs


def is_record(rows: Sequence[Row]) -> bool:
    """Whether the first of these rows looks like the others."""
    signs = _signs(rows)
    return signs[Sign.VALUE] > signs[Sign.NAME] + 0.4 * signs[Sign.NEW]


def _is_plainly_header(rows: Sequence[Row]) -> bool:
    signs = _signs(rows)
    usual = any(USUAL_NAMES.fullmatch(normal(name)) for name in rows[0])
    return signs[Sign.VALUE] < signs[Sign.NAME] + usual


def listing(rows: Sequence[Row]) -> str:
    """The names in the first row, for a message. If it may be a record they are left out, or the
    user would pick one of its cells for the label."""
    if not _is_plainly_header(rows):
        return f"if it has no header, {NAME_COLUMNS}"
    return f"it has {', '.join([*filter(None, map(normal, rows[0]))][:12]):.200}"


def sample(table: Table) -> list[Row]:
    """The table's header, followed by its first records."""
    names = [*table.spellings]
    names = names[: SAMPLED_COLUMNS - 1] + names[SAMPLED_COLUMNS - 1 :][-1:]
    return [names, *zip(*(table.first_cells(name, SAMPLED_ROWS) for name in names), strict=True)]


def refuse_record(where: object, rows: Sequence[Row], naming: Naming) -> None:
    if not naming.vouches_for(rows[0]) and is_record(rows):
        raise ValueError(
            f"{where}: its first line looks like a record, not a header, and a header is "
            f"published. Please {NAME_COLUMNS}. A header of just those names is skipped"
        )


def refuse_record_as_names(where: object, rows: Sequence[Row], naming: Naming) -> None:
    """As `refuse_record`, for a table that another program has read, such as a DataFrame."""
    if not naming.vouches_for(rows[0]) and is_record(rows):
        raise ValueError(
            f"the columns' names of {where} look like a record, and they are published. If its "
            "file has no header, read that with names=[...] in pandas, or with --columns a,b,c. "
            "If they are true names, give one of them a rule in the schema"
        )


def given_names(where: object, rows: Sequence[Row], naming: Naming) -> list[str] | None:
    """The names for a file with these first rows, or None if it has its own."""
    if not naming.given or not rows or naming.is_header(rows[0]):
        return None
    signs = _signs(rows)
    if signs[Sign.NAME] and not signs[Sign.VALUE]:
        raise ValueError(
            f"{where} has a header of its own ({listing(rows)}), unlike --columns: leave that "
            "option out"
        )
    width = Counter(map(len, rows)).most_common(1)[0][0]
    filled = max((i + 1 for row in rows for i, cell in enumerate(row) if normal(cell)), default=0)
    for names in naming.choices():
        if min(width, filled) <= len(names) <= width:
            return names
    raise ValueError(f"{where} has {width} columns, but --columns names {len(naming.given)}")


def find_header(candidates: Sequence[Row], wanted: Sequence[str]) -> int | None:
    """The first candidate with several names, one of them wanted. It stands above every record, so
    that none of those can take its place."""
    named = [[*filter(None, map(normal, cells))] for cells in candidates]
    if named and len(named[0]) == 1 and named[0][0] in set(wanted) & ALONE:
        return 0
    for least in (2, 1):
        for place, names in enumerate(named):
            if len(names) >= least and (not wanted or set(wanted).intersection(names)):
                return place
    return None


def widest(candidates: Sequence[Row]) -> int:
    """The index of the first row with about as many cells as any, which is below any title."""
    widths = [sum(map(bool, map(normal, cells))) for cells in candidates]
    return next(place for place, width in enumerate(widths) if width > max(widths) * 2 / 3)


def no_header(where: object, rows: Sequence[Row], naming: Naming) -> NoHeader:
    """The error to raise if no wanted column was found. `rows` begin with the likeliest header."""
    if not rows:
        return NoHeader("it is empty")
    refuse_record(where, rows, naming)
    return NoHeader(listing(rows))
