"""What a finished run of our trainers has spent, from its published files."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

from ..preparation import Preparation, mu_for_scores
from .correlation import Plan
from .ledger import Accountant


def charge_pdsgd(ledger: Accountant, name: str) -> None:
    """PD-SGD's ε is for replacing a record, and composes with no other. So its attempts count as a
    step without noise, after which no ε is left."""
    ledger.charge_run(name, Plan(0.0, 1.0, 1), 1, Preparation())
    ledger.caveats.add("pdsgd")


def column_named(unit: str | None) -> str | None:
    """A manifest's unit is "unit" where the ids were given in Python, with no name."""
    return None if unit == "unit" else unit


def ledger_of(run: Path) -> dict[str, Any] | None:
    """An accountant's state. None for a folder that is no finished run with an ε."""
    files = run / "config.json", run / "metrics.json"
    if not all(map(Path.is_file, files)):
        return None
    contents = [path.read_bytes() for path in files]
    try:
        settings, metrics = map(json.loads, contents)
        if "format_version" not in settings or "epsilon" not in metrics:
            return None
        # Up to version 0.3.0 a run had no name.
        name = metrics.get("ledger_name") or hashlib.sha256(b"".join(contents)).hexdigest()[:32]
        return _ledger(settings, metrics, name).state_dict()
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"cannot read what the run {run} has spent: {error!r}") from error


def _ledger(settings: dict[str, Any], metrics: dict[str, Any], name: str) -> Accountant:
    ledger = Accountant(metrics.get("accountant", "pld"))
    unit = settings.get("manifest", {}).get("unit")
    ledger.protect("person" if unit else "row", column_named(unit))
    if earlier := settings.get("earlier"):
        ledger.load_state_dict(earlier)
    ledger.caveats.update(filter(settings.get, ("other_people", "public_teacher")))
    if not metrics["private"]:
        ledger.caveats.add("seeded")
    if settings["method"] == "pdsgd":
        charge_pdsgd(ledger, name)
        return ledger
    prepared = Preparation(**settings.get("preparation") or {})
    scores = metrics.get("scores_mu")
    if scores is None:
        scores = mu_for_scores(prepared, metrics["epsilon"], metrics["delta"]) if prepared else 0.0
    plan, before = Plan.of(metrics), _before_training(prepared, settings, metrics)
    ledger.charge_run(name, plan, plan.steps, before, before.beyond(scores, prepared))
    return ledger


def _before_training(
    prepared: Preparation, settings: dict[str, Any], metrics: dict[str, Any]
) -> Preparation:
    """With the whitening and any search. The first earlier release is all the Gaussian ones."""
    if search := settings.get("search"):
        return prepared.then(search["mu"], tuple(search["trials"]))
    if not (releases := metrics.get("earlier_releases")):
        return prepared
    whitening = releases[0][0] ** -2 - prepared.first**2 - prepared.later**2
    return prepared.then(math.sqrt(max(0.0, whitening)))
