"""Self-contained HTML reports."""

from typing import Any

from .page import Page


def run_page(
    settings: dict[str, Any], metrics: dict[str, Any], curve: list[dict[str, float]]
) -> str:
    """Takes only what may be published: no training loss and no timing."""
    page = Page(f"{settings['method']}: {settings['model']}")
    page.notice("Privacy guarantee", metrics["guarantee"], good=metrics["private"])
    page.table("Results", {name: value for name, value in metrics.items() if name != "guarantee"})
    epochs = [point["epoch"] for point in curve]
    series = {name: [point[name] for point in curve] for name in curve[0] if name != "epoch"}
    page.lines("During training", "epoch", epochs, series)
    page.table("Settings", settings)
    return page.html()
