import math
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import given, st

import privkernels as pk
from privkernels import models
from privkernels.audit.inversion import device_only
from privkernels.methods.infoscissors import step
from privkernels.methods.registry import prepare
from privkernels.models.link import Link
from privkernels.training.trainer import Trainer


@pytest.fixture
def stripes(scratch):
    """Upright or level, at any phase, over a smooth picture that is the secret. A coarser one
    would match some fixed pattern, or its negative, without any message."""
    y, draws = np.arange(400) % 2, np.random.default_rng(0)
    waves = np.sin(2 * np.arange(16) + draws.uniform(0, 7, (400, 1)))[:, None] * np.ones((16, 1))
    secret = F.interpolate(torch.randn(400, 1, 6, 6), 16, mode="bicubic")[:, 0].numpy()
    x = 128 + 16 * np.where(y[:, None, None], waves, waves.swapaxes(1, 2)) + 45 * secret
    np.savez("a.npz", x=x.clip(0, 255).astype(np.uint8)[..., None].repeat(3, 3), y=y)


@given(bits=st.floats(1, 4096), scale=st.sampled_from([0, 1e-9, 1, 1e9, math.inf]))
def test_no_image_or_weight_takes_a_message_over_its_bits(bits, scale):
    link = Link(torch.Size([3, 9, 20]), bits)
    for parameter in link.parameters():
        parameter.data *= 100
    signal = link.signal(scale * torch.randn(4, 3, 9, 20)).double().flatten(1)
    capacity = signal.shape[1] / 2 * torch.log2(1 + signal.square().mean(1))
    assert (capacity <= bits * (1 + 1e-5)).all()
    if scale == 1:
        assert capacity.tolist() == pytest.approx([bits] * 4, rel=1e-4)


def test_a_link_is_blind_to_sign_and_adds_unit_noise_in_use():
    link, x = Link(torch.Size([3, 16, 16]), 300).eval(), torch.randn(50, 3, 16, 16)
    torch.testing.assert_close(link.signal(0.7 - x), link.signal(x), atol=1e-4, rtol=0)
    assert (link(x) - link.signal(x)).std().item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("name", ["convnet", "resnet8", "vit", "mlp-3"])
def test_a_link_fits_any_model(name):
    x = torch.randn(3, 3, 20, 20)
    split = pk.SplitModel(models.build(name, (3, 20, 20), 4).module, x, link_bits=64)
    split(x).sum().backward()
    assert all(p.grad is not None for p in split.parameters())
    assert split.costs()["bytes_to_server"] == 4 * 32 * 16


@pytest.mark.parametrize(
    ("settings", "variant"),
    [({}, "link"), ({"model": "resnet8"}, "link"), ({"head_end": "3"}, "link"),
     ({"model": "own.py:net"}, "link"), ({"model": "own.py:net", "link_bits": 0}, "paper")],
)  # fmt: skip
def test_any_model_for_images_gets_a_link(stripes, settings, variant):
    Path("own.py").write_text(
        "from privkernels.models.small import *\nnet = lambda: mlp((768,), 2, 3)"
    )
    setup = prepare(pk.InfoScissorsConfig(data="a.npz", **settings))
    assert setup.config.variant == variant
    assert isinstance(setup.train.module, pk.SplitModel) == (variant == "link")


@pytest.mark.parametrize("bits", [None, 0, 40])
def test_a_module_that_is_given_has_one_link_at_most_and_loads_again(stripes, bits):
    def made():
        model = models.build("mlp-3", (3, 16, 16), 2).module
        example = torch.zeros(2, 3, 16, 16)
        return model if bits is None else pk.SplitModel(model, example, link_bits=bits)

    config = pk.InfoScissorsConfig(data="a.npz", epochs=1, batch_size=160, out="r")
    metrics = pk.train(config, model=made())
    assert metrics.get("link_bits", 0) == (768 if bits is None else bits)
    assert pk.evaluate("r", model=made())["test_accuracy"] == metrics["test_accuracy"]


