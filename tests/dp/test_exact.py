"""Small models that have broken DP libraries. B = T = d = 4, so sizes give no axis away."""

import copy

import pytest
import torch
import torch.nn.functional as F
from oracle import Net, Scale, assert_exact, flat, loop_sum, private, relative_error, step, wavy
from torch import nn, randn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import privkernels as pk
from privkernels.dp.checks.replay.sketches import Sketcher

N = 4
IDS, SEQUENCE, WIDE, IMAGE = "ids", (N, N, N), (N, N, 16), (N, 4, 7, 6)


def linear(d=N, p=N, **options):
    return nn.Linear(d, p, **options)


def tied():
    model = nn.Sequential(nn.Embedding(30, 16), nn.Tanh(), linear(16, 30))
    model[2].weight = model[0].weight
    return model


def attention(batch_first, cross=False, **options):
    def run(m, x):
        x = x if batch_first else x.transpose(0, 1)
        memory = x.sin() if cross else x
        out = m.a(x, memory, memory, need_weights=cross)[0]
        return out if batch_first else out.transpose(0, 1)

    return Net(run, a=nn.MultiheadAttention(16, 2, batch_first=batch_first, **options))


def residual_in_place(m, x):
    out = m.a(x)
    out += x
    return m.b(out.mul_(2))


def assigned(m, x):
    out = m.a(x).clone()
    out[:, 0] = m.token
    out += m.token
    return out


def checkpointed(reentrant):
    def block(m, x):
        return (m.norm(m.b(x)) @ m.w.exp().T).tanh() * m.w[0]

    def run(m, x):
        x = checkpoint(block, m, m.a(x), use_reentrant=reentrant)
        return checkpoint(block, m, x, use_reentrant=reentrant)

    return Net(run, a=linear(), b=linear(), norm=nn.LayerNorm(N), w=randn(N, N))


def frozen_weight():
    model = nn.Sequential(linear(), nn.LayerNorm(N), linear())
    for layer in model:
        layer.weight.requires_grad_(False)
    return model


def zero_start():
    model = Net(
        lambda m, x: x + m.b(m.a(x.transpose(0, 1).flatten(0, 1))).view(N, -1, N).transpose(0, 1),
        a=linear(bias=False),
        b=linear(bias=False),
    )
    nn.init.zeros_(model.b.weight)
    return model


def recurrent(kind, **options):
    return Net(lambda m, x: m.r(m.a(x))[0], a=linear(), r=kind(N, 5, batch_first=True, **options))


def cell_loop(m, x):
    state = None
    for token in x.unbind(1):
        state = m.cell(token, state)
    return state


def conv(*args, **options):
    return lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.Tanh(), nn.Conv2d(4, *args, **options))


def eval_batch_norm():
    norm = nn.BatchNorm2d(4)
    norm(randn(IMAGE) * 2 + 1)
    return nn.Sequential(nn.Conv2d(4, 4, 1), norm.eval())


def positions(shape):
    def run(m, x):
        return m.a(x + m.pos(torch.arange(N, device=x.device).expand(shape(x))))

    return lambda: Net(run, pos=nn.Embedding(9, N), a=linear())


def class_token(grow):
    def run(m, x):
        return m.a((torch.cat([grow(m.token, len(x)), x], 1) + m.pos[:, : N + 1]).tanh())

    return lambda: Net(run, token=randn(1, 1, N), pos=randn(1, 9, N), a=linear())


