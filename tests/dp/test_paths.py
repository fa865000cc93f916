"""Recurrent layers, products and routed tokens: exact, and never one example at a time."""

import pytest
import torch
import torch.nn.functional as F
from loops import Case
from oracle import Net, assert_exact, no_loops, private, step, wavy  # noqa: F401
from torch import nn, randn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import privkernels as pk
from privkernels.dp.checks.replay.sketches import Sketcher
from privkernels.dp.gradients import recurrent

pytestmark = pytest.mark.usefixtures("no_loops")

B, T, D, E = 4, 4, 12, 4


def paths(model, x):
    report = pk.verify(model, lambda model, batch: wavy(model, *batch), (x,))
    assert report.ok
    return {name: row.path for name, row in report.parameters.items()}


def everything(result):
    """A recurrent layer's output [B, ...] and final states [layers, B, ...], side by side."""
    output, state = result
    states = state if isinstance(state, tuple) else [state]
    return torch.cat([output.flatten(1), *(s.transpose(0, 1).flatten(1) for s in states)], 1)


def layer(kind, **options):
    def run(m, x):
        if m.r.batch_first:
            return everything(m.r(m.a(x)))
        output, state = m.r(m.a(x).transpose(0, 1))
        return everything((output.transpose(0, 1), state))

    return lambda: Net(run, a=nn.Linear(D, D), r=kind(D, 10, **options))


def learnt_state(m, x):
    first = [part.expand(-1, len(x), -1).contiguous() for part in (m.h, m.c)]
    return everything(m.r(x, first))


def packed(m, x):
    lengths = 1 + (x[:, 1:, 0] > 0).sum(1).cpu()
    first = m.h.expand(-1, len(x), -1) if hasattr(m, "h") else None
    output, state = m.r(rnn.pack_padded_sequence(m.a(x), lengths, True, False), first)
    output = rnn.pad_packed_sequence(output, True, total_length=x.shape[1])[0]
    return m.b(everything((output, state))[:, -30:]) + output.sum((1, 2))[:, None]


def with_packing(r, **parts):
    return Net(packed, a=nn.Linear(D, D), b=nn.Linear(30, 3), r=r, **parts)


def decoder(m, x):
    state, last = None, 0
    for token in x.unbind(1):
        state = m.cell(token + last, state)
        last = state[0] if isinstance(state, tuple) else state
    return last


BOTH = {"num_layers": 2, "bidirectional": True}
RECURRENT = {
    "LSTM": layer(nn.LSTM, **BOTH),
    "LSTM projected": layer(nn.LSTM, proj_size=7, batch_first=True),
    "LSTM projected, no bias": layer(nn.LSTM, proj_size=7, bias=False),
    "GRU": layer(nn.GRU, batch_first=True, bidirectional=True),
    "RNN": layer(nn.RNN, bias=False, num_layers=2),
    "RNN relu": layer(nn.RNN, nonlinearity="relu"),
    "learnt state": lambda: Net(
        learnt_state, r=nn.LSTM(D, 9, batch_first=True), h=randn(1, 1, 9), c=randn(1, 1, 9)
    ),
    "sentences folded into the batch": lambda: Net(
        lambda m, x: m.r(x.reshape(-1, 2, D))[0].reshape(len(x), -1),
        r=nn.GRU(D, 9, batch_first=True),
    ),
    "packed GRU": lambda: with_packing(nn.GRU(D, 9), h=randn(1, 1, 9)),
    "packed LSTM": lambda: with_packing(nn.LSTM(D, 9, proj_size=5, bidirectional=True)),
}
CELLS = {
    kind.__name__: lambda kind=kind: Net(decoder, cell=kind(D, D))
    for kind in (nn.LSTMCell, nn.GRUCell, nn.RNNCell)
}


def product(function, *shape, **parts):
    def run(m, x):
        return function(m.a(x), m.w, *(getattr(m, name) for name in parts))

    return lambda: Net(run, a=nn.Linear(D, D), w=randn(shape) / 4, **parts)


def heads(x):
    return x.unflatten(2, (2, -1))


