"""Numbers as people write them: with either decimal mark, in groups, in currencies, as debts."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

POINT, COMMA, DOLLARS = 1, 2, 3  # the last is a comma after a sign that groups by commas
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


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def plain(texts: pa.Array) -> tuple[Numbers, np.ndarray]:
    """Those like -12.5, quickly, and the places of all the other cells."""
    found = Numbers.exactly(np.full(len(texts), np.nan))
    simple = _matches(texts, r"^-?[0-9]{1,30}(\.[0-9]{1,30})?$")
    texts = texts if simple.all() else texts.filter(simple)
    found.values[simple] = texts.cast(pa.float64()).to_numpy()
    marks = pc.find_substring(texts, ".").to_numpy()
    grouped = (marks >= 0) & (pc.binary_length(texts).to_numpy() - marks == 4)
    grouped[grouped] = _matches(texts.filter(grouped), r"^-?[1-9]\d{0,2}\.")
    found.doubt[simple], found.shows[simple] = POINT * grouped, POINT * ((marks >= 0) & ~grouped)
    return found, np.flatnonzero(~simple)


def _with_decimal(mark: str, other: str) -> str:
    start = rf"[1-9]\d{{0,2}}({other}\d{{2,3}})"
    return rf"^(\d*{mark}\d*|{start}*{other}\d{{3}}{mark}\d*|{start}+{other}\d{{3}})$"


def parse(keys: pa.Array, version: int) -> Numbers:
    found = Numbers.exactly(np.full(len(keys), np.nan))
    found.values[_matches(keys, "^true$")] = 1
    found.values[_matches(keys, rf"^(false|({CURRENCY}) ?-|- ?€)$" if version else "^false$")] = 0
    # Spaces and ticks stand in groups, and a spreadsheet marks a number as text with ' or ="".
    places = np.flatnonzero(_matches(keys, r"^\D{0,9}\d[-+\d.,e '\x{2019}]*\D{0,9}$"))
    texts = pc.replace_substring(keys.take(places), "\u2212", "-")
    for _ in range(2):
        texts = pc.replace_substring_regex(texts, r"(\d)[ '\x{2019}](\d{3})\b", r"\1\2")
    if version:
        texts = pc.replace_substring_regex(texts, r"""^'|^="|"$|[.,]-""", "")
    fits = _matches(texts, NUMBER if version else IN_FORMAT_1)
    fits &= _matches(texts, r"\(") == _matches(texts, r"\)")
    texts, places = texts.filter(fits), places[fits]
    parts = pc.extract_regex(texts, NUMBER)
    digits, exponent = parts.field("digits").fill_null(""), parts.field("exponent").fill_null("")
    point = _matches(digits, _with_decimal(r"\.", ",") + r"|^\d+$")
    comma = _matches(digits, _with_decimal(",", r"\."))
    with_comma = pc.replace_substring(pc.replace_substring(digits, ".", ""), ",", ".")
    cleaned = pc.if_else(comma, with_comma, pc.replace_substring(digits, ",", ""))
    cleaned = pc.binary_join_element_wise(cleaned, exponent, pa.scalar("", digits.type))
    values = pc.if_else(point | comma, cleaned, "nan").cast(pa.float64()).to_numpy()
    negative = _matches(texts, r"^\D*[-(]|-\D*$")
    found.values[places] = np.where(negative, -values, values) / (1 + 99 * _matches(texts, "%"))
    marks = np.where(comma, COMMA, POINT * (point & _matches(digits, "[.,]")))
    doubtful = _matches(digits, r"^[1-9]\d{0,2}[.,]\d{3}$") & ~_matches(exponent, "e")
    dollars = comma & _matches(texts, r"^\W*(us)?[$£¥₹]") & bool(version)
    found.doubt[places] = np.where(dollars, DOLLARS, marks) * doubtful
    found.shows[places] = marks * ~doubtful
    return found
