"""Every trainer runs on a simulated GPU, and its steps do not wait for it."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from simulated_gpu import GPU, machine, syncs_of, true_values  # noqa: F401
from small_runs import images, train  # noqa: F401
from torch import nn

import privkernels as pk
from privkernels import methods
from privkernels.methods import registry
from privkernels.methods.pdsgd.gradients import BatchGradients
from privkernels.models.pretrained import _image_adapter
from privkernels.ops import layers
from privkernels.ops.cmi import cpu as cpu_cmi
from privkernels.runtime import transfer
from privkernels.runtime.snapshot import Snapshot
from privkernels.training.setup import Given
from privkernels.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("images")

WAITING = {"pdsgd"}  # which decides on the host whether to take a step


@pytest.mark.parametrize("name", methods.CONFIGS)
def test_a_trainer_runs_without_waiting(name, monkeypatch):
    step, syncs = Trainer.step, []

    def watched(self, index):
        machine.reset()
        loss = step(self, index)
        assert loss.device == GPU
        syncs.append(dict(machine.syncs))
        return loss

    def stand_in(*args, evaluate=cpu_cmi.evaluate):
        """The CPU's kernel reads the labels. The launches' test shows that Triton's does not."""
        before = machine.syncs.copy()
        result = evaluate(*args)
        machine.syncs &= before
        return result

    monkeypatch.setattr(cpu_cmi, "evaluate", stand_in)
    monkeypatch.setattr(Trainer, "step", watched)
    train(name, GPU, bfloat16=True)
    assert name in WAITING or not syncs[-1], syncs[-1]


def test_dpsgd_trains_as_on_the_cpu():
    runs = [train("dpsgd", device, out=device.type)["run"] for device in (GPU, torch.device("cpu"))]
    torch.testing.assert_close(*(load_file(f"{run}/model.safetensors") for run in runs))


class Convolutions(nn.Module):
    def __init__(self, *, views=False):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 32, 3, 2), nn.ReLU())
        self.head, self.views = nn.Linear(32 * 4, 3), views

    def forward(self, x):
        features = self.body(x)
        return self.head(features.view(len(x), -1) if self.views else features.flatten(1))


def trainer_of(model, device=GPU, **settings):
    data = np.random.default_rng(0).integers(0, 255, (60, 3, 8, 8), np.uint8), np.arange(60) % 3
    config = pk.DPSGDConfig(
        noise_multiplier=1.0, accountant="rdp", noise_seed=0, epochs=1, batch_size=12,
        augment=True, device=str(device), **settings,
    )  # fmt: skip
    setup = registry.prepare(config, Given(model, data))
    return registry.method_of(config).trainer(setup.config, setup.train)


@pytest.mark.parametrize("fits", [True, False])
def test_the_gpus_loop_gives_the_cpus_weights(fits, monkeypatch):
    monkeypatch.setattr(transfer, "DATA_SHARE", 0.2 * fits)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # whose TF32 rounds otherwise
    model, twin = Convolutions(), Convolutions()
    twin.load_state_dict(model.state_dict())
    trainer = trainer_of(model).fit()
    task = trainer.task
    assert transfer.take(task.x, np.arange(2)).device.type == (GPU.type if fits else "cpu")
    assert task.inputs(np.arange(2)).is_contiguous(memory_format=torch.channels_last)
    assert trainer.optimizer.defaults["fused"]
    trainer_of(twin, "cpu").fit()
    torch.testing.assert_close(
        model.state_dict(), twin.state_dict(), check_device=False, rtol=0, atol=1e-4
    )


def test_a_users_own_model_is_watched_for_writes_with_one_wait():
    trainer, waits = trainer_of(model := Convolutions()), []
    for _ in trainer.advance(range(trainer.steps)):
        waits.append(machine.syncs.total())
        machine.reset()
    assert min(waits) == 1
    with torch.no_grad():
        model.head.bias[0] = torch.nan  # which is no write
        before = Snapshot(model)
        model.head.weight[0, 0] += 1
    assert before.written() == ["head.weight"]


def test_images_are_adapted_to_a_pretrained_model_without_waiting():
    adapt, pixels = _image_adapter((4, 4), [0.5] * 3, [0.2] * 3), torch.zeros(2, 3, 8, 8).to(GPU)
    assert not syncs_of(lambda: adapt(pixels))


def test_channels_go_last_only_where_the_model_takes_that():
    normalised = Convolutions()
    normalised.body.append(nn.GroupNorm(2, 32))
    for model in (Convolutions(views=True), normalised):
        assert trainer_of(model).task.inputs(np.arange(2)).is_contiguous()


