"""Recovering an image from what a device sends, and scoring the result. Images are [B, C, H, W]
in [0, 1], and each has its own score."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .blocks import as_map


def _window(size: int, side: int, like: Tensor) -> Tensor:
    """[size, size - side + 1]: a Gaussian of σ = 1.5 at each place where it fits."""
    bell = (-((torch.arange(side).to(like) - side // 2) ** 2) / 4.5).softmax(0)
    return F.pad(bell, (size - side, size - side)).unfold(0, size, 1).flip(0).T


def ssims(guess: Tensor, image: Tensor) -> Tensor:
    """[2, B]: the SSIM of the guess, and of its negative. The window is up to 11 pixels."""
    side = min(11, (min(image.shape[2:]) - 1) // 2 * 2 + 1)
    down, across = (_window(size, side, image) for size in image.shape[2:])

    def mean(values: Tensor) -> Tensor:
        return down.T @ (values.contiguous() @ across)

    with torch.autocast(image.device.type, enabled=False):
        guess = guess.to(image.dtype)
        own, true = mean(guess), mean(image)
        covariance = mean(guess * image) - own * true
        variances = mean(guess * guess + image * image) - own**2 - true**2
    own, covariance = torch.stack([own, 1 - own]), torch.stack([covariance, -covariance])
    light = (2 * own * true + 0.01**2) / (own**2 + true**2 + 0.01**2)
    return (light * (2 * covariance + 0.03**2) / (variances + 0.03**2)).mean((2, 3, 4))


class Decoder(nn.Module):
    """A convolutional network that works on a grid of at least a quarter of the image's side."""

    def __init__(self, r: Tensor, shape: torch.Size, width: int, depth: int) -> None:
        super().__init__()
        _, channels, *grid = as_map(r).shape
        self.size = shape[1:]
        layers: list[nn.Module] = [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()]
        scale = math.ceil(max(self.size[0] / grid[0], self.size[1] / grid[1]))
        while scale > 4:
            layers += nn.Conv2d(width, 4 * width, 1), nn.PixelShuffle(2), nn.ReLU()
            scale = math.ceil(scale / 2)
        for _ in range(depth):
            layers += nn.Conv2d(width, width, 3, padding=1), nn.ReLU()
        layers += nn.Conv2d(width, shape[0] * scale**2, 3, padding=1), nn.PixelShuffle(scale)
        self.layers = nn.Sequential(*layers)

    def forward(self, r: Tensor) -> Tensor:
        images = self.layers(as_map(r).contiguous(memory_format=torch.channels_last))
        if images.shape[2:] != self.size:
            images = F.interpolate(images, self.size, mode="bilinear")
        return images.sigmoid()
