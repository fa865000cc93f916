import os

import pytest
import torch

from privkernels.ops import _dispatch

DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    """The model's own must match the oracle's. test_precision.py turns TF32 back on."""
    if DEVICE.type == "cuda":
        monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")


@pytest.fixture(params=[name for name in ("triton", "cuda") if _dispatch._takes(name, DEVICE)])
def kernels(request, monkeypatch):
    """Runs a test on each GPU back end: without a GPU, on Triton's interpreter."""
    monkeypatch.setenv("PRIVKERNELS_BACKEND", request.param)