CASES = {
    "tied embedding": (tied, IDS),
    "tied through F.linear": (
        lambda: Net(
            lambda m, x: F.linear(m.e(x).tanh(), m.e.weight), e=nn.Embedding(30, 16, padding_idx=1)
        ),
        IDS,
    ),
    "tied through a transpose": (
        lambda: Net(
            lambda m, x: (m.e(x) + m.e(x // 2)).tanh() @ m.e.weight.T, e=nn.Embedding(30, 16)
        ),
        IDS,
    ),
    "layer called twice": (
        lambda: Net(lambda m, x: m.a(m.a(x[:, :2]).tanh()), a=linear(16, 16)),
        WIDE,
    ),
    "overlapping slices": (
        lambda: Net(lambda m, x: F.linear(x, m.w[:14]) * F.linear(x, m.w[6:]), w=randn(20, 16) / 4),
        WIDE,
    ),
    "positions [T]": (positions(lambda x: (N,)), SEQUENCE),
    "positions [1,T]": (positions(lambda x: (1, N)), SEQUENCE),
    "positions [B,T]": (positions(lambda x: (len(x), N)), SEQUENCE),
    "class token expanded": (class_token(lambda token, n: token.expand(n, -1, -1)), SEQUENCE),
    "class token repeated": (class_token(lambda token, n: token.repeat(n, 1, 1)), SEQUENCE),
    "attention, batch first": (lambda: attention(True), WIDE),
    "attention, batch second": (lambda: attention(False), WIDE),
    "cross attention": (lambda: attention(False, cross=True), WIDE),
    "attention with bias tokens": (lambda: attention(True, add_bias_kv=True), WIDE),
    "tokens flattened": (
        lambda: Net(lambda m, x: m.a(x.flatten(0, 1)).view(len(x), -1), a=linear(16, 16)),
        WIDE,
    ),
    "batch in the middle of a merged axis": (
        lambda: Net(
            lambda m, x: (
                (m.a(x.transpose(0, 1).reshape(-1, 2)) * m.s).view(N, -1, N).transpose(0, 1)
            ),
            a=linear(2, 2),
            s=randn(2),
        ),
        SEQUENCE,
    ),
    "flattened behind a zero layer": (zero_start, SEQUENCE),
    "linear on 4-D input": (lambda: linear(6, 3), IMAGE),
    "sequence bias": (lambda: linear(16, 16), WIDE),
    "padding_idx and repeats": (lambda: nn.Embedding(30, 3, padding_idx=2, sparse=True), IDS),
    "frequency scaling": (lambda: nn.Embedding(30, 3, scale_grad_by_freq=True), IDS),
    "bag mean": (lambda: nn.EmbeddingBag(30, 3, padding_idx=2), IDS),
    "bag max": (lambda: nn.EmbeddingBag(30, 3, mode="max"), IDS),
    "bag weighted": (
        lambda: Net(
            lambda m, x: m.e(x, per_sample_weights=m.w(x)[..., 0]),
            e=nn.EmbeddingBag(30, 3, mode="sum"),
            w=nn.Embedding(30, 1),
        ),
        IDS,
    ),
    "indexed table": (lambda: Net(lambda m, x: m.w[x], w=randn(30, 3)), IDS),
    "same with an even kernel": (conv(3, (2, 4), padding="same"), IMAGE),
    "kernel (3,1)": (conv(3, (3, 1), padding=(1, 0)), IMAGE),
    "dilation and stride": (conv(3, 2, dilation=2, stride=(2, 1), padding="valid"), IMAGE),
    "groups": (conv(8, 3, groups=2), IMAGE),
    "wide convolution": (conv(64, 3, padding=1, stride=2), IMAGE),
    "reflect": (conv(3, 3, padding=1, padding_mode="reflect"), IMAGE),
    "circular": (conv(3, 3, padding=2, padding_mode="circular"), IMAGE),
    "conv1d": (lambda: nn.Conv1d(N, 3, 3, stride=2), WIDE),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2), (N, 2, 3, 4, 3)),
    "transposed convolution": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), IMAGE),
    "frames folded into the batch": (
        lambda: Net(
            lambda m, x: m.c(x.flatten(0, 1)).view(len(x), -1),
            c=nn.Sequential(nn.Conv1d(7, 4, 2), nn.GroupNorm(2, 4)),
        ),
        IMAGE,
    ),
    "normalisations": (
        lambda: nn.Sequential(
            nn.GroupNorm(2, 4),
            nn.Tanh(),
            nn.InstanceNorm2d(4, affine=True),
            nn.LayerNorm((7, 6)),
            nn.Tanh(),
            nn.RMSNorm(6, 1e-3),
        ),
        IMAGE,
    ),
    "batch norm in eval mode": (eval_batch_norm, IMAGE),
    "in-place ReLU": (
        lambda: nn.Sequential(linear(), nn.ReLU(True), nn.LayerNorm(N), nn.ReLU(True), linear()),
        SEQUENCE,
    ),
    "in-place residual": (lambda: Net(residual_in_place, a=linear(), b=linear()), SEQUENCE),
    "assigned in place": (lambda: Net(assigned, a=linear(), token=randn(N)), SEQUENCE),
    "frozen weights": (frozen_weight, SEQUENCE),
    "unused parameter": (lambda: Net(lambda m, x: m.a(x), a=linear(), b=linear()), SEQUENCE),
    "scalars and layer scale": (
        lambda: Net(
            lambda m, x: (1 - m.s.sigmoid()) * x / m.t.exp() - m.v,
            s=randn(()),
            t=randn(1),
            v=randn(N, 1),
        ),
        SEQUENCE,
    ),
    "weight norm": (lambda: parametrizations.weight_norm(linear()), SEQUENCE),
    "low-rank update": (
        lambda: Net(
            lambda m, x: F.linear(x, m.w + m.u @ m.v), w=randn(3, N), u=randn(3, 2), v=randn(2, N)
        ),
        SEQUENCE,
    ),
    "dtype and shape taken from a weight": (
        lambda: Net(
            lambda m, x: (
                m.a(x.type_as(m.a.weight)) + m.a.weight.new_ones(len(x), 1, 1) * m.a.bias.type_as(x)
            ),
            a=linear(),
        ),
        SEQUENCE,
    ),
    "PReLU": (lambda: nn.Sequential(linear(), nn.PReLU(N)), SEQUENCE),
    "bilinear": (lambda: Net(lambda m, x: m.b(x, x.cos()), b=nn.Bilinear(N, N, 3)), SEQUENCE),
    "einsum": (
        lambda: Net(
            lambda m, x: torch.einsum("btd,dtk->kbt", x, m.w).transpose(0, 1), w=randn(N, N, N)
        ),
        SEQUENCE,
    ),
    "weight on the left": (lambda: Net(lambda m, x: (m.w @ x[:, 0].T).T, w=randn(N, N)), SEQUENCE),
    "LSTM": (lambda: recurrent(nn.LSTM, num_layers=2, bidirectional=True), SEQUENCE),
    "GRU": (lambda: recurrent(nn.GRU, num_layers=2), SEQUENCE),
    "GRU cell in a loop": (lambda: Net(cell_loop, cell=nn.GRUCell(N, 3)), SEQUENCE),
    "checkpoint": (lambda: checkpointed(False), SEQUENCE),
    "reentrant checkpoint": (lambda: checkpointed(True), SEQUENCE),
}


