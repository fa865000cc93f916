"""Models for 16 x 16 images that train in seconds on one core."""

from torch import nn

from privkernels.models.vit import ViT


def _convnet(widths: list[int], strides: list[int]) -> nn.Module:
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, stride, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
        for a, b, stride in zip([3, *widths], widths, strides, strict=False)
    ]
    return nn.Sequential(
        *blocks, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * widths[-1], 10)
    )


def large() -> nn.Module:
    return _convnet([16, 32, 64, 64], [1, 2, 2, 1])


def small() -> nn.Module:
    return _convnet([12, 24, 24, 32], [2, 2, 1, 1])


def deep() -> nn.Module:
    return _convnet([8, 16, 24, 32, 32], [1, 2, 2, 1, 1])


def transformer() -> nn.Module:
    model = ViT((3, 16, 16), 10, width=24, depth=3)
    model.patches = nn.Conv2d(3, 24, 4, stride=4)
    model.positions = nn.Parameter(model.positions.detach()[:16].clone())
    return model
