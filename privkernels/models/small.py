"""Small models, with bounded activations, which lose less to clipping."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .classifier import WORD_BUCKETS, Shape


class AveragePool(nn.AdaptiveAvgPool2d):
    """Adaptive average pooling with a deterministic backward pass on a GPU. torch's has none, and a
    recorded PD-SGD run needs one."""

    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_cuda and torch.are_deterministic_algorithms_enabled()):
            return super().forward(x)
        eyes = (torch.eye(side, dtype=x.dtype, device=x.device) for side in x.shape[-2:])
        down, across = (F.adaptive_avg_pool1d(eye, self.output_size) for eye in eyes)  # type: ignore[arg-type]
        return down.T @ x @ across


class Squash(nn.Module):
    """Tames features of unknown scale by a fixed rule, where a fitted scaler would leak."""

    def forward(self, x: Tensor) -> Tensor:
        return x.abs().log1p().copysign(x)


def mlp(shape: Shape, classes: int, depth: int = 1) -> nn.Module:
    widths = [math.prod(shape), *[128] * (depth - 1)]
    hidden = [layer for width in widths for layer in (nn.Linear(width, 128), nn.Tanh())]
    return nn.Sequential(nn.Flatten(), Squash(), *hidden, nn.Linear(128, classes))


class Table(nn.Module):
    """A linear model beside a small hidden layer. It starts as the linear one, at zero, so that
    where the data is too scarce for more it loses little to it."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, outputs)
        self.hidden = nn.Linear(width, 16)
        self.mix = nn.Linear(16, outputs, bias=False)
        for parameter in (*self.linear.parameters(), self.mix.weight):
            nn.init.zeros_(parameter)
        with torch.no_grad():  # a row has few features that are not zero, and tanh should bend
            self.hidden.weight.mul_(2)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        return self.linear(x) + self.mix(self.hidden(x).tanh()) * 0.5


def linear(shape: Shape, classes: int) -> nn.Module:
    layer = nn.Linear(math.prod(shape), classes)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(nn.Flatten(), layer)


class ChannelsLast(nn.Module):
    """torch's CPU pooling is several times faster in this layout, which convolutions keep."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.empty_like(x, memory_format=torch.channels_last).copy_(x)


def cnn(shape: Shape, classes: int) -> nn.Module:
    """At 28 x 28, the 26,010-parameter network that is usual for private MNIST."""
    channels, height, width = shape
    if min(height, width) < 20:
        # Normalising each image's own feature maps does what fitted scaling would, without a leak.
        features = nn.Conv2d(channels, 32, 5, padding=2), nn.ReLU(), AveragePool(4)
        norm = nn.GroupNorm(32, 32, affine=False)
        return nn.Sequential(*features, norm, nn.Flatten(), nn.Linear(512, classes))
    sides = [(side // 2 - 5) // 2 for side in (height, width)]
    shrink = [AveragePool(5)] if max(sides) > 5 else []
    return nn.Sequential(
        ChannelsLast(),
        nn.Conv2d(channels, 16, 8, stride=2, padding=3),
        nn.Tanh(),
        nn.MaxPool2d(2, stride=1),
        nn.Conv2d(16, 32, 4, stride=2),
        nn.Tanh(),
        nn.MaxPool2d(2, stride=1),
        *shrink,
        nn.Flatten(),
        nn.Linear(32 * (25 if shrink else math.prod(sides)), 32),
        nn.Tanh(),
        nn.Linear(32, classes),
    )


def convnet(shape: Shape, classes: int) -> nn.Module:
    """Five convolutions with BatchNorm, which learns sooner than GroupNorm but mixes examples."""
    widths, strides = (shape[0], 32, 64, 96, 96, 128), (2, 2, 1, 2, 1)
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, stride, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
        for a, b, stride in zip(widths, widths[1:], strides, strict=False)
    ]
    head = AveragePool(2), nn.Flatten(), nn.Linear(4 * widths[-1], classes)
    return nn.Sequential(ChannelsLast(), *blocks, *head)


class BagOfWords(nn.Module):
    """A linear model on hashed words."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.scores = nn.EmbeddingBag(WORD_BUCKETS + 1, classes, mode="sum", padding_idx=0)
        nn.init.zeros_(self.scores.weight)

    def forward(self, ids: Tensor) -> Tensor:
        return self.scores(ids + 1)
