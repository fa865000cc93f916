"""Heads on frozen features: scattering, pretrained models, whitening and the choice among them."""

import copy
import json
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from scipy import ndimage
from torch import nn

import privkernels as pk
from privkernels.data.statistics import EXACT
from privkernels.dp.mechanism.statistics import NoisedStatistics
from privkernels.methods.registry import prepare
from privkernels.models import scattering
from privkernels.models.classifier import Classifier
from privkernels.models.pooling import KINDS, pool_by_mean
from privkernels.models.probe import Probe
from privkernels.tasks import whitening
from privkernels.training.setup import Given
from privkernels.training.trainer import Trainer

QUICK = "--epochs 3 --accountant rdp --epsilon 8 --test-data b.npz"
SIZES = {"vocab_size": 9, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def stripes(count, side=16):
    """Upright or level."""
    draws, y = np.random.default_rng(count), np.arange(count) % 2
    waves = np.sin(np.arange(side) * 1.2 + draws.uniform(0, 7, (count, 1, 1))).repeat(side, 1)
    x = np.where(y[:, None, None], waves, waves.transpose(0, 2, 1)) * 60 + 128
    return (x + draws.normal(0, 9, x.shape)).astype(np.uint8)[:, None], y


@pytest.fixture
def images(scratch):
    for name, count in (("a", 400), ("b", 40)):
        np.savez(name, **dict(zip("xy", stripes(count), strict=True)))


@pytest.fixture
def tiny(images):
    model = timm.create_model("test_resnet")
    timm.models.save_for_hf(model, "tiny", safe_serialization=True)
    return "timm:local-dir:tiny"


def read(path):
    return json.loads(Path(path).read_text())


def test_scattering_against_scipy():
    image = np.random.default_rng(0).normal(size=(13, 18))

    def moduli(plane, scale):
        bank = scattering.morlet(scale)[:, 0].double().numpy()
        assert abs(bank.sum((1, 2))).max() < 1e-6
        real, imaginary = np.split(
            np.array([ndimage.correlate(plane, f, mode="nearest") for f in bank]), 2
        )
        return np.sqrt(real**2 + imaginary**2 + 1e-8)[:, :: 2**scale, :: 2**scale]

    def averaged(maps, stride):
        rows, columns = (scattering.averages(side, stride).numpy() for side in image.shape)
        return rows @ maps @ columns.T

    fine = moduli(image, 0)
    first = np.r_[averaged(fine, 1), averaged(moduli(image, 1), 2)]
    second = averaged(np.concatenate([moduli(plane, 1) for plane in fine]), 2)
    found = scattering.Scattering(13, 18)(torch.tensor(image).float().expand(2, 3, -1, -1))
    expected = np.r_[averaged(image[None], 1) / 4, first**0.5, 3 * second**0.5]
    np.testing.assert_allclose(found[1, 162:], expected, atol=1e-4)


def test_whitening_centres_scales_and_flattens():
    x = (np.random.default_rng(0).normal(size=(4000, 40)) * np.r_[30, np.ones(39)] + 50).astype(
        "f4"
    )
    for statistics in (EXACT, NoisedStatistics(3.0, 0, pk.NoiseStream(0))):
        white = whitening.learn(x, 40, True, 4000, None, statistics)(torch.from_numpy(x))
        assert white.mean(0).norm() < 0.2 * whitening.NORM
        assert white.norm(dim=1).median() == pytest.approx(whitening.NORM, rel=0.3)
        assert white[:, 0].std() < 12 * white[:, 1].std()


@pytest.mark.parametrize("hostile", [1e30, np.nan, 0.0, 7.0])
def test_one_unit_moves_each_of_the_whitenings_sums_by_at_most_its_bound(hostile):
    x = np.random.default_rng(0).normal(size=(60, 12)).astype("f4")
    answers, asked = [], []

    class Replayed(NoisedStatistics):
        """Gives both data sets the first one's answers."""

        def _release(self, exact, bound, share):
            asked.append((exact.copy(), bound, share))
            if len(answers) < 4:
                answers.append(super()._release(exact, bound, share))
            return answers[(len(asked) - 1) % 4]

    more, units = np.r_[x, np.full((5, 12), hostile, "f4")], np.r_[np.arange(60), [60] * 5]
    for data in (x, more):
        whitening.learn(data, 4, True, 60, units[: len(data)], Replayed(1.0, 0, pk.NoiseStream(0)))
    assert sum(share for *_, share in asked[:4]) == pytest.approx(1)
    for (before, bound, _), (after, *_) in zip(asked[:4], asked[4:], strict=True):
        assert np.linalg.norm(after - before) <= bound * (1 + 1e-5)


def test_images_get_a_charged_head_on_scattering_features(cli, images):
    found = cli(f"train dpsgd --data a.npz {QUICK} --out r")
    assert "linear head on the frozen features of scattering" in cli.errors
    assert found["test_accuracy"] == 1
    assert cli("eval r")["test_log_loss"] == pytest.approx(found["test_log_loss"], abs=1e-3)
    cost = read("r/config.json")["preparation"]
    ((sigma, *_),) = found["earlier_releases"]
    budget = pk.dp.preparation.gaussian_mu(8, 1e-5)
    assert sigma**-2 == pytest.approx(cost["first"] ** 2 + cost["later"] ** 2 + 0.05 * budget**2)
    assert 7.9 < found["epsilon"] <= 8
    assert cli("audit membership r --shadows 4 --canaries 50")["epsilon_lower_bound"] < 8


def test_a_pretrained_models_features_are_kept_and_its_head_is_folded(cli, tiny):
    command = f"train dpsgd --data a.npz --model {tiny} {QUICK} --noise-seed 0"
    whole = cli(f"{command} --out whole")
    assert "at 64 pixels" in cli.errors
    step = Trainer.step
    with (
        mock.patch.object(Trainer, "step", lambda self, i: step(self, i) if i < 10 else 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        cli(f"{command} --out r")
    assert [path.stat().st_mode & 0o077 for path in Path("r/private/features").iterdir()] == [0, 0]
    with mock.patch.object(Probe, "_features", side_effect=AssertionError):
        assert cli("train dpsgd --out r --resume --noise-seed 0") == whole | {"run": "r"}
    plain = timm.create_model("test_resnet", num_classes=2).eval()
    plain.load_state_dict(safetensors.torch.load_file("r/model.safetensors"))
    assert torch.equal(
        plain.conv1[0].weight, timm.create_model(tiny[5:], pretrained=True).conv1[0].weight
    )
    assert cli("eval r")["test_log_loss"] == pytest.approx(whole["test_log_loss"], abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "chosen"),
    [
        ({}, ("head", 0, 64)),
        ({"epsilon": 1e4}, ("lora", 8, 64)),
        ({"finetune": "full", "image_size": 32}, ("full", 0, 32)),
        ({"lr": 1e-3}, ("full", 0, 64)),
        ({"lora_rank": 0}, ("full", 0, 64)),
        ({"lora_rank": 2}, ("lora", 2, 64)),
        ({"augment": True}, ("full", 0, 64)),
    ],
)
def test_what_is_trained(tiny, settings, chosen):
    config = prepare(pk.DPSGDConfig(model=tiny, data="a.npz", accountant="rdp", **settings)).config
    assert (config.finetune, config.lora_rank, config.resolution) == chosen


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--finetune head --model cnn", "needs the model hf:NAME"),
        ("--finetune head --augment", "leave out augment"),
        ("--finetune full --lora-rank 2", "does not go with"),
        ("--finetune lora --model cnn", "hf: and timm: models only"),
        ("--average 2", "between 0 and 1"),
    ],
)
def test_refusals(refusal, options, cause):
    assert cause in refusal(f"train dpsgd {options}")


