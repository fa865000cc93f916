"""A run's two pages: the one that may be published, and the one under private/."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from . import plots, summary
from .page import Page

NAMES = {"auc": "AUC", "rmse": "RMSE", "r2": "R²"}
LEFT_OUT = "left out: too noisy"
MOST_BARS = 30
Curve = list[dict[str, Any]]
NOT_FOR_PUBLISHING = (
    "No privacy guarantee covers this page, and it depends on the training data. Do not publish it."
)


def curves(page: Page, curve: Curve) -> None:
    if curve:
        names = [name for name in curve[0] if name != "epoch"]
        series = {name: [point.get(name) for point in curve] for name in names}
        page.figure("During training", plots.lines("epoch", [p["epoch"] for p in curve], series))


def search(page: Page, found: dict[str, Any]) -> None:
    reach = found.get("scores_within", 0.0)

    def shown(score: float) -> Any:
        ends = [max(0.0, score - reach), min(1.0, score + reach)]
        return _with_interval(score, ends) if reach <= 0.25 else LEFT_OUT

    rows = [
        {"times the usual rate": f, "noised score": shown(score), "chosen": f == found["factor"]}
        for f, score in zip(found["factors"], found["scores"], strict=True)
    ]
    page.grid("The search for the learning rate, which ε includes", rows)


def audited(page: Page, settings: dict[str, Any], metrics: dict[str, Any]) -> None:
    rows = {name: settings[name] for name in ("method", "model")}
    rows |= {"data": summary.data(settings, metrics), "guarantee": metrics["guarantee"]}
    page.table("What was audited", rows)


def public(
    settings: dict[str, Any], metrics: dict[str, Any], made: str, uncovered: Sequence[str] = ()
) -> Page:
    """Takes only what may be published: nothing measured on the training data, and no timing."""
    page = Page("Privacy report" if metrics["private"] else "Report on a run with no guarantee")
    summary.first_screen(page, settings, metrics, made, uncovered)
    if metrics["private"]:
        summary.attacks(page, metrics)
    parts = {
        "the initial weights alone": metrics.get("inherited_epsilon"),
        "preparation alone: the count, classes and ranges": metrics.get("preparation_epsilon"),
    }
    if lines := {name: epsilon for name, epsilon in parts.items() if epsilon}:
        total = "in all, with training" + (
            " or with the scores" if metrics.get("scores_mu") else ""
        )
        page.table("What was spent, in ε", lines | {total: metrics["epsilon"]})
    return page


def importance(page: Page, shares: dict[str, float]) -> None:
    if len(shares) > 1:
        page.bars("What the model relies on", dict(itertools.islice(shares.items(), MOST_BARS)))
        page.text(
            "Each column's share of the change in the answers when it alone is varied. This comes "
            "from the model and made-up rows, so it costs no privacy. It does not know how common "
            "a category is, and it shows no cause."
            + f" These are the first {MOST_BARS} of {len(shares):,}."
            * (len(shares) > MOST_BARS)
        )


def trained(page: Page, settings: dict[str, Any], metrics: dict[str, Any], method: str) -> None:
    rest = "Every other file may be. " if metrics["private"] else "No ε covers the rest. "
    rows = {
        "method": f"{settings['method']}. {method}",
        "model": settings["model"] or f"{settings['encoder']} with {settings['language_model']}",
        "training": f"{metrics['steps']:,} steps, on batches of {settings['batch_size']:,}",
        "to publish": f"Nothing under private/. {rest}The settings below, with the names of files, "
        "labels and columns, are outside private/.",
    }
    page.table("What was trained", rows)


def details(page: Page, metrics: dict[str, Any], scored: Collection[str]) -> None:
    """The metrics that no other section shows."""
    skipped = (
        "guarantee",
        "method",
        "test_",
        "baseline_",
        "validation_",
        "untrained_test_",
        "earlier_",
        "ledger_",
        "left_out",
        "attack_",
    )
    rows = {
        name: _with_interval(value, metrics.get(f"{name}_interval"))
        for name, value in metrics.items()
        if name.endswith("examples") or not (name.startswith(skipped) or name.endswith("_interval"))
    }
    page.table("The run", {name: value for name, value in rows.items() if name not in scored})


def _with_interval(value: Any, ends: list[float] | None) -> Any:
    if not ends or ends[0] == ends[1]:
        return value
    form = "{:,}" if isinstance(value, int) else "{:,.0f}" if abs(value) >= 100 else "{:.3g}"
    return f"{form} ({form} to {form})".format(value, *ends)


def _cell(values: dict[str, Any], intervals: dict[str, Any], name: str) -> Any:
    if name not in values:
        return LEFT_OUT if name in intervals else ""
    return _with_interval(values[name], intervals.get(name))


def scores(page: Page, parts: dict[str, dict[str, Any]], noised: list[str]) -> None:
    """`parts` has the Scores of each part of the held-out data."""
    test = parts["test"]
    columns = {part: (own["figures"], own["intervals"]) for part, own in parts.items()}
    if test["baselines"]:
        columns["trivial baseline"] = test["baselines"], test["baseline_intervals"]
    rows = [
        {"score": NAMES.get(name, name.replace("_", " "))}
        | {title: _cell(*column, name) for title, column in columns.items()}
        for name in test["intervals"] | test["figures"]
    ]
    page.grid("Scores", rows)
    if test["baselines"]:
        page.text(
            "The baseline gives every example the same answer, and uses the best such answer."
        )
    if noised:
        page.text(
            f"The {' and '.join(noised)} scores carry noise and give each unit the same weight, "
            "because held-out data is protected too. The brackets give a 95% interval, which "
            "allows for that noise and for the random choice of who was held out. A score is "
            "left out if its noise is too large. The exact ones are in private/scores.json."
        )
    else:
        page.text("The scores come from held-out data, which no guarantee covers.")
    if test["calibration"]:
        predicted, observed = zip(*test["calibration"], strict=True)
        axes = "predicted probability", "observed share"
        page.figure("Calibration", plots.reliability(predicted, observed, axes))


def settings(page: Page, saved: dict[str, Any]) -> None:
    shown = {k: v for k, v in saved.items() if v is not None and k not in ("manifest", "earlier")}
    page.table("Settings", shown, folded=True)


def private(settings: dict[str, Any]) -> Page:
    page = Page(f"Private notes on the {settings['method']} run")
    page.notice("Not for release", NOT_FOR_PUBLISHING, good=False)
    return page
