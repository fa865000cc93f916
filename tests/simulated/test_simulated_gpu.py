"""Runs the cases beside this file in a process of their own: a device cannot be unregistered."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(os.environ.get("TEST_DEVICE", "cpu") != "cpu", reason="has a real GPU")
def test_on_a_simulated_gpu():
    pytest.importorskip("triton")
    cases = sorted(map(str, Path(__file__).parent.glob("cases_*.py")))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", *cases]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5_000:]
