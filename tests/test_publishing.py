"""What a run folder gives away, and what opening one runs."""

import json
import shutil
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from torch import nn

import privkernels as pk
from privkernels import methods
from privkernels.models import language
from privkernels.runtime import storage
from privkernels.training import published
from privkernels.training.trainer import Trainer

PRIVATE = "--noise-multiplier 1 --accountant rdp --epochs 2 --batch-size 40"
NET = "import pathlib, torch\npathlib.Path('ran').touch()\ndef make(): return torch.nn.Linear(3, 2)"
X = np.random.default_rng(0).normal(size=(100, 3)).astype("float32")


@pytest.fixture(autouse=True)
def _files(scratch):
    Path("mine").mkdir()
    np.savez("mine/a.npz", x=X, y=X[:, 0] > 0)
    Path("mine/s.json").write_text('{"manifest": 1, "size": 100, "classes": [0, 1]}')
    Path("mine/net.py").write_text(NET)


def holders(text, folder):
    """The files in which it stands, those under private/ aside."""
    files = [p for p in Path(folder).rglob("*") if p.is_file() and "private" not in p.parts]
    return [path for path in files if text.encode() in path.read_bytes()]


def stop(cli, line, before):
    step = Trainer.step
    stopping = mock.patch.object(Trainer, "step", lambda s, i: 1 / (i - before) and step(s, i))
    with stopping, pytest.raises(ZeroDivisionError):
        cli(line)


@pytest.mark.parametrize("kind", methods.CONFIGS.values())
def test_every_setting_is_listed_as_a_path_or_as_text(kind):
    assert vars(kind()).keys() - published.saved(kind()).keys() <= {*published.UNSAVED}


def test_no_published_file_holds_a_path_and_the_run_still_works(cli, tmp_path, monkeypatch):
    flags = f"--data mine/a.npz --schema mine/s.json --model {tmp_path}/mine/net.py:make"
    stop(cli, f"train dpsgd {PRIVATE} {flags} --out out/r", 3)
    monkeypatch.chdir("out")
    cli("train dpsgd --resume --out r")
    cli(f"compare {tmp_path}/out/r")
    assert cli("eval r")["test_examples"]
    assert "auc" in cli("audit membership r --shadows 0 --canaries 0")
    shutil.rmtree("r/private")
    assert len(pk.load(shutil.move("r", "moved")).predict(X)) == len(X)
    assert not holders(tmp_path.name, ".") + holders("mine/", ".")
    assert json.loads(Path("moved/config.json").read_text())["model"] == "net.py:make"


def test_a_students_files_hold_no_path_of_its_teacher(cli):
    cli("train plain --data mine/a.npz --epochs 1 --out mine/teacher")
    teacher = "--teacher mine/teacher --teacher-cache mine/cache"
    cli(f"train kd --data mine/a.npz --epochs 1 {teacher} --out r")
    assert not holders("mine", "r")


def test_exported_parts_hold_no_path():
    pk.SplitModel(
        nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))), nn.Linear(3, 3).weight, "0", "1"
    ).export("parts")
    for path in Path("parts").rglob("*.pt2"):
        with zipfile.ZipFile(path) as archive:
            assert not any(b".py" in archive.read(name) for name in archive.namelist())


@pytest.mark.parametrize(
    "line",
    [
        f"train dpsgd {PRIVATE}",
        f"train dpsgd {PRIVATE} --noise correlated",
        "train pdsgd --epochs 2 --batch-size 20 --threshold 2",
    ],
)
def test_a_finished_run_keeps_no_key_wherever_it_is_killed(cli, line):
    line += " --data mine/a.npz --schema mine/s.json --noise-seed 0"
    stream = pk.NoiseStream(0)
    keys = [own.state_dict()["key"] for own in (stream, stream._child("correlated"))]

    def keyed(run):
        files = filter(Path.is_file, Path(run).rglob("*"))
        return [path for path in files for key in keys if key.encode() in path.read_bytes()]

    whole = cli(f"{line} --out whole")
    killed = mock.patch("privkernels.report.runs.curves", side_effect=ZeroDivisionError)
    with killed, pytest.raises(ZeroDivisionError):
        cli(f"{line} --out r")
    assert keyed("r")
    killed = mock.patch("privkernels.training.checkpoints.Checkpoints.tidy", side_effect=KeyError)
    with killed, pytest.raises(KeyError):
        cli(f"{line} --out r --resume")
    assert not keyed("r") + keyed("whole")
    assert json.loads(Path("r/metrics.json").read_text()) | {"run": "whole"} == whole


