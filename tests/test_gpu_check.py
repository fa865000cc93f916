"""bench/gpu_check.py, rehearsed on the CPU."""

import importlib
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

SCRIPT = Path(__file__).parents[1] / "bench" / "gpu_check.py"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="as the GPUs that it checks")


def rehearse(out, *options):
    command = [sys.executable, SCRIPT, "--device", "cpu", "--out", out, "--wheels", out, *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout == (out / "summary.txt").read_text()
    lines = (out / "results.jsonl").read_text().splitlines()
    return done, {(record["job"], record["what"]): record for record in map(json.loads, lines)}


def test_results_stand_beside_their_goals_and_what_is_missing_fails_the_check(tmp_path):
    done, found = rehearse(tmp_path, "--only", "bandwidth", "sanitizer")
    assert found["bandwidth", "noise, float32, cpu"]["goal"] == 0.85
    assert {record["status"] for (job, _), record in found.items() if job == "bandwidth"} == {"ok"}
    assert found["sanitizer", "memcheck"]["status"] == "missing"
    assert done.returncode == 1


@pytest.fixture
def gpu_runs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    monkeypatch.setattr(sys, "argv", ["gpu_runs.py", "run: mlp", "cpu"])
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n"))
    monkeypatch.setenv("GPU_CHECK_RESULTS", str(tmp_path / "results.jsonl"))
    yield importlib.import_module("gpu_runs")
    del sys.modules["gpu_runs"], sys.modules["gpu_jobs"]  # which have read the arguments


def reported():
    return {record["what"]: record for record in sys.modules["gpu_check"].records()}


def test_whole_runs_are_compared_with_the_plain_loop(gpu_runs):
    assert tuple(gpu_runs.CASES) == sys.modules["gpu_check"].RUNS
    gpu_runs.main()
    plain, trainer = reported()["plain loop"], reported()["train dpsgd"]
    assert {record["status"] for record in reported().values()} == {"ok"}
    assert 0 < trainer["first_step_seconds"] < trainer["seconds"]
    assert trainer["times_plain"] == pytest.approx(trainer["seconds"] / plain["seconds"], abs=1e-3)
    assert (reported()["ordinary loop"]["goal"], trainer["goal"]) == (1.15, 1.0)


def test_a_run_that_leaves_the_fast_path_fails(gpu_runs, tmp_path, monkeypatch):
    class ByRow(nn.Linear):
        def forward(self, x):
            return torch.stack([nn.Linear.forward(self, row) for row in x])

    runs = gpu_runs.Runs(gpu_runs.Case("mlp", 16, shape=(4,)), tmp_path)
    runs.model = ByRow(4, 10)
    monkeypatch.setattr(runs, "trainer", lambda *_: iter(()))
    gpu_runs.compare(runs)
    assert reported()["ordinary loop"]["status"] == "failed"
    assert "one example at a time" in reported()["ordinary loop"]["why"]


def test_the_deadline_stops_every_job_and_says_so(tmp_path):
    done, found = rehearse(tmp_path, "--only", "tests", "trainer", "--seconds", "0")
    assert [found[job, "ended"]["status"] for job in ("tests", "trainer")] == ["timed out"] * 2
    assert done.returncode == 1
