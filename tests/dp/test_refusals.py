import pytest
import torch
import torch.nn.functional as F
from oracle import Net, assert_exact, private, step, wavy
from torch import nn, randn

import privkernels as pk


def between(function):
    return lambda: Net(lambda m, x: m.b(function(m.a(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 4))


def with_buffer(m, x):
    m.seen.add_(x.detach().mean(0))
    return m.a(x)


def recording():
    model = Net(with_buffer, a=nn.Linear(4, 4))
    model.register_buffer("seen", torch.zeros(4))
    return model


def initialising(m, x):
    m.a.bias.data.copy_(x.mean(0))
    return m.a(x)


MODELS = {
    "BatchNorm": (
        lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False)),
        "BatchNorm",
    ),
    "functional BatchNorm": (
        between(lambda h: F.batch_norm(h, None, None, training=True)),
        "BatchNorm",
    ),
    "centring": (between(lambda h: h - h.mean(0)), "mixes"),
    "faint centring": (between(lambda h: h - 1e-3 * h.mean(0).detach()), "mixes"),
    "centred inputs": (lambda: Net(lambda m, x: m.a(x - x.mean(0)), a=nn.Linear(4, 4)), "mixes"),
    "centred outputs": (lambda: Net(lambda m, x: m.a(x).softmax(0), a=nn.Linear(4, 4)), "mixes"),
    "maximum": (between(lambda h: h / h.abs().max()), "mixes"),
    "running sum": (between(lambda h: h.cumsum(0)), "mixes"),
    "attention over the batch": (between(lambda h: (h @ h.T).softmax(1) @ h), "mixes"),
    "batch size": (between(lambda h: F.dropout(h, 0.0) / len(h)), "mixes"),
    "similarities": (lambda: Net(lambda m, x: m.a(x) @ m.a(x).T, a=nn.Linear(4, 4)), "mixes"),
    "buffer": (recording, "buffer seen"),
    "data-dependent start": (lambda: Net(initialising, a=nn.Linear(4, 4)), "mixes|rewrote"),
    "fixed batch size": (between(lambda h: h.view(6, 4)), "cannot find the batch"),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_that_leak(name):
    make, cause = MODELS[name]
    model = make()
    with pytest.raises(pk.PrivacyError, match=cause):
        step(model, private(model), wavy, (randn(6, 4),))
    assert all(p.grad is None for p in model.parameters())
    assert not any(buffer.any() for name, buffer in model.named_buffers() if name == "seen")


@pytest.mark.parametrize("rows", [1, 2])
def test_mixing_is_found_from_a_tiny_batch_of_token_ids(rows):
    model = nn.Sequential(nn.Embedding(9, 4), between(lambda h: h - h.mean(0))())
    with pytest.raises(pk.PrivacyError, match="mixes"):
        step(model, private(model), wavy, (torch.zeros(rows, 5).long(),))


def test_batch_norm_switched_back_to_training():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    optimizer = private(model)
    step(model, optimizer, wavy, (randn(6, 4),))
    with pytest.raises(pk.PrivacyError, match="BatchNorm"):
        step(model.train(), optimizer, wavy, (randn(6, 4),))
    assert not model[1].running_mean.any()


def test_embedding_with_max_norm():
    model = Net(lambda m, x: F.embedding(x, m.w, max_norm=1), w=randn(5, 3))
    with pytest.raises(pk.PrivacyError, match="max_norm"):
        step(model, private(model), wavy, (torch.arange(4)[:, None],))


def token_losses(out, y):
    return F.cross_entropy(out.mT, y, reduction="none")


LOSSES = {
    "unmasked tokens": lambda out, y: F.cross_entropy(out.flatten(0, 1), y.flatten()),
    "unmasked tokens, nll": lambda out, y: nn.NLLLoss()(out.log_softmax(2).mT, y),
    "class weights": lambda out, y: F.cross_entropy(
        out[:, 0], y[:, 0], weight=torch.arange(1.0, 5)
    ),
    "divided by a count": lambda out, y: token_losses(out, y).sum() / (y >= 0).sum(),
    "divided by its value": lambda out, y: token_losses(out, y).sum() / (y >= 0).sum().item(),
    "terms divided": lambda out, y: (token_losses(out, y) / (y >= 0).sum()).sum(),
    "times a reciprocal": lambda out, y: token_losses(out, y).sum() * (1 / (y >= 0).sum()),
    "terms times a reciprocal": lambda out, y: (token_losses(out, y) * (1 / (y >= 0).sum())).sum(),
    "scaled in place": lambda out, y: token_losses(out, y).sum().mul_(1 / (y >= 0).sum()),
    "picked by a mask": lambda out, y: token_losses(out, y)[y >= 0].mean(),
    "root of a mean": lambda out, y: out.square().mean().sqrt(),
    "contrastive": lambda out, y: F.cross_entropy(out[:, 0] @ out[:, 1].T, torch.arange(len(y))),
}


def ragged_batch():
    y = torch.randint(4, (6, 3))
    y[::2, 2] = y[0, 1] = -100
    return randn(6, 3, 4), y


@pytest.mark.filterwarnings("ignore:.*one example at a time|.*looks like a")
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_losses_that_couple_examples(name, inside):
    if inside:
        model = Net(lambda m, x, y: LOSSES[name](m.a(x), y), a=nn.Linear(4, 4))
        loss = Net.__call__
    else:
        model = nn.Linear(4, 4)

        def loss(model, x, y):
            return LOSSES[name](model(x), y)

    with pytest.raises(pk.PrivacyError, match=r"per.example"):
        step(model, private(model), loss, ragged_batch())


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: (token_losses(out, y).sum(1) / (y >= 0).sum(1)).mean(),
        lambda out, y: token_losses(out, y).sum() / y.numel(),
        lambda out, y: F.cross_entropy(
            out.flatten(0, 1), F.pad(y[:, :2].clamp(min=0), (0, 1), value=-100).flatten()
        ),
        lambda out, y: F.cross_entropy(
            out[:, 0], y[:, 0], weight=torch.arange(1.0, 5).to(out), reduction="none"
        ).mean(),
        lambda out, y: 0.5 * F.mse_loss(out, out.detach().cos()) + out.abs().mean() / 3,
    ],
)
def test_losses_that_split_by_example(loss):
    assert_exact(nn.Linear(4, 4), lambda model, x, y: loss(model(x), y), ragged_batch())


