"""Later steps repeat a call without its rule, but only if it is still the same call."""

import pytest
import torch
import torch.nn.functional as F
from oracle import Net, loop_sum, private, relative_error, step, wavy
from torch import nn

import privkernels as pk
from privkernels.dp.gradients import recorder


def assert_exact_now(model, optimizer, x):
    expected, _ = loop_sum(model, wavy, (x,), 0.5)
    assert relative_error(step(model, optimizer, wavy, (x,)), expected) < 1e-11


def test_known_layers_skip_their_rules_at_any_batch_size(monkeypatch):
    model = nn.Sequential(
        nn.Tanh(), nn.Conv1d(2, 4, 2), nn.GroupNorm(2, 4), nn.LayerNorm(4), nn.Linear(4, 3)
    ).double()
    optimizer = private(model, 0.5)
    assert_exact_now(model, optimizer, torch.randn(6, 2, 5).double())
    monkeypatch.setattr(recorder, "Call", None)
    for rows in (4, 1, 6):
        assert_exact_now(model, optimizer, torch.randn(rows, 2, 5).double())


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.norm, "eps", 0.3),
        lambda m: setattr(m.conv, "padding", (2,)) or setattr(m.conv, "dilation", (2,)),
        lambda m: m.conv.weight.requires_grad_(False),
        lambda m: setattr(m.conv.weight, "data", torch.randn_like(m.conv.weight)),
        lambda m: m.stats.add_(1),
    ],
)
def test_a_changed_setting_is_noticed(change):
    def forward(m, x):
        x = m.norm(m.conv(x.tanh()))
        return F.batch_norm(x, m.stats, m.stats + 1, m.gain)

    model = Net(forward, conv=nn.Conv1d(2, 4, 3, 1, 1), norm=nn.LayerNorm(5), gain=torch.rand(4))
    model.register_buffer("stats", torch.rand(4))
    optimizer, x = private(model.double(), 0.5), torch.randn(5, 2, 5).double()
    assert_exact_now(model, optimizer, x)
    change(model)
    assert_exact_now(model, optimizer, x)


def test_a_layer_that_later_meets_another_shape_is_not_repeated():
    def forward(m, x):
        return m.a(x.tanh().mean(0, keepdim=True) if m.pools else x.tanh()) + x

    model = Net(forward, a=nn.Linear(3, 3), pools=False).double()
    optimizer, x = private(model, 0.5), torch.randn(5, 3).double()
    assert_exact_now(model, optimizer, x)
    model.pools = True
    with pytest.warns(match="one example at a time"):
        assert_exact_now(model, optimizer, x)


def warming_up(later):
    def forward(m, x):
        h = m.a(x).tanh()
        return m.b(later(m, h) if m.warm else h)

    model = Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 3), c=nn.Linear(4, 4), warm=False)
    model.code = nn.Parameter(torch.zeros(4), requires_grad=False)
    model.register_buffer("mean", torch.zeros(4))
    model.memory = torch.zeros(4).double()
    optimizer = private(model.double(), 0.5)
    for _ in range(2):
        step(model, optimizer, wavy, (torch.randn(6, 4).double(),))
    model.warm = True
    return model, optimizer


def running_mean(m, h):
    m.mean.lerp_(h.detach().mean(0), 0.1)
    return h


def codebook(m, h):
    m.code.data.lerp_(h.detach().mean(0), 0.1)
    return h


def memory(m, h):
    h, m.memory = h + m.memory, h.detach().mean(0)
    return h


@pytest.mark.parametrize(
    ("later", "cause"),
    [
        (running_mean, "buffer mean"),
        (lambda m, h: running_mean(m, m.c(h)), "buffer mean"),
        (codebook, "rewrote parameter code"),
        (memory, "the batch before"),
    ],
)
def test_data_that_is_kept_after_a_warm_up_is_refused(later, cause):
    model, optimizer = warming_up(later)
    with pytest.raises(pk.PrivacyError, match=cause):
        step(model, optimizer, wavy, (torch.randn(6, 4).double(),))


def test_a_buffer_that_took_data_after_a_warm_up_stays_refused():
    model, optimizer = warming_up(running_mean)
    for cause in ("buffer mean", "must not be released"):
        with pytest.raises(pk.PrivacyError, match=cause):
            step(model, optimizer, wavy, (torch.randn(6, 4).double(),))
        model.warm = False


def test_a_counter_or_a_kept_activation_may_begin_after_a_warm_up():
    def later(m, h):
        m.mean += 1
        m.memory = h.detach()
        return h.sin()

    model, optimizer = warming_up(later)
    assert_exact_now(model, optimizer, torch.randn(6, 4).double())
    assert model.mean.eq(1).all()
