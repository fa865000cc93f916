import csv
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import flat, relative_error
from safetensors.torch import load_file

import privkernels as pk
from privkernels.data.pairs.generated import Scenes
from privkernels.dp.mechanism.sampling import poisson_sample
from privkernels.methods.dpcap import start
from privkernels.methods.dpcap.finished import VisionRun
from privkernels.methods.dpcap.step import METHOD
from privkernels.methods.registry import prepare
from privkernels.models import tokenizers
from privkernels.models.vision import MEAN, SIZES, STD, Captioner
from privkernels.tasks import caption_tests as scoring
from privkernels.training.setup import Given
from privkernels.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("scratch")
QUICK = {
    "init": "random",
    "noise_multiplier": 1.0,
    "accountant": "rdp",
    "noise_seed": 0,
    "workers": 0,
}
FLAGS = "--noise-multiplier 1 --accountant rdp --steps 2 --batch-size 4"


@pytest.mark.parametrize(
    ("size", "count"),
    [("tiny", 59_365_434), ("small", 115_685_562), ("base", 189_774_138), ("large", 407_376_954)],
)
def test_the_published_sizes(size, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in Captioner(SIZES[size], 30_522, 40).parameters()) == count


@pytest.mark.parametrize(
    ("batch", "sigma", "steps", "rdp", "pld"),
    [(1_310_720, 0.728, 5708, 8.0726, 7.360), (1_310_720, 1.5, 1427, 1.0263, 0.880)],
)
def test_the_published_budgets(batch, sigma, steps, rdp, pld):
    plan = {
        "noise_multiplier": sigma,
        "sample_rate": batch / 233e6,
        "steps": steps,
        "delta": 1 / 233e6,
    }
    assert pk.get_epsilon(**plan, accountant="rdp") == pytest.approx(rdp, abs=2e-3)
    assert pk.get_epsilon(**plan) == pytest.approx(pld, abs=5e-3)


@pytest.mark.parametrize("kind", [pk.DPCapConfig, pk.ViPConfig])
def test_a_step_is_the_clipped_sum_over_single_images(kind):
    scenes = [Scenes(6).get(row, 32) for row in range(6)]

    class Data(list):
        def __getitem__(self, row):
            if row == 5:
                raise OSError("unreadable")
            return scenes[row].image, scenes[row].captions

    recipe = {**QUICK, "noise_multiplier": 1e-9, "steps": 1, "batch_size": 6, "micro_batch_size": 4}
    Path("s.json").write_text('{"manifest": 1, "size": 6}')
    config = kind(
        **recipe, optimizer="sgd", lr=1, weight_decay=0, max_grad_norm=0.05, schema="s.json"
    )
    others = [Scenes(2, "test").get(row, 32)[:2] for row in range(2)]
    setup = prepare(config, Given(data=Data(scenes), test_data=others))
    task, model = setup.train, setup.train.model.double()
    words = pk.NoiseStream(0)._child("augmentation and dropout 0")._words(7)[1:]
    expected = flat(model.parameters()).detach()
    for row in range(6):
        batch = task.loader.load(np.array([row]), words[row : row + 1])
        if not batch.readable[0]:
            continue
        if kind is pk.DPCapConfig:
            ids = torch.tensor([256, *batch.captions[0].encode(), 257])
            loss = F.cross_entropy(model(task.images(batch.pixels), ids[None, :-1])[0], ids[1:])
        else:
            loss = task.example_losses(batch)[0]
        gradient = flat(torch.autograd.grad(loss, list(model.parameters())))
        assert gradient.norm() > 0.05
        expected = expected - gradient * 0.05 / gradient.norm() / 6
    before = flat(model.parameters()).detach()
    METHOD.trainer(setup.config, task).fit()
    assert relative_error(flat(model.parameters()) - before, expected - before) < 1e-5


def test_a_batch_of_a_million_is_drawn_and_cut_in_proportion_to_itself():
    config = pk.DPCapConfig(**QUICK, data="scenes:233000000", batch_size=1_310_720, steps=1)
    tracemalloc.start()
    setup = prepare(config)
    rows = poisson_sample(len(setup.train), 1_310_720 / 233e6, pk.NoiseStream(0))
    rule = METHOD.trainer(setup.config, setup.train).rule
    with rule.batches(0, rows, rule._pieces(rows, np.ones_like(rows))) as batches:
        assert len(batches[0].rows) <= 128
        assert next(setup.train.losses(batches)).isfinite()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert abs(len(rows) - 1_310_720) < 6000
    assert peak < 80 * len(rows)


