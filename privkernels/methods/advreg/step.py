import contextlib
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops._gpu.capture import step_within_loss
from ...ops.noise import NoiseStream
from ...tasks.supervised import Classify
from ...tasks.task import Batch
from ...training.plain import Plain, complete
from ...training.trainer import Method, Objective, seeded
from . import AdvRegConfig


class MembershipAdversary(nn.Module):
    """The logit of membership, from the true class's probability and the sorted probabilities."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        hidden = nn.Linear(classes + 1, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()
        self.layers = nn.Sequential(*hidden, nn.Linear(64, 1))

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        p = logits.softmax(1)
        return self.layers(torch.cat([p.gather(1, labels[:, None]), p.sort(1).values], 1))[:, 0]


def members(config: AdvRegConfig, records: int) -> np.ndarray:
    order = NoiseStream(config.seed)._child("reference")._words(records).argsort()
    return np.sort(order[round(config.reference_share * records) :])


class AdvReg(Objective[AdvRegConfig, Classify]):
    def __init__(
        self, config: AdvRegConfig, task: Classify, optimizer: torch.optim.Optimizer
    ) -> None:
        super().__init__(config, task, optimizer)
        self._rows = members(config, len(task))
        self._reference = np.setdiff1d(np.arange(len(task)), self._rows)
        if not len(self._reference) or not len(self._rows):
            raise ValueError("reference_share must leave some records on each side")
        with seeded(config.seed):
            self._adversary = MembershipAdversary(task.width()).to(config.device)
        self._fitter = torch.optim.Adam(self._adversary.parameters(), 1e-3, fused=True)
        self.keep_in_step(self._fitter)
        self.saved = {"adversary": self._adversary, "fitter": self._fitter}

    def members(self) -> np.ndarray:
        return self._rows

    @contextlib.contextmanager
    def stepping(self, index: int, rows: np.ndarray) -> Iterator[None]:
        picks = np.random.default_rng(self.stream._child(f"reference {index}")._words(1))
        self._others = picks.choice(self._reference, len(rows))
        yield

    def fetch(self, batch: Batch) -> tuple[Tensor, ...]:
        others = self._others[self.positions if len(self.positions) else [0]]
        return *self.task.fetch(batch), *self.task.fetch(Batch(others, batch.seeds))

    def loss(self, fetched: tuple[Tensor, ...]) -> Tensor:
        x, labels, others, other_labels = fetched
        logits = self.task.call(x)
        with torch.no_grad():
            outside = self.task.call(others)
        guesses = self._adversary(
            torch.cat([logits.detach(), outside]), torch.cat([labels, other_labels])
        )
        inside, beyond = guesses.chunk(2)
        self._fitter.zero_grad()
        (F.softplus(-inside) + F.softplus(beyond)).mean().backward()
        step_within_loss(self._fitter)
        # The gain as a probability: its logarithm has no floor, which lets the model run away.
        gain = self._adversary(logits, labels).sigmoid().mean()
        return F.cross_entropy(logits, labels) + self.config.adversary_weight * gain


METHOD = Method(Plain, complete, AdvReg)
