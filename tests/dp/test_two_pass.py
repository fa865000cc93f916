"""Checkpointed models, whose terms are measured in one backward pass and summed in another."""

import weakref

import pytest
import torch
from oracle import Net, assert_exact, example_gradients, flat, private, step, wavy
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import privkernels as pk
from privkernels.dp.gradients import two_pass
from privkernels.dp.gradients.collector import Collector
from privkernels.dp.gradients.terms import Outer


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    monkeypatch.setattr(two_pass, "LEAST_VALUES", 1)


@pytest.fixture
def passes(monkeypatch):
    calls = []
    run = two_pass.TwoPass._run
    monkeypatch.setattr(
        two_pass.TwoPass, "_run", lambda *args, **kw: calls.append(1) or run(*args, **kw)
    )
    return calls


def deep(reentrant=False, order=range(6), tied=False, middle=nn.Tanh, **options):
    def forward(m, ids):
        x = m.words(ids)
        for i in order:
            x = x + checkpoint(m.blocks[i], x, use_reentrant=reentrant, **options)
        return m.head(x)

    blocks = [
        nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 9), middle(), nn.Linear(9, 6)) for _ in range(6)
    ]
    words, head = nn.Embedding(11, 6), nn.Linear(6, 11)
    if tied:
        head.weight = words.weight
    return Net(forward, words=words, blocks=nn.ModuleList(blocks), head=head).double()


IDS = (torch.arange(15).view(5, 3) * 7 % 11,)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("shape", "runs"), [({}, 4), ({"tied": True}, 5), ({"order": [0, 1, 2, 3, 4, 5, 0]}, 5)]
)
def test_two_passes_are_exact(passes, reentrant, shape, runs):
    assert_exact(deep(reentrant, **shape), wavy, IDS)
    assert len(passes) == runs  # two a step, and one to learn which parameters are shared


def test_two_calls_in_one_loss(passes):
    assert_exact(deep(), lambda m, ids: wavy(lambda x: m(x) * m(x.flip(1)), ids), IDS)
    assert passes


def test_units_are_clipped_whole(passes):
    model, units = deep(), [0, 0, 1, 2, 2]
    rows = torch.stack([flat(grads) for grads in example_gradients(model, wavy, IDS)])
    means = torch.stack([rows[:2].mean(0), rows[2], rows[3:].mean(0)])
    bound = means.norm(dim=1).median().item()
    _, optimizer, loader = pk.PrivacyEngine().make_private(
        module=model, optimizer=torch.optim.SGD(model.parameters(), lr=0),
        data_loader=DataLoader(TensorDataset(*IDS), batch_size=3), noise_multiplier=0,
        max_grad_norm=bound, units=units, rows_per_unit=2,
    )  # fmt: skip
    got = step(model, optimizer, wavy, next(iter(loader)))
    torch.testing.assert_close(3 * got, (bound / means.norm(dim=1)).clamp(max=1) @ means)
    assert passes


@pytest.mark.parametrize("adapters", [False, True])
def test_few_terms_are_alive_at_once_even_in_a_check(monkeypatch, passes, adapters):
    monkeypatch.setattr(two_pass, "gradients_fit", lambda _: adapters)
    made, alive, add = [], [], Collector.add

    def watched(collector, source, term):
        add(collector, source, term)
        if isinstance(term, Outer):
            made.append(weakref.ref(term))
        alive.append(sum(ref() is not None for ref in made))

    monkeypatch.setattr(Collector, "add", watched)
    assert_exact(deep(), wavy, IDS)
    assert max(alive) <= two_pass.WEIGHTS_HELD + 1
    assert bool(passes) != adapters


def test_an_input_gets_its_gradient_once(passes):
    model = deep()
    model.words = nn.Identity()
    x = torch.randn(5, 3, 6, dtype=torch.float64, requires_grad=True)
    (expected,) = torch.autograd.grad(wavy(model, x), x)
    step(model, private(model), wavy, (x,))
    torch.testing.assert_close(x.grad, expected)
    assert passes


def test_a_row_with_no_finite_gradient_adds_nothing(passes):
    model = deep()
    model.words = nn.Identity()
    x = torch.randn(6, 3, 6, dtype=torch.float64)
    x[3, 1, 2] = torch.nan
    assert_exact(model, wavy, (x,))
    assert passes


class Louder(nn.Module):
    """Its gradient grows by `gain` each time that it is taken."""

    gain = 1.0

    def forward(self, x):
        out, calls = x.tanh(), []
        if out.requires_grad:
            out.register_hook(lambda grad: calls.append(1) or grad * self.gain ** (len(calls) - 1))
        return out


def test_the_bound_holds_if_the_second_pass_differs_a_little(monkeypatch, passes):
    monkeypatch.setattr(Louder, "gain", 1.02)
    model = deep(middle=Louder)
    assert 0.99e-3 < step(model, private(model, 1e-3), wavy, (IDS[0][:1],)).norm() <= 1e-3
    assert passes


def test_a_second_pass_that_differs_much_is_refused(monkeypatch):
    monkeypatch.setattr(Louder, "gain", 5.0)
    model = deep(middle=Louder)
    optimizer = private(model)
    with pytest.raises(pk.PrivacyError, match="other gradients the second time"):
        wavy(model, *IDS).backward()
    with pytest.raises(pk.PrivacyError):
        optimizer.step()
