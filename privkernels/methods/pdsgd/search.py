"""The two-phase search for σ, γ and the threshold."""

import dataclasses
import itertools
import sys
from collections.abc import Sequence
from typing import Any

from ...training.labelled import Labelled
from ...training.setup import Given, prepare
from . import PDSGDConfig
from .step import METHOD


def tune_pdsgd(
    config: PDSGDConfig,
    *,
    sigmas: Sequence[float] = (),
    gammas: Sequence[float] = (),
    thresholds: Sequence[int] = (2, 4),
    tolerance: float = 0.03,
    trial_attempts: int = 200,
) -> dict[str, Any]:
    """Searches for σ, γ and the threshold, in two phases. The search is not private.

    It keeps each σ that is accurate with no test, and then trains every (γ, threshold) whose short
    trial rejects some attempts but not all.

    Args:
        config: The run to tune.
        sigmas: By default multiples of the usual one.
        gammas: By default fractions of the largest that a trial with a moving γ reaches.
        thresholds: The thresholds to try.
        tolerance: Validation accuracy that may be given up.
        trial_attempts: The length of a short trial.

    Returns:
        Both phases' rows, and as `best` the accurate one with the most noise, and then the most
        rejections.

    Raises:
        ValueError: A setting is out of range.
    """
    if not 0 <= tolerance <= 1 or trial_attempts < 1 or not thresholds:
        raise ValueError(
            "give a tolerance from 0 to 1, trial_attempts of at least 1, and at least one threshold"
        )
    config = dataclasses.replace(config, validation=config.validation or 0.2, record=False)
    setup: Any = prepare(METHOD, Labelled(config, Given()))  # type: ignore[arg-type]
    # These follow from the settings that are searched, unless the user fixed them.
    chosen = {name: getattr(config, name) for name in ("gamma", "candidates", "target_rejection")}
    config = dataclasses.replace(setup.config, **chosen)

    def completed(**changes: Any) -> PDSGDConfig:
        return METHOD.complete(dataclasses.replace(config, **changes), setup.train)

    def trial(settings: PDSGDConfig, attempts: int | None = None) -> dict[str, Any]:
        task = setup.train.with_model(setup.train.fresh(config.seed))
        rule: Any = METHOD.trainer(settings, task).fit(attempts).rule
        row = {name: getattr(settings, name) for name in ("sigma", "gamma", "threshold")}
        if settings.target_rejection:
            row["gamma"] = rule.largest_gamma or None
        row["rejection_rate"], row["validation_accuracy"] = rule.wrapper.rejection_rate, None
        if attempts is None:
            validation = setup.held_out["validation"].with_model(task.classifier)
            row["validation_accuracy"] = validation.accuracy()
        print(", ".join(f"{k} {v:.4g}" for k, v in row.items() if v is not None), file=sys.stderr)
        return row

    untested = {"threshold": 1, "threshold_epsilon": None, "ceiling": 1.0}
    sigmas = sigmas or [setup.config.sigma * factor for factor in (0.5, 1, 2, 4)]
    first = [trial(completed(sigma=sigma, **untested)) for sigma in sigmas]
    floor = max(row["validation_accuracy"] for row in first) - tolerance
    second = []
    for sigma in [row["sigma"] for row in first if row["validation_accuracy"] >= floor]:
        usual = 0.0
        if not gammas:
            usual = config.gamma or trial(completed(sigma=sigma), trial_attempts)["gamma"] or 1.0
        for gamma, threshold in itertools.product(
            gammas or [usual * factor for factor in (0.5, 0.7, 1)], thresholds
        ):
            settings = completed(
                sigma=sigma, gamma=gamma, threshold=threshold, target_rejection=None
            )
            row = trial(settings, trial_attempts)
            second.append(trial(settings) if 0 < row["rejection_rate"] < 1 else row)
    accurate = [row for row in second if (row["validation_accuracy"] or -1) >= floor]
    best = max(accurate, key=lambda row: (row["sigma"], row["rejection_rate"]), default=None)
    note = "The search read the private data many times, outside any guarantee."
    if best is None:
        note += " No setting was both selective and accurate: widen the gammas, or the tolerance."
    return {"private": False, "best": best, "note": note, "noise_only": first, "with_test": second}
