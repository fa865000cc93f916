"""Privacy against accuracy, across finished runs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..report import Page, plots
from ..report.runs import NOT_FOR_PUBLISHING
from ..runtime import storage
from ..training.run_folder import RunFolder

SCORES = ("test_accuracy", "test_auc", "test_rmse", "caption_loss", "reconstruction_loss")
AUDIT = "private/membership/results.json"


def _row(path: str | Path, audits: bool) -> dict[str, Any]:
    folder = RunFolder(path)
    settings = folder.read_config()
    if not folder.finished:
        raise ValueError(f"{folder.path} is unfinished: train it on with --resume")
    metrics = folder.read_json("metrics.json")
    if not isinstance(metrics, dict) or not {"private", "guarantee"} <= metrics.keys():
        raise ValueError(f"{folder.path / 'metrics.json'} is damaged")
    private = metrics["private"]
    row = {"run": str(path), **{name: settings.get(name) for name in ("method", "model", "data")}}
    row |= {name: metrics.get(name) if private else None for name in ("epsilon", "delta")}
    row |= {name: metrics[name] for name in SCORES if name in metrics}
    if settings.get("task") == "language":
        row["test_loss"] = metrics.get("test_loss")
    if audits and (folder.path / AUDIT).exists():
        row["attack_auc"] = folder.read_json(AUDIT)["auc"]
    # A seeded run has the accuracy of its ε, though not the privacy.
    seeded = {} if private else {"epsilon_if_not_seeded": metrics.get("epsilon")}
    return row | {k: v for k, v in seeded.items() if v} | {"guarantee": metrics["guarantee"]}


def _draw(page: Page, rows: list[dict[str, Any]], score: str) -> None:
    by_budget, by_attack = defaultdict(list), defaultdict(list)
    for row in rows:
        if seeded := row.get("epsilon_if_not_seeded"):
            by_budget[f"{row['method']}, seeded: not private"].append((seeded, row[score]))
        else:
            by_budget[row["method"]].append((row["epsilon"] or math.inf, row[score]))
        if "attack_auc" in row:
            by_attack[row["method"]].append((row["attack_auc"], row[score]))
    name = score.replace("_", " ").capitalize()
    page.figure(f"{name} against ε", plots.trade_off("ε (left is more private)", score, by_budget))
    if by_attack:
        axis = "AUC of the strongest membership attack (0.5 is chance)"
        page.figure(f"{name} against leakage", plots.trade_off(axis, score, by_attack))


def compare(
    runs: Sequence[str | Path], out: str | Path | None = None, *, audits: bool = False
) -> dict[str, Any]:
    """Writes one page about these runs, by default a new comparison.html.

    With `audits` it draws on their membership audits too, and is then not for publishing.
    """
    if not runs or isinstance(runs, str | Path):
        raise ValueError("give a list of at least one run")
    path = storage.new_file(out, "comparison.html")
    rows, page = [_row(run, audits) for run in runs], Page("Privacy against accuracy")
    if audits and not any("attack_auc" in row for row in rows):
        raise ValueError("none of these runs has an audit: run `privkernels audit membership`")
    if audits:
        page.notice("Not for release", NOT_FOR_PUBLISHING, good=False)
    page.text(
        "Each ε holds for its run alone. Releasing several models of the same records, or choosing "
        "among them, spends more."
    )
    if len({row["data"] for row in rows}) > 1:
        page.text("These runs were trained on different data, so their scores may not compare.")
    for score in (*SCORES, "test_loss"):
        if scored := [row for row in rows if score in row]:
            _draw(page, scored, score)
    columns = [c for c in dict.fromkeys(itertools.chain(*rows)) if c not in ("data", "guarantee")]
    page.grid("Runs", [{column: row.get(column) for column in columns} for row in rows])
    page.grid("Guarantees", [{name: row[name] for name in ("run", "guarantee")} for row in rows])
    storage.write_atomically(path, page.html().encode(), 0o600 if audits else 0o644)
    return {
        "report": str(path),
        "runs": [{k: v for k, v in r.items() if k != "guarantee"} for r in rows],
    }
