"""A search for the learning rate within the run's ε, by linear scaling (Panda et al., 2024).

Trials take a small share of the budget each. The best rate grows in proportion to the budget, so
the winner's is scaled up for the one run that is released.
"""

import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from ...dp import get_noise_multiplier
from ...dp.mechanism.statistics import NoisedStatistics
from ...dp.preparation import gaussian_epsilon
from ...ops.noise import NoiseStream
from ...runtime.ranks import Ranks
from ...training.preparation import PreparedData, budget_of
from ...training.private import whitening_mu
from ...training.run import run
from ...training.settings import BatchSettings, resolve
from ...training.setup import Given, Setup
from ...training.trainer import Diverged
from ..registry import prepare
from . import FACTORS, SHARE, DPSGDConfig
from .step import METHOD

FOR_SCORES = 0.2  # of the search's share
MOST_TRIALS = 100


def _searched(setup: Setup, factors: Sequence[float], share: float) -> dict[str, Any]:
    """Trials get noised scores on the training data, which so small an ε cannot overfit."""
    config, task, count = setup.config, setup.train, len(factors)
    budget, each = budget_of(config), share * (1 - FOR_SCORES) / count
    batches = resolve(BatchSettings, config)
    rate, steps = batches.batch_size / task.size, batches.total_steps(task.size)
    sigma = get_noise_multiplier(
        target_epsilon=gaussian_epsilon(budget * math.sqrt(each), config.delta),
        target_delta=config.delta,
        sample_rate=rate,
        steps=steps,
        accountant=config.accountant,
    )
    stream = NoiseStream(config.noise_seed)._child("search")
    whitening, scoring = whitening_mu(config, task), budget * math.sqrt(share * FOR_SCORES)
    task.whiten(NoisedStatistics(whitening, 0, stream))
    statistics, scores = NoisedStatistics(scoring, 0, stream), []

    def scaled(factor: float, part: float) -> float:
        """Adam divides by the noise, so its rate needs no scaling."""
        return config.lr * factor * (math.sqrt(part) if config.optimizer == "sgd" else 1)

    hidden = None if task.ranks.first else True
    for number, factor in enumerate(tqdm(factors, "trials", disable=hidden, file=sys.stderr), 1):
        seed = config.noise_seed
        trial = dataclasses.replace(
            config,
            epsilon=None,
            noise_multiplier=sigma,
            noise="independent",
            lr=scaled(factor, each),
            noise_seed=None if seed is None else seed + number * 2**32,
        )
        learner = task.twin()
        try:
            METHOD.trainer(trial, learner).fit()
            merits = learner.merits(learner.outputs()).nan_to_num(0).clamp(0, 1).numpy()
        except Diverged:
            merits = np.zeros(len(task))
        total = statistics.total(merits[:, None] - 0.5, task.units, 0.5, 1 / count)
        scores.append(task.ranks.broadcast(0.5 + float(total[0]) / task.size))

    # A lead that the scores' noise explains is no reason to leave the usual rate.
    doubt = 2 * statistics.noise(0.5, 1 / count) / task.size
    close = [f for f, score in zip(factors, scores, strict=True) if score >= max(scores) - doubt]
    best = min(close, key=lambda factor: abs(math.log(factor)))
    return {
        "factors": list(factors),
        "scores": np.clip(scores, 0, 1).tolist(),
        "scores_within": doubt,  # 95% of the time
        "factor": best,
        "lr": scaled(best, 1 - share),
        "seeded": stream.seeded,
        "mu": math.hypot(whitening, scoring),
        "trials": [[sigma, rate, steps * count]],
    }


def tune_dpsgd(
    config: DPSGDConfig, *, factors: Sequence[float] = FACTORS, share: float = SHARE, **given: Any
) -> dict[str, Any]:
    """As `train`, after a search for the learning rate. `config.epsilon` covers both.

    Args:
        config: The run to tune.
        factors: The learning rates to try, as multiples of the one that `train` would choose.
        share: The share of the budget to spend on the search, measured in Gaussian DP's μ². At 0.2
            the run has 12% more noise.
        **given: `model`, `data`, `test_data` and `units`, as for `train`.

    Returns:
        The run's metrics, and as "search" the trials' noised scores. No trial's model is kept.

    Raises:
        ValueError: As `train`.
    """
    if config.noise_multiplier or config.shard:
        raise ValueError(
            "a search needs epsilon and an unsharded model: leave out noise_multiplier and shard"
        )
    if not 0.01 <= share <= 0.8:
        raise ValueError(f"share must lie between 0.01 and 0.8, not {share}")
    if not 2 <= len(factors) <= MOST_TRIALS or not all(1e-9 < f < 1e9 for f in factors):
        raise ValueError(f"give from 2 to {MOST_TRIALS} factors, each a positive number")
    found: dict[str, Any] = {}

    def tuned(own: DPSGDConfig, ranks: Ranks, earlier: PreparedData | None) -> Setup:
        if earlier and not earlier.search:
            raise ValueError(f"{own.out} was not tuned: continue it with `train dpsgd --resume`")
        setup = prepare(own, Given(**given), ranks, earlier)
        search = setup.prepared.search or _searched(setup, factors, share)
        setup.prepared.search = setup.train.search = search
        setup.config = dataclasses.replace(setup.config, lr=search["lr"])
        found.update({name: search[name] for name in ("factors", "scores", "factor", "lr")})
        return setup

    return run(METHOD, config, tuned) | {"search": found}
