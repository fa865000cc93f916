import dataclasses
import json
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from oracle import flat, relative_error
from torch import nn

import privkernels as pk
from privkernels import methods, models
from privkernels.cli import main
from privkernels.methods import registry
from privkernels.training.settings import OptimizerSettings, Settings, resolve
from privkernels.training.setup import Given
from privkernels.training.trainer import Trainer

QUICK = {"epochs": 2, "noise_multiplier": 1.0, "accountant": "rdp", "device": "cpu"}


pytestmark = pytest.mark.usefixtures("scratch")


def weights(metrics):
    return flat(safetensors.torch.load_file(f"{metrics['run']}/model.safetensors").values())


def test_the_default_private_run(cli, tmp_path):
    metrics = cli("train dpsgd --epsilon 3 --noise-seed 918273645")
    run = tmp_path / metrics.pop("run")
    assert metrics == json.loads((run / "metrics.json").read_text())
    assert metrics["test_accuracy"] >= 0.9
    assert 2.99 < metrics["epsilon"] <= 3
    plan = f"--sample-rate {metrics['sample_rate']} --steps {metrics['steps']}"
    assert (
        cli(f"epsilon --noise-multiplier {metrics['noise_multiplier']} {plan}")["epsilon"]
        == metrics["epsilon"]
    )
    assert cli(f"epsilon --epsilon 3 {plan}")["noise_multiplier"] == metrics["noise_multiplier"]
    assert cli(f"eval {run}")["test_accuracy"] == metrics["test_accuracy"]
    assert cli(f"eval {run} --data digits")["test_examples"] == 1797

    assert not metrics["private"]
    assert "not private" in (run / "report.html").read_text()
    assert stat.S_IMODE((run / "private").stat().st_mode) == 0o700
    public = {path.name: path.read_bytes() for path in run.iterdir() if path.is_file()}
    assert public.keys() == {"config.json", "metrics.json", "model.safetensors", "report.html"}
    key = pk.NoiseStream(918273645).state_dict()["key"]
    for secret in (key, "918273645", '"loss"', "seconds"):
        assert not any(secret.encode() in content for content in public.values())


def test_only_the_noise_seed_repeats_a_private_run():
    def run(**options):
        return weights(
            pk.train(pk.DPSGDConfig(**QUICK, augment=True, augmentation_multiplicity=2, **options))
        )

    assert relative_error(run(), run()) > 0.1
    assert relative_error(run(noise_seed=1), run(noise_seed=1, micro_batch_size=50)) < 1e-4


def test_a_data_sets_own_generator_follows_each_rows_secret_word():
    class Jittered(torch.utils.data.Dataset):
        def __init__(self):
            self.draws = np.random.default_rng(0)

        def __len__(self):
            return 60

        def __getitem__(self, row):
            return row + self.draws.random(3, np.float32), row % 2

    task = registry.prepare(pk.DPSGDConfig(**QUICK), Given(data=Jittered())).train
    rows, words = np.arange(4), np.arange(4, dtype=np.uint64)
    assert torch.equal(task.inputs(rows, words)[1:], task.inputs(rows[1:], words[1:]))
    assert not torch.equal(task.inputs(rows, words), task.inputs(rows, words + 1))
    assert pk.train(pk.DPSGDConfig(**QUICK), data=Jittered())["private"]


def test_the_trainer_adds_the_noise_that_it_reports():
    model = nn.Linear(3000, 2, bias=False)
    nn.init.zeros_(model.weight)
    arrays = np.zeros((100, 3000)), np.arange(100) % 2  # so that the gradient is zero
    config = pk.DPSGDConfig(**QUICK, lr=1, momentum=0, schedule="constant", batch_size=10)
    metrics = pk.train(config, model=model, data=arrays, test_data=(np.eye(2, 3000), [0, 1]))
    step = metrics["noise_multiplier"] * metrics["max_grad_norm"] / 10
    assert model.weight.std().item() == pytest.approx(step * metrics["steps"] ** 0.5, rel=0.05)
    assert "forward" not in vars(model)