def test_a_run_whose_last_steps_were_lost_keeps_no_key(cli):
    line = f"train dpsgd {PRIVATE} --data mine/a.npz --schema mine/s.json --out r"
    killed = mock.patch("privkernels.report.runs.curves", side_effect=ZeroDivisionError)
    with killed, pytest.raises(ZeroDivisionError):
        cli(line)
    Path("r/private/checkpoint.safetensors").unlink()
    assert cli(f"{line} --resume")["lost_steps"]
    (left,) = Path("r/private").glob("checkpoint*")
    assert "key" not in storage.load(left)["stream"]


OPENINGS = [
    "eval r",
    "predict r --data mine/a.npz",
    "export r --format onnx",
    "export r --out parts",
    "audit membership r --shadows 0",
    "audit distillation r",
    "audit inversion r",
    "audit deniability r",
    "train kd --data mine/a.npz --epochs 1 --teacher r",
]


def test_a_run_from_elsewhere_runs_no_code_unasked(cli, refusal, monkeypatch, tmp_path):
    line = "train plain --data mine/a.npz --epochs 2 --model mine/net.py:make"
    cli(f"{line} --out r")
    stop(cli, f"{line} --out unfinished", 4)
    for run in ("r", "unfinished"):  # nor can a run vouch for itself
        settings = Path(run, "config.json")
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"trust_code": True}))
    Path("ran").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    for opening in (*OPENINGS, "train plain --resume --out unfinished"):
        assert "--trust-code" in refusal(opening)
    with pytest.raises(ValueError, match="trust_code=True"):
        pk.train(pk.PlainConfig(data="mine/a.npz", resume=True, out="unfinished"))
    cli("compare r")
    assert len(pk.load("r", model=nn.Linear(3, 2)).predict(X)) == len(X)
    assert not Path("ran").exists()
    for opening in (OPENINGS[0], OPENINGS[-1], "train plain --resume --out unfinished"):
        cli(f"{opening} --trust-code")
    cli("eval r --model mine/net.py:make")


@pytest.mark.parametrize("model", ["mine/net.py:make", "mine.net:make"])
def test_only_that_very_config_and_code_are_trusted(cli, refusal, model):
    with mock.patch.dict("sys.modules"):
        cli(f"train plain --data mine/a.npz --epochs 1 --model {model} --out r")
        cli("eval r")
    Path("ran").unlink()
    Path("mine/net.py").write_text(f"{NET}\nchanged = True")
    assert "--trust-code" in refusal("eval r")
    Path("mine/net.py").write_text(NET)
    settings = json.loads(Path("r/config.json").read_text())
    for change in ({"seed": 1}, {"model": "mlp", "teacher": model}):
        Path("r/config.json").write_text(json.dumps(settings | change))
        assert "--trust-code" in refusal("eval r")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "theirs", "auto_map": {"AutoConfig": "net.Config"}},
        {"attn_implementation": "somebody/kernel"},
    ],
)
def test_code_that_a_hugging_face_folder_names_is_never_run(change):
    from chatting import save_model

    save_model("mine")
    settings = Path("mine/config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | change))
    with mock.patch("builtins.input", return_value="y"), pytest.raises(ValueError, match="code"):
        language.load("hf:mine")
    assert not Path("ran").exists()
