import os

import pytest
import torch
from helpers import DTYPES, LAYOUTS
from ops_oracle import FORMS

from privkernels.ops import _dispatch, _native

DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))
GPU_BACKENDS = [name for name in ("triton", "cuda") if _dispatch._takes(name, DEVICE)]
CPU_BUILDS = _native.instruction_sets() if DEVICE.type == "cpu" else ()


@pytest.fixture(params=["reference", *CPU_BUILDS, *GPU_BACKENDS])
def backend(request, monkeypatch):
    """Runs a test on each back end, with new tensors full of NaN so that a missed write shows."""
    monkeypatch.setenv(
        "PRIVKERNELS_BACKEND", "cpu" if request.param in CPU_BUILDS else request.param
    )
    if request.param in CPU_BUILDS:
        monkeypatch.setenv("PRIVKERNELS_ISA", request.param)
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    return request.param


def pytest_collection_modifyitems(items):
    """Interpreted and emulated kernels are slow, so each dtype meets one layout and one form."""

    def redundant(item):
        params = getattr(item, "callspec", None) and item.callspec.params
        if not params or params.get("backend") not in GPU_BACKENDS or DEVICE.type != "cpu":
            return False
        if item.get_closest_marker("large"):
            return True
        if {"dtype", "kernel", "unbiased"} <= params.keys():
            form = FORMS.index((params["kernel"], params["unbiased"]))
            if DTYPES.index(params["dtype"]) != form:
                return True
        both = "layout" in params and "dtype" in params
        return both and DTYPES.index(params["dtype"]) != LAYOUTS.index(params["layout"])

    items[:] = [item for item in items if not redundant(item)]
