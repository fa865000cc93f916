"""A trainer is a task, an objective and an update rule."""

import contextlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from tqdm import tqdm

from ..dp.accounting import Accountant
from ..dp.fsdp.sharding import local
from ..ops.noise import NoiseStream
from ..report import Page
from ..tasks.task import Batch, Task
from .config import RunConfig
from .optimizers import make_optimizer
from .settings import OptimizerSettings, Settings, resolve

C = TypeVar("C", bound=RunConfig)
T = TypeVar("T", bound=Task)


class Diverged(ValueError):
    pass


class Part(Generic[C, T]):
    """What an objective and a rule have in common. All randomness comes from children of a stream,
    named by purpose and step, so that a step can be replayed however its batch is cut."""

    quiet = True

    def __init__(self, config: C, task: T, optimizer: Optimizer) -> None:
        self.config, self.task, self.optimizer, self.ranks = config, task, optimizer, task.ranks
        self.settings, self.stream = Settings.of(config), NoiseStream(config.seed)
        self.saved: dict[str, Any] = {}  # other modules and optimizers to checkpoint

    def start(self) -> None:
        """Called before the first step, and again after each evaluation."""

    def say(self, text: str) -> None:
        if not self.quiet and self.ranks.first:
            tqdm.write(text, file=sys.stderr)

    def notices(self) -> list[str]:
        """What the user should know before the run starts."""
        return []

    def metrics(self, test: T) -> dict[str, Any]:
        return {}

    def guarantee(self) -> str | None:
        """The privacy statement. If the objective gives one, it replaces the rule's."""
        return None

    def illustrate(self, public: Page, private: Page) -> None:
        """Adds sections to the two reports."""

    def private_files(self) -> dict[str, str | bytes]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs beside the model, the optimizer and the stream."""
        return {name: part.state_dict() for name, part in self.saved.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self.saved.items():
            part.load_state_dict(state[name])


class Objective(Part[C, T]):
    """What is minimised: here the task's own loss, and in a subclass what `loss` returns."""

    batch: Batch  # the current micro-batch; an idle rank gets a dummy row and no positions

    def losses(self, batches: Iterable[Batch]) -> Iterator[Tensor]:
        return map(self.loss, self.fetched(batches))

    def fetched(self, batches: Iterable[Batch]) -> Iterator[Any]:
        for self.batch in batches:
            yield self.fetch(self.batch)

    def fetch(self, batch: Batch) -> Any:
        """The tensors that `loss` takes, on the model's device."""
        return self.task.fetch(batch)

    def loss(self, fetched: Any) -> Tensor:
        """The micro-batch's mean loss.

        A CUDA graph may replay it without running any Python. So it must take the batch from
        `fetched` alone, and `phase` must return any Python state that it branches on.
        """
        return self.row_losses(fetched).mean()

    def phase(self) -> Hashable:
        """Equal for micro-batches on which `loss` does the same. None forbids a graph."""
        return ()

    def row_losses(self, fetched: Any) -> Tensor:
        return self.task.row_losses(fetched)

    def members(self) -> np.ndarray | None:
        """The rows that the model learns from, if not all."""
        return None

    def rows(self, index: int) -> np.ndarray | None:
        """This step's batch, if it is not the plain rule's choice."""
        return None

    def stepping(self, index: int, rows: np.ndarray) -> contextlib.AbstractContextManager[None]:
        """Around each of the plain rule's steps."""
        return contextlib.nullcontext()

    @property
    def positions(self) -> np.ndarray:
        assert self.batch.positions is not None
        return self.batch.positions

    def counts(self) -> np.ndarray:
        """The number of examples that each rank has in the current micro-batch."""
        return self.ranks.table(len(self.positions))[:, 0].astype(int)

    def together(self, *tensors: Tensor) -> list[Tensor]:
        """Gathers all ranks' rows of the current micro-batch, for a loss that compares examples.
        This rank's rows get the gradient that a single process would give them."""
        if self.ranks.size == 1:
            return list(tensors)
        counts, own = self.counts(), [t[: len(self.positions)] for t in tensors]
        scale = counts.sum() / max(1, len(self.positions))  # the rule weights by this rank's rows
        joined = []
        for whole, rows in zip(self.ranks.stacked(own), own, strict=True):
            parts = list(whole.split(counts.tolist()))
            if rows.requires_grad:
                parts[self.ranks.rank] = rows.detach() + (rows - rows.detach()) * scale
            joined.append(torch.cat(parts))
        return joined

    def keep_in_step(self, helper: Optimizer) -> None:
        """For an optimizer that steps inside `loss`: it takes the mean gradient of all ranks."""

        def average(*_: Any) -> None:
            self.ranks.sum_gradients(helper, len(self.positions) / self.counts().sum())

        if self.ranks.size > 1:
            helper.register_step_pre_hook(average)


