import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...dp import ModuleValidator, get_epsilon, get_noise_multiplier
from ...dp.accounting import Accountant
from ...dp.clipping import AutomaticClipping, FlatClipping
from ...dp.engine import to_standard_module
from ...dp.optimizer import DPOptimizer
from ...dp.sampling import Draws, poisson_sample
from ...ops.noise import NoiseStream
from ...training.method import Method, total_steps
from ...training.task import Task
from . import DPSGDConfig

# SGD's default rate is the one at which all the run's noise moves a weight by about this much.
NOISE_DRIFT = 0.15


def _noise_multiplier(config: Any, records: int) -> float:
    return config.noise_multiplier or get_noise_multiplier(
        target_epsilon=config.epsilon,
        target_delta=config.delta,
        sample_rate=config.batch_size / records,
        steps=total_steps(config, records),
        accountant=config.accountant,
    )


class DPSGD(Method):
    def __init__(self, config: DPSGDConfig, task: Task, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(config, task, optimizer)
        self.stream = NoiseStream(config.noise_seed)
        self.rate = self.config.batch_size / len(task)
        self.noise_multiplier = _noise_multiplier(config, len(task))
        self.start_training()
        module = to_standard_module(task.classifier.module)
        ModuleValidator.validate(module, strict=True)
        self._draws = Draws(self.rate)
        self._private = DPOptimizer(
            optimizer,
            module,
            noise_multiplier=self.noise_multiplier,
            max_grad_norm=config.max_grad_norm,
            expected_batch_size=self.config.batch_size,
            clipping=FlatClipping() if config.clipping == "flat" else AutomaticClipping(),
            accountant=Accountant(),
            stream=self.stream,
            draws=self._draws,
            loss_reduction="mean",
            views=config.augmentation_multiplicity,
        )

    def notices(self) -> list[str]:
        notices = super().notices()
        if self.config.delta * len(self.task) >= 1:
            notices.append("delta is at least 1 / records: that permits publishing whole records.")
        return notices

    @classmethod
    def complete(cls, config: DPSGDConfig, records: int, pretrained: bool) -> DPSGDConfig:
        filled: Any = dataclasses.replace(
            config,
            epsilon=config.epsilon or (None if config.noise_multiplier else 3.0),
            delta=config.delta or (1e-5 if records < 100_000 else 0.5 / records),
            epochs=config.epochs or (3 if pretrained else 20 if records > 10_000 else 40),
            batch_size=config.batch_size
            or min(records, 2 ** round(math.log2((4 if pretrained else 8) * records**0.5))),
            optimizer=config.optimizer or ("adamw" if pretrained else "sgd"),
        )
        if filled.lr is None and filled.optimizer == "adamw":
            filled.lr = 5e-4 if pretrained and not config.lora_rank else 3e-3
        elif filled.lr is None:
            noise = (
                max(0.7, _noise_multiplier(filled, records))
                * config.max_grad_norm
                / filled.batch_size
            )
            filled.lr = (
                NOISE_DRIFT * (1 - config.momentum) / (noise * total_steps(filled, records) ** 0.5)
            )
        return filled

    def start_training(self) -> None:
        super().start_training()
        self.task.classifier.freeze_statistics()

    def step(self, index: int) -> Tensor:
        rows: np.ndarray = poisson_sample(
            len(self.task), self.rate, self.stream._child(f"sampling {index}")
        )
        self._draws.note(len(rows))
        self._private._stream = self.stream._child(f"noise {index}")
        self._private.zero_grad()
        total = torch.zeros((), device=self.config.device)
        for loss, count in self.losses(index, rows, self.config.augmentation_multiplicity):
            loss.backward()
            total += loss.detach() * count
        self._private.step()
        return total / len(rows)

    def _epsilon(self, steps: int) -> float:
        return get_epsilon(
            noise_multiplier=self.noise_multiplier,
            sample_rate=self.rate,
            steps=steps,
            delta=self.config.delta,
            accountant=self.config.accountant,
        )

    def progress(self, steps: int) -> dict[str, float]:
        return {"epsilon": self._epsilon(steps)}

    def metrics(self, test: Task) -> dict[str, Any]:
        return {
            "private": not self.stream.seeded,
            "epsilon": self._epsilon(self.steps),
            "delta": self.config.delta,
            "noise_multiplier": self.noise_multiplier,
            "sample_rate": self.rate,
            "max_grad_norm": self.config.max_grad_norm,
            "accountant": self.config.accountant,
        }

    def guarantee(self) -> str:
        epsilon = math.ceil(self._epsilon(self.steps) * 1000) / 1000
        budget = f"ε = {epsilon:g}, δ = {self.config.delta:g}"
        if self.stream.seeded:
            return (
                "None. This run is not private: its noise came from --noise-seed, and whoever "
                f"knows the seed can remove it. With secret noise it would have had {budget}."
            )
        return (
            f"Differential privacy with {budget}, for adding or removing one training record. "
            "The number of records and the set of labels count as public. Held-out data is not "
            "protected, and trying several settings on the same data spends more."
        )

    def close(self) -> None:
        to_standard_module(self.task.classifier.module)
