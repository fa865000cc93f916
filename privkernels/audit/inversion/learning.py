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


def learn(
    attacker: nn.Module,
    loss: Callable[[Tensor, Tensor], Tensor],
    inputs: Tensor,
    targets: Tensor,
    steps: int,
    batch_size: int,
    lr: float,
) -> nn.Module:
    optimizer = torch.optim.Adam(attacker.to(inputs.device).parameters(), lr, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, steps)
    for _ in range(steps):
        rows = torch.randint(len(inputs), (batch_size,))
        optimizer.zero_grad()
        loss(attacker(inputs[rows]), targets[rows]).backward()
        optimizer.step()
        schedule.step()
    return attacker.requires_grad_(False)
