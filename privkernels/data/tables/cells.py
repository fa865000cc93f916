"""What the cells of a column say. Each is read by itself, and each distinct one only once."""

import functools
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import dates, numbers

MISSING_IN_FORMAT_1 = (
    "", "?", "-", "--", "\u2013", "\u2014", ".", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null",
    "none", "inf", "-inf", "#div/0!", "#value!", "\\n",
)  # fmt: skip
MISSING = (
    *MISSING_IN_FORMAT_1, "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!", "#error!",
    "#field!", "#blocked!", "#getting_data", "#na", "#n/a n/a", "#nv", "#wert!", "#bezug!",
    "#zahl!", "#valeur!", "#¡valor!", "#¡div/0!", "#n/d", "n.a.", "n.a", "n/d", "n.d.", "k.a.",
    "n/k", "nil",
    "missing", "unknown", "undefined", "not available", "not applicable", "not recorded", "no data",
    "(blank)", "(empty)", "(null)", "<null>", "[null]", "---", "..", "...", "??", "???", "-nan",
    "+inf", "infinity", "-infinity", "∞", "-∞", "1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan",
)  # fmt: skip
NARROW = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # full-width forms of ASCII


def spelling(cell: Any) -> str:
    """Without the differences that nobody sees: spaces, and the encoding of accents."""
    return "" if cell is None else " ".join(unicodedata.normalize("NFC", str(cell)).split())


def normal(name: Any) -> str:
    """A column's name."""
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


class Cells:
    """`codes` index the distinct cells, which every other attribute describes."""

    def __init__(self, column: pa.Array | pa.ChunkedArray, version: int = 1) -> None:
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        self.is_text = "string" in str(column.type)
        numeric = str(column.type).startswith(("int", "uint", "double", "float", "half", "bool"))
        if not (numeric or self.is_text):  # dates and decimals, by way of their usual spelling
            zoned = getattr(column.type, "tz", None)
            column = column.cast(pa.timestamp(column.type.unit, "UTC")) if zoned else column
            column = as_text(column) if version else pa.array(map(spelling, column.to_pylist()))
        elif str(column.type) == "halffloat":
            column = column.cast(pa.float32())
        encoded = pc.dictionary_encode(column, null_encoding="encode")
        encoded = encoded.combine_chunks() if isinstance(encoded, pa.ChunkedArray) else encoded
        self.codes, self.distinct = encoded.indices.to_numpy(), encoded.dictionary
        self._numeric, self._version = numeric, version

    def __len__(self) -> int:
        return len(self.distinct)

    @property
    def spelled(self) -> pa.Array:
        texts = pc.ascii_trim_whitespace(as_text(self.distinct))
        return _mapped(texts, pc.match_substring_regex(texts, r"[^ -~]|  "), spelling)

    @property
    def keys(self) -> pa.Array:
        """In lower case."""
        return self._keys(self.spelled)

    @staticmethod
    def _keys(spelled: pa.Array) -> pa.Array:
        foreign = pc.invert(pc.string_is_ascii(spelled))
        return _mapped(pc.ascii_lower(spelled), foreign, lambda t: t.casefold().translate(NARROW))

    @functools.cached_property
    def _parsed(self) -> tuple[numbers.Numbers, dates.Dates, np.ndarray]:
        if self._numeric:
            short = (
                str(self.distinct.type) == "float" and self._version
            )  # 0.1, as a CSV file has it
            values = (self.distinct.cast(pa.string()) if short else self.distinct).cast(
                pa.float64(), safe=False
            )
            found = numbers.Numbers.exactly(values.to_numpy(zero_copy_only=False))
            return found, dates.Dates.none(len(self)), ~np.isfinite(found.values)
        found, rest = numbers.plain(as_text(self.distinct))
        keys = Cells(self.distinct.take(rest)).keys
        found.fill(rest, numbers.parse(keys, self._version))
        if not self.is_text:
            found = numbers.Numbers.exactly(found.values)
        missing = np.isinf(found.values)
        words = MISSING if self._version else MISSING_IN_FORMAT_1
        missing[rest] |= flags(pc.is_in(keys, pa.array(words, keys.type)))
        if self._version:  # a spreadsheet's column that was too narrow
            missing[rest] |= flags(pc.starts_with(keys, "###"))
        other = np.isnan(found.values[rest]) & ~missing[rest] & bool(self._version)
        return found, dates.parse(keys.filter(other), rest[other], len(self)), missing

    @property
    def numbers(self) -> numbers.Numbers:
        return self._parsed[0]

    @property
    def dates(self) -> dates.Dates:
        return self._parsed[1]

    @property
    def missing(self) -> np.ndarray:
        return self._parsed[2]

    def values(self, decimal: str | None) -> np.ndarray:
        """NaN for what is no finite number."""
        return np.where(self.missing, np.nan, self.numbers.read(decimal))

    def words(self) -> tuple[np.ndarray, pa.Array]:
        """Where each cell's words end, and the words end to end."""
        lists = pc.ascii_split_whitespace(self.keys)
        words = pc.replace_substring_regex(lists.flatten(), "[,.;:!?]$", "")
        return lists.offsets.to_numpy(), words


def spread(ends: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From each distinct cell's items to each row's: the items' rows, and their places."""
    lengths = ends[codes + 1] - ends[codes]
    rows = np.repeat(np.arange(len(codes)), lengths)
    return rows, np.arange(len(rows)) + (ends[codes] - lengths.cumsum() + lengths)[rows]