def test_a_simulation_has_the_noise_of_its_run_and_no_guarantee():
    def noise(simulate):
        recipe = {**QUICK, "noise_multiplier": 1e4, "batch_size": 16, "steps": 1, "weight_decay": 0}
        setup = prepare(
            pk.DPCapConfig(**recipe, data="scenes:40", simulate=simulate, optimizer="sgd")
        )
        before = flat(setup.train.model.parameters()).detach()
        method = METHOD.trainer(setup.config, setup.train).fit().rule
        return method, flat(setup.train.model.parameters()) - before, setup.held_out["test"]

    (_, full, _), (method, simulated, test) = noise(1), noise(8)
    assert relative_error(simulated, full) < 1e-4
    assert method._sampler.rate == 2 / 40
    assert "epsilon" not in method.metrics(test)
    assert "TAN simulation" in method.guarantee()


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    out = tmp_path_factory.mktemp("dpcap") / "run"
    recipe = {**QUICK, "noise_multiplier": 0.1, "steps": 130, "batch_size": 24, "max_tokens": 25}
    return pk.train(pk.DPCapConfig(**recipe, test_data="scenes:96", out=str(out)))


def test_it_learns_scenes_and_its_run_serves_every_command(learned, cli, refusal):
    run = learned["run"]
    assert learned["caption_loss"] < learned["untrained_caption_loss"] / 10
    assert learned["mismatched_caption_loss"] > 1.2 * learned["caption_loss"]
    assert min(learned["zero_shot_by_loss"], learned["zero_shot_by_tree"]) > 3 / 24
    assert Path(run, "report.html").read_text().count("<img") == 12
    assert cli(f"eval {run}")["caption_loss"] == pytest.approx(learned["caption_loss"])

    pixels = np.stack([Scenes(60).get(row, 16, objects=1).image for row in range(120)])
    red = [Scenes(60).get(row, 16, objects=1).captions[0].split()[1] == "red" for row in range(120)]
    np.savez("a.npz", x=pixels, y=red, class_names=["blue, green, white, yellow, purple", "red"])
    probed = cli(f"probe {run} --data a.npz --shots 10 --fine-tune 10 --prompt a")
    assert min(probed["linear_probe"], probed["zero_shot_by_tree"]) > 0.9
    assert min(probed["few_shot"]["10"], probed["fine_tuned"]["10"]) > 0.7

    Path("new").mkdir()
    Scenes(2).get(1, 40).image.save("new/a.png")
    Path("new/b.jpg").write_text("broken")
    with Path(cli(f"predict {run} --data new")["predictions"]).open() as file:
        rows = {row["file"]: row for row in csv.DictReader(file)}
    assert (rows["a.png"]["caption"][:2], rows["b.jpg"]["remark"]) == ("a ", "unreadable")
    assert "classifier" in refusal(f"audit membership {run}")
    assert "same data" in refusal(f"train dpcap --init {run} {FLAGS}")


def test_the_prefix_tree_is_a_greedy_walk(learned):
    task, texts = (
        VisionRun(learned["run"]).task,
        ["a red", "a red circle", "a blue cross", "a blue square"],
    )
    images = task.images(task.loader.__class__(Scenes(9), 32, 0, False).load(np.arange(9)).pixels)
    with torch.no_grad():
        found = scoring._by_tree(task, task.logits(images), texts)
        for image, choice in zip(images, found, strict=True):
            text = ""
            while True:
                logits = task.model(image[None], torch.tensor([[256, *text.encode()]]))[0, -1]
                options = {
                    t[len(text)]: logits[ord(t[len(text)])]
                    for t in texts
                    if t.startswith(text) and t != text
                }
                options |= {"": max(logits[257], logits[ord(".")])} if text in texts else {}
                if not (best := max(options, key=options.get)):
                    break
                text += best
            assert texts[choice] == text


def test_reorderings_keep_the_words_and_change_the_order():
    caption = "a brown dog jumps over the red fence in a park"
    wrong = scoring.reorderings(caption)
    assert len(wrong) == 4
    assert all(w != caption and sorted(w.split()) == sorted(caption.split()) for w in wrong)
    assert scoring.reorderings("dog") == []


