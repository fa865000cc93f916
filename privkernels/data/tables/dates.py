"""Dates in their usual spellings, as days since 1970 in UTC.

dateutil parses them, with Babel's names of months and weekdays. It makes a date of nearly any
number, so it only gets cells that are shaped like one. The day and the time of day are parsed
separately, since a column has few distinct values of either.
"""

import functools
import math
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from babel import Locale
from dateutil import parser

from .texts import matches, once_each

DAY_FIRST, MONTH_FIRST = 1, 2
LANGUAGES = ("en", "de", "fr", "es", "it", "pt", "nl")
EPOCH, DAY = datetime(1970, 1, 1, tzinfo=UTC), timedelta(days=1)
LONGEST = 100  # bytes of a cell
# Arrow converts these many times as fast, but fails on all of them if one day does not exist.
ISO = r"^[12]\d{3}-(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])([t ]([01]\d|2[0-3])(:[0-5]\d){2})?$"
NUMERIC = r"\d[-/. 年월년]+\d+[-/. 月월]+\d|^\d{4}[-/年]\d|^\d{8}t"
ZONE = r"(?: ?(?:z|utc|uhr|[a-z]{1,3}t)\b)?"  # a name with no offset leaves the time as it reads
WITH_TIME = (
    r"^(?P<before>.*?)(?:^|[ :_t])(?P<minute>\d\d?:\d\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?"
    rf"(?P<half> ?[ap]\.?m\.?)?{ZONE}(?P<offset> ?[-+]\d\d(?::?\d\d)?)?{ZONE}"
    r"(?: \(.*\)|\[.*\])?(?P<after>,? .*)?$"
)
WEEKDAY = r"(?:[^\W\d]+[.,]* )?"
YEAR_FIRST = re.compile(
    rf"{WEEKDAY}[1-9]\d{{3}}(?:\W+\d\d?\W+\d\d?(?:\W*|[t ]\d\d)|[年년][\d 月월日일]+)"
    r"|(?:19|20)\d\d[-/]\d\d|\d{8}t\d+z?"
)
YEAR_LAST = re.compile(rf"{WEEKDAY}(\d\d?)(?:[-/]\d\d?[-/](?:\d\d){{1,2}}| \d\d? \d{{4}})[ ,at]*")
# These have their day first wherever they are in use. 1.2.10 is a version.
DOTTED = re.compile(rf"{WEEKDAY}(\d\d?)(?:\. ?\d\d?\. ?\d{{4}}|(?<=\d\d)\.\d\d\.\d\d)[ ,.um]*")


def days(iso: str) -> float:
    moment = datetime.fromisoformat(iso)
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) / DAY


def iso(days: float) -> str:
    return str(np.datetime64(int(np.clip(days, -700_000, 2_900_000)), "D"))


def span(first: float, last: float) -> list[str]:
    """A rule's two ends: whole days, or seconds where the times lie within a few days."""
    if last - first > 10 or not -700_000 < first < 2_900_000:
        return [iso(first - 1), iso(last + 1)]
    seconds = math.floor(first * 86_400) - 1, math.ceil(last * 86_400) + 1
    return [str(np.datetime64(own, "s")) for own in seconds]


@dataclass
class Dates:
    """Both readings of the cells at the indices `places`, among `size` cells. A reading that is not
    a valid date is NaN."""

    size: int
    places: np.ndarray
    day_first: np.ndarray
    month_first: np.ndarray

    @classmethod
    def none(cls, size: int) -> "Dates":
        return cls(size, np.zeros(0, int), np.zeros(0), np.zeros(0))

    def _everywhere(self, values: np.ndarray, other: float) -> np.ndarray:
        whole = np.full(self.size, other, values.dtype)
        whole[self.places] = values
        return whole

    def read(self, order: str | None) -> np.ndarray:
        first, second = (self.day_first, self.month_first)[:: -1 if order == "month-first" else 1]
        return self._everywhere(np.where(np.isnan(first), second, first), np.nan)

    @property
    def shows(self) -> np.ndarray:
        day, month = np.isfinite(self.day_first), np.isfinite(self.month_first)
        return self._everywhere(DAY_FIRST * (day & ~month) + MONTH_FIRST * (month & ~day), 0)

    @property
    def doubt(self) -> np.ndarray:
        return self._everywhere(np.abs(self.day_first - self.month_first) > 0, False)


