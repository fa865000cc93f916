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


def halves(model, x):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        return model(x)


def classified(out):
    return F.cross_entropy(out, torch.zeros(len(out), dtype=torch.long))


LOSSES = {
    "autocast in the loop": torch.autocast(DEVICE.type, torch.bfloat16)(
        lambda m, x: classified(m(x))
    ),
    "autocast in the model": lambda m, x: classified(m(x)),
    "a cast in the loop": lambda m, x: classified(m(x).bfloat16()),
    "a mean over the rows": lambda m, x: halves(m, x).square().mean(0).sum(),
    "a mean over named axes": lambda m, x: torch.mean(input=halves(m, x).square(), dim=(0, -1)),
    "a scaled sum": lambda m, x: halves(m, x).square().sum() / len(x),
    "batchmean": lambda m, x: F.kl_div(h := halves(m, x), h.detach().abs(), reduction="batchmean"),
    "a tensor as an option": lambda m, x: F.binary_cross_entropy_with_logits(
        h := halves(m, x), torch.ones_like(h), pos_weight=torch.full((8,), 3.0).bfloat16()
    ),
}


def shares(model, optimizer, loss):
    """How far one row's gradient moves with the number of its copies."""
    row = torch.randn(1, 4)
    each = [step(model, optimizer, loss, (row.repeat(size, 1),)) / size for size in (4, 7, 259)]
    return max(relative_error(other, each[0]) for other in each[1:])


@pytest.mark.filterwarnings("error:the loss is divided")
@pytest.mark.parametrize("name", LOSSES)
def test_in_half_precision_the_batchs_size_does_not_move_an_examples_gradient(name):
    model = Autocasting(nn.Linear(4, 8)) if name.endswith("model") else nn.Linear(4, 8)
    assert shares(model, private(model, 100.0), LOSSES[name]) < 1e-5


def test_nor_does_it_once_a_model_turns_its_autocast_on():
    def forward(m, x):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=m.layer.warm):
            return m.layer(x).float()

    model = Net(forward, layer=nn.Linear(4, 8))
    optimizer = private(model, 100.0)
    for model.layer.warm in (False, True):
        assert shares(model, optimizer, LOSSES["autocast in the model"]) < 1e-5


@pytest.mark.parametrize(
    "average", [lambda each: (each / len(each)).sum(), lambda each: each.mean().to(each.dtype)]
)
def test_a_mean_that_stays_in_half_precision_is_found(average):
    def run(dtype):
        model = nn.Linear(4, 8)
        optimizer = private(model)
        loss = lambda m, x: average(m(x).to(dtype).square().sum(1))  # noqa: E731
        step(model, optimizer, loss, (torch.randn(10, 4),))

    with pytest.raises(pk.PrivacyError, match="could make all the gradients overflow"):
        run(torch.float16)
    with pytest.raises(pk.PrivacyError, match="move every gradient"):
        run(torch.bfloat16)


def test_under_grad_scaler_no_batch_size_makes_every_example_overflow():
    model, x = nn.Linear(4, 8), torch.randn(512, 4)
    optimizer, scaler, sums = private(model), torch.amp.GradScaler(DEVICE.type), []
    for batch in (x[:511], x):
        optimizer.zero_grad()
        scaler.scale(model(batch).half().square().mean(0).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        sums.append(flat(p.grad for p in model.parameters()))
    assert (sums[1] - sums[0]).norm() < 1.05 < sums[0].norm() / 20


def quantised(h):
    scale = h.detach().abs().max() / 127
    return h + ((h / scale).round() * scale - h).detach()


@pytest.mark.skipif(ON_GPU, reason="where the same calls need not round alike")
@pytest.mark.parametrize("mix", [quantised, lambda h: h - 0.01 * h.mean(0)])
def test_mixing_that_is_as_slight_as_half_precisions_rounding_is_refused(mix):
    inner = Net(lambda m, x: m.b(mix(m.a(x)).tanh()), a=nn.Linear(16, 256), b=nn.Linear(256, 64))
    model = Autocasting(inner)
    with pytest.raises(pk.PrivacyError, match="mixes the examples"):
        step(model, private(model), wavy, (torch.randn(16, 16),))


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
