"""A run's two pages: the one that may be published, and the one under private/."""

import math
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from ..dp.statement import attack
from . import plots
from .page import Page

Curve = list[dict[str, Any]]
NOT_FOR_PUBLISHING = (
    "This page depends on the training data outside any guarantee. Do not publish it."
)


def _curves(page: Page, curve: Curve) -> None:
    if curve:
        names = [name for name in curve[0] if name != "epoch"]
        series = {name: [point.get(name) for point in curve] for name in names}
        page.figure("During training", plots.lines("epoch", [p["epoch"] for p in curve], series))


def _meaning(metrics: dict[str, Any]) -> str:
    epsilon = metrics["epsilon"]
    if epsilon > 20:
        return "At an ε this large, the bound rules out next to nothing."
    # Without the privacy loss distribution, as for PD-SGD, (ε, δ) gives a looser bound.
    loose = (math.exp(epsilon) + metrics["delta"]) / (1 + math.exp(epsilon))
    return (
        f"In plain words: {attack(metrics.get('attack_success', loose), 'record')} That is a worst "
        "case; a smaller ε brings it nearer to 50%. A person with several records is protected "
        "less."
    )


def _data(settings: dict[str, Any], metrics: dict[str, Any]) -> str:
    return f"{PurePath(settings['data']).name}, {metrics['train_examples']:,} records"


def audited(page: Page, settings: dict[str, Any], metrics: dict[str, Any]) -> None:
    rows = {name: settings[name] for name in ("method", "model")}
    rows |= {"data": _data(settings, metrics), "guarantee": metrics["guarantee"]}
    page.table("What was audited", rows)


def public(
    settings: dict[str, Any],
    summary: str,
    metrics: dict[str, Any],
    curve: Curve,
    illustrate: Callable[[Page], None],
) -> str:
    """Takes only what may be published: nothing measured on the training data, and no timing."""
    page = Page(f"{settings['method']} run: {settings['model']}")
    page.notice("Privacy guarantee", metrics["guarantee"], good=metrics["private"])
    if metrics["private"]:
        page.text(_meaning(metrics))
    page.table(
        "What was trained",
        {
            "method": summary,
            "model": settings["model"],
            "data": _data(settings, metrics),
            "training": f"{metrics['steps']:,} steps, on batches of {settings['batch_size']:,}",
            "to publish": "Every file of the run folder, but nothing under private/. The settings "
            "below, with their paths and the names of labels and columns, are among them.",
        },
    )
    page.table("Results", {k: v for k, v in metrics.items() if k not in ("guarantee", "method")})
    page.text("The scores come from held-out data, which no guarantee covers.")
    _curves(page, curve)
    illustrate(page)
    page.table("Settings", {k: v for k, v in settings.items() if v is not None}, folded=True)
    return page.html()


def private(settings: dict[str, Any], curve: Curve, illustrate: Callable[[Page], None]) -> str:
    page = Page(f"Private notes on the {settings['method']} run")
    page.notice("Not for release", NOT_FOR_PUBLISHING, good=False)
    _curves(page, curve)
    illustrate(page)
    return page.html()
