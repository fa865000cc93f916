"""A whole DP-SGD step on the GPU back ends: on a GPU if TEST_DEVICE names one, else interpreted."""

import os

import pytest
import torch
from oracle import Net, assert_exact, private, relative_error, step, wavy
from torch import nn

import privkernels as pk
from privkernels.ops import _dispatch

pytest.importorskip("triton")
from privkernels.ops._gpu import triton_launch

ON_GPU = os.environ.get("TEST_DEVICE", "cpu") != "cpu"


@pytest.fixture(autouse=True)
def _triton(monkeypatch):
    monkeypatch.setenv("PRIVKERNELS_BACKEND", "triton")


def every_fast_rule():
    def run(m, ids):
        x = m.norm(m.words(ids) + m.positions)
        x = m.image(x.mT.unflatten(2, (4, 4))).flatten(2).mT
        return m.wide(x.tanh()) @ m.words.weight.T

    image = nn.Sequential(nn.Conv2d(40, 4, 1), nn.GroupNorm(2, 4), nn.Conv2d(4, 40, 3, padding=1))
    parts = {"words": nn.Embedding(50, 40), "norm": nn.LayerNorm(40), "wide": nn.Linear(40, 40)}
    return Net(run, positions=torch.randn(16, 40), image=image, **parts)


def squares(model, ids):
    return model(ids).square().mean()


def test_a_step_is_exact():
    assert_exact(every_fast_rule(), squares, (torch.randint(50, (3, 16)),))


@pytest.mark.filterwarnings("ignore:noise_generator is seeded")
def test_a_step_has_the_references_noise(monkeypatch):
    model, batch, results = nn.Linear(30, 20), (torch.randn(3, 30),), []
    for backend in ("triton", "reference"):
        monkeypatch.setenv("PRIVKERNELS_BACKEND", backend)
        results.append(
            step(model, private(model, noise=1.0, noise_generator=pk.NoiseStream(0)), wavy, batch)
        )
    assert relative_error(*results) < 1e-6


def test_launches_do_not_grow_with_the_batch(monkeypatch):
    model, counts = every_fast_rule(), []
    optimizer = private(model)
    step(model, optimizer, squares, (torch.randint(50, (2, 16)),))
    for size in (2, 9):
        started = []
        monkeypatch.setattr(
            triton_launch, "start", lambda kernel, *_, log=started: log.append(kernel)
        )
        step(model, optimizer, squares, (torch.randint(50, (size, 16)),))
        counts.append(len(started))
    assert counts[0] == counts[1] > 0


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("backend", ["", "triton"])
def test_a_micro_batch_does_not_wait_for_the_device(monkeypatch, backend):
    monkeypatch.setenv("PRIVKERNELS_BACKEND", backend)
    model, ids = every_fast_rule(), torch.randint(50, (5, 16))
    step(model, private(model), squares, (ids,))
    torch.cuda.set_sync_debug_mode("error")
    try:
        squares(model, ids).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_first_use_catches_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr(_dispatch, "_verified", {})
    monkeypatch.setattr(_dispatch, "_chosen", {})
    monkeypatch.setattr(triton_launch, "start", lambda *_: None)
    with pytest.raises(RuntimeError, match="PRIVKERNELS_BACKEND=reference"):
        pk.ops.add_noise_(torch.ones(3), 1.0)
