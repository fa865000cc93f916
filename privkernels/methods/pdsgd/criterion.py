"""The plausibility test's settings, its secret draws, and the bound that it earns."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...dp.errors import PrivacyError
from ...ops import _checks as check
from ...ops import plausibility
from ...ops._dispatch import kernels


@dataclass(frozen=True)
class Criterion:
    sigma: float
    gamma: float
    threshold: int
    candidates: int
    counting: str = "clique"
    threshold_epsilon: float | None = None
    ceiling: float = 1.0

    def __post_init__(self) -> None:
        check.positive("sigma", self.sigma)
        check.positive("gamma", self.gamma)
        check.one_of("counting", self.counting, plausibility.COUNTINGS)
        if self.threshold_epsilon is not None:
            check.positive("threshold_epsilon", self.threshold_epsilon)
        if not 0 < self.ceiling <= 1:
            raise ValueError(f"ceiling must be above 0 and at most 1, not {self.ceiling}")
        if not isinstance(self.threshold, Integral) or not 1 <= self.threshold <= self.candidates:
            raise ValueError(
                f"threshold must be a whole number from 1 to the {self.candidates} batches that "
                f"take part in an attempt, not {self.threshold}: smaller batches make more of them"
            )

    def draw(self, words: np.ndarray) -> tuple[float, float]:
        """From four random 64-bit integers: the number of similar batches that an attempt needs,
        and the offset of the bins that they are counted in."""
        coin, offset, up, down = ((words >> np.uint64(11)) / 2.0**53).tolist()
        if coin >= self.ceiling:
            return math.inf, offset
        if (rate := self.threshold_epsilon) is None:
            return self.threshold, offset
        return self.threshold + -math.log1p(-up) // rate - -math.log1p(-down) // rate, offset

    def count(self, ratios: Tensor, offset: float) -> tuple[int, list[float]]:
        """The number of similar batches, including the seed batch, and the ratios as a list. It
        waits for the device once."""
        if not len(ratios):
            return 1, []
        backend = kernels(plausibility.__name__, ratios.device)
        # The kernel may sort its argument.
        count = backend.count_similar(ratios.clone(), self.gamma, self.counting, offset)
        count, *values = torch.cat([count.double()[None], ratios]).tolist()
        return int(count), values

    def step_bounds(self) -> list[tuple[float, float]]:
        """One attempt is (ε, δ)-private for each of these pairs; docs/pdsgd.md has the theorem."""
        if (rate := self.threshold_epsilon) is None or self.ceiling == 1:
            raise PrivacyError("an ε needs threshold_epsilon, and a ceiling under 1")
        if self.counting == "simple":
            raise PrivacyError("an ε needs bins or clique counting")
        m, similar = self.candidates, np.arange(1, self.threshold + 1)
        if_accepted = rate + np.logaddexp(0, self.gamma - np.log(similar))
        if_rejected = rate + math.log(1 - 1 / m + math.exp(-rate) / (m * (1 - self.ceiling)))
        lone_pass = np.exp(-rate * (self.threshold - similar)) / (1 + math.exp(-rate))
        epsilons, deltas = np.maximum(if_accepted, if_rejected), self.ceiling * lone_pass / m
        return list(zip(epsilons.tolist(), deltas.tolist(), strict=True))

    def privacy(self, attempts: int, delta: float) -> dict[str, Any]:
        """The least ε at `delta` over the step bounds, by basic or by advanced composition."""
        if not 0 < delta < 1:
            raise ValueError(f"delta must lie between 0 and 1, not {delta}")
        bounds = self.step_bounds()
        totals = [
            (compose(epsilon, attempts, delta - attempts * spent), epsilon, spent)
            for epsilon, spent in bounds
            if attempts * spent <= delta
        ]
        if not totals:
            raise PrivacyError(
                f"{attempts} attempts spend at least δ = {attempts * bounds[0][1]:.2g}, which is "
                f"over {delta:g}: raise threshold or threshold_epsilon"
            )
        epsilon, step_epsilon, step_delta = min(totals)
        return {
            "epsilon": epsilon,
            "delta": delta,
            "step_epsilon": step_epsilon,
            "step_delta": step_delta,
            "neighbours": "replace one record",
        }


def compose(epsilon: float, count: int, slack: float) -> float:
    """`slack` is the δ that advanced composition may add. From ε = 1 on, it never helps."""
    if epsilon >= 1 or slack <= 0:
        return count * epsilon
    advanced = math.sqrt(-2 * count * math.log(slack)) + count * math.expm1(epsilon)
    return epsilon * min(count, advanced)
