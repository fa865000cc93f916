"""Self-contained HTML reports, and CSV files."""

import csv as _csv
import io
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .page import Page


def run_page(
    settings: dict[str, Any],
    metrics: dict[str, Any],
    curve: list[dict[str, float]],
    illustrate: Callable[[Page], None],
) -> str:
    """Takes only what may be published: no training loss and no timing."""
    from . import plots

    page = Page(f"{settings['method']}: {settings['model']}")
    page.notice("Privacy guarantee", metrics["guarantee"], good=metrics["private"])
    page.table("Results", {name: value for name, value in metrics.items() if name != "guarantee"})
    epochs = [point["epoch"] for point in curve]
    series = {name: [point[name] for point in curve] for name in curve[0] if name != "epoch"}
    page.figure("During training", plots.lines("epoch", epochs, series))
    illustrate(page)
    page.table("Settings", settings)
    return page.html()


def csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if formula else cell

    text = io.StringIO()
    _csv.writer(text).writerows([header, *([inert(cell) for cell in row] for row in rows)])
    return text.getvalue()
