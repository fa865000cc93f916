"""What the cells of a column say. Each is read by itself, and each distinct one only once."""

import functools
import unicodedata
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import dates, durations, numbers
from .texts import matches

MISSING = (
    "", "?", "-", "--", "\u2013", "\u2014", ".", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null",
    "none", "inf", "-inf", "#div/0!", "#value!", "\\n",
    "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!", "#error!",
    "#field!", "#blocked!", "#getting_data", "#na", "#n/a n/a", "#nv", "#wert!", "#bezug!",
    "#zahl!", "#valeur!", "#¡valor!", "#¡div/0!", "#n/d", "n.a.", "n.a", "n/d", "n.d.", "k.a.",
    "n/k", "nil",
    "missing", "unknown", "undefined", "not available", "not applicable", "not recorded", "no data",
    "(blank)", "(empty)", "(null)", "<null>", "[null]", "---", "..", "...", "??", "???", "-nan",
    "+inf", "infinity", "-infinity", "∞", "-∞", "1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan",
)  # fmt: skip
NARROW = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # full-width forms of ASCII


def spelling(cell: Any) -> str:
    """A cell's text, with its white space and its accents (NFC) normalised."""
    return "" if cell is None else " ".join(unicodedata.normalize("NFC", str(cell)).split())


def normal(name: Any) -> str:
    """A column's name in the form that is compared: its `spelling`, in lower case and without
    quotes."""
    return spelling(name).strip('" ').casefold()


def flags(array: pa.Array) -> np.ndarray:
    return array.fill_null(False).to_numpy(zero_copy_only=False)


def as_text(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    return array.cast(pa.large_string()).fill_null("")


def _mapped(texts: pa.Array, where: pa.Array, function: Any) -> pa.Array:
    if not where.true_count:
        return texts
    changed = [*map(function, texts.filter(where).to_pylist())]
    return pc.replace_with_mask(texts, where, pa.array(changed, texts.type))


def _is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


class Parsed(NamedTuple):
    numbers: numbers.Numbers
    dates: dates.Dates
    missing: np.ndarray


class Cells:
    """A dictionary-encoded column. `codes` has each row's index into `distinct`. The length and
    every other attribute are per distinct cell, and not per row."""

    def __init__(self, column: pa.Array | pa.ChunkedArray) -> None:
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        self.is_text = "string" in str(column.type)
        self._numeric = _is_numeric(column.type)
        if getattr(column.type, "tz", None):
            column = column.cast(pa.timestamp(column.type.unit, "UTC"))
        if not (self._numeric or self.is_text):
            column = self._written(column)
        elif str(column.type) == "halffloat":
            column = column.cast(pa.float32())
        encoded = pc.dictionary_encode(column, null_encoding="encode")
        encoded = encoded.combine_chunks() if isinstance(encoded, pa.ChunkedArray) else encoded
        self.codes, self.distinct = encoded.indices.to_numpy(), encoded.dictionary

    @staticmethod
    def _written(column: pa.Array | pa.ChunkedArray) -> pa.Array:
        """Dates, durations and decimals are read by way of their usual spelling."""
        if pa.types.is_duration(column.type):  # Arrow would write a count of its own unit
            spans = column.cast(pa.duration("us"), safe=False).to_pylist()
            return pa.array(map(spelling, spans), pa.large_string())
        return as_text(column)

    def __len__(self) -> int:
        return len(self.distinct)

    @property
    def spelled(self) -> pa.Array:
        texts = pc.ascii_trim_whitespace(as_text(self.distinct))
        return _mapped(texts, pc.match_substring_regex(texts, r"[^ -~]|  "), spelling)

    @property
    def keys(self) -> pa.Array:
        """Each cell's normalised spelling, in lower case."""
        return self._keys(self.spelled)

    @staticmethod
    def _keys(spelled: pa.Array) -> pa.Array:
        foreign = pc.invert(pc.string_is_ascii(spelled))
        return _mapped(pc.ascii_lower(spelled), foreign, lambda t: t.casefold().translate(NARROW))

    def _exact(self) -> np.ndarray:
        """A numeric column as float64. A float32 goes through its text, so that 0.1 equals a CSV
        file's 0.1."""
        short = self.distinct.type == pa.float32()
        values = self.distinct.cast(pa.string()) if short else self.distinct
        return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)

    @staticmethod
    def _parse(keys: pa.Array, places: np.ndarray, size: int) -> Parsed:
        """Parses the cells that are not plain numbers. `places` are their indices among all `size`
        cells."""
        found = numbers.parse(keys)
        found.values = np.fmax(found.values, durations.parse(keys))
        # A spreadsheet shows ### where its column is too narrow.
        missing = flags(pc.is_in(keys, pa.array(MISSING, keys.type))) | matches(keys, "^###")
        other = np.isnan(found.values) & ~missing
        return Parsed(found, dates.parse(keys.filter(other), places[other], size), missing)

    @functools.cached_property
    def _parsed(self) -> Parsed:
        if self._numeric:
            found = numbers.Numbers.exactly(self._exact())
            return Parsed(found, dates.Dates.none(len(self)), ~np.isfinite(found.values))
        found, rest = numbers.plain(as_text(self.distinct))
        others = self._parse(Cells(self.distinct.take(rest)).keys, rest, len(self))
        found.fill(rest, others.numbers)
        if not self.is_text:
            found = numbers.Numbers.exactly(found.values)
        missing = np.isinf(found.values)
        missing[rest] |= others.missing
        return Parsed(found, others.dates, missing)

    @property
    def numbers(self) -> numbers.Numbers:
        return self._parsed.numbers

    @property
    def dates(self) -> dates.Dates:
        return self._parsed.dates

    @property
    def missing(self) -> np.ndarray:
        return self._parsed.missing

    @property
    def has_unit(self) -> np.ndarray:
        """Whether a cell is more than a bare number, as 10%, $5 and 30 min are. As a category or a
        class it is then known by its spelling."""
        if self._numeric:
            return np.zeros(len(self), bool)
        return ~matches(self.keys, rf"^([-+]?[\d.,{numbers.SPACERS}]+(e[-+]?\d+)?|true|false)$")

    def values(self, decimal: str | None) -> np.ndarray:
        """Each cell as a number, or NaN if it is not a finite one."""
        return np.where(self.missing, np.nan, self.numbers.read(decimal))

    def words(self) -> tuple[np.ndarray, pa.Array]:
        """All cells' words in one array, preceded by the offsets at which each cell's begin."""
        lists = pc.ascii_split_whitespace(self.keys)
        words = pc.replace_substring_regex(lists.flatten(), "[,.;:!?]$", "")
        return lists.offsets.to_numpy(), words


def spread(ends: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Expands lists of items from the distinct cells to the rows. Cell c has the items ends[c] to
    ends[c + 1]. Returns the row and the item's index for each item of each row."""
    lengths = ends[codes + 1] - ends[codes]
    rows = np.repeat(np.arange(len(codes)), lengths)
    return rows, np.arange(len(rows)) + (ends[codes] - lengths.cumsum() + lengths)[rows]
