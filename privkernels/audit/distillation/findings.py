"""A distillation audit's verdict, and what it shows of the teacher."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from ...methods.cmim import FITTED
from ...report import Page, plots
from .attacks import BASELINE, FLOOR, Attack

RISK = 0.05
BINS = 15


def judge(accuracies: dict[str, list[float]]) -> dict[str, Any]:
    """Students of one seed share their first weights and batches, so differences are paired."""
    gaps = {
        name: np.subtract(values, accuracies[BASELINE])
        for name, values in accuracies.items()
        if name != BASELINE
    }
    best = max(gaps, key=lambda name: gaps[name].mean())
    margin, seeds = float(gaps[best].mean()), len(gaps[best])
    result = {"margin": margin, "margin_std": None, "margin_interval": None, "best_attack": best}
    if seeds < 2:
        return {**result, "verdict": "too close to call"}
    # A few seeds say little about one attack's variance, so all attacks pool theirs.
    table = np.array(list(accuracies.values()))
    residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
    freedom = (len(table) - 1) * (seeds - 1)
    error = np.sqrt(2 * np.square(residuals).sum() / freedom / seeds)
    # Picking the best of several attacks flatters only the lower end.
    low = float(margin - error * stats.t.isf(RISK / 2 / len(gaps), freedom))
    high = float(margin + error * stats.t.isf(RISK / 2, freedom))
    verdict = "distillable" if low > 0 else "resisted" if high < 0 else "too close to call"
    spread = float(gaps[best].std(ddof=1))
    return {**result, "margin_std": spread, "margin_interval": [low, high], "verdict": verdict}


def summary(accuracies: dict[str, list[float]], attacks: dict[str, Attack]) -> dict[str, Any]:
    """`floor` is the margin of the top answers alone, which no defence that keeps them removes."""
    every = {name: accuracies.get(name, accuracies[BASELINE]) for name in attacks}
    means = {name: float(np.mean(values)) for name, values in every.items()}
    students = {
        name: {
            "accuracy": means[name],
            "margin": means[name] - means[BASELINE],
            "by_seed": every[name],
            "reconstruction": attack.reconstruction,
        }
        for name, attack in attacks.items()
    }
    verdict = judge(accuracies if len(accuracies) > 1 else every)
    return {**verdict, "floor": students[FLOOR]["margin"], "students": students}


def calibration(answers: Tensor, labels: Tensor) -> tuple[float, Tensor, Tensor]:
    """The expected calibration error, and each filled bin's confidence and accuracy."""
    confidence, guess = answers.double().softmax(1).max(1)
    bins = (confidence * BINS).long().clamp(max=BINS - 1)
    sizes, claimed, right = (
        bins.bincount(weights, BINS) for weights in (None, confidence, (guess == labels).double())
    )
    error, filled = (claimed - right).abs().sum().item() / len(labels), sizes > 0
    return error, (claimed / sizes)[filled], (right / sizes)[filled]


MEANINGS = {
    "distillable": "a student of this teacher beats one trained without it",
    "resisted": "every attack that was tried did worse than training without the teacher",
    "too close to call": "the best attack and training without the teacher differ by less than "
    "these seeds can show",
}


def describe(
    report: Page, results: dict[str, Any], answers: Tensor, labels: Tensor, classes: Sequence[Any]
) -> None:
    verdict = results["verdict"]
    text = f"{verdict.capitalize()}: {MEANINGS[verdict]}. Other attacks or students may do better."
    report.notice("Verdict", text, good=verdict == "resisted")
    if "paper" in results["protocols"] and (results["teacher_fit"] or 1) < FITTED:
        report.text(
            f"The teacher is right on only {results['teacher_fit']:.0%} of its own training set. "
            "The defence works only on examples that the teacher fits, so train it for more "
            "epochs."
        )
    apart = "students", "verdict", "protocols"
    report.table("Results", {k: v for k, v in results.items() if k not in apart})
    columns = "queries", "margin", "margin_interval", "floor", "best_attack", "verdict"
    protocols = results["protocols"].items()
    report.grid(
        "Protocols", [{"protocol": k} | {c: own[c] for c in columns} for k, own in protocols]
    )
    for name, own in protocols:
        report.grid(
            f"Students: {name}", [{"student": k, **row} for k, row in own["students"].items()]
        )
    report.figure("The teacher's calibration", plots.reliability(*calibration(answers, labels)[1:]))
    shown = labels.bincount().argsort(descending=True, stable=True)[:3]
    rows = torch.isin(labels, shown).nonzero()[:600, 0]
    corners = torch.nn.functional.pad(
        answers[rows][:, shown].clamp(min=-1e30), (0, 3 - len(shown)), value=-torch.inf
    )
    clouds = {f"temperature {heat}": (corners / heat).softmax(1).numpy() for heat in (1, 4)}
    places = (labels[rows, None] == shown).int().argmax(1).numpy()
    figure = plots.simplex(clouds, places, [classes[i] for i in shown])
    report.figure("The teacher's answers among three classes, on held-out examples", figure)
