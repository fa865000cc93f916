"""A membership audit's verdict and files."""

from typing import Any

import numpy as np

from ... import report
from ...report import plots
from ...training.run_folder import RunFolder
from . import roc

LISTED = 20


def _verdict(results: dict[str, Any]) -> tuple[str, bool]:
    """The words, and whether they are good news."""
    if "canaries" in results:
        # A part of the run's ε may be for its preparation, which the canaries do not see.
        claimed = min(results["epsilon"], results["epsilon_of_steps"])
        if results["epsilon_lower_bound"] > claimed:
            return (
                f"The canaries show ε ≥ {results['epsilon_lower_bound']:.3g}, but the run claims "
                f"{claimed:.3g} for its steps. The claim is false, with 95% confidence."
            ), False
    if results["auc_interval"][0] > 0.5:
        return (
            f"Membership leaks: the {results['strongest_attack']} attack ranks a training record "
            f"above a stranger {results['auc']:.1%} of the time, where chance is 50%."
        ), False
    return "These attacks did no better than chance overall. Stronger ones might.", True


def write(
    folder: RunFolder | None,
    results: dict[str, Any],
    scores: dict[str, np.ndarray],
    member: np.ndarray,
    rows: np.ndarray,
    labels: np.ndarray,
) -> dict[str, Any]:
    """`rows` and `labels` are the members'."""
    verdict, good = _verdict(results)
    results = {**results, "verdict": verdict}
    if folder is None:
        return results
    strongest = scores[results["strongest_attack"]]
    strangers, exposure = np.sort(strongest[~member]), strongest[member]
    matched = 1 - np.searchsorted(strangers, exposure) / len(strangers)
    header = ["training_row", "label", "score", "share_of_non_members_as_high"]
    exposed = [
        [column[i].item() for column in (rows, labels, exposure, matched)]
        for i in np.argsort(-exposure, kind="stable")
    ]
    page = folder.page("Membership audit")
    page.notice("Verdict", verdict, good=good)
    page.table("Results", {k: v for k, v in results.items() if k not in ("attacks", "verdict")})
    page.grid(
        "Attacks, with 95% intervals",
        [
            {"attack": name}
            | {
                key: "{:.3f} ({:.3f} to {:.3f})".format(row[key], *row[f"{key}_interval"])
                for key in ("auc", "advantage", *roc.RATES)
            }
            for name, row in results["attacks"].items()
        ],
    )
    curves = {name: roc.curve(values, member) for name, values in scores.items()}
    page.figure("ROC curves", plots.roc(curves, 0.5 / len(strangers)))
    page.grid("Most exposed records", [dict(zip(header, r, strict=True)) for r in exposed[:LISTED]])
    folder.write("exposed.csv", report.csv(header, exposed))
    return folder.write_findings(results, page)
