import os
import subprocess
import sys
from pathlib import Path


def test_accelerate_trainers_and_lightning_on_two_ranks(tmp_path):
    script = Path(__file__).with_name("ranks.py")
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    job = subprocess.run(
        [sys.executable, *torchrun.split(), script, tmp_path],
        env={**os.environ, "PYTHONPATH": str(script.parents[1])},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert job.returncode == 0, job.stderr[-6000:]
