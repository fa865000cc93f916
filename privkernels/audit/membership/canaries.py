"""Runs a DP-SGD run's mechanism once more, on canaries alone.

Each canary is a unit whose gradient is large on one weight of its own and zero elsewhere. It goes
through the trainer's own sampling, clipping and noise, and only the noised gradients are read.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data.manifest import Manifest
from ...dp.accounting.correlation import Plan
from ...dp.preparation import Preparation
from ...methods import DPSGDConfig
from ...models.classifier import Classifier
from ...tasks.supervised import Classify
from ...tasks.task import Public
from ...training.private import Private
from ...training.settings import NoiseSettings, resolve
from ...training.trainer import Objective, Trainer
from . import one_run

SLOPE = 100  # a canary's gradient over the clip norm, so that missing clipping shows too
MICRO_BATCH = 2**16


class _Canaries(Classify):
    """`y` is the weight that each row pushes, and `x` how hard."""

    def row_losses(self, fetched: tuple[Tensor, Tensor]) -> Tensor:
        return (self.module(fetched[1]) * fetched[0])[:, 0]


def _task(config: DPSGDConfig, included: np.ndarray, rows_per_unit: int) -> _Canaries:
    owners = np.flatnonzero(included).repeat(rows_per_unit)
    classifier = Classifier(nn.Embedding(len(included), 1, device=config.device))
    # Public, as a run's noised count is: the exact number of canaries would depend on the coins.
    size = max(1, len(included) // 2)
    return _Canaries(
        classifier,
        x=torch.full((len(owners), 1), SLOPE * resolve(NoiseSettings, config).max_grad_norm),
        y=torch.from_numpy(owners),
        manifest=Manifest(),
        fresh=lambda seed: classifier,
        units=owners if rows_per_unit > 1 else None,
        public=Public(size, size * rows_per_unit, Preparation()),
        micro_batch_size=MICRO_BATCH,
    )


def scores_of(sums: Iterable[Tensor], plan: Plan) -> np.ndarray:
    """Each canary's evidence of having been included, from its weight's noised sums in units of the
    clip norm.

    For independent noise that is the log-likelihood ratio, less a constant. Correlated noise mostly
    cancels over the steps, so there it is their total.
    """
    if not plan.correlation and plan.rate < 1:
        odds = math.log(plan.rate / (1 - plan.rate))
        sums = (F.softplus(odds + (each - 0.5) / plan.sigma**2) for each in sums)
    return functools.reduce(torch.add, sums).cpu().numpy()


def canary_audit(
    config: DPSGDConfig, plan: Plan, *, by_person: bool, count: int, seed: int
) -> dict[str, Any]:
    """Tests that steps with these settings spend no more than the accountant charges for `plan`."""
    included = np.random.default_rng(seed).random(count) < 0.5
    # Two rows are enough to show a person who is protected as rows.
    task = _task(config, included, min(2, config.rows_per_unit) if by_person else 1)
    config = dataclasses.replace(config, noise_seed=seed, average=0.0, shard=False)
    optimizer = torch.optim.SGD(task.module.parameters())
    rule = Private(config, task, optimizer, plan)
    trainer = Trainer(task, Objective(config, task, optimizer), rule)
    (weight,) = task.module.parameters()
    to_sums = task.size * plan.rate / rule.noise.max_grad_norm
    try:
        steps = trainer.advance(range(plan.steps))
        scores = scores_of((weight.grad[:, 0] * to_sums for _ in steps), plan)  # type: ignore[index]
    finally:
        rule.close()
    delta = rule.noise.delta
    return {
        "canaries": count,
        "epsilon_lower_bound": one_run.lower_bound(scores, included, plan, delta),
        "epsilon_detectable": one_run.lower_bound(included * 1.0, included, plan, delta),
        "epsilon_of_steps": one_run.claim_of(plan, delta)[1],
    }