def test_the_kernels_read_channels_last_in_place(monkeypatch):
    monkeypatch.delenv("PRIVKERNELS_BACKEND")
    x, g = (
        torch.zeros(2, 8, 6, 6).contiguous(memory_format=torch.channels_last).to(GPU) for _ in "xg"
    )
    kernels, geometry = layers.backend(x), layers.ConvGeometry((3, 3), (1, 1), (1, 1), (1, 1), 1)
    for _ in range(2):  # the first time, tables are uploaded
        machine.reset()
        kernels.conv_grads(x, g, geometry)
        kernels.conv_sq_norm(x, g, geometry)
        kernels.group_norm_grads(x.view(2, 8, -1), g.view(2, 8, -1), 2, 1e-5)
    assert machine.launches
    assert not [name for name, _ in machine.launches if name == "copy"]


def test_the_rules_copy_no_image_that_is_channels_last():
    rules = "gradients.rules", "gradients.terms", "gradients.layout", "ops.layers"

    def copies(channels_last):
        trainer = trainer_of(Convolutions())
        trainer.task.classifier.channels_last, counts = channels_last, []
        for _ in trainer.advance(range(trainer.steps)):
            lines = [line for op, line in machine.launches.elements() if op == "copy"]
            counts.append(sum(module in line for line in lines for module in rules))
            machine.reset()
        return min(counts)  # of a step that was not checked

    assert copies(channels_last=True) == copies(channels_last=False)


def test_fused_sgd_takes_weights_that_start_late():
    weights = []
    for device in (GPU, torch.device("cpu")):
        run = train("pkd", device, out=device.type, optimizer="sgd", variant="paper")["run"]
        weights.append(load_file(f"{run}/model.safetensors"))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


def test_a_step_goes_through_the_card_whole_unless_it_is_too_large(monkeypatch):
    def micro_batch():
        return trainer_of(Convolutions(), augmentation_multiplicity=16).config.micro_batch_size

    assert micro_batch() >= 12 * 16
    monkeypatch.setattr(machine, "total_memory", 200_000)
    assert 1 < micro_batch() < 12


@pytest.mark.parametrize("group", [None, 1, 4])
def test_pdsgd_waits_once_for_an_attempt_that_passes_at_once(group):
    config = pk.PDSGDConfig(
        data="a.npz", model="resnet8", batch_size=4, gamma=1e12, group=group, device=str(GPU)
    )
    setup = registry.prepare(config)
    assert setup.config.group == (group or setup.config.candidates)
    trainer = registry.method_of(config).trainer(setup.config, setup.train).fit(1)
    assert sum(syncs_of(lambda: trainer.step(1)).values()) == 1
    assert trainer.rule.wrapper.accepted == 2


def test_pdsgd_takes_the_same_steps_in_a_gpus_groups_as_streamed_on_the_cpu():
    settings = {"record": False, "batch_size": 4, "threshold": 3, "epochs": 2}
    runs = [train("pdsgd", own, out=own.type, **settings) for own in (GPU, torch.device("cpu"))]
    assert 0 < runs[0]["rejection_rate"] == runs[1]["rejection_rate"] < 1
    torch.testing.assert_close(*(load_file(f"{run['run']}/model.safetensors") for run in runs))


def test_pdsgds_group_is_what_fits_and_runs_under_vmap(monkeypatch):
    def group(model):
        config = pk.PDSGDConfig(batch_size=4, device=str(GPU))
        data = np.zeros((60, 3, 8, 8), np.uint8), np.arange(60) % 3
        return registry.prepare(config, Given(model, data, data)).config.group

    reading = Convolutions()
    reading.register_forward_hook(lambda _, __, logits: logits / logits.max().item())
    assert (group(Convolutions()), group(reading)) == (8, 1)
    monkeypatch.setattr(machine, "total_memory", 400_000)
    assert 1 < group(Convolutions()) < 8


def test_pdsgd_records_and_replays_with_deterministic_kernels(monkeypatch):
    single, modes = BatchGradients.single, set()

    def watched(*args):
        modes.add((torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark))
        return single(*args)

    monkeypatch.setattr(BatchGradients, "single", watched)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    audit = pk.audit_deniability(train("pdsgd", GPU, gamma=1e9, group=1)["run"])
    assert audit["verified"]
    assert audit["accepted_steps"]
    assert modes == {(True, False)}
    assert torch.backends.cudnn.benchmark
    assert not torch.are_deterministic_algorithms_enabled()
