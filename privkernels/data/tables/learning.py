"""Completes a table's manifest. What it publishes comes from the statistics alone."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .. import ranges, wording
from ..legacy import conventions_of
from ..manifest import Manifest, Rule
from ..statistics import Statistics
from . import dates
from .cells import Cells, flags, spread
from .features import category_keys
from .numbers import COMMA, POINT
from .table import MOST_COLUMNS, Table

MISSING, NEGATIVE, ZERO, POSITIVE, DATE, NAME, PROSE = range(7)
MOST_CATEGORIES, MOST_WORDS = 1000, 4000
KEYS_OF_A_UNIT = 64
LABELS_FOR_A_PIECE = 12  # in deviations of the noise on a count that takes the whole preparation
LEAST_COVERED = 0.25  # the share of a column's cells that its categories must account for
EPOCH = dates.days("2035-01-01")  # dates' ranges are learnt as distances from this


def owners(units: np.ndarray | None, rows: np.ndarray) -> np.ndarray:
    return rows if units is None else units[rows]


def dialect(
    columns: list[Cells],
    manifest: Manifest,
    units: np.ndarray | None,
    statistics: Statistics,
    share: float,
    *,
    inferred: bool = False,
) -> Manifest:
    """Learns the decimal mark and the order of day and month, where enough records prove one. If
    another program `inferred` the types, numbers do not count: there one word turns a whole column
    into texts, which would give one record too much influence."""
    votes = np.zeros((len(columns[0].codes) if columns else 0, 4), bool)
    for cells in columns:
        for first, shows in ((0, cells.numbers.shows * (not inferred)), (2, cells.dates.shows)):
            for choice in (0, 1) if shows.any() else ():
                votes[:, first + choice] |= (shows == choice + 1)[cells.codes]
    counts = statistics.total(votes, units, 2**0.5, share)
    least = 5 + 4 * statistics.noise(2**0.5, share)

    def winner(own: np.ndarray, names: tuple[str, str]) -> str | None:
        return names[own.argmax()] if own.max() >= max(least, 5 * own.min()) else None

    return manifest.but(
        decimal=manifest.decimal or winner(counts[:2], ("point", "comma")),
        dates=manifest.dates or winner(counts[2:], ("day-first", "month-first")),
    )


def refuse_dates_as_texts(table: Table, name: str) -> None:
    """pandas keeps a whole column of dates as texts if one does not fit. Only texts prove an order
    of day and month, so to publish that order would give the odd record away."""
    cells = table.cells(name)
    proofs, dated = set(cells.dates.shows.tolist()) - {0}, np.isfinite(cells.dates.read(None))
    if not proofs or dated[cells.codes].mean() < (~cells.missing)[cells.codes].mean() / 2:
        return
    filled = flags(pc.not_equal(cells.keys, ""))
    forms = pc.replace_substring_regex(cells.keys.filter(filled), r"\d+", "0").unique()
    if len(proofs) > 1 or len(forms) > 1 or (filled & ~dated).any():
        raise ValueError(
            f"{table.where}: not every cell of {name!r} is a date in the same form. Convert the "
            "column, or pass --dates day-first or --dates month-first"
        )


def refuse_doubt(table: Table, manifest: Manifest, numeric: list[str], dated: list[str]) -> None:
    """Refuses numbers and dates that could be read in two ways. Only the data's owner sees the
    error, so this reads every cell without noise."""

    def refuse(name: str, doubtful: np.ndarray, advice: str) -> None:
        if doubtful.any():
            row = int(doubtful[table.cells(name).codes].argmax())
            raise ValueError(f"{table.place(row)}: {table.column(name)[row]} may {advice}")

    numeric = [] if manifest.decimal else numeric
    proofs = sum(np.bincount(table.cells(n).numbers.shows, minlength=3) for n in numeric)
    for name in numeric:
        found = table.cells(name).numbers
        point, comma = np.asarray(proofs)[[POINT, COMMA]]
        whole = (found.doubt == 0) & (found.values >= 10)
        german = table.delimiter == ";" or (whole.any() and (found.doubt == POINT).sum() >= 5)
        points = 10 * comma > point or (
            not point and german and conventions_of(manifest).refuses_doubt
        )
        commas = 10 * point > comma or not comma
        refuse(
            name,
            (found.doubt == POINT) & points | (found.doubt == COMMA) & commas,
            "have a decimal mark or a thousands separator: pass --decimal point or --decimal comma",
        )
    for name in [] if manifest.dates else dated:
        advice = "have the day or the month first: pass --dates day-first or --dates month-first"
        refuse(name, table.cells(name).dates.doubt, advice)


def keys(table: Table, units: np.ndarray | None, statistics: Statistics, share: float) -> list[str]:
    """The keys that enough records have, which become the columns of a JSON file."""
    assert table.keys is not None
    rows, places = table.keys
    order, names = np.lexsort((_ranks(list(table.columns))[places], rows)), list(table.columns)
    found = statistics.frequent(places[order], owners(units, rows[order]), MOST_COLUMNS, share)
    return [names[place] for place in found][:MOST_COLUMNS]


def _ranks(names: list[str]) -> np.ndarray:
    return pc.sort_indices(pa.array(names, pa.string())).to_numpy().argsort()


def kinds(cells: Cells, decimal: str | None) -> np.ndarray:
    """The kind of each distinct cell, from MISSING to PROSE."""
    numbers = cells.values(decimal)
    found = np.where(np.isnan(numbers), NAME, ZERO + np.sign(np.nan_to_num(numbers))).astype(int)
    if (found == NAME).any():
        found[np.isfinite(cells.dates.read(None))] = DATE
        texts = np.flatnonzero(found == NAME)
        spelled = Cells(cells.distinct.take(texts)).spelled
        found[texts[flags(pc.greater_equal(pc.count_substring(spelled, " "), 3))]] = PROSE
    found[cells.missing] = MISSING
    return found


def _words_but_names(cells: Cells) -> tuple[np.ndarray, pa.Array]:
    """As `Cells.words`, without people's names and ids. Without a unit, the name of somebody with
    many rows would pass for a common word. Each cell is judged by itself, and names cannot be found
    in one that is all in capitals or in title case."""
    spelled = cells.spelled
    prose = pc.match_substring_regex(spelled, r"(^| )\p{Ll}")
    texts = pc.if_else(
        prose, pc.replace_substring_regex(spelled, wording.NAME_IN_PROSE, ""), spelled
    )
    texts = pc.replace_substring_regex(texts, wording.ID_IN_PROSE, "")
    unnamed = Cells(pc.ascii_trim_whitespace(texts))
    ends, words = unnamed.words()
    owners, places = spread(ends, unnamed.codes)
    return np.r_[0, np.bincount(owners, minlength=len(cells)).cumsum()], words.take(places)


class Column:
    """Learns one column's rule. Call `count_kinds` first. The cells of `unused` rows count as
    missing, since a row of totals, say, would stretch the range."""

    def __init__(
        self,
        cells: Cells,
        manifest: Manifest,
        units: np.ndarray | None,
        statistics: Statistics,
        unused: np.ndarray | bool = False,
    ) -> None:
        self._cells, self._manifest = cells, manifest
        # Noised statistics count units, and exact ones count rows.
        self._size = (manifest.size if statistics.noised else manifest.rows) or 1
        self._units, self._statistics = units, statistics
        self._unused = unused

    def count_kinds(self, share: float) -> None:
        found = kinds(self._cells, self._manifest.decimal)[self._cells.codes]
        found = np.where(self._unused, MISSING, found)
        self._counts = self._statistics.histogram(found, PROSE + 1, self._units, share)
        self._least = 3 * self._statistics.noise(1, share)

    def _present(self, own: float, others: float) -> float:
        return max(1.0, own if others > 2 * self._least or not self._least else self._size)

    def _pieces(self) -> float:
        """How many pieces to cut a number's range into. A rare outcome or a small budget supports
        fewer."""
        rarer = 1 - max(self._manifest.class_shares or [7 / 8])
        if self._manifest.task == "regress":  # where needless pieces show soonest in the error
            rarer = 1 / 40
        return self._size * rarer / (LABELS_FOR_A_PIECE * max(3, self._statistics.noise(1, 1)))

    def range(
        self, share: float, pieces: float = 0, *, dated: bool = False
    ) -> ranges.Spread | None:
        cells, counts, manifest = self._cells, self._counts, self._manifest
        own = counts[DATE] if dated else counts[NEGATIVE : POSITIVE + 1].sum()
        signs = counts[NEGATIVE : POSITIVE + 1] > max(self._least, own / 1000)
        values = (
            cells.dates.read(manifest.dates) - EPOCH if dated else cells.values(manifest.decimal)
        )
        return ranges.learn(
            np.where(self._unused, np.nan, values[cells.codes]),
            (True, False, False) if dated else signs.tolist(),
            self._present(own, counts.sum() - own),
            self._units,
            self._statistics,
            share,
            pieces,
        )

    def _frequent(
        self, names: pa.Array, places: np.ndarray, rows: np.ndarray, most: int, share: float
    ) -> dict[str, float]:
        """The names that enough units share, with their counts, the commonest first."""
        encoded = names.dictionary_encode()
        codes, named = encoded.indices.to_numpy()[places], flags(pc.not_equal(names, ""))[places]
        found = self._statistics.frequent(
            codes[named], owners(self._units, rows[named]), most, share, least=2
        )
        chosen = encoded.dictionary.take(np.array([*found], int)).to_pylist()
        pairs = zip(chosen, found.values(), strict=True)
        return dict(sorted(pairs, key=lambda pair: (-pair[1], pair[0])))

    def rule(self, share: float) -> Rule:
        cells, counts = self._cells, self._counts
        numbers, texts = counts[NEGATIVE : POSITIVE + 1].max(), counts[NAME:].max()
        if max(numbers, texts, counts[DATE]) <= self._least:
            return "ignore" if counts[MISSING] > 10 * self._least else "auto"
        if counts[DATE] > max(numbers, texts):
            low, high = (self.range(share, dated=True) or (-25_000, 0))[:2]
            return {"dates": dates.span(EPOCH + low, EPOCH + high)}
        if counts[NEGATIVE : POSITIVE + 1].sum() > counts[NAME:].sum():
            if (found := self.range(share, self._pieces())) is None:
                return "number"
            rule: dict[str, Any] = {"range": [found.low, found.high]}
            if found.knots:
                rule |= {"knots": found.knots} | ({"zeros": found.zeros} if found.zeros else {})
            return rule
        rows = np.arange(len(cells.codes))
        for_words = 0.0
        if counts[PROSE] > max(self._least, counts[NAME] / 10):
            share, for_words = share / 3, 2 * share / 3
        names = category_keys(cells, self._manifest.decimal)
        most = 1 if self._units is None else KEYS_OF_A_UNIT  # the fewer, the lower the threshold
        categories = self._frequent(names, cells.codes, rows, most, share)
        if for_words and not 0 < len(categories) <= min(50, self._size / 20):
            by_row = self._statistics.noised and self._units is None
            ends, words = _words_but_names(cells) if by_row else cells.words()
            rows, places = spread(ends, cells.codes)
            known = self._frequent(words, places, rows, KEYS_OF_A_UNIT, for_words)
            return {"words": sorted([*known][:MOST_WORDS])} if known else "ignore"
        if categories:
            # Where most values are rare, one that is not may be a frequent visitor's name.
            covered = sum(categories.values()) / self._present(counts[NAME:].sum(), counts[MISSING])
            if self._statistics.noised and self._units is None and covered < LEAST_COVERED:
                return "identifier"
            return {"categories": sorted([*categories][:MOST_CATEGORIES])}
        # A category of one record in fifty would have shown.
        many = self._size > 50 * (2 + 6 * self._statistics.noise(1, share))
        return "identifier" if many else "category"
