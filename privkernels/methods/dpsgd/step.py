import dataclasses
import math
from typing import Any

from ...training.method import total_steps
from ...training.private import Private, noise_multiplier, with_budget

# SGD's default rate is the one at which all the run's noise moves a weight by about this much.
NOISE_DRIFT = 0.15
# Larger data bears more. On Fashion-MNIST's validation split, 0.15 gave 85.8%, 0.18 gave 86.3%, and
# 0.23 gave 86.0%.
LARGE, LARGE_NOISE_DRIFT = 10_000, 0.19


class DPSGD(Private):
    @classmethod
    def complete(cls, config: Any, records: int, pretrained: bool) -> Any:
        filled = dataclasses.replace(
            with_budget(config, records, epsilon=3.0),
            epochs=config.epochs or (3 if pretrained else 20 if records > LARGE else 40),
            batch_size=config.batch_size
            or min(records, 2 ** round(math.log2((4 if pretrained else 8) * records**0.5))),
            optimizer=config.optimizer or ("adamw" if pretrained else "sgd"),
        )
        if filled.lr is None and filled.optimizer == "adamw":
            filled.lr = 2e-3 if pretrained and not config.lora_rank else 3e-3
        elif filled.lr is None:
            sigma = max(0.7, noise_multiplier(filled, records))
            noise = sigma * config.max_grad_norm / filled.batch_size
            drift = (LARGE_NOISE_DRIFT if records > LARGE else NOISE_DRIFT) * (1 - config.momentum)
            filled.lr = drift / (noise * total_steps(filled, records) ** 0.5)
        return filled
