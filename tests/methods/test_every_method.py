"""What holds for each trainer of classifiers."""

import json
from pathlib import Path

import numpy as np
import pytest

import privkernels as pk
from privkernels import methods
from privkernels.training.config import TrainConfig
from privkernels.training.trainer import Trainer

CONFIGS = {name: kind for name, kind in methods.CONFIGS.items() if issubclass(kind, TrainConfig)}
QUICK = {
    "dpsgd": {"noise_multiplier": 1.0, "accountant": "rdp", "noise_seed": 0},
    "pdsgd": {"noise_seed": 0, "record": True},
    "selena": {"submodels": 3, "left_out": 1},
    "infoscissors": {"bound": "sampled", "devices": 2},
    "split": {"defence": "noise", "strength": 0.1},
    "cmim": {"centroids": "balanced"},
    "kd": {"loss": "ofa", "teacher": "resnet8"},
    "pkd": {"guidance": 0.5, "teacher": "resnet8"},
}


@pytest.fixture
def images(scratch):
    labels = np.arange(150) % 3
    pixels = np.random.default_rng(0).integers(0, 100, (150, 8, 8))
    pixels[np.arange(150), labels * 3] += 150
    np.savez("a.npz", x=pixels.astype(np.uint8), y=labels)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_resumed_run_ends_like_an_unbroken_one(images, monkeypatch, name):
    def run(out, **options):
        shared = {"data": "a.npz", "epochs": 5, "batch_size": 20, "augment": True}
        return pk.train(CONFIGS[name](**shared, **QUICK.get(name, {}), out=out, **options))

    def files(out):
        paths = [
            path
            for path in Path(out).rglob("*.*")
            if path.stem not in ("history", "checkpoint", "report")
        ]
        return {path.name: path.read_bytes() for path in paths}

    whole, step = run("whole"), Trainer.step
    for stop, resume in ((13, False), (23, True)):

        def interrupted(self, index, stop=stop):
            if index == stop and not self.rule.quiet:
                raise KeyboardInterrupt
            return step(self, index)

        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "step", interrupted)
            with pytest.raises(KeyboardInterrupt):
                run("broken", resume=resume)
    run("broken", resume=True)
    assert files("broken") == files("whole")
    Path("broken/metrics.json").unlink()  # as if it died while writing its results
    run("broken", resume=True)
    assert files("broken") == files("whole")
    exact = json.loads(files("whole")["scores.json"]) if name == "dpsgd" else whole
    assert pk.evaluate("whole")["test_accuracy"] == exact["test_accuracy"]
    assert json.loads(Path("whole/config.json").read_text())["method"] == name


@pytest.mark.parametrize("name", CONFIGS)
def test_it_learns_under_bfloat16_in_micro_batches(images, name):
    shared = {
        "data": "a.npz",
        "epochs": 6,
        "batch_size": 20,
        "micro_batch_size": 10,
        "model": "mlp-2",
    }
    metrics = pk.train(CONFIGS[name](**shared, **QUICK.get(name, {}), bfloat16=True))
    assert pk.evaluate(metrics["run"])["test_accuracy"] > 0.8
