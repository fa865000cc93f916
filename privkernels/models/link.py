"""A noisy channel between a device and a server, which bounds what an image tells the server."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .blocks import as_map

FILTERS, CHANNELS, GRID = 16, 32, 4  # a message is at most CHANNELS × GRID × GRID values
STEP = 2**-6  # of the grid
WIDTH = 96  # of the server's adapter


class Signal(nn.Module):
    """What the device would send without noise. It is the same for an image and its negative,
    and its mean square is at most `power` whatever the image and the weights."""

    def __init__(self, shape: torch.Size, bits: float) -> None:
        super().__init__()
        self.stride = max(2, min(shape[1:]) // 32)
        self.grid = [max(1, min(GRID, side // 2)) for side in shape[1:]]
        self.filters = nn.Conv2d(shape[0], FILTERS, 2 * self.stride + 1, bias=False)
        self.mix = nn.Sequential(nn.GroupNorm(1, FILTERS), nn.Conv2d(FILTERS, CHANNELS, 1))
        # Shannon's capacity of n values under unit noise is n/2 · log2(1 + power) bits.
        values = CHANNELS * math.prod(self.grid)
        if not 0 < bits <= 8 * values:
            raise ValueError(f"link_bits must be above 0 and at most {8 * values}, not {bits}")
        self.power = math.expm1(2 * bits / values * math.log(2))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.filters.weight - self.filters.weight.mean((1, 2, 3), keepdim=True)
        padded = F.pad(x, [self.stride] * 4, "replicate")
        edges = F.conv2d(
            padded.contiguous(memory_format=torch.channels_last), weight, None, self.stride
        )
        pooled = F.adaptive_avg_pool2d(edges.abs(), self.grid)  # type: ignore[arg-type]
        mixed = self.mix((pooled.contiguous() + 0.02).sqrt()).to(x.dtype)
        centred = (mixed - mixed.mean((1, 2, 3), keepdim=True)).nan_to_num(0, 0, 0)
        spread = centred.square().mean((1, 2, 3), keepdim=True) + 1e-12
        return centred * spread.rsqrt() * math.sqrt(self.power)


class Link(nn.Module):
    """The signal under noise of deviation 1, rounded to a grid, in training and in use alike."""

    def __init__(self, shape: torch.Size, bits: float) -> None:
        super().__init__()
        self.signal = Signal(shape, bits)

    def forward(self, x: Tensor) -> Tensor:
        signal = self.signal(x)
        wide = torch.promote_types(signal.dtype, torch.float32)
        noised = signal.detach() + torch.randn(signal.shape, dtype=wide, device=signal.device)
        # The low bits of a float sum would tell which signal it came from. Zero is never negative.
        message = ((noised / STEP).round() * STEP + 0.0).to(signal.dtype)
        return message + (signal - signal.detach())  # which is zero, but carries the gradient


class Adapter(nn.Module):
    """On the server: from a message to what the layers that the link replaces would put out."""

    def __init__(self, grid: list[int], replaced: Tensor) -> None:
        super().__init__()
        _, channels, *self.grid = as_map(replaced).shape
        self.shape, scale = replaced.shape[1:], min(4, math.ceil(self.grid[0] / grid[0]))
        layers: list[nn.Module] = []
        for inputs in (CHANNELS, WIDTH):
            layers += nn.Conv2d(inputs, WIDTH, 3, padding=1, bias=False), nn.BatchNorm2d(WIDTH)
            layers += [nn.ReLU()]
        self.layers = nn.Sequential(
            *layers, nn.Conv2d(WIDTH, channels * scale**2, 1), nn.PixelShuffle(scale)
        )
        self.rectified = bool(replaced.min() >= 0)

    def forward(self, message: Tensor) -> Tensor:
        maps = self.layers(message.contiguous(memory_format=torch.channels_last)).contiguous()
        if [*maps.shape[2:]] != self.grid:
            maps = F.interpolate(maps, self.grid)
        maps = maps.relu() if self.rectified else maps
        if len(self.shape) == 2:  # tokens, of which the class tokens get the mean
            tokens = maps.flatten(2).mT
            extra = tokens.mean(1, keepdim=True).expand(-1, self.shape[0] - tokens.shape[1], -1)
            return torch.cat([extra, tokens], 1)
        if len(self.shape) == 1:
            return maps.flatten(1)
        return maps if maps.shape[1:] == self.shape else maps.permute(0, 2, 3, 1)
