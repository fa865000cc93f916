"""What a training method gives the loop."""

import contextlib
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..ops.noise import NoiseStream
from .config import RunConfig
from .task import Task

if TYPE_CHECKING:
    from ..report import Page

Job = tuple[np.ndarray, np.ndarray | None]  # rows, and a random word for each


class Method(ABC):
    """All randomness comes from children of one stream, named by purpose and step, so that a step
    can be replayed and does not depend on how its batch is cut."""

    quiet = False
    always_random = False  # its loss takes random words even without augmentation

    def __init__(self, config: Any, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self.config, self.task, self.optimizer = config, task, optimizer
        self.ranks = task.ranks
        self.steps = total_steps(config, len(task))
        self.stream = NoiseStream(config.seed)
        self.companions: dict[str, Any] = {}  # other modules and optimizers to checkpoint
        self.findings: list[str] = []  # about the steps so far, so shown only after a checkpoint

    @classmethod
    @abstractmethod
    def complete(cls, config: Any, records: int, pretrained: bool) -> RunConfig:
        """The config with its batch size, epochs, optimizer and learning rate filled in."""

    @classmethod
    def members(cls, config: Any, records: int) -> np.ndarray:
        """The training rows that the model learns from."""
        return np.arange(records)

    @classmethod
    def answers(cls, config: Any, task: Task) -> Tensor:
        """The logits that the deployed model gives out."""
        return task.outputs(config.micro_batch_size)

    @classmethod
    def accuracy(cls, config: Any, task: Task) -> float:
        return task.score(cls.answers(config, task))

    def scores(self, name: str, task: Task) -> dict[str, float]:
        """How good the model is on the held-out part of this name."""
        return {f"{name}_accuracy": self.accuracy(self.config, task)}

    def start_training(self) -> None:
        """Called before the first step, and again after each evaluation."""
        self.task.module.train()

    @abstractmethod
    def step(self, index: int) -> Tensor:
        """Updates the weights, and returns the mean loss of this rank's examples."""

    def loss(self, rows: np.ndarray, augmentation: np.ndarray | None) -> Tensor:
        return self.task.loss(rows, augmentation)

    def pieces(self, rows: np.ndarray, most: int) -> list[np.ndarray]:
        """Positions in the batch, for each of this rank's micro-batches."""
        return self.task.pieces(rows, most, self.ranks)

    def job_losses(self, jobs: Iterable[Job]) -> Iterator[Tensor]:
        return (self.loss(*job) for job in jobs)

    @contextlib.contextmanager
    def jobs(self, index: int, rows: np.ndarray, views: int = 1) -> Iterator[list[Job]]:
        """This rank's micro-batches, to be run within the context, which seeds their dropout."""
        words = self.stream._child(f"augmentation and dropout {index}")._words(
            1 + len(rows) * views
        )
        seed, words = int(words[0]), words[1:].reshape(-1, views)
        pieces = self.pieces(rows, max(1, self.config.micro_batch_size // views))
        random = self.config.augment or self.always_random
        with seeded((seed + self.ranks.rank) % 2**64):
            yield [(rows[p].repeat(views), words[p].ravel() if random else None) for p in pieces]

    def losses(self, index: int, rows: np.ndarray) -> Iterator[tuple[Tensor, int]]:
        """Each of this rank's micro-batches' mean loss and its number of examples."""
        with self.jobs(index, rows) as jobs:
            yield from zip(self.job_losses(jobs), (len(own) for own, _ in jobs), strict=True)

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs beside the model, the optimizer and the stream."""
        return {name: part.state_dict() for name, part in self.companions.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self.companions.items():
            part.load_state_dict(state[name])

    def say(self, text: str) -> None:
        if not self.quiet and self.ranks.first:
            tqdm.write(text, file=sys.stderr)

    def notices(self) -> list[str]:
        """What the user should know before the run starts."""
        seeded_noise = getattr(self.config, "noise_seed", None) is not None
        return ["The noise is seeded: this run is NOT private."] if seeded_noise else []

    def progress(self, steps: int) -> dict[str, float]:
        """Figures that hold up to this many steps, known in advance."""
        return {}

    def observed(self) -> dict[str, float]:
        """Figures about the steps so far that may be published."""
        return {}

    @abstractmethod
    def metrics(self, test: Task) -> dict[str, Any]: ...

    def guarantee(self) -> str:
        """In plain words."""
        return "None. This model was trained without privacy, and can reveal its training data."

    def illustrate(self, page: "Page") -> None:  # noqa: B027
        """Adds the method's own sections to the public report."""

    def illustrate_privately(self, page: "Page") -> None:  # noqa: B027
        """Adds what lies outside the guarantee to the report under private/."""

    def private_files(self) -> dict[str, Any]:
        """Names under private/, and their text or bytes."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Leaves the module as an ordinary one."""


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


def steps_per_epoch(config: Any, records: int) -> int:
    return math.ceil(records / config.batch_size)


def total_steps(config: Any, records: int) -> int:
    return getattr(config, "steps", None) or config.epochs * steps_per_epoch(config, records)