def test_a_coupled_value_may_be_logged():
    def run(m, x, y):
        return {"loss": LOSSES["unmasked tokens"](m.a(x), y), "logits": m.a(x)}

    def loss(model, x, y):
        out = model(x, y)
        assert LOSSES["class weights"](out["logits"].float(), y).item() > 0
        return token_losses(out["logits"], y).mean()

    assert_exact(Net(run, a=nn.Linear(4, 4)), loss, ragged_batch())


def test_a_sum_declared_as_a_mean_is_flagged():
    model = nn.Linear(4, 4)
    with pytest.warns(UserWarning, match="looks like a sum"):
        step(model, private(model), lambda model, x: model(x).square().sum(), (randn(6, 4),))
    assert_exact(
        model, lambda model, x: model(x).square().sum(), (randn(6, 4),), loss_reduction="sum"
    )


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (
            lambda model, x: wavy(model, x) + model[0].weight.square().sum(),
            r"0\.weight.*weight_decay",
        ),
        (lambda model, x: wavy(model, x) + (x @ model[0].weight).mean(), "outside the model"),
        (lambda model, x: wavy(model, x) + wavy(model, x[:4]), "not clear which belong"),
    ],
)
def test_gradients_by_other_routes(loss, cause):
    model = nn.Sequential(nn.Linear(4, 4, bias=False))
    with pytest.raises(pk.PrivacyError, match=cause):
        step(model, private(model), loss, (randn(6, 4),))
    assert model[0].weight.grad is None


def test_backward_twice_or_out_of_sight():
    class Opaque(torch.autograd.Function):
        forward = staticmethod(lambda ctx, out: torch.tensor(out.sum().item()))
        backward = staticmethod(lambda ctx, grad: grad.expand(6, 4))

    model = nn.Linear(4, 4)
    private(model)
    loss = wavy(model, randn(6, 4))
    loss.backward(retain_graph=True)
    with pytest.raises(pk.PrivacyError, match="twice"):
        loss.backward()
    with pytest.raises(pk.PrivacyError, match="could not be checked"):
        Opaque.apply(model(randn(6, 4))).backward()


def test_stale_parameters():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    stale = torch.optim.SGD(model.parameters(), lr=1)
    model = pk.ModuleValidator.fix(model)
    with pytest.raises(pk.PrivacyError, match="not the module's"):
        private(model, optimizer=stale)
    optimizer = private(model)
    model[0] = nn.Linear(4, 4)
    with pytest.raises(pk.PrivacyError, match="not the module's"):
        step(model, optimizer, wavy, (randn(6, 4),))


def test_the_users_own_error_is_not_disguised():
    model = nn.Linear(4, 4)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        step(model, private(model), wavy, (randn(6, 5),))
