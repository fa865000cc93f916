"""A call that was watched is repeated with no mode, and one that changes is checked again."""

import argparse
import copy

import pytest
import torch
import torch.nn.functional as F
from loops import Case, classify, epoch, make_private, mlp, table
from oracle import Net, loop_sum, private, relative_error, step, wavy
from torch import nn
from torch.utils.checkpoint import checkpoint

import privkernels as pk
from privkernels.dp.checks.replay.check import Check
from privkernels.dp.gradients.sparse import SparseRecorder
from privkernels.dp.python_state import PythonState

SWITCHES = {"global": False}
LATE = False


@pytest.fixture
def repeats(monkeypatch):
    """Counts the calls that ran with no mode. No secret check comes to the rescue."""
    calls, run = [], SparseRecorder.run
    monkeypatch.setattr(SparseRecorder, "run", lambda *args: calls.append(1) or run(*args))
    monkeypatch.setattr(Check, "_choose_secret_pass", lambda c: setattr(c, "_next_secret", 10**9))
    return calls


def attention():
    layer = nn.MultiheadAttention(5, 1, batch_first=True)
    return Net(lambda m, x: m.layer(x, x, x)[0], layer=layer)


MODELS = {
    "layers": lambda: nn.Sequential(nn.Conv1d(4, 4, 1), nn.LayerNorm(5), nn.Linear(5, 3)),
    "bare weights": lambda: Net(
        lambda m, x: (x.tanh() @ m.w.T * m.gain).sin(), w=torch.randn(3, 5), gain=torch.rand(3)
    ),
    "a frozen start": lambda: nn.Sequential(
        nn.Linear(5, 5).requires_grad_(False), nn.BatchNorm1d(4).eval(), nn.Linear(5, 3)
    ),
    "a checkpoint": lambda: Net(
        lambda m, x: checkpoint(m.b, m.a(x).tanh(), use_reentrant=False),
        a=nn.Linear(5, 5),
        b=nn.Sequential(nn.Linear(5, 5), nn.Tanh()),
    ),
    "attention": attention,
}


@pytest.mark.parametrize("name", MODELS)
def test_repeated_calls_are_exact_at_any_batch_size(name, repeats):
    model = MODELS[name]().double()
    twin, optimizer = copy.deepcopy(model), private(model, 0.5)
    for rows in (6, 4, 1, 7, 1):
        x = torch.randn(rows, 4, 5).double()
        expected, _ = loop_sum(twin, wavy, (x,), 0.5)
        assert relative_error(step(model, optimizer, wavy, (x,)), expected) < 1e-11
    assert len(repeats) == 3
    kinds = {type(tensor) for tensor in (*model.parameters(), *model.buffers(), x)}
    assert kinds <= {nn.Parameter, torch.Tensor}


@pytest.mark.parametrize("layer", [True, False])
def test_dropout_keeps_its_secret_masks(layer, repeats, monkeypatch):
    def run(m, x):
        return m.drop(m.a(x)) if layer else F.dropout(m.a(x), 0.5)

    model = Net(run, a=nn.Linear(5, 5), drop=nn.Dropout())
    optimizer = private(model)
    step(model, optimizer, wavy, (torch.randn(6, 5),))
    monkeypatch.setattr(torch._VF, "dropout", None, raising=False)  # torch's own
    assert 0.3 < (model(torch.randn(200, 5)) == 0).float().mean() < 0.7
    assert len(repeats) == layer
    assert "forward" not in vars(model.drop)


def store(m, x, h):
    m.first.data.copy_(x[0])
    return h


def scaled_without_a_new_node(on, h):
    return h / (h.detach().abs().max() if on else 2.0)


CHANGES = {
    "the inputs are centred": lambda m, x, on: m.n(x - x.mean(0) if on else x),
    "the outputs are centred": lambda m, x, on: (h := m.n(x)) - h.mean(0) if on else m.n(x),
    "a record is stored": lambda m, x, on: store(m, x, m.n(x)) if on else m.n(x),
}


def run_until_refused(model, switch_on, repeats):
    model.register_buffer("first", torch.zeros(6))
    made = make_private(model, table(), lr=0.1)
    for _ in range(4):
        epoch(*made)
    assert len(repeats) == 3
    before = copy.deepcopy([*model.parameters()])
    switch_on()
    with pytest.raises(pk.PrivacyError, match=r"mixes|another's gradient|without noise"):
        epoch(*made)
    assert all(map(torch.equal, before, model.parameters()))


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_found_though_nothing_tells_of_it(change, repeats, monkeypatch):
    monkeypatch.setattr(PythonState, "holds", lambda _: True)
    model = Net(lambda m, x: CHANGES[change](m, x, m.on), n=mlp(), on=False)
    run_until_refused(model, lambda: setattr(model, "on", True), repeats)


def late():
    return LATE


@pytest.mark.parametrize("place", ["attribute", "settings", "closure", "dict", "global", "buffer"])
def test_a_change_that_makes_no_node_is_found_by_its_switch(place, repeats, monkeypatch):
    closed = False

    def close():
        nonlocal closed
        closed = True

    def run(m, x):
        on = m.on or m.args.on or closed or SWITCHES["global"] or late() or bool(m.flag)
        return scaled_without_a_new_node(on, m.n(x))

    model = Net(run, n=mlp(), on=False, args=argparse.Namespace(on=False))
    model.register_buffer("flag", torch.tensor(False))
    switches = {
        "attribute": lambda: setattr(model, "on", True),
        "settings": lambda: setattr(model.args, "on", True),
        "closure": close,
        "dict": lambda: monkeypatch.setitem(SWITCHES, "global", True),
        "global": lambda: monkeypatch.setitem(globals(), "LATE", True),
        "buffer": lambda: model.flag.fill_(True),
    }
    run_until_refused(model, switches[place], repeats)