class Rule(Part[C, T], ABC):
    """How batches are drawn, and how their gradients become an update."""

    needs_checkpoint = False  # it cannot restart from step 0: its state is secret, or has cost ε
    is_replayed = False  # an audit will replay the run, so the last checkpoint keeps the key
    ledger: Accountant | None = None  # all that the weights have spent, if the rule has an ε

    def __init__(self, config: C, task: T, optimizer: Optimizer) -> None:
        super().__init__(config, task, optimizer)
        if task.probe:
            self.saved["whitening"] = task.probe
        self.steps = self.settings.batches.total_steps(task.size)
        self.findings: list[str] = []  # about the steps so far, so shown only after a checkpoint

    @abstractmethod
    def step(self, index: int, objective: Objective[C, T]) -> Tensor:
        """Updates the weights, and returns the mean loss of this rank's examples."""

    def _seeds(self, index: int, count: int) -> np.ndarray:
        """Random 64-bit integers for a step: one for dropout, then `count` for augmentation."""
        return self.stream._child(f"augmentation and dropout {index}")._words(1 + count)

    def pieces(self, index: int, rows: np.ndarray, most: int, views: int = 1) -> list[np.ndarray]:
        """This rank's micro-batches, as positions in `rows`."""
        drawn = self.task.sorts_by_seeds
        seeds = self._seeds(index, len(rows) * views)[1::views] if drawn else None
        return self.task.pieces(rows, most, self.ranks, seeds)

    @contextlib.contextmanager
    def batches(
        self, index: int, rows: np.ndarray, pieces: list[np.ndarray], views: int = 1
    ) -> Iterator[list[Batch]]:
        """Yields a Batch for each of `pieces`, which index `rows`. Run them within the context,
        since it seeds their dropout."""
        drawn = self._seeds(index, len(rows) * views)
        seed, seeds = int(drawn[0]), drawn[1:].reshape(-1, views)
        random = self.config.augment or self.task.takes_seeds
        with seeded((seed + self.ranks.rank) % 2**64):
            yield [
                Batch(rows[p].repeat(views), seeds[p].ravel() if random else None, p.repeat(views))
                for p in pieces
            ]

    def notices(self) -> list[str]:
        seeded_noise = self.settings.privacy.noise_seed is not None
        return ["The noise is seeded: this run is NOT private."] if seeded_noise else []

    def scoring(self) -> contextlib.AbstractContextManager[None]:
        """Around each evaluation between steps."""
        return contextlib.nullcontext()

    def secrets(self) -> dict[str, Any]:
        """The part of its state that could remove noise. It is saved only while steps remain."""
        return {}

    def progress(self, steps: int) -> dict[str, float]:
        """Figures that hold up to this many steps, known in advance."""
        return {}

    def observed(self) -> dict[str, float]:
        """Figures about the steps so far that may be published."""
        return {}

    def close(self) -> None:
        """Leaves the module as an ordinary one."""


@dataclass
class Trainer(Generic[C, T]):
    task: T
    objective: Objective[C, T]
    rule: Rule[C, T]

    def __post_init__(self) -> None:
        self.config, self.settings = self.rule.config, self.rule.settings
        self.optimizer, self.steps = self.rule.optimizer, self.rule.steps
        self.parts: tuple[Part[C, T], ...] = self.rule, self.objective

    def start(self) -> None:
        self.objective.start()
        self.task.module.train()
        self.rule.start()
        self.task.keep_on_device()

    def set_learning_rate(self, index: int) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.settings.optimizer.learning_rate(index, self.steps)

    def step(self, index: int) -> Tensor:
        self.set_learning_rate(index)
        return self.rule.step(index, self.objective)

    def advance(self, indices: range) -> Iterator[Tensor]:
        """The one training loop. It takes these steps, and yields their losses."""
        self.start()
        yield from map(self.step, indices)
        finite = bool(
            torch.stack([local(p).isfinite().all() for p in self.task.module.parameters()]).all()
        )
        if not self.task.ranks.table(finite).all():
            raise Diverged("training diverged, and the weights are not finite: lower lr")

    def fit(self, steps: int | None = None) -> "Trainer[C, T]":
        """Trains without checkpoints or output, as for a shadow model or a trial. `steps` stops
        early."""
        try:
            for _ in self.advance(range(min(self.steps, steps or self.steps))):
                pass
        finally:
            self.rule.close()
        return self

    def state_dict(self) -> dict[str, Any]:
        return self.objective.state_dict() | self.rule.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for part in self.parts:
            part.load_state_dict(state)


@dataclass(frozen=True)
class Method(Generic[C, T]):
    """A recipe for a trainer."""

    rule: Callable[[C, T, Optimizer], Rule[C, T]]
    complete: Callable[[C, T], C]  # fills in the batch size, epochs, optimizer and learning rate
    objective: Callable[[C, T, Optimizer], Objective[C, T]] = Objective
    outputs: Callable[[C, T], Tensor] = lambda config, task: task.outputs()  # as it is deployed

    def trainer(self, config: C, task: T) -> Trainer[C, T]:
        """`config` must have been through `complete`."""
        optimizer = make_optimizer(resolve(OptimizerSettings, config), task.module)
        objective = self.objective(config, task, optimizer)  # which may add parameters
        return Trainer(task, objective, self.rule(config, task, optimizer))


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """As fork_rng with manual_seed, which together cost more than a small model's step."""
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    states = [(generator, generator.get_state()) for generator in (torch.default_generator, *gpus)]
    try:
        for generator, _ in states:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
