import gc
import importlib
import os

import pytest
import torch

from privkernels.ops import _dispatch
from privkernels.ops._gpu.capture import GraphRecorder

DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))
ON_GPU = DEVICE.type != "cpu"


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    """The model's own must match the oracle's. test_precision.py turns TF32 back on."""
    if DEVICE.type == "cuda":
        monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")


@pytest.fixture(params=[name for name in ("triton", "cuda") if _dispatch._takes(name, DEVICE)])
def kernels(request, monkeypatch):
    """Runs a test on each GPU back end: without a GPU, on Triton's interpreter."""
    monkeypatch.setenv("PRIVKERNELS_BACKEND", request.param)


@pytest.fixture
def replays(monkeypatch):
    """Counts those of every graph: real ones on a GPU, and otherwise emulated."""
    if ON_GPU:
        gc.collect()  # earlier tests' graphs must not be destroyed in a capture
    else:
        pytest.importorskip("triton")
        importlib.import_module("emulated_graphs").install(monkeypatch)
    seen, record = [], GraphRecorder.record

    def counting(self, work):
        replay = record(self, work)
        return lambda: seen.append(1) or replay()

    monkeypatch.setattr(GraphRecorder, "record", counting)
    torch.set_default_device(None)
    yield seen
    torch.set_default_device(DEVICE if ON_GPU else None)