def test_it_hides_the_picture_and_serves_every_command(stripes, cli, refusal, monkeypatch):
    line = "--data a.npz --epochs 4 --model convnet"
    metrics = cli(f"train infoscissors {line} --link-bits 40 --out link")
    assert metrics["test_accuracy"] == cli("eval link")["test_accuracy"] > 0.9
    assert "at most 40 bits" in metrics["guarantee"]
    cli("train split --data a.npz --epochs 1 --out open")
    audit = "--steps 40 --victims 16 --passive-only"
    monkeypatch.setattr(device_only, "RATES", (1e-2,))
    hidden, shown = (
        cli(f"audit inversion link {audit}"),
        cli(f"audit inversion open {audit} --no-device-only"),
    )
    assert hidden["ssim_floor"] <= hidden["ssim"] < 0.35 < 0.7 < shown["ssim"]
    assert hidden["device_only_accuracy"] > 0.9
    costs = [row["flops"] for row in hidden["device_only"]]
    assert 0.6 * metrics["device_flops"] < min(costs) <= max(costs) <= metrics["device_flops"]

    paths = cli("export link --out parts")
    head, signal, encoder, classifier = (
        torch.export.load(paths[name]).module()
        for name in ("head", "signal", "encoder", "classifier")
    )
    data = np.load("a.npz")
    x = torch.from_numpy(data["x"]).permute(0, 3, 1, 2) / 64 - 2
    assert (head(x) - signal(x)).std().item() == pytest.approx(1, abs=0.02)
    assert (classifier(encoder(head(x))).argmax(1).numpy() == data["y"]).mean() > 0.9
    assert "does not go with" in refusal("train infoscissors --variant paper --link-bits 9")
    assert "at most 4096" in refusal(f"train infoscissors {line} --link-bits 1e6")


def test_a_pretrained_encoder_stays_frozen_and_gets_what_it_expects(stripes, cli, monkeypatch):
    torch.manual_seed(0)
    timm.models.save_for_hf(timm.create_model("test_resnet"), "tiny", safe_serialization=True)
    settings = {"data": "a.npz", "model": "timm:local-dir:tiny", "epochs": 3, "lambda_s": 0}

    def misfit(weight):
        monkeypatch.setattr(step, "IMITATION", weight)
        setup = prepare(pk.InfoScissorsConfig(**settings))
        split, x = setup.train.module, setup.train.inputs(np.arange(64))
        frozen = [p.clone() for p in split.encoder[1].parameters()]
        step.METHOD.trainer(setup.config, setup.train).fit()
        assert all(map(torch.equal, frozen, split.encoder[1].parameters()))
        return F.mse_loss(split.encoder[0](split.head(x)), split._replaced[0](x))

    assert misfit(10) < misfit(0) / 2


def test_a_run_with_two_devices_resumes(stripes, cli, monkeypatch):
    line = "train infoscissors --data a.npz --epochs 2 --batch-size 80 --devices 2 --lambda-s 1"
    whole, take = cli(f"{line} --out whole"), Trainer.step
    with monkeypatch.context() as patch:
        patch.setattr(
            Trainer, "step", lambda self, index: take(self, index) if index < 5 else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            cli(f"{line} --out broken")
    assert cli("train infoscissors --out broken --resume") == whole | {"run": "broken"}


def test_a_messages_low_bits_do_not_name_its_image():
    link, x = Link(torch.Size([3, 16, 16]), 4), torch.randn(512, 3, 16, 16)
    with torch.no_grad():
        signals, messages = link.signal(x).flatten(1), link(x[:20]).flatten(1)
    assert torch.equal(messages, (messages * 64).round() / 64)
    guesses = [(signals + (y - signals) != y).sum(1).argmin() for y in messages]
    assert sum(guess == row for row, guess in enumerate(guesses)) <= 2
