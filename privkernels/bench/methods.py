"""Each method's own trainer, a step at a time, beside the trainer that it adds to."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..methods import (
    CMIMConfig,
    DPCapConfig,
    InfoScissorsConfig,
    KDConfig,
    PDSGDConfig,
    PKDConfig,
    PlainConfig,
    registry,
)
from ..training.config import RunConfig, TrainConfig
from ..training.setup import Given
from . import measure

RECORDS, CLASSES = 1024, 100
WARM_STEPS = 4  # which make the first checks and capture the graphs


@dataclass
class Case:
    own: RunConfig
    rival: RunConfig
    rival_name: str
    examples: int  # in a step of either
    goal: float  # for the ratio of their times


def _beside_plain(own: TrainConfig, goal: float, gradients: int = 1) -> Case:
    assert own.batch_size
    examples = gradients * own.batch_size
    rival = PlainConfig(model=own.model, batch_size=examples)
    return Case(own, rival, "plain", examples, goal)


def _pkd() -> Case:
    """A step with hints. The later ones are KD's."""
    shared: dict[str, Any] = {"model": "resnet8", "teacher": "resnet14", "teacher_epochs": 1}
    own = PKDConfig(**shared, batch_size=128, hint_share=1)
    return Case(own, KDConfig(**shared, batch_size=128), "kd", 128, 1.15)


def _pdsgd() -> Case:
    """Attempts that pass with the fewest gradients, beside one plain step on all their examples."""
    own = PDSGDConfig(model="resnet20", batch_size=32, threshold=4, sigma=0.01, gamma=1e12)
    return _beside_plain(own, 1.05, gradients=own.threshold)


def _dpcap() -> Case:
    shared: dict[str, Any] = {"data": f"scenes:{RECORDS}", "model": "mini", "init": "random"}
    own = DPCapConfig(**shared, batch_size=64, noise_multiplier=1.0, accountant="rdp")
    return Case(own, DPCapConfig(**shared, batch_size=64, no_privacy=True), "no privacy", 64, 1.15)


CASES: dict[str, Callable[[], Case]] = {
    "cmim": lambda: _beside_plain(CMIMConfig(model="resnet20", batch_size=128), 1.03),
    "infoscissors": lambda: _beside_plain(
        InfoScissorsConfig(model="convnet", batch_size=128), 1.15
    ),
    "pkd": _pkd,
    "pdsgd": _pdsgd,
    "dpcap": _dpcap,
}


def _stepper(config: RunConfig, device: torch.device) -> Callable[[], object]:
    given = Given()
    if isinstance(config, TrainConfig):
        images = np.random.default_rng(0).integers(256, size=(RECORDS, 32, 32, 3), dtype=np.uint8)
        given.data = given.test_data = images, np.arange(RECORDS) % CLASSES
    setup = registry.prepare(replace(config, device=str(device), epochs=1000), given)
    trainer = registry.method_of(config).trainer(setup.config, setup.train)
    trainer.start()
    indices = itertools.count()
    for _ in range(WARM_STEPS):
        trainer.step(next(indices))
    return lambda: trainer.step(next(indices))


def compare(name: str, seconds: float, device: torch.device) -> dict[str, Any]:
    case = CASES[name]()
    steps = {"own": _stepper(case.own, device), "rival": _stepper(case.rival, device)}
    times = measure.interleaved(steps, seconds, device)
    return {
        "examples_per_second": case.examples / times["own"],
        "rival": case.rival_name,
        "rival_examples_per_second": case.examples / times["rival"],
        "times_rival": times["own"] / times["rival"],
        "goal": case.goal,
    }
