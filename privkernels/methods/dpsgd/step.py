import dataclasses
import math
from typing import Any, TypeVar

from ...dp.accounting.advice import language_lr
from ...tasks.language import Language
from ...tasks.supervised import Supervised
from ...tasks.task import Task
from ...training.config import PrivateTrainConfig
from ...training.private import Private, plan_of, with_budget
from ...training.settings import BatchSettings, NoiseSettings, resolve
from ...training.trainer import Method
from . import DPSGDConfig

Config = TypeVar("Config", bound=PrivateTrainConfig)

# SGD's default rate is the one at which all the run's noise moves a weight by about this much.
NOISE_DRIFT = 0.15
# Larger data bears more. On Fashion-MNIST's validation split, 0.15 gave 85.8%, 0.18 gave 86.3%, and
# 0.23 gave 86.0%.
LARGE, LARGE_NOISE_DRIFT = 10_000, 0.19
# A bound that nearly every example exceeds gives a rare outcome no more pull than a common one, and
# so drives the probabilities to 0 and 1.
TABLE_BOUND, TABLE_NOISE_DRIFT = 1.5, 0.3
# A large table's classes, from the tables that docs/tables.md names.
LARGE_TABLE, LARGE_TABLE_BOUND, LARGE_TABLE_NOISE_DRIFT = 8000, 3.0, 0.5
LONGEST_STEP = 3.0  # with momentum. Where there is little noise, a higher rate only oscillates.
LANGUAGE_EPSILON = 8.0
# For a head on 512 whitened features, from CIFAR-10's and Fashion-MNIST's validation splits.
PROBE_DRIFT, PROBE_BOUND, PROBE_STEP, PROBE_AVERAGE = 0.3, 3.0, 8.0, 0.15


def _for_language(config: Config, size: int) -> Config:
    adam = config.optimizer != "sgd"
    return dataclasses.replace(
        config,
        epsilon=config.epsilon or (None if config.noise_multiplier else LANGUAGE_EPSILON),
        batch_size=config.batch_size or min(size, 2 ** round(math.log2(2 * size**0.5))),
        lr=config.lr or (language_lr(adapters=bool(config.lora_rank)) if adam else None),
    )


def _for_probe(config: Config, task: Supervised) -> Config:
    return dataclasses.replace(
        config,
        epochs=config.epochs or 30,
        batch_size=config.batch_size or math.ceil(task.size / (12 if task.size > 2 * LARGE else 8)),
        optimizer=config.optimizer or "sgd",
        schedule=config.schedule or "constant",
        average=PROBE_AVERAGE if config.average is None else config.average,
        max_grad_norm=config.max_grad_norm or (0.1 if task.is_balanced else PROBE_BOUND),
    )


def _rate(config: Config, task: Task, drift: float, longest: float) -> float:
    """SGD's default learning rate, at which the run's total noise moves a weight by `drift`.
    `longest` caps the length of a step, with momentum, in which all examples pull the same way."""
    usual = plan_of(dataclasses.replace(config, noise="independent"), task)
    bound, batches = resolve(NoiseSettings, config).max_grad_norm, resolve(BatchSettings, config)
    sigma, root = max(0.7, usual.sigma), usual.steps**0.5
    if (plan := plan_of(config, task)).correlation:
        # Less noise bears a higher rate, but a CNN lost all the gain at the whole ratio.
        sigma = math.sqrt(sigma * plan.drift()[-1] / root)
    rate = drift / (sigma * bound / batches.batch_size * root)
    return min(rate, longest / bound / (1 - config.momentum)) * (1 - config.momentum)


def _gains_from_correlation(config: Config, task: Task) -> bool:
    """Where the measured accuracy agreed with the predicted error: docs/correlated.md."""
    batches = resolve(BatchSettings, config)
    short = batches.epochs <= 5 and task.size >= 32 * batches.batch_size
    return short and task.size > LARGE and config.optimizer == "sgd" and not task.pretrained


def complete(config: Config, task: Supervised | Language) -> Config:
    """Fills in the defaults. They depend on no private data, only on the noised count and the
    manifest."""
    size, pretrained = task.size, task.pretrained and not task.probe
    drift, longest = LARGE_NOISE_DRIFT if size > LARGE else NOISE_DRIFT, math.inf
    bound = 0.1
    if isinstance(task, Language):
        config = _for_language(config, size)
    elif probe := task.probe:
        config, drift = _for_probe(config, task), PROBE_DRIFT * (probe.width / 512) ** 0.25
        longest = PROBE_STEP
    elif not config.lr:  # a rate that was given was chosen for the usual bound
        tabular = bool(task.manifest.columns and task.shape)
        if tabular and size > LARGE_TABLE and task.manifest.task != "regress":
            bound, drift, longest = LARGE_TABLE_BOUND, LARGE_TABLE_NOISE_DRIFT, LONGEST_STEP
        elif tabular or task.manifest.task != "classify":
            bound, longest = TABLE_BOUND, LONGEST_STEP
            drift = TABLE_NOISE_DRIFT if tabular else drift
    filled = dataclasses.replace(
        with_budget(config, task),
        epochs=config.epochs or (3 if pretrained else 20 if size > LARGE else 40),
        batch_size=config.batch_size
        or min(size, 2 ** round(math.log2((4 if pretrained else 8) * size**0.5))),
        optimizer=config.optimizer or ("adamw" if pretrained else "sgd"),
        max_grad_norm=config.max_grad_norm or bound,
    )
    if filled.noise == "auto" or (not config.noise and _gains_from_correlation(filled, task)):
        filled.noise = plan_of(dataclasses.replace(filled, noise="auto"), task).noise  # type: ignore[assignment]
    if filled.lr is None and filled.optimizer == "adamw":
        filled.lr = 2e-3 if pretrained and not config.lora_rank else 3e-3
    elif filled.lr is None:
        filled.lr = _rate(filled, task, drift, longest)
    return filled


METHOD: Method[DPSGDConfig, Any] = Method(Private, complete)
