"""Models for 32 x 32 images that train in seconds on one core."""

from torch import nn

from privkernels.models.small import ChannelsLast
from privkernels.models.vit import ViT


def _blocks(widths: list[int], strides: list[int]) -> list[nn.Module]:
    return [
        nn.Sequential(nn.Conv2d(a, b, 3, stride, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
        for a, b, stride in zip(widths, widths[1:], strides, strict=False)
    ]


def _on_patches(widths: list[int], strides: list[int], classes: int) -> nn.Module:
    stem = nn.Sequential(nn.Conv2d(3, widths[0], 4, 4), nn.BatchNorm2d(widths[0]), nn.ReLU())
    blocks = _blocks(widths, strides)
    head = nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4 * widths[-1], classes)
    return nn.Sequential(ChannelsLast(), stem, *blocks, *head)


def teacher(num_classes: int) -> nn.Module:
    return _on_patches([64, 96, 192], [1, 2], num_classes)


def student(num_classes: int) -> nn.Module:
    return _on_patches([32, 64], [2], num_classes)


def small(num_classes: int) -> nn.Module:
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, num_classes)
    return nn.Sequential(ChannelsLast(), *_blocks([3, 16, 32, 32, 64], [2, 2, 1, 2]), *head)


def transformer(num_classes: int) -> nn.Module:
    model = ViT((3, 32, 32), num_classes, width=48, depth=3)
    model.patches = nn.Conv2d(3, 48, 8, stride=8)
    model.positions = nn.Parameter(model.positions.detach()[:16].clone())
    return model
