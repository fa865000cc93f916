"""Figures, drawn without pyplot's global state."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

Numbers = Any  # a sequence or an array


def literal(text: object) -> str:
    """A user's text, which matplotlib would otherwise read as mathematics."""
    return str(text).replace("$", r"\$")


def panels(count: int, width: float = 4.3, height: float = 3) -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(width * count, height), layout="constrained")
    row = list(figure.subplots(1, count, squeeze=False)[0])
    for axes in row:
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, row


def lines(x_name: str, x: Numbers, series: Mapping[str, Sequence[float]]) -> Figure:
    figure, row = panels(len(series))
    for axes, (name, values) in zip(row, series.items(), strict=True):
        axes.plot(x, values, marker="o", markersize=3)
        axes.set(xlabel=x_name, ylabel=name.replace("_", " "))
    return figure


def roc(curves: Mapping[str, tuple[Numbers, Numbers]], least: float) -> Figure:
    figure, (axes,) = panels(1, 5.5, 5)
    axes.loglog([least, 1], [least, 1], "--", color="grey", label="chance")
    for name, (false, true) in curves.items():
        axes.loglog(false.clip(least), true.clip(least / 10), label=name)
    axes.set(xlim=(least, 1), ylim=(least, 1))
    axes.set(xlabel="false-positive rate", ylabel="true-positive rate")
    axes.legend(frameon=False)
    return figure
