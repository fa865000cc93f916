"""TAN: tries settings with the batch and the noise scaled down together."""

import dataclasses
import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any

from ...report.page import readable
from ...training.captioned import Captioned
from ...training.setup import Given, prepare
from . import DPCapConfig, start
from .step import METHOD

NOTE = (
    "These runs are not private, and their weights were not kept. The choice of settings depends "
    "on the data, and is not charged to the run that uses them."
)


def tune_dpcap(
    config: DPCapConfig,
    *,
    lrs: Sequence[float] = (),
    step_counts: Sequence[int] = (),
    batch_sizes: Sequence[int] = (),
) -> dict[str, Any]:
    """Tries settings by TAN simulation, `config.simulate` times cheaper (by default 8).

    The search is not private, and is not charged to the run that uses its choice.

    Args:
        config: The run to tune.
        lrs: Learning rates to try. By default three around the usual one.
        step_counts: Numbers of steps to try.
        batch_sizes: Batch sizes to try.

    Returns:
        The `trials`, and as `best` the one with the lowest caption loss on a validation split.

    Raises:
        ValueError: `config` has no_privacy, shard, resume or out.
    """
    if config.no_privacy or config.shard or config.resume or config.out:
        raise ValueError("a search takes none of no_privacy, shard, resume and out")
    scale = config.simulate if config.simulate > 1 else 8
    validated = dataclasses.replace(config, validation=config.validation or 0.1)
    setup: Any = prepare(METHOD, Captioned(validated, Given()))
    usual, model = setup.config, setup.train.model
    grid = itertools.product(
        batch_sizes or [usual.batch_size],
        step_counts or [usual.steps],
        lrs or [usual.lr * factor for factor in (0.5, 1, 2)],
    )
    plans = [
        dataclasses.replace(
            usual, batch_size=min(batch, setup.train.size), steps=steps, lr=lr, init="random",
            epochs=None if steps else usual.epochs, simulate=min(scale, max(batch, 1)),
        )
        for batch, steps, lr in grid
    ]  # fmt: skip
    if usual.init == "synthetic":
        model.load_state_dict(start.synthetic(usual, setup.train.ranks), strict=False)
    elif usual.init != "random":
        model.load_state_dict(start.stored(usual, model), strict=False)
    initial, trials = {k: v.clone() for k, v in model.state_dict().items()}, []
    for plan in plans:
        model.load_state_dict(initial)
        rule: Any = METHOD.trainer(plan, setup.train).fit().rule
        loss = setup.held_out["validation"].outputs().double().mean().item()
        trials.append(
            {
                "batch_size": plan.batch_size,
                "steps": rule.steps,
                "lr": plan.lr,
                "noise_multiplier": rule.noise_multiplier,
                "validation_caption_loss": loss if math.isfinite(loss) else None,
                "private": False,
            }
        )
        print(readable(trials[-1]), file=sys.stderr)
    best = min(trials, key=lambda trial: trial["validation_caption_loss"] or math.inf)
    return {"private": False, "simulate": scale, "best": best, "note": NOTE, "trials": trials}
