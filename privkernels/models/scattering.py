"""Scattering features (Bruna and Mallat, 2013): fixed wavelets, so no privacy is spent on them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .classifier import Shape
from .small import linear

ANGLES, CHANNELS = 8, 81  # one average, 16 first-order maps and 64 second-order ones
MOST_CELLS = 8  # of the output, along each side


def morlet(scale: int) -> Tensor:
    """[2 × ANGLES, 1, k, k]: the real parts, then the imaginary ones."""
    width, radius = 0.8 * 2**scale, 4 + 3 * scale
    y, x = torch.meshgrid([torch.arange(-radius, radius + 1.0, device="cpu")] * 2, indexing="ij")
    angles = torch.arange(ANGLES, device="cpu")[:, None, None] * math.pi / ANGLES
    along, across = x * angles.cos() + y * angles.sin(), y * angles.cos() - x * angles.sin()
    envelope = (-(along**2 + (across / 2) ** 2) / (2 * width**2)).exp()
    envelope /= envelope.sum((1, 2), keepdim=True)
    phase = along * 0.75 * math.pi / 2**scale
    real = envelope * (phase.cos() - (envelope * phase.cos()).sum((1, 2), keepdim=True))
    return torch.cat([real, envelope * phase.sin()])[:, None]


def averages(side: int, stride: int) -> Tensor:
    """Gaussian windows, [cells, the samples of a side at this stride]."""
    cells = min(MOST_CELLS, math.ceil(side / 4))
    centres = (torch.arange(cells, device="cpu") + 0.5) * side / cells - 0.5
    offsets = torch.arange(0, side, stride, device="cpu") - centres[:, None]
    return (-((offsets / (0.4 * side / cells)) ** 2) / 2).softmax(1)


class Scattering(nn.Module):
    """[B, C, H, W] -> [B, 81 C, H / 4, W / 4], at two scales."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        fixed = {"fine": morlet(0), "coarse": morlet(1)}
        for stride in (1, 2):
            windows = averages(height, stride), averages(width, stride)
            fixed |= {f"rows{stride}": windows[0], f"columns{stride}": windows[1]}
        self.cells = len(windows[0]) * len(windows[1])
        for name, value in fixed.items():
            self.register_buffer(name, value.to(torch.get_default_device()), persistent=False)

    def _moduli(self, planes: Tensor, wavelets: str, stride: int) -> Tensor:
        bank = self.get_buffer(wavelets)
        padded = F.pad(planes, [bank.shape[-1] // 2] * 4, mode="replicate")
        real, imaginary = F.conv2d(padded, bank, stride=stride).chunk(2, 1)
        return (real * real + 1e-8).addcmul_(imaginary, imaginary).sqrt_()  # smooth at zero

    def _averaged(self, maps: Tensor, stride: int) -> Tensor:
        rows, columns = self.get_buffer(f"rows{stride}"), self.get_buffer(f"columns{stride}")
        maps = maps.permute(0, 2, 3, 1)  # all channels in one product, and not one for each
        narrowed = (rows @ maps.flatten(2)).unflatten(2, maps.shape[2:])
        return (columns @ narrowed).permute(0, 3, 1, 2)

    def forward(self, images: Tensor) -> Tensor:
        planes = images.flatten(0, 1)[:, None]
        fine, coarse = self._moduli(planes, "fine", 1), self._moduli(planes, "coarse", 2)
        second = self._averaged(self._moduli(fine.flatten(0, 1)[:, None], "coarse", 2), 2)
        cells = second.shape[2:]
        first = torch.cat([self._averaged(fine, 1), self._averaged(coarse, 2)], 1)
        # The roots tame heavy tails, and the factors give the three orders a like spread.
        second = second.reshape(-1, ANGLES**2, *cells).sqrt() * 3
        parts = [self._averaged(planes, 1) / 4, first.sqrt(), second]
        return torch.cat(parts, 1).reshape(-1, CHANNELS * images.shape[1], *cells)


def scatter_net(shape: Shape, classes: int) -> nn.Module:
    """A linear model on those features."""
    features = Scattering(*shape[1:])
    return nn.Sequential(features, *linear((CHANNELS * shape[0] * features.cells,), classes))  # type: ignore[misc]
