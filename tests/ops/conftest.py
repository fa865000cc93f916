import pytest
import torch

from privkernels.ops import _native


@pytest.fixture(params=["reference", *_native.instruction_sets()])
def backend(request, monkeypatch):
    """Runs a test on each back end, with new tensors full of NaN so that a missed write shows."""
    monkeypatch.setenv("PRIVKERNELS_BACKEND", "reference" if request.param == "reference" else "cpu")
    if request.param != "reference":
        monkeypatch.setenv("PRIVKERNELS_ISA", request.param)
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    return request.param
