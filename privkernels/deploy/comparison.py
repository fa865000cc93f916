"""Privacy against accuracy, across finished runs."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..dp.accounting import Accountant
from ..dp.accounting.correlation import Plan
from ..dp.accounting.run_ledger import ledger_of
from ..report import Page, plots
from ..report.runs import NOT_FOR_PUBLISHING
from ..runtime import storage
from ..training import published
from ..training.run_folder import RunFolder

SCORES = ("test_accuracy", "test_auc", "test_rmse", "caption_loss", "reconstruction_loss")
AUDIT = "private/membership/results.json"


def _row(path: str | Path, audits: bool) -> dict[str, Any]:
    folder = RunFolder(path)
    settings = folder.read_config()
    if not folder.finished:
        raise ValueError(f"{folder.path} is unfinished: finish it with --resume")
    metrics = folder.read_json("metrics.json")
    if not isinstance(metrics, dict) or not {"private", "guarantee"} <= metrics.keys():
        raise ValueError(f"{folder.path / 'metrics.json'} is damaged")
    private = metrics["private"]
    row = {"run": str(path), **{name: settings.get(name) for name in ("method", "model", "data")}}
    row |= {name: metrics.get(name) if private else None for name in ("epsilon", "delta")}
    row |= {name: metrics[name] for name in SCORES if name in metrics}
    if settings.get("task") == "language" and "test_loss" in metrics:
        row["test_loss"] = metrics["test_loss"]
    if audits and (folder.path / AUDIT).exists():
        row["attack_auc"] = folder.read_json(AUDIT)["auc"]
    # A seeded run has the accuracy of its ε, though not the privacy.
    seeded = {} if private else {"epsilon_if_not_seeded": metrics.get("epsilon")}
    return (
        row
        | {k: v for k, v in seeded.items() if v}
        | {"guarantee": published.guarantee(settings, metrics)}
    )


def _total(paths: Sequence[str | Path]) -> dict[str, Any]:
    """What these runs on the same data have spent together."""
    folders = [
        RunFolder(path) for path in dict.fromkeys(RunFolder(p).path.resolve() for p in paths)
    ]
    runs = [(folder.read_config(), folder.read_json("metrics.json")) for folder in folders]
    found = {"data": runs[0][0].get("data"), "runs": len(runs), "epsilon": None, "delta": None}
    if not all("noise_multiplier" in metrics for _, metrics in runs):
        return found | {"by": "nothing: not all are differentially private in the same sense"}
    if len({settings.get("manifest", {}).get("unit") for settings, _ in runs}) > 1:
        return found | {"by": "nothing: they protect different units"}
    epsilon, delta = (sum(metrics[name] for _, metrics in runs) for name in ("epsilon", "delta"))
    by = "the sum of their ε and of their δ"
    # A plan that follows a noised count, or a unit that may be held out, has only its (ε, δ).
    costs = [(own["preparation"], own) for own, _ in runs if own.get("preparation")]
    fixed = not any("earlier" in settings for settings, _ in runs) and all(
        not cost["first"] and own["test_data"] and not own["validation"] for cost, own in costs
    )
    largest = max(metrics["delta"] for _, metrics in runs)
    left = largest - sum(cost["delta"] for cost, _ in costs)
    names = [metrics["bins_name"] for _, metrics in runs if "bins_name" in metrics]
    forked = len(set(names)) < len(names)  # copies of one unfinished run share their secret bins
    if any("earlier" in settings for settings, _ in runs) and not forked:
        ledger = Accountant()  # which counts a step once, however many have inherited it
        for state in filter(None, (ledger_of(folder.path) for folder in folders)):
            ledger.load_state_dict(state)
        if len(runs) > 1 and (joint := ledger.get_epsilon(largest)) < epsilon:
            epsilon, delta, by = joint, largest, "composing their steps, each of them once"
    elif fixed and len(runs) > 1 and left > largest / 2:
        ledger = Accountant()
        for number, (_, metrics) in enumerate(runs):
            ledger._history.extend(map(tuple, metrics.get("earlier_releases", ())))  # type: ignore[arg-type]
            if (plan := Plan.of(metrics)).correlation:
                ledger.cover(metrics["bins_name"], plan, str(number), 0, plan.steps)
            else:
                ledger._history.append(plan[:3])
        if (joint := ledger.get_epsilon(left)) < epsilon or forked:
            epsilon, delta, by = joint, largest, "composing their privacy loss distributions"
    elif forked:
        return found | {"by": "nothing: they are copies of one run, and share its secret bins"}
    if not all(metrics["private"] for _, metrics in runs):
        return found | {
            "epsilon_if_not_seeded": epsilon,
            "delta": delta,
            "by": f"{by}, but some are seeded",
        }
    return found | {"epsilon": epsilon, "delta": delta, "by": by}


def _for_the_page(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rows without local paths. Runs are named by their folder, with its parents where the
    names would clash."""
    folders = [RunFolder(row["run"]).path.resolve() for row in rows]
    shared = os.path.commonpath([folder.parent for folder in folders])
    distinct = len({folder.name for folder in folders}) == len(set(folders))
    names = [f.name if distinct else str(f.relative_to(shared)) for f in folders]
    return [published.public(row) | {"run": name} for row, name in zip(rows, names, strict=True)]


