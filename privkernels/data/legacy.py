"""The readers of earlier releases, by which their runs predict and resume. Never improve these.

A run of format 1 has a manifest of version 0, and one of format 2 has one of revision 0.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import chats, ids
from .conventions import Conventions
from .manifest import Manifest
from .tables.cells import MISSING, Cells, Parsed, as_text, flags, spelling
from .tables.dates import ISO, Dates
from .tables.numbers import COMMA, DOLLARS, POINT, Numbers
from .tables.texts import matches

MISSING_IN_FORMAT_1 = (
    "", "?", "-", "--", "\u2013", "\u2014", ".", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null",
    "none", "inf", "-inf", "#div/0!", "#value!", "\\n",
)  # fmt: skip
NO_ID = ("", "nan", "null", "n/a", "#n/a", "<na>")
CODES = (
    "usd|eur|gbp|chf|jpy|cny|rmb|inr|cad|aud|nzd|sek|nok|dkk|pln|czk|huf|brl|mxn|zar|krw|sgd|hkd|"
    r"rub|try|aed|euros?|kr\.?|rs\.?|fr\.|zł|kč|rp|円|元"
)
CURRENCY = rf"[a-z]{{0,3}}\p{{Sc}}|{CODES}"
NUMBER = (
    rf"^(?P<sign>[-+(]?) ?(?P<currency>{CURRENCY})? ?(?P<late>[-(]?) ?(?P<digits>[.,]?\d[\d.,]*)"
    rf"(?P<exponent>e[-+]?\d+)? ?(?P<early>[-)]?) ?(?P<unit>{CURRENCY}|%)?(?P<end>[-)]?)$"
)
IN_FORMAT_1 = r"^\(?[-+]?[$€£¥]? ?-?[.,]?\d[\d.,]*(e[-+]?\d+)? ?[$€£¥%]?[-)]?$"
MONTHS = (
    "january jan januar janvier enero", "february feb februar février febrero",
    "march mar märz mär mrz mars marzo", "april apr avril abril", "may mai mayo",
    "june jun juni juin junio", "july jul juli juillet julio", "august aug août agosto",
    "september sep sept septembre septiembre", "october oct oktober okt octobre octubre",
    "november nov novembre noviembre", "december dec dezember dez décembre diciembre",
)  # fmt: skip
NAMES = {name: month for month, names in enumerate(MONTHS, 1) for name in names.split()}
ORDINAL, WORD = "(?:st|nd|rd|th)?", "[a-zäéû]{3,10}"
DATE = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<a>\d{{1,4}}|{WORD}){ORDINAL}(?P<mark>[-/. 年]*)(?P<b>\d{{1,2}}|{WORD}){ORDINAL}"
    r"[-/., 月]*(?P<c>\d{1,4})日?(?:[t ,]+(?:at )?(?P<hour>\d{1,2}):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,]\d+)?)? ?(?P<half>[ap]m)? ?"
    r"(?:z|utc|gmt|(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?$"
)
SEPARATED = rf"^\D*\d+\D+\d+\D+\d|^\D*\d+\W*{WORD}\W*\d|^[a-z, ]*{WORD}\W*\d+\D+\d"


def _with_decimal(mark: str, other: str) -> str:
    start = rf"[1-9]\d{{0,2}}({other}\d{{2,3}})"
    return rf"^(\d*{mark}\d*|{start}*{other}\d{{3}}{mark}\d*|{start}+{other}\d{{3}})$"


def _numbers(keys: pa.Array, version: int) -> Numbers:
    found = Numbers.exactly(np.full(len(keys), np.nan))
    found.values[matches(keys, "^true$")] = 1
    found.values[matches(keys, rf"^(false|({CURRENCY}) ?-|- ?€)$" if version else "^false$")] = 0
    # Spaces and ticks stand in groups, and a spreadsheet marks a number as text with ' or ="".
    places = np.flatnonzero(matches(keys, r"^\D{0,9}\d[-+\d.,e '\x{2019}]*\D{0,9}$"))
    texts = pc.replace_substring(keys.take(places), "\u2212", "-")
    for _ in range(2):
        texts = pc.replace_substring_regex(texts, r"(\d)[ '\x{2019}](\d{3})\b", r"\1\2")
    if version:
        texts = pc.replace_substring_regex(texts, r"""^'|^="|"$|[.,]-""", "")
    fits = matches(texts, NUMBER if version else IN_FORMAT_1)
    fits &= matches(texts, r"\(") == matches(texts, r"\)")
    texts, places = texts.filter(fits), places[fits]
    parts = pc.extract_regex(texts, NUMBER)
    digits, exponent = parts.field("digits").fill_null(""), parts.field("exponent").fill_null("")
    point = matches(digits, _with_decimal(r"\.", ",") + r"|^\d+$")
    comma = matches(digits, _with_decimal(",", r"\."))
    with_comma = pc.replace_substring(pc.replace_substring(digits, ".", ""), ",", ".")
    cleaned = pc.if_else(comma, with_comma, pc.replace_substring(digits, ",", ""))
    cleaned = pc.binary_join_element_wise(cleaned, exponent, pa.scalar("", digits.type))
    values = pc.if_else(point | comma, cleaned, "nan").cast(pa.float64()).to_numpy()
    negative = matches(texts, r"^\D*[-(]|-\D*$")
    found.values[places] = np.where(negative, -values, values) / (1 + 99 * matches(texts, "%"))
    marks = np.where(comma, COMMA, POINT * (point & matches(digits, "[.,]")))
    doubtful = matches(digits, r"^[1-9]\d{0,2}[.,]\d{3}$") & ~matches(exponent, "e")
    dollars = comma & matches(texts, r"^\W*(us)?[$£¥₹]") & bool(version)
    found.doubt[places] = np.where(dollars, DOLLARS, marks) * doubtful
    found.shows[places] = marks * ~doubtful
    return found


