"""An extraction audit's verdict and files."""

from typing import Any

import numpy as np

from ... import report
from ...report import plots
from ...training.run_folder import RunFolder
from .canaries import Canary

MODELS = {"plain": "without privacy", "private": "with privacy"}


def write(
    folder: RunFolder,
    results: dict[str, Any],
    canaries: list[Canary],
    attacks: dict[str, list[dict[str, Any]]],
    unit: str | None,
) -> dict[str, Any]:
    repeats = np.array([canary.repeats for canary in canaries])
    exposures, extracted = (
        {name: np.array([row[key] for row in rows]) for name, rows in attacks.items()}
        for key in ("exposure", "extracted")
    )

    def summary(rows: np.ndarray) -> dict[str, Any]:
        means = {f"{name}_exposure": float(exposures[name][rows].mean()) for name in MODELS}
        counts = {f"{name}_extracted": int(extracted[name][rows].sum()) for name in MODELS}
        return {"canaries": int(rows.sum()), **means, **counts}

    levels = [{"repeats": n, **summary(repeats == n)} for n in np.unique(repeats).tolist()]
    results = summary(repeats > 0) | results
    verdict = (
        "Of {canaries} planted secrets, the model without privacy writes out {plain_extracted}, "
        "and the private one (ε = {epsilon:.3g}) {private_extracted}. Their mean exposures are "
        "{plain_exposure:.1f} and {private_exposure:.1f} bits, where chance gives about 1.4 and "
        "this audit can show {largest_exposure:.1f} at most."
    ).format(**results)
    listed = [
        {"name": canary.name, "secret": canary.candidates[0], "repeats": canary.repeats}
        | {f"{name}_{key}": v for name, rows in attacks.items() for key, v in rows[i].items()}
        for i, canary in enumerate(canaries)
    ]
    page = folder.page("Extraction audit")
    page.notice("Verdict", verdict, good=not results["private_extracted"])
    page.text(
        f"The copies of a secret are the rows of one {unit}, so the guarantee covers them together."
        if unit
        else "Each copy of a secret is a record, and ε is for one: repeats are protected less."
    )
    page.table("Results", results)
    series = {MODELS[name]: values for name, values in exposures.items()}
    page.figure("Exposure", plots.exposure(repeats, series, results["largest_exposure"]))
    page.grid("By the number of copies; those with none are controls", levels)
    page.grid("What each model answers", listed)
    folder.write("canaries.csv", report.csv([*listed[0]], ([*row.values()] for row in listed)))
    return folder.write_findings({**results, "by_repeats": levels, "verdict": verdict}, page)