def test_a_sound_change_that_nothing_tells_of_stays_exact(repeats, monkeypatch):
    monkeypatch.setattr(PythonState, "holds", lambda _: True)
    model = Net(lambda m, x: m.a(x).tanh() if m.on else m.a(x), a=nn.Linear(5, 3), on=False)
    optimizer, x = private(model.double(), 0.5), torch.randn(6, 5).double()
    for model.on in (False, False, True, True, False):
        found = step(model, optimizer, wavy, (x,))
        assert relative_error(found, loop_sum(copy.deepcopy(model), wavy, (x,), 0.5)[0]) < 1e-11
    assert len(repeats) == 2


def counting(m, x):
    m.calls += 1
    return m.n(x)


def hooked():
    model = mlp()
    model[0].register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    "model",
    [
        lambda: Net(counting, n=mlp(), calls=0),
        lambda: Net(lambda m, x: h * 2 if (h := m.n(x)).max() > 1e9 else h, n=mlp()),
        hooked,
    ],
)
def test_a_model_that_could_change_unseen_stays_watched(model, repeats):
    Case(classify, model).assert_exact(steps=7)
    assert not repeats


def test_a_librarys_layers_skip_their_forward_and_a_users_own_do_not(repeats, monkeypatch):
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D

    class Own(nn.Linear):
        def forward(self, x):
            print("own")
            return super().forward(x)

    layers = nn.Linear(5, 5), nn.LayerNorm(5), conv1d(6, 5), nn.ReLU(inplace=True), Own(6, 3)
    twin = copy.deepcopy(model := nn.Sequential(*layers).double())
    optimizer = private(model, 0.5)
    for rows in (6, 4, 7):
        x = torch.randn(rows, 4, 5).double()
        expected, _ = loop_sum(twin, wavy, (x,), 0.5)
        assert relative_error(step(model, optimizer, wavy, (x,)), expected) < 1e-11
    taken, take = [], SparseRecorder.take
    monkeypatch.setattr(SparseRecorder, "take", lambda *a: taken.append(a[1]) or take(*a))
    model(x)
    assert taken == [F.linear, F.linear]  # on the model's input, and in the user's class


@pytest.mark.parametrize("change", ["eps", "weight", "data", "frozen"])
def test_a_skipped_forward_follows_its_layer(change, repeats):
    model = nn.Sequential(nn.Linear(5, 5), nn.LayerNorm(5), nn.Linear(5, 3)).double()
    optimizer, x = private(model, 0.5), torch.randn(6, 5).double()
    for turn in range(6):
        if turn == 3 and change == "eps":
            model[1].eps = 0.5
        elif turn == 3 and change == "weight":
            model[1].weight = model[1].bias
        elif turn == 3 and change == "data":
            model[2].weight.data = torch.randn(3, 5).double()
        elif turn == 3:
            model[2].bias.requires_grad_(False)
        optimizer.param_groups[0]["params"] = [*model.parameters()]
        found = step(model, optimizer, wavy, (x,))
        assert relative_error(found, loop_sum(copy.deepcopy(model), wavy, (x,), 0.5)[0]) < 1e-11
    assert len(repeats) >= 4


@pytest.mark.parametrize("kept", ["number", "buffer", "list", "beside a counter"])
def test_a_term_whose_weight_leaves_zero_is_checked_at_once(kept, repeats):
    def run(m, x):
        m.calls += kept == "beside a counter"
        h = m.n(x)
        return h + {"buffer": m.tensor, "list": m.weights[0]}.get(kept, m.weight) * h.mean(0)

    model = Net(run, n=mlp(), weight=0.0, weights=[0.0], calls=0)
    model.register_buffer("tensor", torch.zeros(()))
    made = make_private(model, table(), lr=0.1)
    for _ in range(10):
        epoch(*made)
    model.weight, model.weights[0] = 1.0, 1.0
    model.tensor.fill_(1.0)
    with pytest.raises(pk.PrivacyError, match=r"mixes|another's gradient"):
        epoch(*made)


@pytest.mark.parametrize("change", ["class", "forward", "function"])
def test_a_layer_that_is_patched_later_runs_the_patch(change, repeats, monkeypatch):
    class Squashed(nn.Linear):
        def forward(self, x):
            return linear(x, self.weight, self.bias).tanh()

    model, linear = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 3)).double(), F.linear
    optimizer, x = private(model, 0.5), torch.randn(6, 5).double()
    for turn in range(5):
        if turn == 3 and change == "class":
            model[1].__class__ = Squashed
        elif turn == 3 and change == "forward":
            monkeypatch.setattr(nn.Linear, "forward", Squashed.forward)
        elif turn == 3:
            monkeypatch.setattr(F, "linear", lambda *given: linear(*given).tanh())
        found = step(model, optimizer, wavy, (x,))
        assert relative_error(found, loop_sum(copy.deepcopy(model), wavy, (x,), 0.5)[0]) < 1e-11
