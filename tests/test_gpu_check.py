"""bench/gpu_check.py, rehearsed on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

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


def test_the_deadline_stops_every_job_and_says_so(tmp_path):
    done, found = rehearse(tmp_path, "--only", "tests", "trainer", "--seconds", "0")
    assert [found[job, "ended"]["status"] for job in ("tests", "trainer")] == ["timed out"] * 2
    assert done.returncode == 1
