"""What the device could do alone, for the operations that the split costs it."""

import bisect
import dataclasses
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ...models.classifier import Classifier, Shape
from ...models.small import ChannelsLast
from ...tasks.supervised import Classify
from ...training.plain import ORDINARY
from ...training.trainer import seeded

# Each layer's kernel, stride, pooling and relative width.
DESIGNS = {
    "shallow": [(5, 2, 4, 1)],
    "patches": [(4, 4, 1, 2), (3, 1, 2, 3), (3, 1, 1, 4)],
    "deep": [(3, 2, 2, 1), (3, 1, 2, 2), (3, 1, 1, 3)],
}
RATES = (3e-3, 1e-2)
WIDEST = 512


def _network(design: str, width: int, shape: Shape, classes: int) -> nn.Module:
    layers: list[nn.Module] = [ChannelsLast()]
    channels = shape[0]
    for kernel, stride, pooling, factor in DESIGNS[design]:
        layers += [
            nn.Conv2d(channels, channels := factor * width, kernel, stride, (kernel - 1) // 2)
        ]
        layers += nn.MaxPool2d(pooling, ceil_mode=True), nn.BatchNorm2d(channels), nn.ReLU()
    side = 4 if len(DESIGNS[design]) == 1 else 2
    head = nn.AdaptiveAvgPool2d(side), nn.Flatten(), nn.Linear(side**2 * channels, classes)
    return nn.Sequential(*layers, *head)


def flops(design: str, width: int, shape: Shape, classes: int) -> int:
    network = _network(design, width, shape, classes).eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, *shape))
    return counter.get_total_flops()


def train_alone(config: Any, train: Classify, test: Classify, budget: float) -> list[dict]:
    """Each design at the greatest width within `budget`, trained on the run's schedule."""
    shape, classes, rows = train.shape, len(train.classes), []
    for design in DESIGNS:
        widths = range(1, WIDEST)
        width = bisect.bisect(widths, budget, key=lambda w: flops(design, w, shape, classes))
        for lr in RATES if width else ():
            with seeded(config.seed):
                model = Classifier(_network(design, width, shape, classes).to(config.device))
            recipe = dataclasses.replace(config, optimizer="adamw", lr=lr)
            ORDINARY.trainer(recipe, train.with_model(model)).fit()
            cost, accuracy = flops(design, width, shape, classes), test.with_model(model).accuracy()
            rows.append({"design": design, "lr": lr, "flops": cost, "accuracy": accuracy})
    return rows