def _civil(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    found = months.astype("datetime64[D]") + (day - 1)
    valid = (month >= 1) & (month <= 12) & (found.astype("datetime64[M]") == months)
    return np.where(valid, found.astype(np.int64), np.nan)


def _spelled(keys: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    parts = pc.extract_regex(keys, DATE)

    def has(name: str, pattern: str) -> np.ndarray:
        found = pc.match_substring_regex(parts.field(name), pattern)
        return found.to_numpy(zero_copy_only=False)

    def number(name: str) -> np.ndarray:
        """A month's name counts, and anything else is zero."""
        texts = parts.field(name)
        named = pa.array(NAMES.values()).take(pc.index_in(texts, pa.array(NAMES, texts.type)))
        digits = pc.if_else(pc.ascii_is_decimal(texts), texts, None).cast(pa.int64())
        return pc.coalesce(digits, named, 0).to_numpy()

    a, b, c = map(number, "abc")
    year_first, dotted = has("a", r"\d{4}"), has("mark", r"^\.")
    year = np.where(has("c", r"\d{4}"), c, c + np.where(c < 30, 2000, 1900))  # as Excel does
    version = dotted & has("c", r"^\d\d$") & (has("a", r"^\d$") | has("b", r"^\d$"))
    day_first, month_first = _civil(year, b, a), _civil(year, a, b)
    only = np.where(has("a", r"\D"), month_first, day_first)
    only = np.where(year_first, _civil(a, b, c), only)
    settled = year_first | dotted | has("a", r"\D") | has("b", r"\D")
    hour = np.where(has("half", "m"), number("hour") % 12 + 12 * has("half", "p"), number("hour"))
    offset = (60 * number("hours") + number("minutes")) * (1 - 2 * has("sign", "-"))
    time = ((60 * hour + number("minute") - offset) * 60 + number("second")) / 86_400
    time[~(year_first | has("c", r"^(\d\d){1,2}$")) | (version & ~year_first)] = np.nan
    return np.where(settled, only, day_first) + time, np.where(settled, only, month_first) + time


def _dates(keys: pa.Array, places: np.ndarray, size: int) -> Dates:
    quick = pc.match_substring_regex(keys, ISO).to_numpy(zero_copy_only=False)
    seconds = pc.ascii_upper(keys.filter(quick)).cast(pa.timestamp("s")).cast(pa.int64()).to_numpy()
    known = seconds // 86_400 + seconds % 86_400 / 86_400
    keys, others = keys.filter(~quick), places[~quick]
    fits = pc.and_(*(pc.match_substring_regex(keys, pattern) for pattern in (DATE, SEPARATED)))
    places = np.r_[places[quick], others[fits.to_numpy(zero_copy_only=False)]]
    readings = _spelled(keys.filter(fits)) if fits.true_count else np.zeros((2, 0))
    return Dates(size, places, np.r_[known, readings[0]], np.r_[known, readings[1]])


class Format2Cells(Cells):
    @staticmethod
    def _written(column: pa.Array | pa.ChunkedArray) -> pa.Array:
        return as_text(column)

    @staticmethod
    def _parse(keys: pa.Array, places: np.ndarray, size: int) -> Parsed:
        found = _numbers(keys, 1)
        missing = flags(pc.is_in(keys, pa.array(MISSING, keys.type))) | matches(keys, "^###")
        other = np.isnan(found.values) & ~missing
        return Parsed(found, _dates(keys.filter(other), places[other], size), missing)

    @property
    def has_unit(self) -> np.ndarray:
        return np.zeros(len(self), bool)


class Format1Cells(Format2Cells):
    @staticmethod
    def _written(column: pa.Array | pa.ChunkedArray) -> pa.Array:
        return pa.array(map(spelling, column.to_pylist()))

    def _exact(self) -> np.ndarray:
        return self.distinct.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)

    @staticmethod
    def _parse(keys: pa.Array, places: np.ndarray, size: int) -> Parsed:
        missing = flags(pc.is_in(keys, pa.array(MISSING_IN_FORMAT_1, keys.type)))
        return Parsed(_numbers(keys, 0), Dates.none(size), missing)


def _units_of(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    keys = ids.without_zeros(cells.keys)
    return ids.digests(keys), ~flags(pc.is_in(keys, pa.array(NO_ID, keys.type)))


def _parse_chat(fields: Mapping[str, Any]) -> chats.Record:
    def bare(value: Any) -> list[chats.Message]:
        turns = chats.objects(
            value, "its messages are not a list of objects with a role and a content"
        )
        if any(str(turn.get("role")).strip().lower() not in chats.ROLES for turn in turns):
            raise ValueError(f"one of its roles is none of {', '.join(chats.ROLES)}")
        return [{"role": turn["role"], "content": turn.get("content")} for turn in turns]

    def known(name: str, value: Any) -> Any:
        return (
            bare(value)
            if name == "messages" or (chats.is_list(value) and name != "text")
            else value
        )

    for names in (("messages",), ("prompt", "completion"), ("text",)):
        if chats.filled(fields.get(names[0])):
            return chats.parse(
                {k: known(k, fields[k]) for k in names if chats.filled(fields.get(k))}
            )
    return chats.parse({})


FORMAT_2 = Conventions(
    cells=Format2Cells,
    units_of=_units_of,
    parse_chat=_parse_chat,
    copies_apart=False,
    first_sheet=True,
    reads_unfinished_parts=True,
    plain_texts=False,
    names_indices=False,
)
FORMAT_1 = dataclasses.replace(
    FORMAT_2, cells=Format1Cells, refuses_doubt=False, keeps_zeros=False, redraws=False
)


def conventions_of(manifest: Manifest) -> Conventions:
    """The conventions of the release that wrote this manifest."""
    if manifest.revision:
        return Conventions()
    return FORMAT_2 if manifest.version else FORMAT_1
