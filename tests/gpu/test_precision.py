"""Rounding as a GPU's users meet it: TF32, autocast, GradScaler and the tensor cores' sums."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from oracle import Net, flat, loop_sum, private, relative_error, rows, step, wavy
from torch import nn

import privkernels as pk
from privkernels.ops import layers

DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))
ON_GPU = DEVICE.type != "cpu"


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


class Autocasting(nn.Module):
    """As Accelerate leaves a model: half precision inside, and float32 at both ends."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return self.inner(x).float()


@pytest.mark.parametrize("where", ["loop", "model"])
def test_under_autocast_the_batchs_size_does_not_move_an_examples_gradient(where):
    def loss(model, x):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=where == "loop"):
            return F.cross_entropy(model(x), torch.zeros(len(x), dtype=torch.long))

    model, row = nn.Linear(4, 8), torch.randn(1, 4)
    model = Autocasting(model) if where == "model" else model
    optimizer = private(model, 100.0)
    each = [step(model, optimizer, loss, (row.repeat(size, 1),)) / size for size in (4, 5, 7)]
    assert max(relative_error(other, each[0]) for other in each[1:]) < 1e-6


class Jitter(torch.autograd.Function):
    """Like attention on a GPU, whose backward pass adds half-precision terms in any order."""

    order = random.Random(0)
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad * (1 + Jitter.order.random() * 2**-10))


@pytest.mark.filterwarnings("error:.*one example at a time")
def test_autocast_inside_the_model_is_not_mistaken_for_mixing():
    def forward(m, x):
        return m.head(Jitter.apply(m.norm(x)))

    model = Autocasting(Net(forward, norm=nn.LayerNorm(16), head=nn.Linear(16, 8)))
    batch = (torch.randn(8, 5, 16),)
    expected, bound = loop_sum(model, wavy, batch)
    assert relative_error(step(model, private(model, bound), wavy, batch), expected) < 2e-2
    assert pk.verify(model, lambda m, x: wavy(m, x), batch[0]).ok


def lopsided(tokens, width, dtype):
    """Sums of one large term and many that fall just short of a bit that the total keeps."""
    small = torch.tensor([0.99, 0.7])[:, None] * 2.0 ** -torch.arange(12.0, 16)
    x = small.view(-1, 1, 1).repeat(1, tokens, width)
    x.select(1 if tokens > width else 2, 0).fill_(1)
    return x.to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "shape", [(2, 1024), (1024, 16), (32, 16), (4096, 256), (128, 4096)][: 5 if ON_GPU else 2]
)
def test_long_sums_never_understate_a_norm(kernels, shape, dtype):
    x = lopsided(*shape, dtype)
    exact = (x.double().mT @ x.double()).square().sum((1, 2))
    image, geometry = x.mT, layers.ConvGeometry((1,), (1,), (0,), (1,), 1)
    backend = layers.backend(x)
    for norms in (backend.outer_sq_norms([(x, x)]), backend.conv_sq_norm(image, image, geometry)):
        assert 1 <= (norms / exact).min() <= (norms / exact).max() < 1.002