def _names(kind: str, widths: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The names of each month or weekday, in all of LANGUAGES."""
    calendars = [getattr(Locale(language), kind) for language in LANGUAGES]
    forms = [own[use][w] for own in calendars for use in ("format", "stand-alone") for w in widths]
    return [tuple({form[i].lower().rstrip(".") for form in forms}) for i in sorted(forms[0])]


class _Words(parser.parserinfo):
    def __init__(self) -> None:
        self.MONTHS = _names("months", ("wide", "abbreviated"))
        self.MONTHS[2] += ("mrz",)  # as Excel writes März
        # Spanish shortens Tuesday to mar, so only English weekdays may be short.
        weekdays = zip(parser.parserinfo.WEEKDAYS, _names("days", ("wide",)), strict=True)
        self.WEEKDAYS = [english + others for english, others in weekdays]
        self.JUMP = [*parser.parserinfo.JUMP, "de", "del", "er", "le", "um", "à"]
        super().__init__()

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """Expands a two-digit year as Excel does. dateutil's own rule moves with today's date."""
        if century_specified or year >= 100:
            return year
        return year + (2000 if year < 30 else 1900)


@functools.cache
def _parser() -> parser.parser:
    return parser.parser(_Words())


@functools.cache
def _month_pattern() -> str:
    names = sorted(name for own in _parser().info.MONTHS for name in own)
    return rf"(?:^|[-/., \d])(?:{'|'.join(names)})(?:[-/., \d]|$)"


def _day(text: str, *, day_first: bool) -> float:
    """NaN if the text is no date in this order. Where its form settles the order, that holds."""
    if dotted := DOTTED.fullmatch(text):
        day_first = True
    elif YEAR_FIRST.fullmatch(text):
        # A season such as 2012-13 must be a date where 2011-12 is one.
        text, day_first = re.sub(r"^(\d{4})[-/](1[3-9]|[2-9]\d|00)$", r"\1-12", text), False
    elif not (YEAR_LAST.fullmatch(text) or re.search(_month_pattern(), text)):
        return math.nan
    words = re.sub("[-/.,年月日년월일 ]+", " ", text).strip()
    words = re.sub(r"^(\d{4})(?=[a-z]{3})", r"\1 ", words)
    try:
        found = _parser().parse(words, datetime(1, 1, 1), ignoretz=True, dayfirst=day_first)
    except (ValueError, OverflowError):
        return math.nan
    numeric = dotted or YEAR_LAST.fullmatch(text)
    swapped = numeric and int(numeric[1]) != (found.day if day_first else found.month)
    # Without a year dateutil takes the default's, and it takes a lone 45 for 1945.
    yearless = found.year < 1000 or not re.search(r"(19|20)\d\d|\d\D+\d", text)
    return math.nan if swapped or yearless else (found.replace(tzinfo=UTC) - EPOCH) / DAY


def time_of_day(text: str) -> float:
    """A time as a fraction of a day since midnight in UTC, or NaN."""
    try:
        found = _parser().parse(text.replace(".", ""), EPOCH.replace(tzinfo=None))
        return (found.replace(tzinfo=found.tzinfo or UTC) - EPOCH) / DAY
    except (ValueError, OverflowError):
        return math.nan


def _readings(keys: pa.Array) -> list[np.ndarray]:
    """The dates if the day comes first, and the dates if the month does."""
    parts = pc.extract_regex(keys, WITH_TIME)
    timed, nothing = parts.is_valid(), pa.scalar("", keys.type)

    def joined(*names: str, otherwise: str | pa.Array) -> pa.Array:
        found = pc.binary_join_element_wise(*map(parts.field, names), nothing)
        return pc.if_else(timed, found, otherwise)

    seconds = pc.replace_substring(pc.utf8_lpad(joined("second", otherwise=""), 1, "0"), ",", ".")
    time = once_each(time_of_day, joined("minute", "half", "offset", otherwise="0:00"))
    time += seconds.cast(pa.float64()).to_numpy() / DAY.total_seconds()
    day = joined("before", "after", otherwise=keys)
    return [once_each(functools.partial(_day, day_first=own), day) + time for own in (True, False)]


def parse(keys: pa.Array, places: np.ndarray, size: int) -> Dates:
    """Parses lower-case cells. `places` are their indices among all `size` cells."""
    quick = matches(keys, ISO)
    seconds = pc.ascii_upper(keys.filter(quick)).cast(pa.timestamp("s")).cast(pa.int64()).to_numpy()
    known = seconds // 86_400 + seconds % 86_400 / 86_400
    others = ~quick & (pc.binary_length(keys).to_numpy() <= LONGEST)
    others[others] = matches(keys.filter(others), r"\d\d")
    if not others.any():
        return Dates(size, places[quick], known, known)
    others[others] = matches(keys.filter(others), f"{NUMERIC}|{_month_pattern()}")
    readings = (np.r_[known, own] for own in _readings(keys.filter(others)))
    return Dates(size, np.r_[places[quick], places[others]], *readings)
