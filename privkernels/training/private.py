"""DP-SGD's step, which every differentially private method builds on."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..dp import ModuleValidator, get_epsilon, get_noise_multiplier
from ..dp.accounting import Accountant
from ..dp.clipping import AutomaticClipping, FlatClipping
from ..dp.engine import to_standard_module
from ..dp.optimizer import DPOptimizer
from ..dp.sampling import Draws, poisson_sample
from ..ops.noise import NoiseStream
from .method import Method, total_steps
from .task import Task


def with_budget(config: Any, records: int, epsilon: float) -> Any:
    return dataclasses.replace(
        config,
        epsilon=config.epsilon or (None if config.noise_multiplier else epsilon),
        delta=config.delta or (1e-5 if records < 100_000 else 0.5 / records),
    )


def noise_multiplier(config: Any, records: int) -> float:
    return config.noise_multiplier or get_noise_multiplier(
        target_epsilon=config.epsilon,
        target_delta=config.delta,
        sample_rate=config.batch_size / records,
        steps=total_steps(config, records),
        accountant=config.accountant,
    )


class Private(Method):
    unit = "one training record"
    public = "The number of records and the set of labels count as public."

    def __init__(
        self, config: Any, task: Task, optimizer: torch.optim.Optimizer, shrink: float = 1.0
    ) -> None:
        """`shrink` divides the batch and the noise, which voids the guarantee."""
        super().__init__(config, task, optimizer)
        self.stream = NoiseStream(config.noise_seed)
        self.rate = config.batch_size / len(task)
        self.noise_multiplier = self.ranks.on_first(lambda: noise_multiplier(config, len(task)))
        Private.start_training(self)
        module = to_standard_module(task.module)
        ModuleValidator.validate(module, strict=True)
        self._draws = Draws(self.rate / shrink)
        self._private = DPOptimizer(
            optimizer,
            module,
            noise_multiplier=self.noise_multiplier / shrink,
            max_grad_norm=config.max_grad_norm,
            expected_batch_size=config.batch_size / shrink,
            clipping=FlatClipping() if config.clipping == "flat" else AutomaticClipping(),
            accountant=Accountant(),
            stream=self.stream,
            draws=self._draws,
            ranks=self.ranks,
            loss_reduction="mean",
            views=config.augmentation_multiplicity,
        )

    def notices(self) -> list[str]:
        notices = super().notices()
        if self.config.delta * len(self.task) >= 1:
            notices.append("delta is at least 1 / records: that permits publishing whole records.")
        return notices

    def start_training(self) -> None:
        Method.start_training(self)
        self.task.freeze_statistics()

    def pieces(self, rows: np.ndarray, most: int) -> list[np.ndarray]:
        """A sharded model communicates in every pass, so there no rank may skip an empty piece."""
        pieces = self.task.pieces(rows, most, self.ranks)
        self._draws.note(sum(map(len, pieces)))
        return [piece for piece in pieces if len(piece) or self._private._sharded]

    def step(self, index: int) -> Tensor:
        stream = self.stream._child(f"sampling {index}")
        rows = poisson_sample(len(self.task), self._draws.sample_rate, stream)
        self._private._stream = self.stream._child(f"noise {index}")
        self._private.zero_grad()
        total, seen = torch.zeros((), device=self.config.device), 0
        for loss, count in self.losses(index, rows, self.config.augmentation_multiplicity):
            loss.backward()
            total, seen = total + loss.detach() * count, seen + count
        self._private.step()
        return total / seen

    def epsilon(self, steps: int) -> float:
        return get_epsilon(
            noise_multiplier=self.noise_multiplier,
            sample_rate=self.rate,
            steps=steps,
            delta=self.config.delta,
            accountant=self.config.accountant,
        )

    def progress(self, steps: int) -> dict[str, float]:
        return {"epsilon": self.epsilon(steps)}

    def metrics(self, test: Task) -> dict[str, Any]:
        return {
            "private": not self.stream.seeded,
            "epsilon": self.epsilon(self.steps),
            "delta": self.config.delta,
            "noise_multiplier": self.noise_multiplier,
            "sample_rate": self.rate,
            "max_grad_norm": self.config.max_grad_norm,
            "accountant": self.config.accountant,
        }

    def guarantee(self) -> str:
        epsilon = math.ceil(self.epsilon(self.steps) * 1000) / 1000
        budget = f"ε = {epsilon:g}, δ = {self.config.delta:g}"
        if self.stream.seeded:
            return (
                "None. This run is not private: its noise came from --noise-seed, and whoever "
                f"knows the seed can remove it. With secret noise it would have had {budget}."
            )
        return (
            f"Differential privacy with {budget}, for adding or removing {self.unit}. "
            f"{self.public} Held-out data is not protected, and trying several settings on the "
            "same data spends more."
        )

    def close(self) -> None:
        to_standard_module(self.task.module)
