"""ONNX nodes that read a table's cells as `predict` does."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.tables import features

FLOAT, INT64, STRING, DOUBLE = 1, 7, 8, 11
SPACE = r"[\s\pZ]"
WORD_BREAKS = "\n\r\t\xa0\u3000"
PATTERNS_AT_ONCE = 255  # RE2 limits a pattern's size
ISO_DATE = (
    r" *\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
    r"([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d:\d\d)?)? *"
)


def text(value: str) -> np.ndarray:
    """A constant. To a `Graph`, a plain string is the name of a value."""
    return np.array([value], object)


def _any(patterns: Sequence[str]) -> str:
    return patterns[0] if len(patterns) == 1 else f"(?:{'|'.join(patterns)})"


def _letter(letter: str) -> str:
    if letter == " ":
        return f"{SPACE}+"
    forms = {letter, unicodedata.normalize("NFD", letter)}
    if "!" <= letter <= "~":
        forms.add(chr(ord(letter) + 0xFEE0))  # its full-width form
    return _any([*map(re.escape, sorted(forms))])


@functools.cache
def _expansions() -> dict[str, str]:
    """Python's case folding turns some letters into several, as ß into ss, and RE2's does not."""
    found = {own.casefold(): own for own in map(chr, range(0xFFFF, 0, -1))}
    return {key: found[key] for key in sorted(found, key=len, reverse=True) if len(key) > 1}


def pattern(key: str) -> str:
    """A regular expression that, ignoring case, matches the texts whose `Cells.keys` is this
    key."""
    single, found = _expansions(), ""
    # An expansion must not part a letter from its accent.
    for part in re.findall(rf"(?:sss|{'|'.join(single)})(?![\u0300-\u036f])|.", key, re.DOTALL):
        forms = ["ßs", "sß", part] if part == "sss" else sorted({part, single.get(part, part)})
        found += _any(["".join(map(_letter, form)) for form in forms])
    return found


def number_pattern(key: str, decimal: str | None) -> str:
    """A regular expression for the plain spellings of the number `key`, such as 01 and 1.0 for
    1."""
    if not (found := re.fullmatch(r"(-?)(\d+)(?:\.(\d+))?", key)):
        return pattern(key)
    sign, whole, fraction = found.groups()
    mark = {"point": r"\.", "comma": ","}.get(decimal or "", "[.,]")
    group = {"point": "[, ']?", "comma": "[. ']?"}.get(decimal or "", "[ ']?")
    zeros = f"{mark}{fraction}0*" if fraction else f"(?:{mark}0*)?"
    # Before fewer than three digits, either mark is the decimal one.
    if len(short := fraction or "0") < 3:
        zeros = f"(?:{zeros}|[.,]{short}{'0?' * (len(short) < 2)})"
    grouped = f"{int(whole):_}".replace("_", group)
    return (sign or r"\+?") + f"0*{grouped}{zeros}" + {"0": "|false", "1": "|true"}.get(key, "")


class Graph:
    """Builds nodes: `graph.Add(a, 1.0)` returns the name of the result."""

    def __init__(self, onnx: Any, scope: str) -> None:
        self._onnx, self._names = onnx, (f"privkernels/{scope}/{i}" for i in itertools.count())
        self.nodes: list[Any] = []

    def __getattr__(self, op: str) -> Any:
        def add(*inputs: Any, results: int = 1, **attributes: Any) -> str:
            given = [self._name(value) for value in inputs]
            outputs = [*itertools.islice(self._names, results)]
            self.nodes.append(self._onnx.helper.make_node(op, given, outputs, **attributes))
            return outputs[0]

        return add

    def _name(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        return self.Constant(value=self._onnx.numpy_helper.from_array(np.asarray(value)))

    def matches(self, texts: str, patterns: Sequence[str]) -> str:
        """Whether each text matches any of the patterns, ignoring case and surrounding spaces."""
        whole = f"(?i){SPACE}*(?:{'|'.join(patterns)}){SPACE}*"
        return self.RegexFullMatch(texts, pattern=whole)

    def lookup(self, texts: str, patterns: Sequence[str]) -> str:
        """The place of the pattern that each text matches, counted from 1, or else 0. ONNX can
        neither fold case nor trim, so each bit of the place is one match of many patterns."""
        found = self._name(np.int64(0))
        for start in range(0, len(patterns), PATTERNS_AT_ONCE):
            some, place = patterns[start : start + PATTERNS_AT_ONCE], self._name(np.int64(0))
            for bit in (2**i for i in range(len(some).bit_length())):
                own = [each for number, each in enumerate(some, 1) if number & bit]
                place = self.Add(place, self.Where(self.matches(texts, own), bit, 0))
            found = self.Where(self.Greater(place, 0), self.Add(place, start), found)
        return found

    def words(self, texts: str) -> str:
        """Splits texts into [rows, words], padded with empty strings."""
        parts = self.StringConcat(texts, text(" ."))  # so that there is one
        for mark in WORD_BREAKS:
            parts = self.StringSplit(parts, delimiter=mark, results=2)
        return self.Reshape(self.StringSplit(parts, results=2), [0, -1])

    def counts(self, places: str, size: int) -> str:
        """How often each of 1 to `size` occurs in a row of `places`."""
        shape = self.Concat(self.Shape(places, end=1), [size + 1], axis=0)
        ones = self.Expand(1.0, self.Shape(places))
        found = self.ScatterElements(self.Expand(0.0, shape), places, ones, axis=1, reduction="add")
        return self.Slice(found, [1], [size + 1], [1])

    def _fields(self, texts: str, mark: str, count: int, filler: str) -> list[str]:
        """The first `count` fields that `mark` separates. `filler` is appended for texts that have
        too few."""
        filled = self.StringConcat(texts, text(mark + filler))
        delimiter = {} if mark == " " else {"delimiter": mark}  # without one, spaces are trimmed
        parts = self.StringSplit(filled, results=2, **delimiter)
        return [self.Gather(parts, place, axis=1) for place in range(count)]

    def _seconds(self, clock: str) -> str:
        hour, minute, second = (self.Cast(f, to=DOUBLE) for f in self._fields(clock, ":", 3, "0"))
        return self.Add(self.Mul(self.Add(self.Mul(hour, 60.0), minute), 60.0), second)

    def _civil(self, date: str) -> str:
        """Days since 1970 of YYYY-MM-DD. Counting years from March puts the leap day last."""
        year, month, day = (self.Cast(f, to=INT64) for f in self._fields(date, "-", 3, ""))
        year = self.Sub(year, self.Cast(self.Less(month, 3), to=INT64))
        months = self.Mul(self.Mod(self.Add(month, 9), 12), 153)
        within = self.Add(self.Div(self.Add(months, 2), 5), self.Sub(day, 719_469))
        leaps = self.Add(self.Sub(self.Div(year, 4), self.Div(year, 100)), self.Div(year, 400))
        return self.Cast(self.Add(self.Add(self.Mul(year, 365), leaps), within), to=DOUBLE)

    def days(self, texts: str, valid: str) -> str:
        """Days since 1970 in UTC, for the `valid` texts, which match ISO_DATE."""
        date, clock = self._fields(self.Where(valid, texts, text("1970-01-01")), " ", 2, "0:0")
        joined = self.StringConcat(self.StringConcat(date, text("T")), clock)
        date, clock = self._fields(joined, "T", 2, "")
        clock, east = self._fields(self._fields(clock, "Z", 1, "")[0], "+", 2, "0:0")
        clock, west = self._fields(clock, "-", 2, "0:0")
        seconds = self.Add(self._seconds(clock), self.Sub(self._seconds(west), self._seconds(east)))
        return self.Add(self._civil(date), self.Div(seconds, 86_400.0))

    def unless(self, wrong: str, values: str, message: str) -> str:
        """The `values`, or an error if any row is `wrong`. ONNX has no assertion, so this indexes
        out of bounds, in a node whose name the runtime then quotes."""
        return self.Add(values, self.Gather([0.0], self.Cast(wrong, to=INT64), name=message))

    def column(self, values: str) -> str:
        return self.Unsqueeze(self.Cast(values, to=DOUBLE), [1])

    def scaled(self, values: str, low: float, high: float) -> str:
        share = self.Div(
            self.Sub(self.Clip(values, float(low), float(high)), float(low)), float(high - low)
        )
        return self.column(self.Sub(self.Mul(share, 2.0 * features.REACH), float(features.REACH)))