def test_resume(monkeypatch):
    def run(out, **options):
        return pk.train(pk.DPSGDConfig(**{**QUICK, **options}, noise_seed=0, out=out))

    whole, step = run("whole"), Trainer.step
    with monkeypatch.context() as patch:
        patch.setattr(
            Trainer, "step", lambda self, index: step(self, index) if index < 8 else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            run("broken")
    with pytest.raises(ValueError, match="unfinished"):
        run("broken")
    with pytest.raises(ValueError, match="epochs was 2"):
        run("broken", resume=True, epochs=3)
    with pytest.raises(ValueError, match="data has changed"):
        run("broken", resume=True, seed=1)
    resumed = run("broken", resume=True)
    assert torch.equal(weights(resumed), weights(whole))
    assert resumed["epsilon"] == whole["epsilon"]
    with pytest.raises(ValueError, match="never overwritten"):
        run("whole", resume=True)


def test_own_model_validation_and_hostile_labels(cli, tmp_path):
    (tmp_path / "own.py").write_text(
        "import torch\nprint('chatter')\n"
        "def make(input_shape, num_classes): return torch.nn.Linear(input_shape[0], num_classes)"
    )
    x = np.random.default_rng(0).normal(size=(400, 3))
    np.savez("a.npz", x=x, y=np.where(x[:, 0] > 0, "<script>", "b"))
    metrics = cli(
        "train plain --data a.npz --model own.py:make --validation 0.25 --lr 0.05 --out r"
    )
    assert min(metrics["test_accuracy"], metrics["validation_accuracy"]) > 0.9
    assert sum(metrics[f"{part}_examples"] for part in ("train", "test", "validation")) == 400
    assert "epsilon" not in metrics
    assert "<script>" not in (tmp_path / "r/report.html").read_text()
    assert cli("eval r --data a.npz")["test_accuracy"] > 0.9


@pytest.fixture
def reviews(tmp_path):
    rows = [f"{'the ' * (i % 9)}film {i} was {['bad', 'good'][i % 2]}\t{i % 2}" for i in range(300)]
    (tmp_path / "a.tsv").write_text("\n".join(["sentence\tlabel", *rows]))


def test_text_needs_no_pretrained_model(cli, reviews):
    recipe = "--epochs 20 --noise-multiplier 1 --accountant rdp --noise-seed 0"
    cli(f"train dpsgd --data a.tsv {recipe} --out r")
    assert cli("eval r")["test_accuracy"] > 0.9


@pytest.mark.parametrize("rank", [0, 2])
def test_a_hugging_face_model_from_a_folder(cli, reviews, rank):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "the"]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(
        "tiny"
    )
    config = transformers.BertConfig(
        vocab_size=8,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
    )
    transformers.BertModel(config).save_pretrained("tiny")
    options = f"--lora-rank {rank} --epochs 1 --noise-multiplier 1 --accountant rdp"
    cli(f"train dpsgd --data a.tsv --model hf:tiny {options} --out r")
    exact = json.loads(Path("r/private/scores.json").read_text())
    assert cli("eval r")["test_accuracy"] == exact["test_accuracy"]
    plain = transformers.AutoModelForSequenceClassification.from_pretrained("tiny")
    before = {name: value.clone() for name, value in plain.bert.state_dict().items()}
    plain.load_state_dict(safetensors.torch.load_file("r/model.safetensors"))
    moved = {
        name
        for name, value in plain.bert.state_dict().items()
        if not torch.equal(value, before[name])
    }
    assert "encoder.layer.0.attention.self.query.weight" in moved
    assert ("embeddings.word_embeddings.weight" in moved) == (rank == 0)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_timm_model_keeps_its_batch_statistics(cli, tmp_path, rank):
    timm = pytest.importorskip("timm")
    timm.models.save_for_hf(timm.create_model("test_resnet"), "tiny", safe_serialization=True)
    np.savez(
        "a.npz", x=np.random.default_rng(0).integers(256, size=(30, 8, 8)), y=np.arange(30) % 2
    )
    cli(
        f"train dpsgd --data a.npz --model timm:local-dir:tiny --lora-rank {rank}"
        " --epochs 1 --accountant rdp --epsilon 30 --noise-seed 0 --out r"
    )
    trained = timm.create_model("test_resnet", num_classes=2)
    trained.load_state_dict(safetensors.torch.load_file("r/model.safetensors"))
    assert not trained.bn1.running_mean.any()


@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("mlp", 8),
        ("cnn", 8),
        ("cnn", 28),
        ("cnn", 40),
        ("resnet8", 8),
        ("resnet18", 9),
        ("wrn-10-1", 8),
        ("vit", 8),
    ],
)
def test_built_in_models_are_exact_on_fast_rules(name, side):
    model = models.build(name, (3, side, side), 4).module.double()
    report = pk.verify(
        model, F.cross_entropy, (torch.randn(3, 3, side, side).double(), torch.arange(3))
    )
    assert report.error < 1e-10
    assert not any("example" in row.path for row in report.parameters.values())


def test_schedules():
    own = resolve(OptimizerSettings, pk.PlainConfig(lr=2, warmup=0.2, schedule="cosine"))
    assert [own.learning_rate(step, 10) for step in (0, 1, 2, 6)] == pytest.approx([1, 2, 2, 1])


def test_each_typed_setting_is_one_that_a_config_has():
    """Or a misspelt field would keep its default for ever."""
    known = {name for kind in methods.CONFIGS.values() for name in dir(kind)}
    for group in dataclasses.fields(Settings):
        assert {field.name for field in dataclasses.fields(group.type)} <= known
    with pytest.raises(TypeError, match="lr is None"):
        resolve(OptimizerSettings, pk.PlainConfig())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train sgd", "unknown command"),
        ("train plain --epochs many", "epochs"),
        ("train plain --epochs 0", "epochs"),
        ("train plain --data nowhere", "nowhere"),
        ("train plain --model resnet21", "6n"),
        ("train plain --model torch.nn:Linear", "in_features"),
        ("train plain --model torch.nn:Identity", "trainable"),
        ("train plain --device tpu", "device"),
        ("train dpsgd --epsilon -1", "epsilon"),
        ("train dpsgd --delta 1", "delta"),
        ("eval nowhere", "not a run folder"),
        ("epsilon --epsilon 1 --steps 3", "--sample-rate"),
        ("bench --only nothing", "no case"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(line, cause, capsys, tmp_path):
    with pytest.raises(SystemExit) as exit_info:
        main(line.split())
    printed = capsys.readouterr()
    assert (exit_info.value.code, printed.out) == (2, "")
    assert cause in printed.err
    assert not list(tmp_path.iterdir())


def test_help_loads_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "privkernels", "train", "dpcap", "--help"]
    shown = subprocess.run(command, capture_output=True, text=True)
    assert "--epsilon" in shown.stdout
    assert not {"torch", "numpy"} & set(shown.stderr.split())


def test_info_and_bench(cli):
    assert cli("info")["isa"] in ("baseline", "avx2", "avx512")
    (row,) = cli("bench --suite awkward --only 3x17 --seconds 0 --no-compile")["results"]
    assert row["vs_eager"] == pytest.approx(row["eager_ms"] / row["ms"])
    (row,) = cli("bench --suite methods --only infoscissors --seconds 0")["results"]
    rates = row["rival_examples_per_second"], row["examples_per_second"]
    assert row["times_rival"] == pytest.approx(rates[0] / rates[1])
