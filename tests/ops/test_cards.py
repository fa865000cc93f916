"""No back end is chosen for a card that cannot run it."""

import importlib
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch

from privkernels.ops import _dispatch

CARD = torch.device("cuda", 0)
MODULE = "privkernels.ops._gpu.cuda_streaming"


@pytest.fixture
def card(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.delenv("PRIVKERNELS_BACKEND", raising=False)
    monkeypatch.setitem(sys.modules, "privkernels._cuda", types.SimpleNamespace(device_type="cuda"))
    monkeypatch.setitem(sys.modules, MODULE, types.SimpleNamespace(try_launch=lambda device: None))
    monkeypatch.setattr(_dispatch, "_cuda_starts", _dispatch._cuda_starts.__wrapped__)
    monkeypatch.setattr(_dispatch, "_installed", lambda module: True)
    monkeypatch.setattr(_dispatch, "_backend_name", _dispatch._backend_name.__wrapped__)

    def insert(capability, hip=None):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.version, "hip", hip)

    return insert


@pytest.mark.parametrize(
    ("capability", "hip", "streaming", "products"),
    [
        ((7, 0), None, "reference", "reference"),
        ((7, 5), None, "cuda", "reference"),
        ((8, 0), None, "cuda", "triton"),
        ((12, 0), None, "cuda", "triton"),
        ((9, 4), "7.0", "reference", "reference"),
    ],
)
def test_a_card_gets_what_it_can_run(card, capability, hip, streaming, products):
    card(capability, hip)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert (_dispatch.backend_name(CARD), _dispatch.without_cuda(CARD)) == (streaming, products)
    assert bool(caught) == (products == "reference")


def test_forcing_triton_on_an_old_card_is_an_error(card, monkeypatch):
    card((7, 5))
    monkeypatch.setenv("PRIVKERNELS_BACKEND", "triton")
    with pytest.raises(ValueError, match="cannot take tensors on cuda:0"):
        _dispatch.backend_name(CARD)


@pytest.mark.parametrize(
    ("capability", "family", "dtype", "expected"),
    [
        ((9, 0), "noise", torch.float32, "cuda"),
        ((9, 0), "plausibility", torch.float32, "cuda"),
        ((9, 0), "plausibility", torch.bfloat16, "triton"),
        ((9, 0), "clipping", torch.float32, "triton"),
        ((7, 5), "clipping", torch.bfloat16, "cuda"),
    ],
)
def test_the_default_is_the_faster_back_end(card, monkeypatch, capability, family, dtype, expected):
    card(capability)
    assert _dispatch._fastest(f"privkernels.ops.{family}", CARD, dtype) == expected
    monkeypatch.setenv("PRIVKERNELS_BACKEND", "cuda")
    assert _dispatch._fastest(f"privkernels.ops.{family}", CARD, dtype) == "cuda"


@pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="the driver must be missing")
def test_a_driver_too_old_for_the_cuda_module_gets_triton(request):
    """The CUDA runtime takes no driver for an old one, so the error is the real module's."""
    if getattr(pytest.importorskip("privkernels._cuda"), "device_type", None) != "cuda":
        pytest.skip("built for the host")
    launch = importlib.import_module(MODULE).try_launch
    request.getfixturevalue("card")((9, 0))
    sys.modules[MODULE].try_launch = lambda device: launch(torch.device("cpu"))
    with pytest.warns(UserWarning, match="driver.*It uses Triton on cuda:0.*update the driver"):
        assert _dispatch._fastest("privkernels.ops.noise", CARD, torch.float32) == "triton"