def build(name, dtype):
    make, shape = CASES[name]
    x = torch.randint(5, (N, N)) if shape == IDS else randn(shape).to(dtype)
    return make().to(dtype), (x,)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", CASES)
def test_matches_the_loop(name, dtype):
    model, batch = build(name, dtype)
    assert_exact(model, wavy, batch)


SOME = ["tied embedding", "wide convolution", "normalisations", "cross attention", "LSTM"]


@pytest.mark.parametrize("name", SOME)
def test_augmentation_multiplicity(name):
    model, batch = build(name, torch.float64)
    assert_exact(model, wavy, batch, augmentation_multiplicity=2)


@pytest.mark.parametrize("name", SOME)
def test_reference_back_end(name, monkeypatch):
    monkeypatch.setenv("PRIVKERNELS_BACKEND", "reference")
    model, batch = build(name, torch.float32)
    assert_exact(model, wavy, batch)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", SOME)
def test_a_non_finite_example_contributes_zero(name, bad):
    model, (x,) = build(name, torch.float64)
    scales = torch.tensor([1, bad, 1, 1]).double()
    if x.is_floating_point():
        x[1].view(-1)[0] = bad

    def loss(model, x, scales):
        return (model(x).flatten(1).sin().sum(1) * scales).mean()

    assert_exact(model, loss, (x, scales))


