import dataclasses
import math
from typing import Any

from ...tasks.language import Language
from ...tasks.supervised import Supervised
from ...training.config import chosen
from ...training.private import Private, noise_multiplier, with_budget
from ...training.trainer import Method, total_steps
from . import DPSGDConfig

# SGD's default rate is the one at which all the run's noise moves a weight by about this much.
NOISE_DRIFT = 0.15
# Larger data bears more. On Fashion-MNIST's validation split, 0.15 gave 85.8%, 0.18 gave 86.3%, and
# 0.23 gave 86.0%.
LARGE, LARGE_NOISE_DRIFT = 10_000, 0.19
# A bound that nearly every example exceeds gives a rare outcome no more pull than a common one, and
# so drives the probabilities to 0 and 1.
TABLE_BOUND, TABLE_NOISE_DRIFT = 1.5, 0.3
LONGEST_STEP = 3.0  # with momentum. Where there is little noise, a higher rate only oscillates.
LANGUAGE_EPSILON = 8.0


def _for_language(config: DPSGDConfig, size: int) -> DPSGDConfig:
    adam = config.optimizer != "sgd"
    return dataclasses.replace(
        config,
        epsilon=config.epsilon or (None if config.noise_multiplier else LANGUAGE_EPSILON),
        batch_size=config.batch_size or min(size, 2 ** round(math.log2(2 * size**0.5))),
        lr=config.lr or ((5e-3 if config.lora_rank else 3e-4) if adam else None),
    )


def _complete(config: DPSGDConfig, task: Supervised | Language) -> DPSGDConfig:
    """The batch, the steps and so the noise follow from the count and the header alone."""
    size, pretrained, tabular, exact = task.size, task.pretrained, False, False
    if isinstance(task, Language):
        config = _for_language(config, size)
    elif not config.lr:  # a rate that was given was chosen for the usual bound
        tabular = bool(task.manifest.columns and task.shape)
        exact = tabular or task.manifest.task != "classify"
    filled = dataclasses.replace(
        with_budget(config, task),
        epochs=config.epochs or (3 if pretrained else 20 if size > LARGE else 40),
        batch_size=config.batch_size
        or min(size, 2 ** round(math.log2((4 if pretrained else 8) * size**0.5))),
        optimizer=config.optimizer or ("adamw" if pretrained else "sgd"),
        max_grad_norm=config.max_grad_norm or (TABLE_BOUND if exact else 0.1),
    )
    if filled.lr is None and filled.optimizer == "adamw":
        filled.lr = 2e-3 if pretrained and not config.lora_rank else 3e-3
    elif filled.lr is None:
        sigma = max(0.7, noise_multiplier(filled, task))
        noise = sigma * chosen(filled.max_grad_norm) / chosen(filled.batch_size)
        drift = TABLE_NOISE_DRIFT if tabular else LARGE_NOISE_DRIFT if size > LARGE else NOISE_DRIFT
        rate = drift / (noise * total_steps(filled, size) ** 0.5)
        most = LONGEST_STEP / chosen(filled.max_grad_norm) if exact else math.inf
        filled.lr = min(rate, most / (1 - config.momentum)) * (1 - config.momentum)
    return filled


METHOD: Method[DPSGDConfig, Any] = Method(Private, _complete)
