"""Figures, drawn without pyplot's global state."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

Numbers = Any  # a sequence or an array


def literal(text: object) -> str:
    """Escapes a user's text, which matplotlib would otherwise read as mathematics."""
    return str(text).replace("$", r"\$")


def panels(count: int, width: float = 4.3, height: float = 3) -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(width * count, height), layout="constrained")
    row = list(figure.subplots(1, count, squeeze=False)[0])
    for axes in row:
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, row


def lines(x_name: str, x: Numbers, series: Mapping[str, Numbers]) -> Figure:
    figure, row = panels(len(series))
    for axes, (name, values) in zip(row, series.items(), strict=True):
        axes.plot(x, values, marker="o", markersize=3)
        axes.set(xlabel=x_name, ylabel=name.replace("_", " "))
    return figure


def histogram(values: Numbers, name: str) -> Figure:
    figure, (axes,) = panels(1)
    axes.hist(values, bins=30)
    axes.set(xlabel=name, ylabel="records")
    return figure


def trade_off(x_name: str, y_name: str, series: Mapping[str, list[tuple[float, float]]]) -> Figure:
    """A line of points for each name. One whose x is infinite is drawn as a level."""
    figure, (axes,) = panels(1, 7, 4)
    finite = sorted({x for points in series.values() for x, _ in points if np.isfinite(x)})
    for number, (name, points) in enumerate(series.items()):
        colour, label = f"C{number % 10}", literal(name)
        if bounded := sorted(point for point in points if np.isfinite(point[0])):
            axes.plot(*zip(*bounded, strict=True), marker="o", color=colour, label=label)
        for index, y in enumerate(y for x, y in points if not np.isfinite(x)):
            named = None if index else f"{label}, no guarantee"
            axes.axhline(y, linestyle="--", color=colour, label=named)
    if finite and finite[-1] > 10 * finite[0] > 0:
        axes.set_xscale("log")
    axes.set(xlabel=x_name, ylabel=y_name.replace("_", " "), **({} if finite else {"xticks": []}))
    figure.legend(frameon=False, loc="outside right upper")
    return figure


def exposure(repeats: Numbers, series: Mapping[str, Numbers], largest: float) -> Figure:
    """A dot for each canary, and a line through the means at each number of repeats."""
    figure, (axes,) = panels(1, 7, 3.6)
    levels, places = np.unique(repeats, return_inverse=True)
    for number, (name, values) in enumerate(series.items()):
        shift, means = 0.08 * number - 0.04, np.bincount(places, values) / np.bincount(places)
        axes.scatter(places + shift, values, s=14, alpha=0.5, color=f"C{number}")
        axes.plot(np.arange(len(levels)) + shift, means, color=f"C{number}", label=name)
    axes.axhline(largest, linestyle=":", color="grey", label="first of all candidates")
    axes.axhline(np.log2(np.e), linestyle="--", color="grey", label="chance")
    axes.set_xticks(range(len(levels)), map(str, levels))
    axes.set(xlabel="copies in the training data", ylabel="exposure, in bits")
    figure.legend(frameon=False, loc="outside right upper")
    return figure


def attack_bound(curve: Sequence[Sequence[float]]) -> Figure:
    """The bound on any attack's ROC curve, on logarithmic axes. Plain tick labels are also quicker
    to draw."""
    figure, (axes,) = panels(1, 5.5, 3.6)
    false, true = np.log10([*curve, (1, 1)]).T
    axes.plot(false, true, color="C3", label="the best attack, at most")
    axes.plot(false, false, "--", color="grey", label="chance")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(range(-4, 1), ["0.01%", "0.1%", "1%", "10%", "100%"])
    axes.set(xlabel="wrongly flagged (false-positive rate)", ylabel="found (true-positive rate)")
    axes.legend(frameon=False, loc="lower right")
    return figure


def roc(
    curves: Mapping[str, tuple[Numbers, Numbers]], least: float, bound: Numbers = None
) -> Figure:
    figure, (axes,) = panels(1, 5.5, 5)
    if bound:
        axes.loglog(*np.array([*bound, (1, 1)]).T, color="black", label="the guarantee's bound")
    axes.loglog([least, 1], [least, 1], "--", color="grey", label="chance")
    for name, (false, true) in curves.items():
        axes.loglog(false.clip(least), true.clip(least / 10), label=name)
    axes.set(xlim=(least, 1), ylim=(least, 1))
    axes.set(xlabel="false-positive rate", ylabel="true-positive rate")
    axes.legend(frameon=False)
    return figure