def ragged_bags(m, x):
    ids = (x.abs() * 3).long().flatten(1)
    return m.e(ids.flatten(), torch.arange(len(x), device=x.device) * ids.shape[1])


LOOPED = {
    "custom Function": lambda: Net(lambda m, x: Scale.apply(m.a(x), m.w), a=linear(), w=randn(N)),
    "bags with offsets": lambda: Net(ragged_bags, e=nn.EmbeddingBag(30, 3)),
    "loop over the batch": lambda: Net(
        lambda m, x: torch.stack([m.a(row) for row in x]), a=linear()
    ),
    "reversed and back": lambda: Net(
        lambda m, x: m.a(x.flip(0)).flip(0) + m.b(x), a=linear(), b=linear()
    ),
}


@pytest.mark.parametrize("name", LOOPED)
def test_models_without_a_batch_axis_run_one_example_at_a_time(name):
    with pytest.warns(UserWarning, match="one example at a time"):
        assert_exact(LOOPED[name]().double(), wavy, (randn(7, N, N).double(),))


@pytest.mark.filterwarnings("ignore:.*one example at a time")
def test_a_penalty_inside_the_model_is_exact():
    model = Net(lambda m, x: m.a(x).sin().mean() + m.a.weight.square().sum(), a=linear()).double()
    assert_exact(model, lambda model, x: model(x), (randn(SEQUENCE).double(),))


@pytest.mark.filterwarnings("ignore:.*one example at a time")
def test_a_branch_that_the_probe_did_not_take():
    model = Net(lambda m, x: m.b(x) if m.other else m.a(x), a=linear(), b=linear(), other=False)
    optimizer, batch = private(model), (randn(SEQUENCE),)
    step(model, optimizer, wavy, batch)
    model.other = True
    assert (
        relative_error(step(model, optimizer, wavy, batch), loop_sum(model, wavy, batch, 1)[0])
        < 2e-5
    )


def test_lengths_and_frozen_parameters_change_between_steps():
    model = attention(False).double()
    optimizer = private(model, 0.1)
    for index, (size, length) in enumerate(
        [(1, 1), (4, 3), (4, 4), (2, 5), (3, 3), (4, 4), (4, 4)]
    ):
        model.a.in_proj_weight.requires_grad_(index != 5)
        batch = (randn(size, length, 16).double(),)
        expected, _ = loop_sum(model, wavy, batch, 0.1)
        assert relative_error(step(model, optimizer, wavy, batch), expected) < 1e-11
        assert (model.a.in_proj_weight.grad is None) == (index == 5)


def test_model_converted_after_wrapping():
    model, batch = nn.Sequential(linear(), nn.LayerNorm(N)), (randn(SEQUENCE),)
    optimizer = private(model, 0.1)
    step(model, optimizer, wavy, batch)
    batch = (batch[0].double(),)
    got = step(model.double(), optimizer, wavy, batch)
    assert relative_error(got, loop_sum(model, wavy, batch, 0.1)[0]) < 1e-11


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("batch_first", [True, False])
def test_transformer_with_masks_as_large_as_the_batch(batch_first):
    model = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=batch_first).double()
    causal = nn.Transformer.generate_square_subsequent_mask(N).double()

    def loss(model, source, target, padding):
        inputs = [x if batch_first else x.transpose(0, 1) for x in (source, target)]
        return model(*inputs, tgt_mask=causal, src_key_padding_mask=padding).sin().mean()

    padding = torch.arange(N) > torch.arange(N)[:, None]
    batch = randn(N, N, 8).double(), randn(N, N, 8).double(), padding
    assert_exact(model, loss, batch, batch_first=batch_first)


def test_equal_inputs_with_different_targets():
    model, _ = build("batch in the middle of a merged axis", torch.float64)
    batch = torch.ones(SEQUENCE).double(), randn(SEQUENCE).double()
    assert_exact(model, lambda model, x, y: F.mse_loss(model(x), y), batch)


