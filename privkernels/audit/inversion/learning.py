"""What the attackers that learn share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class Standardiser:
    """Each channel to mean 0 and deviation 1, by the attacker's own samples."""

    def __init__(self, samples: Tensor) -> None:
        others = [dim for dim in range(samples.ndim) if dim != 1]
        spread, self._mean = torch.std_mean(samples, others, keepdim=True, correction=0)
        self._spread = spread.clamp(min=1e-3 * spread.max().item() + 1e-20)

    def __call__(self, values: Tensor) -> Tensor:
        return (values - self._mean) / self._spread


def descend(attacker: nn.Module, loss: Callable[[], Tensor], steps: int, lr: float) -> None:
    optimizer = torch.optim.Adam(attacker.parameters(), lr, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()
    attacker.requires_grad_(False)


def learn(
    attacker: nn.Module,
    loss: Callable[[Tensor, Tensor], Tensor],
    inputs: Tensor,
    targets: Tensor,
    steps: int,
    batch_size: int,
    lr: float,
) -> None:
    def on_a_batch() -> Tensor:
        rows = torch.randint(len(inputs), (batch_size,))
        return loss(attacker(inputs[rows]), targets[rows])

    descend(attacker.to(inputs.device), on_a_batch, steps, lr)
