"""A membership audit's verdict and files."""

from typing import Any

import numpy as np

from ... import report
from ...report import plots, summary
from ...training.run_folder import RunFolder
from . import roc

LISTED = 20
UNLISTED = ("attacks", "verdict", "attack_curve")


def against_guarantee(results: dict[str, Any], metrics: dict[str, Any]) -> dict[str, Any]:
    """What the run's ε allows, and whether each attack's 95% interval reaches down to that."""
    if "epsilon" not in metrics:
        return {}
    curve = summary.most_found(metrics)
    allowed = {name: curve[rate] for name, rate in roc.RATES.items()}
    allowed["advantage"] = 2 * summary.success_of(metrics) - 1
    attacks = results["attacks"].values()
    within = all(own[f"{k}_interval"][0] <= most for own in attacks for k, most in allowed.items())
    return {
        "allowed": allowed,
        "within_guarantee": within,
        "attack_curve": summary.curve_of(metrics),
    }


def _verdict(results: dict[str, Any]) -> tuple[str, bool]:
    """The verdict, and whether they are good news."""
    if "canaries" in results:
        # A part of the run's ε may be for its preparation, which the canaries do not see.
        claimed = min(results["epsilon"], results["epsilon_of_steps"])
        if results["epsilon_lower_bound"] > claimed:
            return (
                f"The canaries show ε ≥ {results['epsilon_lower_bound']:.3g}, but the run claims "
                f"{claimed:.3g} for its steps. The claim is false, with 95% confidence."
            ), False
    leaks = results["auc_interval"][0] > 0.5
    text = "These attacks did no better than chance overall. Stronger ones might."
    if leaks:
        text = (
            f"Membership leaks: the {results['strongest_attack']} attack ranks a training record "
            f"above a stranger {results['auc']:.1%} of the time, where chance is 50%."
        )
    if "allowed" not in results:
        return f"{text} There is no ε to compare that with.", not leaks
    allowed, within = results["allowed"], results["within_guarantee"]
    text += (
        f" That lies {'within' if within else 'outside'} the guarantee: at 1% false positives they "
        f"found {results['tpr_at_1%_fpr']:.1%} of the members, where it allows "
        f"{allowed['tpr_at_1%_fpr']:.1%}, and their advantage is {results['advantage']:.3f}, where "
        f"it allows {allowed['advantage']:.3f}."
    )
    if not within:
        text += " Either the claim is false, or the test data differs from the training data."
    elif any(results[name] > most for name, most in allowed.items()):
        text += " With so few records, chance explains the excess."
    return text, within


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
    page.table("Results", {k: v for k, v in results.items() if k not in UNLISTED})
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
    page.figure("ROC curves", plots.roc(curves, 0.5 / len(strangers), results.get("attack_curve")))
    page.grid("Most exposed records", [dict(zip(header, r, strict=True)) for r in exposed[:LISTED]])
    folder.write("exposed.csv", report.csv(header, exposed))
    return folder.write_findings(results, page)