def test_dropout_keeps_its_masks_and_leaves_the_generator_alone():
    model = nn.Sequential(linear(), nn.Dropout(), linear()).double()
    masks, twin, x = [], copy.deepcopy(model), randn(SEQUENCE).double()
    model[1].register_forward_hook(lambda _, given, out: masks.append((out / given[0]).detach()))
    before = torch.get_rng_state()
    got = step(model, private(model, 1e9), wavy, (x,))
    assert torch.equal(torch.get_rng_state(), before)
    (mask,) = masks
    assert mask.unique().tolist() == [0, 2]
    loss = N * wavy(lambda x: twin[2](twin[0](x) * mask), x)
    assert relative_error(got, flat(torch.autograd.grad(loss, list(twin.parameters())))) < 1e-11


def test_bfloat16_autocast():
    model = nn.Sequential(
        nn.Conv1d(N, N, 1), nn.LayerNorm(16), linear(16, 16), nn.GELU(), linear(16, 3)
    )

    def loss(model, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.float32):
            return model(x).float().square().mean()

    assert_exact(model, loss, (randn(WIDE),), tolerance=2 * torch.finfo(torch.bfloat16).eps)
    single = step(model, private(model, 1e-3), loss, (randn(1, N, 16),))
    assert 0.99999e-3 < single.norm() <= 1e-3


def test_a_registered_rule_replaces_the_loop():
    @torch.overrides.wrap_torch_function(lambda x, weight: (x, weight))
    def scale(x, weight):
        return Scale.apply(x, weight)

    def check():
        return pk.verify(model, lambda model, batch: wavy(model, *batch), (randn(SEQUENCE),))

    model = Net(lambda m, x: scale(m.a(x), m.w), a=linear(), w=randn(N))
    assert check().parameters["w"].path == "example by example"

    @pk.register_rule(scale)
    def scale_rule(grad, x, weight):
        return {weight: (grad * x).sum((1, 2))}

    assert check().ok
    assert check().parameters["w"].path == "scale_rule"
    pk.register_rule(scale)(lambda grad, x, weight: {weight: grad.sum((1, 2))})
    assert "DOES NOT MATCH" in str(check())
    pk.register_rule(scale)(lambda grad, x, weight: {weight: grad})
    with pytest.raises(pk.PrivacyError, match="shape"):
        check()


def test_verify_reports_paths_and_leaves_the_model_alone():
    model = nn.Sequential(*tied(), nn.Dropout(), nn.Flatten(), linear(120, 3), nn.PReLU())
    report = pk.verify(model, F.cross_entropy, (torch.randint(30, (N, N)), torch.arange(N) % 3))
    assert report.ok
    paths = [row.path for row in report.parameters.values()]
    assert paths == ["ghost + lookup", "stored", "ghost", "stored", "vectorised"]
    assert report.parameters["5.weight"].bytes == N * (4 * (120 + 3) + 8)  # factors, and norms
    assert model.training
    assert "forward" not in vars(model)


@pytest.mark.parametrize("name", [*SOME, "groups", "transposed convolution", "overlapping slices"])
def test_the_checks_projections_are_those_of_the_gradients(name, monkeypatch):
    add, errors = Sketcher.add, []

    def checked(self, sketches, gradients):
        entries = list(gradients.entries)
        add(self, sketches, gradients)
        for parameter, rows, term in entries:
            left, right = self._for(parameter)
            left = left if rows is None else left[rows.start : rows.stop]
            assert len(left.unique()) == left.numel()
            grads = term.dense().reshape(len(gradients.units), len(left), -1)
            expected = torch.einsum("bpd,pk,dk->bk", grads, left, right)
            errors.append((term.sketch(left, right) - expected).abs().max())

    monkeypatch.setattr(Sketcher, "add", checked)
    model, batch = build(name, torch.float64)
    step(model, private(model), wavy, batch)
    assert max(errors) < 1e-12
