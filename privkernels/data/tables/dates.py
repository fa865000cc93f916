"""Dates and times in their usual spellings, as days since 1970 in UTC."""

from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

DAY_FIRST, MONTH_FIRST = 1, 2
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
ISO = r"^[12]\d{3}-(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])([t ]([01]\d|2[0-3])(:[0-5]\d){2})?$"


def days(iso: str) -> int:
    return (date.fromisoformat(iso) - date(1970, 1, 1)).days


def iso(days: float) -> str:
    return str(np.datetime64(int(np.clip(days, -700_000, 2_900_000)), "D"))


@dataclass
class Dates:
    """Of the cells at `places`, among `size`. A reading that is no date is NaN."""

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


def parse(keys: pa.Array, places: np.ndarray, size: int) -> Dates:
    quick = pc.match_substring_regex(keys, ISO).to_numpy(zero_copy_only=False)
    seconds = pc.ascii_upper(keys.filter(quick)).cast(pa.timestamp("s")).cast(pa.int64()).to_numpy()
    known = seconds // 86_400 + seconds % 86_400 / 86_400
    keys, others = keys.filter(~quick), places[~quick]
    fits = pc.and_(*(pc.match_substring_regex(keys, pattern) for pattern in (DATE, SEPARATED)))
    places = np.r_[places[quick], others[fits.to_numpy(zero_copy_only=False)]]
    readings = _spelled(keys.filter(fits)) if fits.true_count else np.zeros((2, 0))
    return Dates(size, places, np.r_[known, readings[0]], np.r_[known, readings[1]])
