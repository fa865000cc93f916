"""No back end is chosen for a card that cannot run it."""

import sys
import types
import warnings

import pytest
import torch

from privkernels.ops import _dispatch

CARD = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.delenv("PRIVKERNELS_BACKEND", raising=False)
    monkeypatch.setitem(sys.modules, "privkernels._cuda", types.SimpleNamespace(device_type="cuda"))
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
