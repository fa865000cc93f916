"""Systems that lack something, played by this one."""

import json
import subprocess
import sys

import pytest
import torch

from privkernels.ops import _dispatch

BARE = """
import importlib.util, os, sys
import torch, torch._dynamo, sklearn.datasets, pyarrow, psutil, matplotlib.figure
find = importlib.util.find_spec
importlib.util.find_spec = lambda name, *rest: None if "._cpu_" in name else find(name, *rest)
sys.modules["fcntl"] = None
del os.register_at_fork, os.sysconf
from privkernels.cli import main
main(["info"])
main("train dpsgd --epochs 2 --accountant rdp".split())
"""
CORE = """
import sys
heavy = "matplotlib openpyxl PIL pyarrow sklearn tyro pandas lightning"
sys.modules.update(dict.fromkeys(heavy.split()))
import torch, privkernels as pk
model, data = torch.nn.Linear(3, 2), torch.utils.data.TensorDataset(torch.randn(40, 3))
engine = pk.PrivacyEngine()
_, optimizer, loader = engine.make_private(
    module=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), noise_multiplier=2.0,
    data_loader=torch.utils.data.DataLoader(data, 20), max_grad_norm=1.0,
)
for (x,) in loader:
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
print(engine.get_epsilon(1e-5))
import privkernels.lightning
"""


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_it_trains_with_no_compiled_kernels_and_no_posix(scratch):
    done = python(BARE)
    assert not done.returncode, done.stderr
    info, metrics = map(json.loads, done.stdout.splitlines())
    assert (info["backend"], info["available_isas"]) == ("reference", [])
    assert info["notice"] in done.stderr
    assert metrics["private"]
    assert metrics["test_accuracy"] > 0.3


def test_the_engine_needs_no_heavy_package_and_a_missing_extra_is_named():
    done = python(CORE)
    assert 1 < float(done.stdout) < 3
    assert "pip install 'privkernels[lightning]'" in done.stderr


def test_a_device_without_float64_is_refused(refusal):
    with pytest.raises(ValueError, match="no float64"):
        _dispatch.backend_name(torch.device("mps"))
    assert "use the CPU" in refusal("train dpsgd --device mps")
