"""DP-SGD's step, which every differentially private method builds on."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..dp import ModuleValidator, get_noise_multiplier
from ..dp.accounting import Accountant, epsilon_on_the_way
from ..dp.clipping import AutomaticClipping, FlatClipping
from ..dp.mechanism import Mechanism
from ..dp.optimizer import DPOptimizer, is_sharded
from ..dp.sampling import PoissonSampler
from ..dp.stand_in import to_standard_module
from ..dp.statement import rounded_up
from ..ops.noise import NoiseStream
from .method import Job, Method, total_steps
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
        views = config.augmentation_multiplicity
        self._sampler = PoissonSampler(len(task), self.rate / shrink, views=views, ranks=self.ranks)
        self._mechanism = Mechanism(
            self._sampler,
            noise_multiplier=self.noise_multiplier / shrink,
            max_grad_norm=config.max_grad_norm,
            clipping=FlatClipping() if config.clipping == "flat" else AutomaticClipping(),
            accountant=Accountant(config.accountant),
            stream=self.stream,
        )
        self._private = DPOptimizer(optimizer, module, self._mechanism, loss_reduction="mean")
        self._sharded = is_sharded(module)
        self._plan = self._mechanism.planned(self.steps, shrink)
        self._earlier_steps = len(self._mechanism.accountant)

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
        parts = [p for p in self.task.pieces(rows, most, self.ranks) if len(p) or self._sharded]
        ones = [(rows[part], np.ones(len(part), np.int64)) for part in parts]
        self._pieces = self._sampler.pieces(ones or [(rows[:0], np.ones(0, np.int64))])
        self._sampler.hand_out(self._pieces[0])
        return parts

    def _loss_of(self, job: Job, positions: np.ndarray) -> Tensor:
        rows, words = job
        return next(
            self.job_losses([(rows[positions], None if words is None else words[positions])])
        )

    def step(self, index: int) -> Tensor:
        rows, _ = self._sampler.sample(self.stream._child(f"sampling {index}"))
        self._mechanism.use(self.stream._child(f"noise {index}"))
        self._private.zero_grad()
        total, seen = torch.zeros((), device=self.config.device), 0
        with self.jobs(index, rows, self.config.augmentation_multiplicity) as jobs:
            for piece, job, loss in zip(self._pieces, jobs, self.job_losses(jobs), strict=False):
                piece.again, self._sampler.announced = partial(self._loss_of, job), piece
                loss.backward()
                total, seen = total + loss.detach() * len(piece.counts), seen + len(piece.counts)
        self._private.step()
        return total / seen

    def epsilon(self, steps: int) -> float:
        """Steps that were lost with a checkpoint stay charged, so ε goes by the step's number."""
        (run,), kind = self._plan.history, self._plan.mechanism()
        return epsilon_on_the_way(run, steps, self.config.delta, kind)

    def progress(self, steps: int) -> dict[str, float]:
        return {"epsilon": self.epsilon(steps)}

    def metrics(self, test: Task) -> dict[str, Any]:
        return {
            "private": not self.stream.seeded,
            "epsilon": self.epsilon(self.steps),
            "delta": self.config.delta,
            "attack_success": self._plan.attack_success(),
            "noise_multiplier": self.noise_multiplier,
            "sample_rate": self.rate,
            "max_grad_norm": self.config.max_grad_norm,
            "accountant": self.config.accountant,
        }

    def guarantee(self) -> str:
        budget = f"ε = {rounded_up(self.epsilon(self.steps), 3)}, δ = {self.config.delta:g}"
        if self.stream.seeded:
            return (
                "None. This run is not private: its noise came from --noise-seed, and whoever "
                f"knows the seed can remove it. With secret noise it would have had {budget}."
            )
        earlier = (
            f" This model had already taken {self._earlier_steps} private steps. If they were on "
            "the same data, their ε comes on top."
        )
        return (
            f"Differential privacy with {budget}, for adding or removing {self.unit}. "
            f"{self.public} Held-out data is not protected, and trying several settings on the "
            f"same data spends more.{earlier if self._earlier_steps else ''}"
        )

    def close(self) -> None:
        to_standard_module(self.task.module)