GHOST = {
    "einsum": product(lambda x, w: torch.einsum("btd,kd->btk", x, w), 16, D),
    "einsum to heads": product(lambda x, w: torch.einsum("...d,hdk", x, w), 3, D, 5),
    "einsum by head": product(
        lambda x, w: torch.einsum("khd, bthd -> kbht", [w, heads(x[:, :2])]).movedim(1, 0), 9, 2, 6
    ),
    "einsum of a view": product(
        lambda x, w: torch.einsum("bthd,hdk->bk", heads(x), w.T.view(2, 6, -1)), 9, D
    ),
    "einsum that sums the data": product(lambda x, w: torch.einsum("btd,dk->bk", x, w), D, 9),
    "einsum twice": product(
        lambda x, w: torch.einsum("bhk,hkd->bd", torch.einsum("bd,hkd->bhk", x[:, 0], w).sin(), w),
        *(3, 5, D),
    ),
    "matmul by head": product(lambda x, w: heads(x[:, :2]).transpose(1, 2) @ w, 2, 6, 9),
    "matmul to heads": product(lambda x, w: x[:, None] @ w.mT, 3, 5, D),
    "weight on the left": product(lambda x, w: w @ x.mT, 16, D),
    "bmm": product(lambda x, w: torch.bmm(x.transpose(0, 1), w).transpose(0, 1), T, D, 5),
    "baddbmm": product(
        lambda x, w, b: torch.baddbmm(b, x.transpose(0, 1), w).transpose(0, 1),
        *(T, D, 5),
        b=randn(T, 1, 5),
    ),
    "tensordot": product(lambda x, w: torch.tensordot(x, w, ([2, 1], [0, 2])), D, 5, T),
}


def masked_token(x, w):
    x[x[..., 0] > 0] = w
    return x


def biased_attention(x, w):
    x = heads(x).transpose(1, 2)
    return F.scaled_dot_product_attention(x, x.sin(), x.cos(), attn_mask=w)


STORED = {
    "three operands": product(
        lambda x, w: torch.einsum("bti,ijk,btj->btk", x, w, x.cos()), D, D, 2
    ),
    "diagonal": product(lambda x, w: torch.einsum("btd,dd->bt", x, w), D, D),
    "summed weight": product(lambda x, w: torch.einsum("btd,dk->btd", x, w), D, 3),
    "elementwise": product(lambda x, w: torch.einsum("btd,d->btd", x, w), D),
    "vector": product(lambda x, w: x @ w, D),
    "bilinear": product(lambda x, w, b: F.bilinear(x, x.cos(), w, b), 3, D, D, b=randn(3)),
    "where": product(lambda x, w: torch.where(x[..., :1] > 0, w, x), 1, D),
    "masked token": product(masked_token, D),
    "attention bias": product(biased_attention, 1, 2, T, T),
    "stacked table": product(lambda x, w: w[x.argmax(2) - 3] @ x[..., None], D, 3, D),
    "table for each head": product(
        lambda x, w: (heads(x).transpose(1, 2).flatten(0, 1) @ w.repeat(len(x), 1, 1)).view(
            len(x), -1
        ),
        *(2, 6, 3),
    ),
    "two slices of a table": product(
        lambda x, w: x + torch.cat([w[:, :1], w[:, 1:].sin()], 1), 1, T, D
    ),
}


def by_index(m, tokens, weights, chosen, expert=lambda m, e, x: m.experts[e](x)):
    out = torch.zeros_like(tokens)
    for e in chosen.unique().tolist():
        rows, ranks = torch.where(chosen == e)
        part = expert(m, e, tokens[rows]) * weights[rows, ranks, None]
        out.index_add_(0, rows, part.to(out.dtype))
    return out


def by_mask(m, x, weights, chosen):
    out = torch.zeros_like(x)
    for e, expert in enumerate(m.experts):
        mask = (chosen == e).any(-1)
        out[mask] += expert(x[mask]) * (weights * (chosen == e)).sum(-1)[mask].unsqueeze(-1)
    return out


def by_sorting(m, tokens, weights, chosen):
    order = chosen.flatten().argsort()
    shares = tokens.index_select(0, order // 2).split(
        chosen.flatten().bincount(minlength=E).tolist()
    )
    out = torch.cat([expert(share) for expert, share in zip(m.experts, shares, strict=True)])
    return (m.norm(out)[order.argsort()].view(len(tokens), 2, -1) * weights[..., None]).sum(1)


def stacked(m, *routing):
    return by_index(m, *routing, lambda m, e, x: F.linear((x @ m.w[e] + m.b[e]).relu(), m.w[e]))


def densely(m, tokens, weights, chosen):
    gates = weights.new_zeros(len(tokens), E).scatter(1, chosen, weights)
    return (
        torch.einsum("nek,edk->ned", torch.einsum("nd,edk->nek", tokens, m.w).tanh(), m.w)
        .mul(gates[..., None])
        .sum(1)
    )


