"""Every trainer runs on a simulated GPU, and its steps do not wait for it."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from simulated_gpu import GPU, machine, true_values  # noqa: F401

import privkernels as pk
from privkernels import methods
from privkernels.methods.pdsgd.gradients import Gradients
from privkernels.training.config import TrainConfig
from privkernels.training.trainer import Trainer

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
# PD-SGD decides on the host whether to take a step, and CMIM checks its labels' range.
WAITING = {"pdsgd", "cmim"}


@pytest.fixture(autouse=True)
def _images(scratch):
    pixels = np.random.default_rng(0).integers(0, 255, (40, 8, 8), np.uint8)
    np.savez("a.npz", x=pixels, y=np.arange(40) % 3)


def train(name, device=GPU, **options):
    kind = methods.CONFIGS[name]
    shared = {"data": "a.npz", "model": "mlp-2", "epochs": 1, "batch_size": 10, "augment": True}
    options = (shared if issubclass(kind, TrainConfig) else {}) | OPTIONS.get(name, {}) | options
    return pk.train(kind(**options, device=str(device)))


@pytest.mark.parametrize("name", methods.CONFIGS)
def test_a_trainer_runs_without_waiting(name, monkeypatch):
    step, syncs = Trainer.step, []

    def watched(self, index):
        machine.reset()
        loss = step(self, index)
        assert loss.device == GPU
        syncs.append(dict(machine.syncs))
        return loss

    monkeypatch.setattr(Trainer, "step", watched)
    train(name, bfloat16=True)
    assert name in WAITING or not syncs[-1], syncs[-1]


def test_dpsgd_trains_as_on_the_cpu():
    runs = [train("dpsgd", device, out=device.type)["run"] for device in (GPU, torch.device("cpu"))]
    torch.testing.assert_close(*(load_file(f"{run}/model.safetensors") for run in runs))


def test_pdsgd_records_and_replays_with_deterministic_kernels(monkeypatch):
    single, modes = Gradients.single, set()

    def watched(*args):
        modes.add((torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark))
        return single(*args)

    monkeypatch.setattr(Gradients, "single", watched)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    audit = pk.audit_deniability(train("pdsgd", gamma=1e9)["run"])
    assert audit["verified"]
    assert audit["accepted_steps"]
    assert modes == {(True, False)}
    assert torch.backends.cudnn.benchmark
    assert not torch.are_deterministic_algorithms_enabled()
