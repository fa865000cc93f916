"""The private rule: DP-SGD's step, for any task."""

import dataclasses
import math
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..dp import ModuleValidator
from ..dp.accounting import Accountant
from ..dp.clipping import AutomaticClipping, FlatClipping
from ..dp.mechanism import Mechanism
from ..dp.optimizer import DPOptimizer, is_sharded
from ..dp.preparation import Preparation, mu_for_scores, noise_for, total_epsilon
from ..dp.sampling import PoissonSampler, Units, ranges
from ..dp.stand_in import to_standard_module
from ..dp.statement import rounded_up
from ..ops.noise import NoiseStream
from ..tasks.task import Batch, Task
from .config import PrivateConfig, chosen
from .trainer import Objective, Rule, T, total_steps

P = TypeVar("P", bound=PrivateConfig)


def _spent(task: Task) -> Preparation:
    return task.public.preparation if task.public else Preparation()


def with_budget(config: P, task: Task) -> P:
    epsilon = config.epsilon or (None if config.noise_multiplier else config.usual_epsilon)
    return dataclasses.replace(config, epsilon=epsilon, delta=config.delta_for(task.size))


def noise_multiplier(config: PrivateConfig, task: Task) -> float:
    rate, steps = chosen(config.batch_size) / task.size, total_steps(config, task.size)
    return config.noise_multiplier or noise_for(
        _spent(task), chosen(config.epsilon), rate, steps, chosen(config.delta), config.accountant
    )


