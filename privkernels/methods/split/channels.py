"""Ways to degrade what the device sends. Each takes [B, n] and a strength.

Noise is scaled to each example's size or follows clipping, so that a head cannot outgrow it. No ε
is claimed for any of them.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

PPDL_NOISE, PPDL_THRESHOLD = 0.1, 1e-3


def _laplace(like: Tensor) -> Tensor:
    return (torch.rand_like(like).neg().log1p()) - torch.rand_like(like).neg().log1p()


def _size(values: Tensor) -> Tensor:
    return values.abs().mean(1, keepdim=True)


def noise(values: Tensor, scale: float) -> Tensor:
    return values + scale * _size(values) * _laplace(values)


def clipped_laplace(values: Tensor, scale: float) -> Tensor:
    """Clips to a mean absolute value of 1, and adds noise of a fixed scale."""
    return values / _size(values).clamp(min=1) + scale * _laplace(values)


def compression(values: Tensor, withheld: float) -> Tensor:
    top = values.abs().topk(max(1, round((1 - withheld) * values.shape[1])), sorted=False).indices
    return torch.zeros_like(values).scatter(1, top, values.gather(1, top))


def ppdl(values: Tensor, withheld: float) -> Tensor:
    """A random share of the noised values, of which only the larger ones are sent."""
    noised = noise(values, PPDL_NOISE)
    return noised * (
        (torch.rand_like(values) >= withheld) & (noised.abs() > PPDL_THRESHOLD * _size(values))
    )


def bottleneck(values: Tensor, weight: float) -> Tensor:
    """MID's sample from N(values, I); its penalty is in the loss."""
    return values + torch.randn_like(values)


CHANNELS: dict[str, tuple[Callable[[Tensor, float], Tensor], float]] = {  # and a usual strength
    "noise": (noise, 1.0),
    "laplace": (clipped_laplace, 1.0),
    "compression": (compression, 0.9),
    "ppdl": (ppdl, 0.9),
    "mid": (bottleneck, 0.1),
}


class Channel(nn.Module):
    def __init__(self, defence: str, strength: float) -> None:
        super().__init__()
        self._degrade, self._strength = CHANNELS[defence][0], strength

    def forward(self, values: Tensor) -> Tensor:
        degraded = self._degrade(values.flatten(1).float(), self._strength)
        return degraded.view(values.shape).to(values.dtype)

    def on_gradient(self, gradient: Tensor) -> Tensor:
        """The same, in units of the batch's mean absolute gradient."""
        unit = gradient.abs().mean().clamp(min=torch.finfo(gradient.dtype).tiny)
        return self(gradient / unit) * unit
