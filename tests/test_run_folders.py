"""Nothing is lost, and nothing is released for free."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import flat, relative_error
from safetensors.torch import load_file

import privkernels as pk
from privkernels.runtime import storage
from privkernels.training.run_folder import RunFolder
from privkernels.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("table")
FIXTURES = Path(__file__).parent / "fixtures/format-1"
LINE = (
    "train dpsgd --data a.npz --schema s.json --epochs 3 --batch-size 20 --noise-multiplier 1 "
    "--accountant rdp"
)
CHECKPOINT = "r/private/checkpoint.safetensors"


@pytest.fixture
def table(scratch):
    x = np.random.default_rng(0).normal(size=(100, 3))
    np.savez("a.npz", x_train=x, y_train=x[:, 0] > 0, x_test=-x, y_test=x[:, 0] < 0)
    Path("s.json").write_text('{"manifest": 1, "size": 100}')


@pytest.fixture
def break_at(cli, monkeypatch):
    def run(stop, line, action=lambda: 1 / 0, outcome=ZeroDivisionError):
        step = Trainer.step
        with monkeypatch.context() as patch:
            patch.setattr(
                Trainer, "step", lambda self, i: (i == stop and action(), step(self, i))[1]
            )
            with pytest.raises(outcome) as raised:
                cli(f"{line} --out r")
        return raised.value

    return run


def same_weights(first, second):
    return len({Path(run, "model.safetensors").read_bytes() for run in (first, second)}) == 1


def test_kill_9(cli):
    line = f"{LINE} --epochs 12 --noise-seed 0"
    command = [sys.executable, "-m", "privkernels", *line.split(), "--checkpoint-minutes", "0"]
    with subprocess.Popen([*command, "--out", "r"], stderr=subprocess.DEVNULL) as process:
        while (
            not Path("r/private/checkpoint-previous.safetensors").exists()
            and process.poll() is None
        ):
            time.sleep(0.003)
        process.kill()
    assert not Path("r/metrics.json").exists()
    assert (
        cli("train dpsgd --out r --resume --noise-seed 0")["epsilon"]
        == cli(f"{line} --out w")["epsilon"]
    )
    assert same_weights("r", "w")


def test_dying_at_any_rename_loses_nothing(cli, monkeypatch):
    line, replace = f"{LINE} --epochs 2 --noise-seed 0", Path.replace
    cli(f"{line} --out whole")
    for fatal in range(10):  # the preparation, the settings, and every move of two checkpoints
        calls = iter(range(99))
        with monkeypatch.context() as patch:
            patch.setattr(
                Path, "replace", lambda *a, c=calls, f=fatal: 1 / (next(c) - f) and replace(*a)
            )
            with pytest.raises(ZeroDivisionError):
                cli(f"{line} --out r{fatal}")
        with monkeypatch.context() as patch:
            patch.setattr("privkernels.report.runs.curves", lambda *_: None)
            cli(f"{line} --out r{fatal} --resume")
        assert same_weights(f"r{fatal}", "whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step(cli, break_at, number):
    stop = break_at(6, f"{LINE} --noise-seed 0", lambda: signal.raise_signal(number), SystemExit)
    assert (stop.code, storage.load(CHECKPOINT)["step"]) == (128 + number, 7)
    cli("train dpsgd --out r --resume --noise-seed 0")
    cli(f"{LINE} --noise-seed 0 --out whole")
    assert same_weights("r", "whole")
    losses = [Path(run, "private/losses.csv").read_text() for run in ("r", "whole")]
    assert losses[0] == losses[1]


@pytest.mark.parametrize(("change", "replayed"), [("", True), ("--micro-batch-size 7", False)])
def test_noise_is_replayed_only_for_the_same_computation(cli, break_at, change, replayed):
    break_at(7, LINE)
    key = storage.load(CHECKPOINT)["stream"]["key"]
    break_at(12, f"train dpsgd --resume {change}")
    assert (storage.load(CHECKPOINT)["stream"]["key"] == key) == replayed
    assert cli("train dpsgd --out r --resume")["private"]


def test_a_damaged_checkpoint_leaves_the_one_before_and_its_steps_stay_charged(
    cli, refusal, break_at
):
    break_at(12, LINE)
    key, content = (
        storage.load(CHECKPOINT)["stream"]["key"],
        bytearray(Path(CHECKPOINT).read_bytes()),
    )
    content[len(content) // 2] ^= 1
    Path(CHECKPOINT).write_bytes(content)
    assert "checkpoint-previous" in refusal("train dpsgd --out r --resume")
    Path(CHECKPOINT).unlink()
    break_at(12, "train dpsgd --resume --checkpoint-minutes 0")
    assert storage.load(CHECKPOINT)["stream"]["key"] != key
    metrics = cli("train dpsgd --out r --resume")
    assert (metrics["steps"], metrics["lost_steps"]) == (15, 5)


def test_a_full_disk_keeps_the_last_checkpoint(cli, break_at, monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        assert break_at(7, LINE, lambda: patch.setattr(os, "fsync", full), SystemExit).code == 2
    assert "No space left" in capsys.readouterr().err
    assert storage.load(CHECKPOINT)["step"] == 5
    assert not list(Path("r").rglob("*.partial"))
    assert "lost_steps" not in cli("train dpsgd --out r --resume")


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_a_lack_of_memory_gets_one_line_and_the_run_resumes(cli, break_at, capsys, allocate):
    assert break_at(7, LINE, lambda: allocate(2**58), SystemExit).code == 2
    said = capsys.readouterr().err
    assert said.splitlines()[-1].startswith("privkernels: out of memory")
    assert "Traceback" not in said
    assert "lost_steps" not in cli("train dpsgd --out r --resume")


def test_two_processes_cannot_share_a_folder(refusal):
    with RunFolder("r").claimed(resume=False):
        assert "another process" in refusal(f"{LINE} --out r --resume")


def test_format_1_still_opens(cli):
    shutil.copytree(FIXTURES, "old")
    saved = json.loads(Path("old/finished/metrics.json").read_text())
    assert cli("eval old/finished")["test_accuracy"] == saved["test_accuracy"]
    assert cli("predict old/finished --data digits")["examples"] == 1797
    resumed = cli("train dpsgd --out old/unfinished --resume --noise-seed 0")
    assert resumed["epsilon"] == pytest.approx(saved["epsilon"])
    weights = (
        flat(load_file(f"old/{run}/model.safetensors").values())
        for run in ("finished", "unfinished")
    )
    assert relative_error(*weights) < 1e-4


def test_tensorboard_and_a_comparison(cli, refusal):
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    private = cli(f"{LINE} --tensorboard --out <r>")
    logged = EventAccumulator("<r>/private/tensorboard").Reload().Scalars("epsilon")
    assert [event.step for event in logged] == [5, 10, 15]
    assert "In plain words" in Path("<r>/report.html").read_text()
    cli(f"{LINE} --noise-seed 0 --out seeded")
    cli("train plain --data a.npz --epochs 1 --out plain")
    found = cli("compare <r> seeded plain")
    assert [row["epsilon"] for row in found["runs"]] == [private["epsilon"], None, None]
    page = Path(found["report"]).read_text()
    assert "<svg" in page
    assert "<r>" not in page
    assert "audit membership" in refusal("compare plain --audits")
    auc = pk.audit_membership("plain", shadows=0)["auc"]
    assert "attack_auc" not in cli("compare plain")["runs"][0]
    assert cli("compare plain --audits")["runs"][0]["attack_auc"] == auc
