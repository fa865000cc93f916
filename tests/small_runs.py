"""The least run of each method, on any device."""

import numpy as np
import pytest

import privkernels as pk
from privkernels import methods
from privkernels.training.config import TrainConfig

PRIVATE = {"noise_multiplier": 1.0, "accountant": "rdp", "noise_seed": 0}
VISION = {"model": "micro", "steps": 2, "batch_size": 4, "workers": 0}
OPTIONS = {
    "dpsgd": PRIVATE,
    "pdsgd": {"noise_seed": 0, "record": True, "threshold": 2},
    "selena": {"submodels": 2, "left_out": 1},
    "infoscissors": {"bound": "sampled", "devices": 2},
    "split": {"defence": "noise", "strength": 0.1},
    "pkd": {"epochs": 3, "batch_size": 20},
    "dpcap": {**PRIVATE, **VISION, "init": "random", "data": "scenes:20", "max_tokens": 8},
    "vip": {**PRIVATE, **VISION, "init": "random", "data": "scenes:20"},
    "synthetic": {**VISION, "data": "textures:20"},
}


@pytest.fixture
def images(scratch):
    pixels = np.random.default_rng(0).integers(0, 255, (40, 8, 8), np.uint8)
    np.savez("a.npz", x=pixels, y=np.arange(40) % 3)


def train(name, device, **options):
    kind = methods.CONFIGS[name]
    shared = {"data": "a.npz", "model": "mlp-2", "epochs": 1, "batch_size": 10, "augment": True}
    options = (shared if issubclass(kind, TrainConfig) else {}) | OPTIONS.get(name, {}) | options
    return pk.train(kind(**options, device=str(device)))