def test_a_model_with_no_linear_head_is_trained_whole(tiny):
    settings = {"model": tiny, "data": "a.npz", "accountant": "rdp"}
    with mock.patch.object(timm.models.ResNet, "get_classifier", lambda self: (self.fc, self.fc)):
        assert "all the weights" in prepare(pk.DPSGDConfig(**settings)).notices[0]
        with pytest.raises(ValueError, match="does not end in a linear layer"):
            prepare(pk.DPSGDConfig(**settings, finetune="head"))


def test_a_body_that_mixes_rows_is_refused():
    body = Classifier(nn.Sequential(nn.Linear(3, 2)), lambda module, x: module(x - x.mean(0) + 1))
    with pytest.raises(ValueError, match="rest of the batch"):
        Probe.on(body).encode(np.zeros((9, 3)))


@pytest.mark.parametrize("kind", KINDS)
def test_mean_pooling_lives_in_the_weights(kind):
    config = hf.AutoConfig.for_model(kind, **SIZES, intermediate_size=8, pad_token_id=1)
    model = hf.AutoModelForSequenceClassification.from_config(config).eval()
    for name, p in model.named_parameters():
        p.data = p.data * ("relative" not in name)
    ids = torch.tensor([[2, 3, 4, 5, 1, 1]])
    tokens = model(ids[:, :4], output_hidden_states=True).hidden_states[-2]
    pool_by_mean(model)
    found = model(ids, attention_mask=ids != 1, output_hidden_states=True).hidden_states[-1][:, 0]
    torch.testing.assert_close(found, F.layer_norm(tokens.mean(1), [16]), atol=0.01, rtol=0)


