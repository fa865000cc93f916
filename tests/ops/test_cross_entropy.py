import math

import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, LAYOUTS, accuracy, assert_near, relaid, rounding

from privkernels import ops
from privkernels.bench.measure import peak_tensor_bytes
from privkernels.ops import cross_entropy


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CPU_TILE", (4, 5))
    monkeypatch.setattr(cross_entropy, "GPU_TILE", (4, 5))


def oracle(hidden, weight, bias, targets, scale=1.0, cap=None):
    logits = F.linear(hidden, weight, bias) * scale
    logits = logits if cap is None else cap * (logits / cap).tanh()
    return F.cross_entropy(logits.mT, targets, reduction="none")


@pytest.mark.parametrize(("dtype", "layout"), list(zip(DTYPES, LAYOUTS, strict=True)))
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.3, None), (2.0, 3.0)])
def test_value_and_gradients(dtype, layout, scale, cap):
    inputs = [torch.randn(shape).to(dtype) for shape in ((3, 5, 6), (13, 6), (13,))]
    exact = [each.double().clone().requires_grad_() for each in inputs]
    targets, seeds = torch.randint(13, (3, 5)), torch.rand(3, 5)
    targets[0], targets[1, :2], inputs[0][0] = -100, -100, math.nan  # padding may hold anything
    hidden, weight, bias = laid = [relaid(each, layout).requires_grad_() for each in inputs]
    with torch.autocast(hidden.device.type):
        got = ops.linear_cross_entropy(
            hidden, weight, targets, bias=bias, logit_scale=scale, softcap=cap
        )
    expected = oracle(*exact, targets, scale, cap)
    assert_near(got, expected, accuracy(dtype))
    truths = torch.autograd.grad(expected, exact, seeds.double())
    for grad, truth in zip(torch.autograd.grad(got, laid, seeds.to(got)), truths, strict=True):
        assert_near(grad, truth, rounding(dtype))


def test_huge_and_masked_logits():
    hidden, weight = (1e4 * torch.randn(1, 6, 3)).requires_grad_(), torch.randn(13, 3)
    bias, targets = (
        torch.zeros(13).where(torch.arange(13) > 5, -math.inf),
        torch.arange(7, 13)[None],
    )
    got = ops.linear_cross_entropy(hidden, weight, targets, bias=bias)
    expected = oracle(hidden.double(), weight.double(), bias.double(), targets)
    assert_near(got, expected, 4e-6)
    assert_near(*(torch.autograd.grad(each.sum(), hidden)[0] for each in (got, expected)), 4e-6)


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_labelled_token(tokens):
    weight = torch.randn(7, 2, requires_grad=True)
    losses = ops.linear_cross_entropy(torch.ones(tokens, 2), weight, torch.full((tokens,), -100))
    assert losses.tolist() == [0] * tokens
    assert not torch.autograd.grad(losses.sum(), weight)[0].any()


def test_the_logits_are_never_held(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CPU_TILE", (256, 256))
    monkeypatch.setattr(cross_entropy, "GPU_TILE", (256, 256))
    hidden, weight = (torch.randn(1024, 4, requires_grad=True) for _ in range(2))

    def step():
        ops.linear_cross_entropy(hidden, weight, torch.arange(1024)).sum().backward()

    step()
    assert peak_tensor_bytes(step, hidden.device) < 4 * 1024 * 1024 / 4
