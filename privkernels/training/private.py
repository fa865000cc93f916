"""The private rule: DP-SGD's step, for any task."""

import dataclasses
import math
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..dp import ModuleValidator, planning
from ..dp.accounting import Accountant
from ..dp.clipping import AutomaticClipping, FlatClipping
from ..dp.composition import parts_of
from ..dp.correlated import mechanism_for
from ..dp.correlation import Plan
from ..dp.optimizer import DPOptimizer, is_sharded
from ..dp.preparation import Preparation, mu_for_scores, success_with, total_epsilon
from ..dp.sampling import PoissonSampler, Units, ranges
from ..dp.stand_in import to_standard_module
from ..dp.statement import rounded_up
from ..dp.statistics import NoisedStatistics
from ..ops.noise import NoiseStream
from ..runtime.paths import without_folders
from ..tasks.task import Batch, Task
from .config import PrivateConfig, chosen
from .preparation import budget_of
from .trainer import Objective, Rule, T, steps_per_epoch, total_steps

P = TypeVar("P", bound=PrivateConfig)


WHITENING = 0.05  # its share of the budget, in μ²


def _prepared(task: Task) -> Preparation:
    return task.public.preparation if task.public else Preparation()


def whitening_mu(config: PrivateConfig, task: Task) -> float:
    return budget_of(config) * math.sqrt(WHITENING) if task.probe else 0.0


def _spent(config: PrivateConfig, task: Task) -> Preparation:
    """All that a unit of the training data pays before the first step."""
    if search := task.search:
        return _prepared(task).then(search["mu"], tuple(search["trials"]))
    return _prepared(task).then(whitening_mu(config, task))


def with_budget(config: P, task: Task) -> P:
    epsilon = config.epsilon or (None if config.noise_multiplier else config.usual_epsilon)
    delta, average = config.delta_for(task.size), config.average or 0.0
    noise = config.noise or "independent"
    return dataclasses.replace(config, epsilon=epsilon, delta=delta, average=average, noise=noise)


def plan_of(config: PrivateConfig, task: Task) -> Plan:
    rate, steps = chosen(config.batch_size) / task.size, total_steps(config, task.size)
    noise, delta = config.noise or "independent", chosen(config.delta)
    per_epoch = steps_per_epoch(config, task.size)

    def planned() -> Plan:
        if config.noise_multiplier:
            return planning.given(
                noise, Plan(config.noise_multiplier, rate, steps), per_epoch, delta
            )
        run = {"rate": rate, "per_epoch": per_epoch, "steps": steps, "delta": delta}
        spent = _spent(config, task)
        return planning.prepared(spent, noise, config.accountant, epsilon=config.epsilon, **run)

    return task.ranks.on_first(planned)