def test_a_head_on_texts_loads_in_transformers(scratch):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "the"]
    (tokenizer := hf.BertTokenizer(vocab={w: i for i, w in enumerate(words)})).save_pretrained(
        "tiny"
    )
    hf.BertModel(hf.BertConfig(**SIZES, intermediate_size=8)).save_pretrained("tiny")
    texts, y = [f"{'the ' * (i % 11)}{words[5 + i % 2]}" for i in range(600)], np.arange(600) % 2
    config = pk.DPSGDConfig(model="hf:tiny", epsilon=20, epochs=8, accountant="rdp", out="r")
    assert pk.train(config, data=(texts, y), test_data=(texts[:22], y[:22]))["test_accuracy"] == 1
    plain = hf.AutoModelForSequenceClassification.from_pretrained("tiny")
    plain.load_state_dict(safetensors.torch.load_file("r/model.safetensors"))
    logits = plain(**tokenizer(texts[:22], padding=True, return_tensors="pt")).logits
    assert logits.argmax(1).tolist() == y[:22].tolist()


def test_image_size_resizes_arrays(cli, images):
    found = cli("train plain --data a.npz --test-data b.npz --image-size 10 --epochs 1 --out r")
    assert read("r/config.json")["input_shape"] == [1, 10, 10]
    assert cli("eval r --data b.npz")["test_accuracy"] == found["test_accuracy"]


def test_the_last_steps_are_averaged():
    config = pk.DPSGDConfig(
        epochs=2, batch_size=100, average=0.5, model="linear", accountant="rdp", noise_seed=0
    )
    setup, method = prepare(config, Given(data=stripes(400))), pk.methods.registry.METHODS["dpsgd"]
    twin, setup.config.epochs = setup.train.twin(), 2
    averaged = method.trainer(setup.config, setup.train).fit().task.module[1].weight
    setup.config.average = 0.0
    trainer = method.trainer(setup.config, twin)
    weights = [twin.module[1].weight.clone() for _ in trainer.advance(range(trainer.steps))]
    torch.testing.assert_close(averaged, torch.stack(weights[len(weights) // 2 :]).mean(0))


def test_batch_norm_can_be_kept_frozen():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    data = torch.utils.data.DataLoader(torch.randn(20, 3), 10)
    parts = {"data_loader": data, "noise_multiplier": 1.0, "max_grad_norm": 1.0}
    with pytest.raises(pk.PrivacyError, match="freeze_batch_norm"):
        pk.PrivacyEngine().make_private(
            module=model, optimizer=torch.optim.SGD(model.parameters()), **parts
        )
    model = pickle.loads(pickle.dumps(copy.deepcopy(pk.freeze_batch_norm(model))))
    _, optimizer, loader = pk.PrivacyEngine().make_private(
        module=model, optimizer=torch.optim.SGD(model.parameters(), 1.0), **parts
    )
    for x in loader:
        model.train()(x).mean().backward()
        optimizer.step()
    assert not model[1].running_mean.any()
    assert (model[1].weight != 1).all()
