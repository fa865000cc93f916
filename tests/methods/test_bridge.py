"""DP-Cap on a public encoder and a public language model."""

import csv
import json
import runpy
from pathlib import Path

import chatting
import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from oracle import flat, relative_error
from PIL import Image
from safetensors.torch import load_file

import privkernels as pk
from privkernels.data.statistics import EXACT
from privkernels.methods.dpcap.step import METHOD
from privkernels.methods.registry import prepare
from privkernels.models.vision import normalised
from privkernels.tasks import caption_tests
from privkernels.tasks.task import Batch
from privkernels.training.setup import Given
from privkernels.training.trainer import Trainer

COLOURS = {"rr": (220, 30, 30), "gg": (30, 200, 30), "bb": (30, 30, 220)}
MODELS = {"encoder": "timm:local-dir:eye", "language_model": "hf:tiny", "resolution": 32}
LINE = "train dpcap --data a.csv --encoder timm:local-dir:eye --language-model hf:tiny "
LINE += "--resolution 32 --accountant rdp --max-tokens 9 --workers 0"


@pytest.fixture(autouse=True)
def _files(scratch):
    chatting.save_model(width=32)
    timm.models.save_for_hf(timm.create_model("test_resnet"), "eye", safe_serialization=True)
    draws, names = np.random.default_rng(0), [*COLOURS] * 20
    for row, name in enumerate(names):
        pixels = COLOURS[name] + draws.integers(-25, 25, (16, 16, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(f"{row}.png")
    rows = [f"{row}.png,{name}{'!' * (row % 2)}" for row, name in enumerate(names)]
    Path("a.csv").write_text("\n".join(["image,caption", *rows]))
    Path("s.json").write_text('{"manifest": 1, "size": 60}')


@pytest.mark.parametrize("rank", [0, 2])
def test_a_step_is_the_clipped_sum_over_single_images(rank):
    config = pk.DPCapConfig(
        **MODELS, data="a.csv", test_data="scenes:2", schema="s.json", lora_rank=rank, steps=1,
        lr=1, batch_size=60, noise_multiplier=1e-9, optimizer="sgd", weight_decay=0,
        max_grad_norm=0.01, accountant="rdp", noise_seed=0, workers=0,
    )  # fmt: skip
    setup = prepare(config)
    task, model = setup.train, setup.train.model.double()
    task.whiten(EXACT)
    trained = [p for p in model.parameters() if p.requires_grad]
    before, expected = flat(trained).detach(), 0
    for row in range(60):
        ids = torch.tensor([256, *f" {task.loader.captions(row)[0]}".encode(), 256])
        loss = F.cross_entropy(model(task.features[[row]].double(), ids[None, :-1])[0], ids[1:])
        gradient = flat(torch.autograd.grad(loss, trained))
        expected = expected - gradient * min(1, 0.01 / gradient.norm()) / 60
    METHOD.trainer(setup.config, task).fit()
    assert relative_error(flat(trained) - before, expected) < 1e-5
    assert len(trained) == 5 + (8 if rank else 0)


def test_it_looks_at_the_image_and_its_run_serves_every_command(cli, refusal):
    metrics = cli(
        f"{LINE} --test-data a.csv --no-privacy --steps 60 --batch-size 20 --lr 0.1 --out r"
    )
    assert metrics["mismatched_caption_loss"] > metrics["caption_loss"] + 0.3
    assert metrics["cider"] > 1
    assert cli("eval r")["caption_loss"] == pytest.approx(metrics["caption_loss"])
    with Path(cli("predict r --data a.csv")["predictions"]).open() as file:
        rows = list(csv.DictReader(file))
    right = [row["caption"][:2] == [*COLOURS][int(Path(row["file"]).stem) % 3] for row in rows]
    assert np.mean(right) > 0.9
    assert not any(name.startswith("language.") for name in load_file("r/model.safetensors"))
    assert "itself" in refusal("probe r")
    chatting.save_model(width=32)
    assert "has changed" in refusal("eval r")


def test_retrieval_ranks_each_captions_own_image(monkeypatch):
    task = prepare(pk.DPCapConfig(**MODELS, data="a.csv", test_data="a.csv", no_privacy=True)).train
    assert caption_tests.retrieval(task)["retrieval_accuracy"] == 0  # it ignores the image
    task.features = torch.arange(60.0)[:, None]
    monkeypatch.setattr(task.loader, "_example", lambda row, _, own=task.loader._example: (
        own(row, None)[0], own(row, None)[1]._replace(captions=[str(row)])
    ))  # fmt: skip

    def distance(task, memory, texts):
        wanted = torch.tensor([int(text) for text in texts])
        return (memory[:, 0] - wanted).abs() * torch.where(wanted < 45, 1, -1)

    monkeypatch.setattr(caption_tests, "_scored", distance)
    assert caption_tests.retrieval(task) == {"retrieval_accuracy": 0.75, "retrieval_chance": 0.1}


def test_a_private_run_pays_for_whitening_keeps_coupled_scores_private_and_resumes(
    cli, monkeypatch
):
    line = (
        f"{LINE} --schema s.json --test-share 0.4 --steps 3 --lora-rank 2 --bfloat16 --noise-seed 0"
    )
    whole, step = cli(f"{line} --out whole"), Trainer.step
    alone = {key: whole[key] for key in ("noise_multiplier", "sample_rate", "steps", "delta")}
    assert pk.get_epsilon(**alone, accountant="rdp") < whole["epsilon"] - 0.05 < 8
    exact = json.loads(Path("whole/private/scores.json").read_text())
    assert {"cider", "retrieval_accuracy"} <= exact.keys() - whole.keys()
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda self, index: 1 / 0 if index else step(self, index))
        with pytest.raises(ZeroDivisionError):
            cli(f"{line} --checkpoint-minutes 0 --out broken")
    cli("train dpcap --out broken --resume --noise-seed 0")
    torch.testing.assert_close(*(load_file(f"{r}/model.safetensors") for r in ("whole", "broken")))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--encoder timm:x --out r --feature-cache r/kept", "confidential"),
        ("--encoder resnet18", "timm:NAME"),
        ("--lora-rank 2", "needs encoder"),
        ("--encoder timm:x --augment", "does not go with"),
        ("--language-model gpt2", "hf:NAME"),
    ],
)
def test_mistakes(refusal, flags, words):
    assert words in refusal(f"train dpcap {flags}")