def mixture(dispatch, form="flat", dropout=0.0):
    def block(m, x):
        x = x.transpose(0, 1) if form == "time first" else x
        tokens = x if form == "whole" else x.flatten(0, 1)
        weights, chosen = m.router(tokens).softmax(-1).topk(2)
        x = x + dispatch(m, tokens, weights, chosen).view_as(x)
        return x.transpose(0, 1) if form == "time first" else x

    def make():
        def expert():
            parts = nn.Linear(D, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout(dropout)
            return nn.Sequential(*parts, nn.Linear(16, D))

        model = Net(
            lambda m, x: m.head(block(m, m.a(x))),
            a=nn.Linear(D, D),
            router=nn.Linear(D, E),
            experts=nn.ModuleList(expert() for _ in range(E)),
            w=randn(E, D, 16) / 4,
            b=randn(E, 16),
            norm=nn.RMSNorm(D, 1e-3),
            head=nn.Linear(D, 3),
        )
        model.router.bias.data[1] = -30  # an expert that gets no token
        return model

    return make


def by_example(m, x):
    out, chosen = x.new_zeros(*x.shape[:2], 3), x[:, 0, 0] > 0
    out[chosen], out[~chosen] = m.a(x[chosen]).to(x.dtype), m.b(x[~chosen]) * m.s
    return out


ROUTED = {
    "index_add": mixture(by_index),
    "time first": mixture(by_index, "time first"),
    "mask": mixture(by_mask, "whole"),
    "sorted": mixture(by_sorting),
    "stacked experts": mixture(stacked),
    "dense gating": mixture(densely),
    "whole examples": lambda: Net(by_example, a=nn.Linear(D, 3), b=nn.Linear(D, 3), s=randn(T, 1)),
}
MODELS = RECURRENT | CELLS | GHOST | STORED | ROUTED
SOME = [
    "LSTM projected",
    "packed GRU",
    "LSTMCell",
    "einsum by head",
    "three operands",
    "stacked experts",
]


def build(name, dtype=torch.float64):
    return MODELS[name]().to(dtype), (randn(B, T, D, dtype=dtype),)


@pytest.mark.parametrize("name", RECURRENT | CELLS | STORED | ROUTED)
def test_exact(name):
    model, batch = build(name)
    assert_exact(model, wavy, batch)


@pytest.mark.parametrize("name", ["LSTM", "LSTM projected, no bias", "GRU", "packed LSTM"])
def test_the_fused_scan_of_a_gpu(name, monkeypatch):
    monkeypatch.setattr(recurrent, "fuses", lambda gates: True)
    model, batch = build(name)
    assert_exact(model, wavy, batch)


@pytest.mark.parametrize("name", [*GHOST, "RNN relu", "GRUCell", "stacked experts"])
def test_weights_are_exact_as_ghosts(name):
    model, (x,) = build(name)
    found = paths(model, x[:, :2] if name == "stacked experts" else x)
    assert {found[k] for k in found if k == "w" or "weight_" in k} == {"ghost"}


@pytest.mark.parametrize("name", SOME)
def test_units_and_the_checks_projections(name, monkeypatch):
    add, errors = Sketcher.add, []

    def checked(self, sketches, gradients):
        for parameter, rows, term in gradients.entries:
            with torch._C.DisableTorchFunction():
                left, right = self._for(parameter)
            left = left if rows is None else left[rows.start : rows.stop]
            grads = term.dense().reshape(len(gradients.units), len(left), -1)
            expected = torch.einsum("bpd,pk,dk->bk", grads, left, right)
            errors.append((term.sketch(left, right) - expected).abs().max())
        add(self, sketches, gradients)

    monkeypatch.setattr(Sketcher, "add", checked)
    model, batch = build(name)
    assert_exact(model, wavy, batch, augmentation_multiplicity=2)
    assert max(errors) < 1e-11


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["packed GRU", "einsum by head", "stacked experts"])
def test_checkpointed(name, reentrant):
    inner, batch = build(name)

    def run(m, x):
        return checkpoint(m.inner, m.a(x), use_reentrant=reentrant)

    assert_exact(Net(run, a=nn.Linear(D, D).double(), inner=inner), wavy, batch)


