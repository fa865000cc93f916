"""Numbers as people write them: with either decimal mark, in groups, in currencies, as debts.

Babel says which decimal marks a number's digits allow, and Arrow converts them.
"""

import functools
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from babel.numbers import list_currencies, parse_decimal

from .texts import matches, once_each

POINT, COMMA, DOLLARS = 1, 2, 3  # DOLLARS: a comma after $, £, ¥ or ₹, which groups thousands
# Each mark's separator of thousands, and locales that have both. India groups by hundreds.
LOCALES = {POINT: (",", ("en_US", "en_IN")), COMMA: (".", ("de_DE",))}
# Currency codes that are also ordinary words.
WORDS = {"ALL", "AMD", "BOB", "CUP", "GEL", "MAD", "MOP", "PEN", "SOS", "STD", "TOP"}
CODES = "|".join(sorted(list_currencies() - WORDS)).lower()
CURRENCY = rf"[a-z]{{0,3}}\p{{Sc}}|{CODES}|rmb|euros?|kr\.?|rs\.?|fr\.|zł|kč|rp|円|元"
SPACERS = " '\u2019"  # between thousands, beside either mark
NUMBER = (
    rf"^[-+(]? ?(?:{CURRENCY})? ?[-(]? ?[.,]?\d(?:[\d.,]|[{SPACERS}]\d){{0,60}}(?:e[-+]?\d+)?"
    rf" ?[-)]? ?(?:{CURRENCY}|%)?[-)]?$"
)


@dataclass
class Numbers:
    values: np.ndarray  # with a lone mark taken for the decimal one; NaN for other cells
    doubt: np.ndarray  # that mark, where it may also stand between thousands
    shows: np.ndarray  # the decimal mark that a cell proves

    @classmethod
    def exactly(cls, values: np.ndarray) -> "Numbers":
        return cls(values.copy(), *np.zeros((2, len(values)), np.int8))

    def fill(self, places: np.ndarray, others: "Numbers") -> None:
        for name, own in vars(self).items():
            own[places] = getattr(others, name)

    def read(self, decimal: str | None) -> np.ndarray:
        marks = {"point": (COMMA, DOLLARS), "comma": (POINT,), None: (DOLLARS,)}[decimal]
        values, grouped = self.values.copy(), np.isin(self.doubt, marks)
        values[grouped] = (values[grouped] * 1000).round(6)
        return values


def plain(texts: pa.Array) -> tuple[Numbers, np.ndarray]:
    """Quickly parses the cells that look like -12.5. Also returns the indices of all other
    cells."""
    found = Numbers.exactly(np.full(len(texts), np.nan))
    simple = matches(texts, r"^-?[0-9]{1,30}(\.[0-9]{1,30})?$")
    texts = texts if simple.all() else texts.filter(simple)
    found.values[simple] = texts.cast(pa.float64()).to_numpy()
    marks = pc.find_substring(texts, ".").to_numpy()
    grouped = (marks >= 0) & (pc.binary_length(texts).to_numpy() - marks == 4)
    grouped[grouped] = matches(texts.filter(grouped), r"^-?[1-9]\d{0,2}\.")
    found.doubt[simple], found.shows[simple] = POINT * grouped, POINT * ((marks >= 0) & ~grouped)
    return found, np.flatnonzero(~simple)


def _allows(mark: int, digits: str) -> bool:
    separator, locales = LOCALES[mark]
    if separator not in digits:
        digits = re.sub(f"[{SPACERS}]", separator, digits)
    for locale in locales:
        try:
            parse_decimal(digits, locale, strict=True)
        except (ValueError, ArithmeticError):
            continue
        return True
    return False


def _shapes(digits: pa.Array) -> pa.Array:
    """Replaces every digit but a leading zero by 1, so that Babel is asked about few distinct
    texts."""
    ones = pc.replace_substring_regex(digits, r"\d", "1")
    return pc.if_else(pc.starts_with(digits, "0"), pc.utf8_replace_slice(ones, 0, 1, "0"), ones)


def parse(keys: pa.Array) -> Numbers:
    """Parses lower-case cells."""
    found = Numbers.exactly(np.full(len(keys), np.nan))
    found.values[matches(keys, "^true$")] = 1
    found.values[matches(keys, rf"^(false|({CURRENCY}) ?-|- ?€)$")] = 0
    places = np.flatnonzero(matches(keys, rf"^\D{{0,9}}\d[-+\d.,e\x{{2212}}{SPACERS}]*\D{{0,9}}$"))
    texts = pc.replace_substring_regex(keys.take(places), "[\u2212\u2013]", "-")
    # A spreadsheet marks a number as text with ' or ="", and 12,- is a price without cents.
    texts = pc.replace_substring_regex(texts, r"""^'|^="|"$|[.,]-""", "")
    fits = matches(texts, NUMBER) & (matches(texts, r"\(") == matches(texts, r"\)"))
    texts, places = texts.filter(fits), places[fits]
    bare = pc.replace_substring_regex(
        texts, r"^\D*(?:kr|rs|fr)\.[^\d.,]*|^[^\d.,]+|[^\d.,]\D*$", ""
    )
    digits = pc.replace_substring_regex(bare, "e.*", "")
    shapes = _shapes(digits)
    point, comma = (once_each(functools.partial(_allows, mark), shapes) > 0 for mark in LOCALES)
    marked = matches(digits, "[.,]")
    doubtful = point & comma & marked
    by_comma = np.where(doubtful, matches(digits, ","), comma & marked)
    with_comma = pc.replace_substring_regex(bare, f"[.{SPACERS}]", "")
    with_point = pc.replace_substring_regex(bare, f"[,{SPACERS}]", "")
    cleaned = pc.if_else(by_comma, pc.replace_substring(with_comma, ",", "."), with_point)
    values = pc.if_else(point | comma, cleaned, "nan").cast(pa.float64()).to_numpy()
    values = np.where(matches(texts, r"^\D*[-(]|-\D*$"), -values, values)
    found.values[places] = np.where(matches(texts, "%"), values / 100, values)
    doubtful &= ~matches(bare, "e")  # nobody groups the digits before an exponent
    marks = np.where(by_comma, COMMA, POINT) * (marked & (point | comma))
    dollars = by_comma & matches(texts, r"^\W*(us)?[$£¥₹]")
    found.doubt[places] = np.where(dollars, DOLLARS, marks) * doubtful
    found.shows[places] = marks * ~doubtful
    return found
