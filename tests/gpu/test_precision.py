"""A step under TF32 and under float16 with GradScaler, as a GPU's users run it."""

import os

import pytest
import torch
from oracle import flat, loop_sum, private, relative_error, rows, step, wavy
from torch import nn

DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))


def network():
    return nn.Sequential(
        nn.Conv2d(16, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.Tanh(), nn.Flatten(2),
        nn.Linear(64, 64), nn.LayerNorm(64), nn.Tanh(), nn.Flatten(), nn.Linear(2048, 8),
    )  # fmt: skip


@pytest.fixture
def tf32():
    switches = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "tf32"
    yield
    for switch, mode in zip(switches, before, strict=True):
        switch.fp32_precision = mode


def test_under_tf32_a_sound_model_is_accepted_and_no_example_exceeds_the_bound(tf32):
    model, batch = network(), (torch.randn(6, 16, 8, 8),)
    expected, bound = loop_sum(model, wavy, batch)
    optimizer = private(model, bound)
    assert relative_error(step(model, optimizer, wavy, batch), expected) < 2e-2
    optimizer.max_grad_norm = 1e-3
    for row in range(6):
        alone = step(model, optimizer, wavy, rows(batch, slice(row, row + 1)))
        assert 0.999e-3 < alone.norm() <= 1e-3


def test_an_overflow_under_grad_scaler_costs_its_own_example_alone():
    def loss(model, x):
        with torch.autocast(DEVICE.type, torch.float16, enabled=x.dtype != torch.float64):
            out = model(x)
        return out.to(x.dtype).square().mean()

    model, x = network(), torch.randn(6, 16, 8, 8)
    expected, bound = loop_sum(model, loss, (x[:5],))
    optimizer, scaler = private(model, bound), torch.amp.GradScaler(DEVICE.type)
    for last in (None, 1e9):  # which float16 cannot hold
        optimizer.zero_grad()
        batch = x[:5] if last is None else torch.cat([x[:5], last * x[5:]])
        scaler.scale(loss(model, batch)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert relative_error(flat(p.grad for p in model.parameters()), expected) < 2e-2
    assert scaler.get_scale() == 2**16
    assert len(optimizer._mechanism.accountant) == 2