class Private(Rule[P, T]):
    """With `config.simulate`, the batch and the noise shrink, which voids the guarantee."""

    def __init__(self, config: P, task: T, optimizer: Optimizer) -> None:
        super().__init__(config, task, optimizer)
        self.stream, self._spent = NoiseStream(config.noise_seed), _spent(task)
        self._delta, self._shrink = chosen(config.delta), getattr(config, "simulate", 1.0)
        self.preparation_epsilon = self._spent.epsilon(self._delta)
        self.rate = chosen(config.batch_size) / task.size
        self.noise_multiplier = self.ranks.on_first(lambda: noise_multiplier(config, task))
        task.module.train()
        self.start()
        module = to_standard_module(task.module)
        ModuleValidator.validate(module, strict=True)
        units = None if task.units is None else Units(task.units, len(task), config.rows_per_unit)
        self._sampler = PoissonSampler(
            len(task) if units is None else len(units),
            self.rate / self._shrink,
            units=units,
            views=config.augmentation_multiplicity,
            ranks=self.ranks,
        )
        self._sampler.expected = task.size * self._sampler.rate  # the true count is secret
        self._mechanism = Mechanism(
            self._sampler,
            noise_multiplier=self.noise_multiplier / self._shrink,
            max_grad_norm=chosen(config.max_grad_norm),
            clipping=FlatClipping() if config.clipping == "flat" else AutomaticClipping(),
            accountant=Accountant(config.accountant),
            stream=self.stream,
        )
        self._private = DPOptimizer(optimizer, module, self._mechanism, loss_reduction="mean")
        self._sharded = is_sharded(module)
        self._earlier_steps = len(self._mechanism.accountant)

    def notices(self) -> list[str]:
        if self.epsilon(self.steps) == math.inf:
            raise ValueError(f"noise_multiplier {self.noise_multiplier:g} is too small for any ε")
        notices = super().notices()
        if self._delta * self.task.size >= 1:
            notices.append("delta is at least 1 / records: that permits publishing whole records.")
        return notices + ([self.guarantee()] if self._shrink > 1 else [])

    def start(self) -> None:
        self.task.freeze_statistics()

    def _pieces(self, rows: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
        """This rank's micro-batches, as places among the units."""
        most = max(1, self.task.micro_batch_size // self._sampler.views)
        if self.task.units is None:
            parts = self.task.pieces(rows, most, self.ranks)
        else:
            parts = self.task.unit_pieces(rows, counts, most, self.ranks)
        # A sharded model communicates in every pass, so there no rank may skip an empty piece.
        return [part for part in parts if len(part) or self._sharded]

    def step(self, index: int, objective: Objective[P, T]) -> Tensor:
        sampler = self._sampler
        rows, counts = sampler.sample(self.stream._child(f"sampling {index}"))
        parts, starts = self._pieces(rows, counts), counts.cumsum() - counts
        places = [ranges(starts[part], counts[part]) for part in parts]
        own = [(rows[place], counts[part]) for place, part in zip(places, parts, strict=True)]
        pieces = sampler.pieces(own or [(rows[:0], counts[:0])])
        sampler.hand_out(pieces[0])
        self._mechanism.use(self.stream._child(f"noise {index}"))
        self._private.zero_grad()
        total, seen = torch.zeros((), device=self.config.device), 0

        def again(batch: Batch, positions: np.ndarray) -> Tensor:
            return next(objective.losses([batch.taking(positions)]))

        with self.batches(index, rows, places, sampler.views) as batches:
            for piece, batch, loss in zip(pieces, batches, objective.losses(batches), strict=False):
                piece.again, sampler.announced = partial(again, batch), piece
                loss.backward()
                total, seen = total + loss.detach() * len(piece.rows), seen + len(piece.rows)
        self._private.step()
        return total / seen

    def epsilon(self, steps: int) -> float:
        """Steps that were lost with a checkpoint stay charged, so ε goes by the step's number."""
        run = self.noise_multiplier, self.rate, self.steps
        return total_epsilon(self._spent, run, steps, self._delta, self.config.accountant)

    def mu_for_scores(self) -> float:
        return mu_for_scores(self._spent, self.epsilon(self.steps), self._delta)

    def progress(self, steps: int) -> dict[str, float]:
        return {} if self._shrink > 1 else {"epsilon": self.epsilon(steps)}

    def metrics(self, test: T) -> dict[str, Any]:
        spent, ledger = self._spent, Accountant()
        before = spent.entries(math.hypot(spent.first, spent.later))
        ledger.history = [*before, (self.noise_multiplier, self.rate, self.steps)]
        figures = {
            "epsilon": self.epsilon(self.steps),
            "preparation_epsilon": self.preparation_epsilon,
            "delta": self._delta,
            "attack_success": min(1.0, ledger.attack_success() + spent.delta),
            "noise": "independent",
            "noise_multiplier": self.noise_multiplier,
            "sample_rate": self.rate,
            "max_grad_norm": self.config.max_grad_norm,
            "accountant": self.config.accountant,
        }
        if self._shrink > 1:
            return {"private": False, "simulated": figures}
        return {"private": not self.stream.seeded, **figures}

    def guarantee(self) -> str:
        config = self.config
        budget = f"ε = {rounded_up(self.epsilon(self.steps), 3)}, δ = {self._delta:g}"
        if self._shrink > 1:
            return (
                "None. This run is not private: it is a TAN simulation, with the batch and the "
                f"noise of a private run divided by {self._shrink:g}."
            )
        if self.stream.seeded:
            return (
                "None. This run is not private: its noise came from --noise-seed, and whoever "
                f"knows the seed can remove it. With secret noise it would have had {budget}."
            )
        name = getattr(config, "unit", None) or "unit"
        unit = config.record if self.task.units is None else f"all the records of one {name}"
        sentences = [f"Differential privacy with {budget}, for adding or removing {unit}."]
        if self.task.public:
            sentences.append(
                "That includes the counts, labels and ranges that were learnt, and the scores on "
                "any share that the run held out. The header and the schema count as public, and "
                "test data that was given apart is not protected. Nor is a refusal of the data."
            )
        else:
            sentences.append(
                "The number of records and the set of labels count as public, and held-out data is "
                "not protected."
            )
        if (init := getattr(config, "init", "random")) not in ("synthetic", "random"):
            sentences.append(f"The initial weights from {init}, and all they reveal, are public.")
        sentences.append("Trying several settings on the same data spends more.")
        if self._earlier_steps:
            sentences.append(
                f"This model had already taken {self._earlier_steps} private steps. If they were "
                "on the same data, their ε comes on top."
            )
        return " ".join(sentences)

    def close(self) -> None:
        to_standard_module(self.task.module)
