"""Self-contained HTML reports, and CSV files."""

import csv as _csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from .page import Page

NEGATIVE = re.compile(r"-\d+(\.\d+)?")


def csv_lines(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if formula and not NEGATIVE.fullmatch(cell) else cell

    writer = _csv.writer(SimpleNamespace(write=str))
    return (writer.writerow(map(inert, row)) for row in itertools.chain([header], rows))


def csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "".join(csv_lines(header, rows))


__all__ = ["Page", "csv", "csv_lines"]
