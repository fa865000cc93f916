"""What one cell of a table says. No record changes how another is read."""

import math
import numbers
import re
import unicodedata
from decimal import Decimal
from typing import Any

MISSING = {
    "", "?", "-", "--", "\u2013", "\u2014", ".", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null",
    "none", "inf", "-inf", "#div/0!", "#value!", "\\n",
}  # fmt: skip
TRUTH = {"true": 1.0, "false": 0.0}
NUMBER = re.compile(r"([-+]?)[$€£¥]? ?(-?)([.,]?\d[\d.,]*)(e[-+]?\d+)? ?([$€£¥%]?)")
SPACED = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
GROUPED = {mark: re.compile(rf"[1-9]\d{{0,2}}(\{mark}\d{{2,3}})*\{mark}\d{{3}}") for mark in ".,"}
OTHER = {".": ",", ",": "."}
NARROW = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # full-width forms of ASCII


def spelling(cell: Any) -> str:
    """Without the differences that nobody sees: spaces, and the encoding of accents."""
    return "" if cell is None else " ".join(unicodedata.normalize("NFC", str(cell)).split())


class Cells:
    """Unless `decimal` says which it is, a lone point or comma is the decimal mark. Where that may
    be wrong, as in 1,234, the rest of the file can only make `check` refuse it."""

    def __init__(self, decimal: str | None) -> None:
        self._mark = {"point": ".", "comma": ",", None: None}[decimal]
        self._certain: set[str] = set()  # the marks that some cell has shown to be decimal
        self._doubtful: dict[str, str] = {}

    def value(self, cell: Any, where: str) -> float | str | None:
        """A number, text in lower case, or None for a missing cell."""
        if isinstance(cell, numbers.Real | Decimal):
            return float(cell) if math.isfinite(cell) else None
        text = spelling(cell).casefold().translate(NARROW)
        if text in MISSING:
            return None
        number = TRUTH[text] if text in TRUTH else self._number(text, where)
        return text if number is None else number if math.isfinite(number) else None

    def _number(self, text: str, where: str) -> float | None:
        plain = SPACED.sub("", text).replace("\u2212", "-")
        if plain[0] == "(" and plain[-1] == ")":  # an accountant's minus
            plain = f"-{plain[1:-1]}"
        elif plain[-1] == "-":
            plain = f"-{plain[:-1]}"
        if not (match := NUMBER.fullmatch(plain)):
            return None
        sign, late_sign, digits, exponent, unit = match.groups("")
        marks = [c for c in digits if c in ".,"]
        mark = marks[-1] if marks else "."
        if marks and GROUPED[mark].fullmatch(digits) and not exponent:
            if len(marks) > 1 or self._mark == OTHER[mark]:
                digits, mark = digits.replace(mark, ""), OTHER[mark]
            elif not self._mark:
                self._doubtful.setdefault(mark, f"{where}: {text}")
        elif marks:
            whole = digits.rpartition(mark)[0]
            if len(marks) > 1 and not GROUPED[OTHER[mark]].fullmatch(whole):
                return None  # a date, or a version
            self._certain.add(mark)
        number = float(digits.replace(OTHER[mark], "").replace(mark, ".") + exponent)
        return (-number if "-" in sign + late_sign else number) / (100 if unit == "%" else 1)

    def check(self) -> None:
        for mark, place in self._doubtful.items():
            if OTHER[mark] in self._certain or (mark == "," and mark not in self._certain):
                raise ValueError(
                    f"{place} may have a decimal mark or a thousands separator: pass --decimal "
                    "point or --decimal comma"
                )