def test_the_encoder_goes_to_timm_and_public_weights_come_back(learned, cli):
    timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
    name = cli(f"export {learned['run']} --out encoder")["model"]
    exported = timm.create_model(name.removeprefix("timm:"), pretrained=True)
    model, pixels = VisionRun(learned["run"]).task.model, torch.rand(2, 3, 32, 32)
    images = (pixels - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
    torch.testing.assert_close(exported.forward_features(images), model.encoder(images))

    shape = {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 256,
    }
    vit = transformers.ViTModel(
        transformers.ViTConfig(**shape, image_size=32, patch_size=8, layer_norm_eps=1e-6)
    )
    for parameter in vit.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    vit.save_pretrained("vit")
    Path("vit/preprocessor_config.json").write_text(
        json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    )
    for init, expected in (
        ("hf:vit", vit(2 * pixels - 1).last_hidden_state),
        (name, model.encoder(images)),
    ):
        fresh = Captioner(SIZES["micro"], 9, 9)
        fresh.load_state_dict(start.stored(pk.DPCapConfig(init=init), fresh), strict=False)
        torch.testing.assert_close(fresh.encoder(images), expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="encoder's shape"):
        start.stored(pk.DPCapConfig(init=name), Captioner(SIZES["mini"], 9, 9))


def test_files_a_synthetic_start_and_a_resumed_run(cli, monkeypatch):
    Path("images").mkdir()
    for row in range(30):
        Scenes(30).get(row, 20).image.save(f"images/{row}.png")
    rows = [f"{row}.png,<b>secret {row}" for row in range(36) for _ in range(2)]
    Path("a.csv").write_text("\n".join(["image,caption", *rows]))
    cli("train synthetic --data textures:8 --steps 2 --out start")
    line = f"train dpcap --data a.csv {FLAGS} --init start --lr 1e-4 --augment --test-share 0.2"
    line += " --noise-seed 1"
    metrics = cli(f"{line} --workers 2 --out whole")
    assert "unreadable" in cli.errors
    size = json.loads(Path("whole/config.json").read_text())["manifest"]["size"]
    assert metrics["sample_rate"] == 4 / round(0.8 * size)
    assert Path("whole/private/unusable.csv").read_text().count("no such file") == 6
    assert "secret" not in Path("whole/report.html").read_text().replace("secret noise", "")
    assert "&lt;b&gt;secret" in Path("whole/private/report.html").read_text()
    weights, first = load_file("whole/model.safetensors"), load_file("start/model.safetensors")
    for name in ("encoder.blocks.0.mlp.fc1.weight", "decoder.1.key_value.weight"):
        torch.testing.assert_close(weights[name], first[name], atol=5e-4, rtol=0)

    step = Trainer.step
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda self, index: 1 / 0 if index else step(self, index))
        with pytest.raises(ZeroDivisionError):
            cli(f"{line} --checkpoint-minutes 0 --workers 0 --out broken")
    cli("train dpcap --out broken --resume --augment --noise-seed 1")
    assert (
        Path("broken/model.safetensors").read_bytes()
        == Path("whole/model.safetensors").read_bytes()
    )


def test_a_search(cli):
    line = f"tune dpcap --data scenes:40 {FLAGS} --init-steps 1 --simulate 2 --noise-seed 0"
    found = cli(f"{line} --lrs 1e-9 1e-2")
    assert not any(trial["private"] for trial in [found, *found["trials"]])
    assert found["best"]["lr"] == 1e-2
    assert not list(Path().iterdir())


def test_tokenizers():
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "dog"]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(
        "own"
    )
    assert tokenizers.load("own", 5)(["A dog a dog", "x"]).tolist() == [
        [2, 5, 6, 5, 3],
        [2, 1, 3, -1, -1],
    ]
    assert tokenizers.load("bytes", 5)(["É"]).tolist() == [[256, 195, 169, 257, -1]]
    with pytest.raises(ValueError, match="--tokenizer bytes"):
        tokenizers.load("./nowhere/at/all", 5)


def test_evaluating_names_the_runs_test_data_when_none_of_it_is_usable(cli, refusal):
    for row in range(8):
        Scenes(8).get(row, 20).image.save(f"{row}.png")
    Path("a.csv").write_text("\n".join(["image,caption", *(f"{i}.png,a {i}" for i in range(6))]))
    Path("b.csv").write_text("image,caption\n6.png,a cat\n7.png,a dog\n")
    cli("train dpcap --data a.csv --test-data b.csv --no-privacy --init random --steps 1 --out r")
    Path("b.csv").write_text("image,caption\n6.png,\n7.png,\n")
    assert f"no image of {Path('b.csv').resolve()} can be used" in refusal("eval r")
