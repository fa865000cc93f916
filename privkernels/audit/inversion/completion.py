"""Attacks from the encoder's output z to the label."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...runtime import torch_internals
from .learning import Standardiser, learn

GRID = 4  # z is pooled over at most this many regions each way


def complete(
    kind: str, known: Tensor, labels: Tensor, victims: Tensor, classes: int, steps: int
) -> Tensor:
    """The victims' labels as a "linear" or an "mlp" classifier on z guesses them."""
    scale, width = Standardiser(known), known.shape[1]
    attacker: nn.Module = nn.Linear(width, classes)
    if kind == "mlp":
        hidden = nn.Linear(width, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU()
        attacker = nn.Sequential(*hidden, nn.Linear(256, classes))
    learn(attacker, F.cross_entropy, scale(known), labels, steps, 64, 1e-3)
    return attacker(scale(victims)).argmax(1)


def make_greedy(optimizer: torch.optim.Optimizer, encoder: Iterable[Tensor]) -> None:
    """The active attacker lengthens, up to fivefold, each of the encoder's updates that keeps its
    direction. The model then leans on the server's part."""
    weights = [p.detach() for p in encoder if p.requires_grad]
    before, last = ([torch.zeros_like(w) for w in weights] for _ in range(2))

    def remember(*_: Any) -> None:
        torch_internals.foreach_copy_(before, weights)

    def lengthen(*_: Any) -> None:
        for weight, start, previous in zip(weights, before, last, strict=True):
            update = weight - start
            previous.copy_(update * (1 + update / previous).nan_to_num(1, 1, 1).clamp(1, 5))
            weight.copy_(start + previous)

    optimizer.register_step_pre_hook(remember)
    optimizer.register_step_post_hook(lengthen)
