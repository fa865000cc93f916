"""Every trainer runs on a simulated GPU, and its steps do not wait for it."""

import pytest
import torch
from safetensors.torch import load_file
from simulated_gpu import GPU, machine, true_values  # noqa: F401
from small_runs import images, train  # noqa: F401

import privkernels as pk
from privkernels import methods
from privkernels.methods.pdsgd.gradients import Gradients
from privkernels.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("images")

# PD-SGD decides on the host whether to take a step, and CMIM checks its labels' range.
WAITING = {"pdsgd", "cmim"}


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
    train(name, GPU, bfloat16=True)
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
    audit = pk.audit_deniability(train("pdsgd", GPU, gamma=1e9)["run"])
    assert audit["verified"]
    assert audit["accepted_steps"]
    assert modes == {(True, False)}
    assert torch.backends.cudnn.benchmark
    assert not torch.are_deterministic_algorithms_enabled()
