"""ResNets and Wide ResNets, with GroupNorm in place of BatchNorm."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from .classifier import Shape


def _norm(channels: int) -> nn.Module:
    return nn.GroupNorm(math.gcd(16, channels // 2), channels)


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return conv


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [_conv(inputs, outputs, kernel, stride), _norm(outputs)]


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, *, bottleneck: bool = False) -> None:
        super().__init__()
        if bottleneck:
            inner = outputs // 4
            layers = [
                *_conv_norm(inputs, inner, 1),
                nn.ReLU(),
                *_conv_norm(inner, inner, 3, stride),
            ]
            layers += [nn.ReLU(), *_conv_norm(inner, outputs, 1)]
        else:
            layers = [
                *_conv_norm(inputs, outputs, 3, stride),
                nn.ReLU(),
                *_conv_norm(outputs, outputs, 3),
            ]
        self.body = nn.Sequential(*layers)
        same = inputs == outputs and stride == 1
        self.skip = (
            nn.Identity() if same else nn.Sequential(*_conv_norm(inputs, outputs, 1, stride))
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.skip(x)).relu()


class PreActivated(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.norm = _norm(inputs)
        self.body = nn.Sequential(
            *_conv_norm(inputs, outputs, 3, stride), nn.ReLU(), _conv(outputs, outputs, 3)
        )
        self.skip = None if inputs == outputs and stride == 1 else _conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.norm(x).relu()
        return self.body(activated) + (x if self.skip is None else self.skip(activated))


def _stages(
    block: Callable[[int, int, int], nn.Module],
    inputs: int,
    widths: Sequence[int],
    depths: Sequence[int],
) -> list[nn.Module]:
    blocks = []
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        for index in range(depth):
            blocks.append(block(inputs, width, 2 if stage and not index else 1))
            inputs = width
    return blocks


def _head(width: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)]


def _blocks_per_stage(family: str, depth: int, fixed: int) -> int:
    if depth <= fixed or (depth - fixed) % 6 or depth > 1202:
        raise ValueError(f"a {family}'s depth must be 6n + {fixed}, not {depth}")
    return (depth - fixed) // 6


def cifar_resnet(shape: Shape, classes: int, depth: int) -> nn.Module:
    stages = _stages(Residual, 16, (16, 32, 64), [_blocks_per_stage("ResNet", depth, 2)] * 3)
    return nn.Sequential(*_conv_norm(shape[0], 16, 3), nn.ReLU(), *stages, *_head(64, classes))


def imagenet_resnet(shape: Shape, classes: int, depth: int) -> nn.Module:
    large = min(shape[1:]) > 64
    stem = _conv_norm(shape[0], 64, 7, 2) if large else _conv_norm(shape[0], 64, 3)
    stem += [nn.ReLU(), nn.MaxPool2d(3, 2, 1)] if large else [nn.ReLU()]
    widths = [width * (4 if depth == 50 else 1) for width in (64, 128, 256, 512)]
    depths = (2, 2, 2, 2) if depth == 18 else (3, 4, 6, 3)
    stages = _stages(lambda *sizes: Residual(*sizes, bottleneck=depth == 50), 64, widths, depths)
    return nn.Sequential(*stem, *stages, *_head(widths[-1], classes))


def wide_resnet(shape: Shape, classes: int, depth: int, widen: int) -> nn.Module:
    if not 1 <= widen <= 32:
        raise ValueError(f"a Wide ResNet's width must be 1 to 32, not {widen}")
    widths = [width * widen for width in (16, 32, 64)]
    stages = _stages(PreActivated, 16, widths, [_blocks_per_stage("Wide ResNet", depth, 4)] * 3)
    last = [_norm(widths[-1]), nn.ReLU(), *_head(widths[-1], classes)]
    return nn.Sequential(_conv(shape[0], 16, 3), *stages, *last)