@pytest.mark.parametrize("name", [*SOME[:-1], "whole examples"])
def test_bfloat16_autocast(name):
    def loss(model, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.float32):
            return model(x).to(x.dtype).square().mean()

    model, batch = build(name, torch.float32)
    assert_exact(model, loss, batch, tolerance=2 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("name", SOME)
def test_gradient_penalty(name):
    def loss(model, x):
        x = x.clone().requires_grad_()
        out = model(x).flatten(1).sin().sum(1)
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        return (out + slope.flatten(1).square().sum(1)).mean()

    model, batch = build(name)
    assert_exact(model, loss, batch)


@pytest.mark.parametrize("name", ["packed GRU", "einsum by head", "whole examples"])
def test_a_non_finite_example_contributes_zero(name):
    model, (x,) = build(name)
    x[1, 0, 1] = torch.nan
    assert_exact(model, wavy, (x,))


def test_dropout_between_recurrent_layers():
    model, batch = layer(nn.GRU, num_layers=2, dropout=1.0)().double(), (randn(B, T, D).double(),)
    assert_exact(model, wavy, batch)  # at this rate the masks are known
    assert not model.r.weight_ih_l1.grad.any()


def records():
    return [(randn(T, D), torch.tensor(0)) for _ in range(10)]


def test_experts_with_dropout_pass_the_check():
    case = Case(lambda model, x, _: wavy(model, x), mixture(by_index, dropout=0.3), records)
    assert not case.run().accountant.caveats


def with_capacity(limit):
    def dispatch(m, tokens, weights, chosen):
        places = F.one_hot(chosen, E).sum(1).cumsum(0).gather(1, chosen)
        return by_index(m, tokens, weights * (places <= limit(len(tokens))), chosen)

    return dispatch


def experts_choose(m, tokens, weights, chosen):
    out = torch.zeros_like(tokens)
    for e, expert in enumerate(m.experts):
        rows = tokens[:, e].topk(len(tokens) // 2).indices
        out = out.index_add(0, rows, expert(tokens[rows]))
    return out


UNSOUND = {
    "capacity in proportion": with_capacity(lambda tokens: tokens // 2),
    "capacity that only a whole batch fills": with_capacity(lambda tokens: 10 * T),
    "capacity that only other data would fill": with_capacity(lambda tokens: 32 * T),
    "experts choose their tokens": experts_choose,
    "an expert centres its tokens": lambda m, *routing: by_index(
        m, *routing, lambda m, e, x: m.experts[e](x - x.mean(0))
    ),
}


@pytest.mark.parametrize("name", UNSOUND)
def test_routing_that_couples_examples_is_refused(name):
    model = mixture(UNSOUND[name])()
    with pytest.raises(pk.PrivacyError):
        step(model, private(model), wavy, (randn(32, T, D),))


def test_experts_under_bfloat16_autocast():
    def loss(model, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.float32):
            return model(x).to(x.dtype).square().mean()

    def by_input(m, x):  # rounding must not tip a token to another expert than the oracle's
        weights, chosen = x.flatten(0, 1)[:, :E].softmax(-1).topk(2)
        return stacked(m, m.a(x).flatten(0, 1), weights, chosen).view(len(x), -1)

    model = Net(by_input, a=nn.Linear(D, D), w=randn(E, D, 16) / 4, b=randn(E, 16) + 4)
    assert_exact(model, loss, (randn(B, T, D),), tolerance=2 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("units", [8, 4])
def test_a_kept_balancing_loss_is_refused_only_in_the_loss(units):
    def dispatch(m, tokens, weights, chosen):
        load = F.one_hot(chosen, E).sum(1).float().mean(0)
        m.balance = load @ m.router(tokens).softmax(-1).mean(0)
        return by_index(m, tokens, weights, chosen)

    model, batch = mixture(dispatch, dropout=0.3)(), (randn(units, T, D),)
    optimizer = private(model)
    assert step(model, optimizer, wavy, batch).any()
    with pytest.raises(pk.PrivacyError):
        step(model, optimizer, lambda model, x: wavy(model, x) + model.balance, batch)


def test_tokens_that_change_places_unseen_are_not_followed():
    def reversed_rows(m, e, x):
        return m.experts[e](
            x.gather(0, torch.arange(len(x)).flip(0)[:, None].repeat(1, D)) + 0 * x
        ).flip(0)

    model = mixture(lambda m, *routing: by_index(m, *routing, reversed_rows))().double()
    with pytest.warns(UserWarning, match="one example at a time.*cannot be followed"):
        assert_exact(model, wavy, (randn(B, T, D).double(),))