class Private(Rule[P, T]):
    """With `config.simulate`, the batch and the noise shrink, which voids the guarantee."""

    def __init__(self, config: P, task: T, optimizer: Optimizer, plan: Plan | None = None) -> None:
        """An audit gives the `plan` of the run that it tests."""
        super().__init__(config, task, optimizer)
        self.stream, self._spent = NoiseStream(config.noise_seed), _spent(config, task)
        self.stream.load_state_dict(self.ranks.broadcast(self.stream.state_dict()))
        self._delta, self._shrink = chosen(config.delta), getattr(config, "simulate", 1.0)
        self.preparation_epsilon = self._spent.epsilon(self._delta)
        self.plan = plan = plan or plan_of(config, task)
        self.needs_checkpoint = bool(plan.correlation or task.probe)
        task.module.train()
        task.freeze_statistics()
        module = to_standard_module(task.module)
        ModuleValidator.validate(module, strict=True)
        units = None if task.units is None else Units(task.units, len(task), config.rows_per_unit)
        sampler = PoissonSampler(
            len(task) if units is None else len(units),
            plan.rate / self._shrink,
            units=units,
            views=config.augmentation_multiplicity,
            ranks=self.ranks,
        )
        self._mechanism: Any = mechanism_for(
            plan._replace(sigma=plan.sigma / self._shrink),
            sampler,
            self.stream._child("correlated"),
            max_grad_norm=chosen(config.max_grad_norm),
            clipping=FlatClipping() if config.clipping == "flat" else AutomaticClipping(),
            accountant=Accountant(config.accountant),
            stream=self.stream,
        )
        self._bins_name = self._mechanism.run if plan.correlation else None
        self._sampler: Any = self._mechanism.sampler
        self._sampler.expected = task.size * self._sampler.rate  # the true count is secret
        self._private = DPOptimizer(optimizer, module, self._mechanism, loss_reduction="mean")
        self._sharded = is_sharded(module)
        self._earlier_steps = len(self._mechanism.accountant)

    @property
    def noise_multiplier(self) -> float:
        return self.plan.sigma

    def state_dict(self) -> dict[str, Any]:
        if not self.plan.correlation:
            return super().state_dict()
        plan = {**self.plan.figures(), "steps": self.steps}
        return super().state_dict() | {"plan": plan, "bins_name": self._bins_name}

    def secrets(self) -> dict[str, Any]:
        return {"correlated": self._mechanism.secret()} if self.plan.correlation else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if "correlated" in state:
            self._mechanism.load_secret(state["correlated"])
        if self.plan.correlation:
            self.plan = Plan.of(state["plan"])
            self._bins_name = state.get("bins_name") or self._mechanism.run

    def notices(self) -> list[str]:
        if self.epsilon(self.steps) == math.inf:
            raise ValueError(f"noise_multiplier {self.noise_multiplier:g} is too small for any ε")
        notices = super().notices()
        if self._delta * self.task.size >= 1:
            notices.append("delta is at least 1 / records: that permits publishing whole records.")
        if correlation := self.plan.correlation:
            usual = "--noise independent gives DP-SGD's"
            notices.append(f"The noise is correlated over {correlation.bands} steps; {usual}.")
        return notices + ([self.guarantee()] if self._shrink > 1 else [])

    def start(self) -> None:
        task = self.task
        task.freeze_statistics()
        if task.search and task.probe and not task.probe.whitening:
            raise ValueError(
                "the whitening that this run was tuned on is lost: tune another run, whose ε "
                "comes on top"
            )
        mu = whitening_mu(self.config, task)
        task.whiten(NoisedStatistics(mu, 0, self.stream._child("whitening")))

    def _pieces(self, rows: np.ndarray, counts: np.ndarray, index: int = 0) -> list[np.ndarray]:
        """This rank's micro-batches, as places among the units."""
        most = max(1, self.task.micro_batch_size // self._sampler.views)
        if self.task.units is None:
            parts = self.pieces(index, rows, most, self._sampler.views)
        else:
            parts = self.task.unit_pieces(rows, counts, most, self.ranks)
        # A sharded model communicates in every pass, so there no rank may skip an empty piece.
        return [part for part in parts if len(part) or self._sharded]

    def step(self, index: int, objective: Objective[P, T]) -> Tensor:
        sampler = self._sampler
        if self.plan.correlation and sampler.due != index:  # steps were lost
            self._mechanism.seek(index)
        rows, counts = sampler.sample(self.stream._child(f"sampling {index}"))
        parts, starts = self._pieces(rows, counts, index), counts.cumsum() - counts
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
        self._average(index)
        return total / seen

    @torch.no_grad()
    def _average(self, index: int) -> None:
        """The mean lives in the optimizer's state, which is saved and sharded with the weights."""
        count = math.ceil((self.config.average or 0) * self.steps)
        taken = index + 1 - (self.steps - count)
        if taken <= 0:
            return
        for p in (p for group in self.optimizer.param_groups for p in group["params"]):
            state = self.optimizer.state[p]
            state["average"] = (
                state["average"].lerp_(p, 1 / taken) if "average" in state else p.clone()
            )
            if taken == count:
                p.copy_(state["average"])

    def epsilon(self, steps: int) -> float:
        """Steps that were lost with a checkpoint stay charged, so ε goes by the step's number."""
        return total_epsilon(self._spent, self.plan, steps, self._delta, self.config.accountant)

    def mu_for_scores(self) -> float:
        return mu_for_scores(_prepared(self.task), self.epsilon(self.steps), self._delta)

    def _attack_success(self) -> float:
        """For a unit that is trained on or one that is held out, whichever is higher."""
        trained = success_with(self._spent, *parts_of(self.plan, self.steps))
        if not self.task.public:
            return trained
        scored = _prepared(self.task).then(self.mu_for_scores())
        return max(trained, success_with(scored, (), ()))

    def progress(self, steps: int) -> dict[str, float]:
        return {} if self._shrink > 1 else {"epsilon": self.epsilon(steps)}

    def metrics(self, test: T) -> dict[str, Any]:
        before = self._spent.as_history()
        figures = {
            "epsilon": self.epsilon(self.steps),
            "preparation_epsilon": self.preparation_epsilon,
            "delta": self._delta,
            "attack_success": self._attack_success(),
            **self.plan.figures(),
            **({"bins_name": self._bins_name} if self.plan.correlation else {}),
            "max_grad_norm": self.config.max_grad_norm,
            "accountant": self.config.accountant,
            **({"earlier_releases": [*map(list, before)]} if before else {}),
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
            name = without_folders(init)
            sentences.append(f"The initial weights from {name}, and all they reveal, are public.")
        if encoder := getattr(config, "encoder", None):
            parts = map(without_folders, (encoder, vars(config)["language_model"]))
            sentences.append(f"{' and '.join(parts)} count as public.")
        if self.task.search:
            sentences.append("The search for the learning rate is paid for.")
        sentences.append("Trying several settings on the same data spends more.")
        if self._earlier_steps:
            sentences.append(
                f"This model had already taken {self._earlier_steps} private steps. If they were "
                "on the same data, their ε comes on top."
            )
        return " ".join(sentences)

    def close(self) -> None:
        to_standard_module(self.task.module)