def _draw(page: Page, rows: list[dict[str, Any]], score: str) -> None:
    by_budget, by_attack = defaultdict(list), defaultdict(list)
    for row in rows:
        if seeded := row.get("epsilon_if_not_seeded"):
            by_budget[f"{row['method']}, seeded: not private"].append((seeded, row[score]))
        else:
            by_budget[row["method"]].append((row["epsilon"] or math.inf, row[score]))
        if "attack_auc" in row:
            by_attack[row["method"]].append((row["attack_auc"], row[score]))
    name = score.replace("_", " ").capitalize().replace("auc", "AUC").replace("rmse", "RMSE")
    page.figure(f"{name} against ε", plots.trade_off("ε (left is more private)", score, by_budget))
    if by_attack:
        axis = "AUC of the strongest membership attack (0.5 is chance)"
        page.figure(f"{name} against leakage", plots.trade_off(axis, score, by_attack))


def compare(
    runs: Sequence[str | Path], out: str | Path | None = None, *, audits: bool = False
) -> dict[str, Any]:
    """Writes an HTML page that plots these runs' accuracy against their ε.

    Args:
        runs: The run folders.
        out: The page. By default a new comparison.html.
        audits: Plot the results of their membership audits too. The page is then not for
            publishing.

    Returns:
        The page's path, and as `totals` the ε that the runs on each data set have spent together.

    Raises:
        ValueError: A folder is not a finished run, or `out` exists.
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
        "among them, spends their total. Runs count as on the same data if they name the same path."
    )
    sources = dict.fromkeys(row["data"] for row in rows)
    totals = [_total([row["run"] for row in rows if row["data"] == data]) for data in sources]
    page.grid(
        "Spent in all",
        [
            {k: own[k] for k in ("data", "runs", "epsilon", "delta", "by")}
            for own in map(published.public, totals)
        ],
    )
    if len(sources) > 1:
        page.text("These runs were trained on different data, so their scores may not compare.")
    for score in (*SCORES, "test_loss"):
        if scored := [row for row in rows if score in row]:
            _draw(page, scored, score)
    columns = [c for c in dict.fromkeys(itertools.chain(*rows)) if c not in ("data", "guarantee")]
    shown = _for_the_page(rows)
    page.grid("Runs", [{column: row.get(column) for column in columns} for row in shown])
    page.grid("Guarantees", [{name: row[name] for name in ("run", "guarantee")} for row in shown])
    storage.write_atomically(path, page.html().encode(), 0o600 if audits else 0o644)
    return {
        "report": str(path),
        **({f"total_{k}": totals[0][k] for k in ("epsilon", "delta")} if len(totals) == 1 else {}),
        "totals": totals,
        "runs": [{k: v for k, v in r.items() if k != "guarantee"} for r in rows],
    }