OWN = """from torch import nn
def eye():
    return nn.Sequential(nn.Conv2d(3, 6, 8, stride=8), nn.GroupNorm(2, 6), nn.Tanh())
"""


def own_encoder():
    Path("own.py").write_text(OWN)
    return runpy.run_path("own.py")["eye"]()


def test_a_users_encoder_is_clipped_together_with_the_decoder():
    config = pk.DPCapConfig(
        data="scenes:6", test_data="scenes:2", steps=1, lr=1, batch_size=6, noise_multiplier=1e-9,
        optimizer="sgd", weight_decay=0, max_grad_norm=0.01, accountant="rdp", resolution=16,
        workers=0,
    )  # fmt: skip
    setup = prepare(config, Given(encoder := own_encoder()))
    task, model = setup.train, setup.train.model.double()
    trained, start = list(model.parameters()), flat(encoder.parameters()).detach()
    before, expected = flat(trained).detach(), 0
    for row in range(6):
        (loss,) = task.losses([Batch(np.array([row]), np.zeros(1, np.uint64))])
        gradient = flat(torch.autograd.grad(loss, trained))
        expected = expected - gradient * min(1, 0.01 / gradient.norm()) / 6
    METHOD.trainer(setup.config, task).fit()
    assert relative_error(flat(trained) - before, expected) < 1e-5
    assert not torch.equal(flat(encoder.parameters()), start)


def test_a_run_with_a_users_encoder_opens_again_and_exports_it(cli, refusal):
    line = "train dpcap --data a.csv --test-data a.csv --no-privacy --steps 2 --workers 0"
    encoder = own_encoder()
    metrics = cli(f"{line} --encoder own.py:eye --out r")
    assert cli("eval r")["caption_loss"] == pytest.approx(metrics["caption_loss"])
    cli("export r --out exported")
    encoder.load_state_dict(load_file("exported/model.safetensors"))
    assert torch.equal(encoder[0].weight, load_file("r/model.safetensors")["encoder.0.weight"])
    assert "our own ViT" in refusal("probe r")
    Path("own.py").write_text(f"{OWN}1 / 0")
    assert "--trust-code" in refusal("eval r")
    assert pk.evaluate("r", model=encoder)["caption_loss"] == pytest.approx(metrics["caption_loss"])


def test_under_a_bridge_a_users_encoder_stays_frozen():
    encoder = own_encoder()
    settings = {"language_model": "hf:tiny", "resolution": 16, "no_privacy": True, "workers": 0}
    task = prepare(
        pk.DPCapConfig(data="a.csv", test_data="a.csv", **settings), Given(encoder)
    ).train
    pixels = torch.from_numpy(task.loader.load(np.arange(1)).pixels)
    features = encoder(normalised(pixels)).mean((2, 3))
    torch.testing.assert_close(task.features[:1], features, atol=1e-4, rtol=0)
    assert not {*encoder.parameters()} & {*task.module.parameters()}


def test_a_language_model_that_looks_ahead_is_refused(refusal):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=257, num_hidden_layers=1, initializer_range=0.3, **sizes
    )
    transformers.BertLMHeadModel(config).save_pretrained("tiny")
    assert "changes with the padding" in refusal(f"{LINE} --max-tokens 20 --steps 1")
