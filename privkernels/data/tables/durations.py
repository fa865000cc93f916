"""Durations, which pandas reads, and times of day. Both count in days, as in a spreadsheet."""

import math
import re

import numpy as np
import pyarrow as pa

from . import dates
from .texts import matches, once_each

AMOUNT = r"\d{1,15}(?:\.\d+|,\d\d?)? ?"
UNITS = r"weeks?|days?|hours?|hrs?|h|(?:milli|micro|nano)?seconds?|secs?|minutes?|mins?"
CLOCK = r"\d{1,6}:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"
# pandas would also take 5 m, which is as often metres, and P1M for a minute and not a month.
DURATION = (
    rf"^-?(?:(?:{AMOUNT}(?:{UNITS}),? ?)+(?:\+?{CLOCK})?|(?:{AMOUNT}(?:{UNITS}|[dms]) ?){{2,}}"
    rf"|{CLOCK}|p\d+[dw]|p(?:\d+d)?t(?:[\d.]+[hms])+)$"
)
TIME_OF_DAY = r"^\d\d?(?::\d\d){0,2} ?[ap]\.?m\.?$"
FOR_PANDAS = {
    r"(\d),(\d)": r"\1.\2",
    r"(min|sec|hr)s": r"\1",
    r"weeks?": "W",
    r"d\b|d(?=\d)": "D",
    r"(^|[-+ ])(\d+:\d\d)$": r"\1\2:00",
}


def _days(text: str) -> float:
    import pandas as pd

    for pattern, replacement in FOR_PANDAS.items():
        text = re.sub(pattern, replacement, text)
    try:
        return pd.Timedelta(text.upper() if "p" in text else text) / pd.Timedelta(days=1)
    except (ValueError, OverflowError):
        return math.nan


def parse(keys: pa.Array) -> np.ndarray:
    """Each lower-case cell in days, or NaN if it is neither a duration nor a time of day."""
    found = np.full(len(keys), np.nan)
    for pattern, read in ((DURATION, _days), (TIME_OF_DAY, dates.time_of_day)):
        fits = matches(keys, pattern)
        found[fits] = once_each(read, keys.filter(fits))
    return found
