import contextlib
import json
import os

import pytest
import torch

# TEST_DEVICE=cuda runs the tests on a GPU. Otherwise Triton's interpreter stands in for one.
if os.environ.get("TEST_DEVICE", "cpu") == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")
else:
    torch.set_default_device(os.environ["TEST_DEVICE"])

with contextlib.suppress(ImportError):  # the GPU check does without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick", max_examples=25, deadline=None, derandomize=True, database=None,
        suppress_health_check=list(HealthCheck),
    )  # fmt: skip
    settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture
def cli(capsys, scratch):
    from privkernels.cli import main

    def run(line):
        capsys.readouterr()
        main(line.split())
        output, run.errors = capsys.readouterr()
        return json.loads(output)

    return run


@pytest.fixture
def refusal(cli, capsys):
    def run(line):
        with pytest.raises(SystemExit) as stop:
            cli(line)
        assert stop.value.code == 2
        return capsys.readouterr().err

    return run