def heat_map(
    matrix: Numbers, rows: tuple[str, list[list[str]]], columns: tuple[str, list[list[str]]]
) -> Figure:
    """`rows` and `columns` are a title and groups of names, with lines drawn between the groups."""
    figure, (axes,) = panels(1, 6, 5)
    image = axes.imshow(
        matrix.tolist(), vmin=0, vmax=1, cmap="magma", origin="lower", aspect="auto"
    )
    figure.colorbar(image, label="CKA")
    axes.grid(False)
    for axis, rule, (title, groups) in (
        (axes.yaxis, axes.axhline, rows),
        (axes.xaxis, axes.axvline, columns),
    ):
        names = [literal(name) for group in groups for name in group]
        axis.set_ticks(range(len(names)), names, fontsize=8)
        axis.set_label_text(literal(title))
        for end in itertools.accumulate(map(len, groups[:-1])):
            rule(end - 0.5, color="cyan")
    axes.tick_params("x", labelrotation=90)
    return figure


def boundaries(
    thresholds: Sequence[float], sweeps: Mapping[str, tuple[list[str], list[list[int]]]]
) -> Figure:
    """For each network its blocks, and at each threshold those that end a module."""
    figure, row = panels(len(sweeps))
    for axes, (title, (blocks, partitions)) in zip(row, sweeps.items(), strict=True):
        points = [(x, end) for x, ends in zip(thresholds, partitions, strict=True) for end in ends]
        axes.scatter(*zip(*points, strict=True), s=14, marker="s")
        axes.set_yticks(range(len(blocks)), map(literal, blocks), fontsize=8)
        axes.set(title=title, xlabel="threshold on 1 - CKA", ylabel="block")
    return figure


def reliability(
    confidence: Numbers, accuracy: Numbers, names: tuple[str, str] = ("confidence", "accuracy")
) -> Figure:
    figure, (axes,) = panels(1, 3.6, 3.4)
    axes.plot([0, 1], [0, 1], "--", color="grey")
    axes.plot(confidence, accuracy, marker="o", markersize=3)
    axes.set(xlabel=names[0], ylabel=names[1])
    return figure


def simplex(clouds: Mapping[str, Numbers], labels: Numbers, names: Sequence[object]) -> Figure:
    """Each cloud holds probabilities [n, 3], of examples whose `labels` are 0, 1 or 2."""
    corners = np.array([[0, 0], [1, 0], [0.5, 0.866]])
    figure, row = panels(len(clouds), 3.8, 3.6)
    for axes, (title, probabilities) in zip(row, clouds.items(), strict=True):
        axes.plot(*corners[[0, 1, 2, 0]].T, color="grey", linewidth=0.8)
        for label, name in enumerate(names):
            points = probabilities[labels == label] @ corners
            axes.scatter(*points.T, s=7, alpha=0.6, label=f"class {literal(name)}")
        axes.set(title=title, aspect="equal")
        axes.axis("off")
    row[0].legend(frameon=False, fontsize=8, loc="upper left")
    return figure


def gallery(rows: Mapping[str, Numbers]) -> Figure:
    """A strip of images [n, C, H, W] in [0, 1] for each name."""
    figure = Figure(figsize=(7.5, 0.72 * len(rows)), layout="constrained")
    strips = figure.subplots(len(rows), squeeze=False)[:, 0]
    for axes, (name, images) in zip(strips, rows.items(), strict=True):
        framed = np.pad(images, [(0, 0), (0, 0), (0, 0), (0, 1)], constant_values=1)
        strip = np.concatenate(framed, 2)
        pixels = strip[:3].transpose(1, 2, 0) if len(strip) >= 3 else strip[0]
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set(xticks=[], yticks=[], frame_on=False)
        axes.set_ylabel(name.replace("_", " "), rotation=0, ha="right", va="center")
    return figure
