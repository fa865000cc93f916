"""Loops in which no record moves another's gradient. Each must be exact, and checked in full."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import (
    STRICT,
    Case,
    classify,
    epoch,
    keeping,
    language,
    make_private,
    masked_mean,
    mlp,
    padded,
    pooling,
    table,
    texts,
)
from oracle import Net, Scale, assert_exact, flat, relative_error
from torch import nn, randn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import privkernels as pk

pytestmark = STRICT
SLOW = pytest.mark.filterwarnings("ignore:.*one example at a time")


def pairs(shape=(6,)):
    return lambda: [(randn(shape), randn(shape)) for _ in range(12)]


def ranking(model, a, b):
    return F.softplus(model(b) - model(a)).mean()


def joined_ranking(model, a, b):
    first, second = model(torch.cat([a, b])).chunk(2)
    return F.softplus(second - first).mean()


def penalty(critic, real, fake):
    between = ((real + fake) / 2).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    steepness = (slope.flatten(1).norm(dim=1) - 1) ** 2
    return (critic(fake) - critic(real)).flatten(1).sum(1) + 10 * steepness


def penalised(model, real, fake):
    return penalty(model, real, fake).mean()


def convolutional_critic():
    return nn.Sequential(
        nn.Conv2d(2, 4, 2, padding="same"),
        nn.GroupNorm(2, 4),
        nn.Tanh(),
        nn.ConvTranspose2d(4, 2, 2),
        nn.LayerNorm(5),
        nn.PReLU(),
        nn.Flatten(),
        nn.Linear(50, 1),
    )


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


def opaque(out=1):
    return Net(lambda m, x: m.n(Scale.apply(x, m.w)), w=randn(6), n=mlp(out))


def checkpointed(reentrant):
    def run(m, x):
        return checkpoint(m.b, m.a(x), use_reentrant=reentrant)

    return lambda: Net(run, a=nn.Linear(6, 6), b=mlp(1))


def adversarial(model, x, y):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(F.cross_entropy(model(x), y), x)
    return classify(model, (x + 0.1 * slope.sign()).detach(), y)


def parts():
    return nn.ModuleDict({"body": mlp(6), "a": nn.Linear(6, 3), "b": nn.Linear(6, 3)})


def routed(model, x, y):
    features, first = model["body"](x), x[:, 0] > 0
    losses = [
        F.cross_entropy(model[head](features[own]), y[own], reduction="sum")
        for head, own in (("a", first), ("b", ~first))
    ]
    return sum(losses) / len(x)


def kept_rows(model, x, y):
    kept = (x[:, 0] > -0.5).nonzero()[:, 0]
    return F.cross_entropy(model(x[kept]), y[kept], reduction="sum") / max(1, len(kept))


def hooked(model, x, y):
    kept = []
    handle = model[0].register_forward_hook(lambda module, given, out: kept.append(out))
    loss = classify(model, x, y)
    handle.remove()
    (hidden,) = kept
    return loss + hidden.square().mean()


def returning(function):
    return lambda: Net(lambda m, x: (m.n(x), function(m.s)), n=mlp(6), s=torch.rand(6) + 0.5)


def with_returned(function):
    return lambda model, x, y: function(*model(x), x)


def next_token(model, x, _):
    logits, targets = model(x[:, :-1]), x[:, 1:]
    size, length, words = logits.shape
    losses = F.cross_entropy(
        logits.reshape(size * length, words), targets.flatten(), reduction="none"
    )
    return ((losses.view(size, length) * (targets > 0)).sum(1) / (targets > 0).sum(1)).mean()


def with_lengths(kind, order=list):
    def collate(records):
        records = order(records)
        return *padded(records), kind([len(ids) for ids, _ in records])

    return collate


def longest_first(records):
    return sorted(records, key=lambda record: -len(record[0]))


def packing(enforce_sorted):
    def run(m, x, lengths):
        return m.o(m.r(rnn.pack_padded_sequence(m.e(x), lengths, True, enforce_sorted))[1][0])

    parts = {"e": nn.Embedding(30, 4), "r": nn.GRU(4, 4), "o": nn.Linear(4, 3)}
    return lambda: Net(run, **copy.deepcopy(parts))


def tagging(total_length):
    def run(m, x, lengths):
        packed = m.r(rnn.pack_padded_sequence(m.e(x), lengths, True, enforce_sorted=False))[0]
        return rnn.pad_packed_sequence(packed, True, total_length=total_length(x))[0]

    def model():
        return Net(run, e=nn.Embedding(30, 4), r=nn.GRU(4, 4))

    return Case(
        lambda m, x, y, n: m(x, n).sin().sum((1, 2)).mean(), model, texts, with_lengths(list)
    )


def by_length(model, x, y, lengths):
    return F.cross_entropy(model(x, lengths), y)


def masking():
    def run(m, x, lengths):
        return m.o(
            masked_mean(m.e(x), torch.arange(x.shape[1]) < torch.as_tensor(lengths)[:, None])
        )

    return Net(run, e=nn.Embedding(30, 8), o=nn.Linear(8, 3))


def given_mask():
    return Net(
        lambda m, x, k: m.o(masked_mean(m.e(x), k)), e=nn.Embedding(30, 8), o=nn.Linear(8, 3)
    )


def sorting(model, x, y, lengths):
    order = lengths.argsort(descending=True)
    return by_length(model, x[order], y[order], lengths[order])


def bags(closed):
    def collate(records):
        ends = torch.tensor([0] + [len(ids) for ids, _ in records]).cumsum(0)
        ids = torch.cat([ids for ids, _ in records])
        return ids, ends if closed else ends[:-1], ids.sin(), torch.stack([y for _, y in records])

    def model():
        bag = nn.EmbeddingBag(30, 3, mode="sum", include_last_offset=closed)
        return Net(lambda m, *inputs: m.o(m.e(*inputs)), e=bag, o=nn.Linear(3, 3))

    return Case(lambda m, *batch: F.cross_entropy(m(*batch[:3]), batch[3]), model, texts, collate)


def in_place(model, x, y):
    x[:, 0].mul_(2)
    x -= x.mean(1, keepdim=True)
    return classify(model, x, y)


def logging(model, x, y):
    out = model(x)
    loss = F.cross_entropy(out, y)
    assert (out.argmax(1) == y).float().mean().item() + loss.item() != 0
    (out[:, 0] * 0 + 0.5).mean().item()  # as an accuracy may equal a weight in the loss
    return 0.5 * loss + torch.tensor(0.5) * out.square().mean()


class Batch:
    def __init__(self, records):
        self.x, self.y = padded(records)

    def __iter__(self):
        return iter([self.x, self.y])


def distilling(loss):
    return Case(lambda m, x, y: loss(m(x), x[:, :3] * 2, y))


CASES = {
    "two calls": Case(ranking, lambda: mlp(1), pairs()),
    "a mirrored view": Case(lambda m, x, y: classify(m, x, y) + classify(m, x.flip(-1), y)),
    "permuted features": Case(
        lambda m, x, y: classify(m, x, y) + classify(m, x.index_select(-1, torch.arange(6) ^ 1), y)
    ),
    "two calls joined": Case(joined_ranking, lambda: mlp(1), pairs()),
    "two calls, checkpointed": Case(ranking, checkpointed(False), pairs()),
    "two calls, reentrant": Case(ranking, checkpointed(True), pairs()),
    "a call on a call": Case(lambda m, x, y: F.mse_loss(m(m(x)), x), lambda: mlp(6)),
    "a target from the model": Case(lambda m, x, y: classify(m, x, m(x.sin()).detach().softmax(1))),
    "gradient penalty": Case(penalised, lambda: mlp(1), pairs()),
    "gradient penalty, checkpointed": Case(penalised, checkpointed(False), pairs()),
    "gradient penalty, convolutions": Case(penalised, convolutional_critic, pairs((2, 4, 4))),
    "gradient penalty in forward": Case(
        lambda m, a, b: m(a, b).mean(),
        lambda: Net(lambda m, a, b: penalty(m.d, a, b), d=mlp(1)),
        pairs(),
    ),
    "adversarial examples": Case(adversarial),
    "submodules": Case(lambda m, x, y: F.cross_entropy(m["a"](m["body"](x).relu()), y), parts),
    "a parameter beside a submodule": Case(
        lambda m, x, y: F.cross_entropy(m["body"](x) @ m["a"].weight.T * m["b"].bias.exp(), y),
        parts,
    ),
    "choices flattened": Case(
        lambda m, a, b: F.cross_entropy(
            m(torch.stack([a, b], 1).flatten(0, 1).tanh()).view(-1, 2), (a[:, 0] > 0).long()
        ),
        lambda: mlp(1),
        pairs(),
    ),
    "tokens flattened for a head": Case(
        lambda m, a, b: m["a"](m["body"](a).flatten(0, 1)).square().mean(), parts, pairs((3, 6))
    ),
    "real and fake rows joined": Case(
        lambda m, a, b: F.mse_loss(
            m(torch.cat([a, b]))[:, 0], torch.cat([torch.ones(len(a)), torch.zeros(len(a))]).to(a)
        ),
        lambda: mlp(1),
        pairs(),
    ),
    "rows repeated": Case(lambda m, x, y: classify(m, x.repeat(2, 1), y.repeat(2))),
    "reversed gradient": Case(
        lambda m, x, y: F.cross_entropy(m["a"](Reverse.apply(m["body"](x))), y), parts
    ),
    "rows routed to heads": Case(routed, parts),
    "kept activation": Case(lambda m, x, y: classify(m, x, y) + m.hidden.abs().mean(), keeping),
    "hooked activation": Case(hooked),
    "returned scale": Case(
        with_returned(lambda mean, s, x: (((x - mean) / s) ** 2 + s.log()).mean()),
        returning(lambda s: s),
    ),
    "returned scale in a distribution": Case(
        with_returned(lambda mean, s, x: -torch.distributions.Normal(mean, s).log_prob(x).mean()),
        returning(torch.exp),
    ),
    "returned task weight": Case(
        with_returned(lambda mean, s, x: ((mean - x) ** 2 * (-s[0]).exp()).mean() + s[0]),
        returning(lambda s: s),
    ),
    "returned scale, logged": Case(
        with_returned(lambda mean, s, x: (mean * s.detach() * 0 + mean * s).sin().mean()),
        returning(lambda s: s),
    ),
    "rows left out by their own data": Case(kept_rows),
    "returned matrix": Case(
        with_returned(lambda mean, s, x: F.mse_loss(mean @ s, x)), returning(torch.diag)
    ),
    "masked padding": Case(classify, pooling, texts, padded),
    "masked padding on the left": Case(classify, pooling, texts, lambda r: padded(r, "left")),
    "a collator's own class": Case(classify, pooling, texts, Batch),
    "a loss over each row's tokens": Case(next_token, language, texts, padded),
    "a mask made in the loop": Case(
        lambda m, x, y, n: F.cross_entropy(m(x, torch.arange(x.size(1)) < n[:, None]), y),
        given_mask,
        texts,
        with_lengths(torch.tensor),
    ),
    "trimmed in the loop": Case(
        lambda m, x, y: classify(m, x[:, : (x > 0).sum(1).max()], y),
        pooling,
        lambda: [(F.pad(ids, (0, 20 - len(ids))), y) for ids, y in texts()],
    ),
    "lengths as a list": Case(by_length, masking, texts, with_lengths(list)),
    "lengths as an array": Case(by_length, masking, texts, with_lengths(np.array)),
    "lengths as a tuple": Case(by_length, masking, texts, with_lengths(tuple)),
    "a collator that sorts": Case(by_length, masking, texts, with_lengths(list, longest_first)),
    "sorted in the loop": Case(sorting, masking, texts, with_lengths(torch.tensor)),
    "in place": Case(in_place),
    "figures for a log": Case(logging),
    "a constant tensor": Case(
        lambda m, x, y: torch.tensor(0.5) * F.cross_entropy(m(x) / torch.tensor(2.0), y)
    ),
    "a sum over the batch's size": Case(
        lambda m, x, y: F.cross_entropy(m(x), y, reduction="sum") / len(x)
    ),
    "picked by position": Case(
        lambda m, x, y: -m(x).log_softmax(1)[torch.arange(len(y)), y].mean()
    ),
    "a loop over the rows": Case(
        lambda m, x, y: torch.stack(
            [F.cross_entropy(o, t) for o, t in zip(m(x), y, strict=True)]
        ).mean()
    ),
    "kd_loss": distilling(lambda s, t, y: pk.losses.kd_loss(s, t)),
    "dkd_loss": distilling(pk.losses.dkd_loss),
    "ofa_loss": distilling(pk.losses.ofa_loss),
    "packed, lengths as a list": Case(by_length, packing(False), texts, with_lengths(list)),
    "packed and sorted": Case(by_length, packing(True), texts, with_lengths(list, longest_first)),
    "packed and unpacked": tagging(lambda x: x.shape[1]),
}
ONE_AT_A_TIME = {
    "two calls": Case(ranking, opaque, pairs()),
    "a call on a call": Case(lambda m, x, y: F.mse_loss(m(m(x)), x), lambda: opaque(6)),
    "gradient penalty": Case(penalised, opaque, pairs()),
    "a penalty by torch.func": Case(
        lambda m, x, y: m(x).square().mean(),
        lambda: Net(lambda m, x: torch.func.grad(lambda z: m.n(z).sum())(x), n=mlp(1)),
    ),
    "bags": bags(closed=False),
    "bags with a last offset": bags(closed=True),
}
EVERY = [
    *(pytest.param(case, id=name) for name, case in CASES.items()),
    *(pytest.param(case, id=f"slow: {name}", marks=SLOW) for name, case in ONE_AT_A_TIME.items()),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", EVERY)
def test_a_sound_loop_is_exact(case):
    assert not case.assert_exact().accountant.caveats


@pytest.mark.filterwarnings("ignore:Using padding='same'|noise_generator is seeded")
@pytest.mark.parametrize("case", EVERY)
def test_a_sound_loop_passes_at_every_batch_size(case):
    engine = case.run(epochs=2, batch_size=4, noise_generator=pk.NoiseStream(1))
    assert engine.accountant.caveats == {"seeded"}


def noisy(model, x, y):
    return classify(model, F.dropout(x, 0.2) + torch.randn_like(x) + randn(len(x), 6), y)


def dropping_words(records):
    return padded(
        [(ids * torch.tensor([random.random() > 0.2 for _ in ids]), y) for ids, y in records]
    )


def sampling(m, x):
    hidden = m.a(x)
    skip = torch.empty(len(x), 1).bernoulli_(0.8)
    return m.b(F.dropout(hidden + torch.randn_like(hidden), 0.3) * skip)


def transformer():
    def run(m, x):
        return m.o(masked_mean(m.t(m.e(x), src_key_padding_mask=x == 0), x > 0))

    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.3, batch_first=True)
    return Net(run, e=nn.Embedding(30, 8), t=layer, o=nn.Linear(8, 3))


@pytest.mark.parametrize(
    "case",
    [
        Case(noisy),
        Case(classify, lambda: Net(sampling, a=nn.Linear(6, 8), b=nn.Linear(8, 3))),
        Case(classify, transformer, texts, padded),
        Case(classify, transformer, texts, lambda records: padded(longest_first(records))),
        Case(classify, pooling, texts, dropping_words),
    ],
)
def test_randomness_of_each_rows_own_is_not_taken_for_mixing(case):
    assert len(case.run(epochs=3).accountant) == 3


@pytest.mark.parametrize("name", ["two calls", "gradient penalty", "dkd_loss", "returned scale"])
def test_on_batches_from_elsewhere(name):
    case = CASES[name]
    assert_exact(case.model(), case.loss, torch.utils.data.default_collate(case.records()))


@pytest.mark.parametrize("task", [0, "a"])
def test_heads_chosen_by_an_argument(task):
    tasks = [task, {0: 1, "a": "b"}[task]]
    heads = nn.ModuleDict({str(tasks[0]): nn.Linear(5, 3), str(tasks[1]): nn.Linear(5, 4)})
    model = Net(lambda m, x, task: m.h[str(task)](m.b(x)), b=mlp(5), h=heads)
    records = table()
    twin, made = copy.deepcopy(model), make_private(model, records, max_grad_norm=1e9)
    for task in tasks * 2:
        loss = lambda m, x, y: F.cross_entropy(m(x, task), y)  # noqa: B023, E731
        expected = torch.autograd.grad(
            24 * loss(twin, *torch.utils.data.default_collate(records)),
            list(twin.parameters()),
            materialize_grads=True,
        )
        assert relative_error(epoch(*made, loss), flat(expected)) < 1e-5


@pytest.mark.parametrize(("declared", "found"), [("mean", "sum"), ("sum", "mean")])
def test_a_wrongly_declared_reduction_is_clipped_as_what_it_is(declared, found):
    def shift(records):
        made = make_private(
            copy.deepcopy(model), records, loss_reduction=declared, max_grad_norm=50
        )
        with pytest.warns(UserWarning, match=f"clipped as a {found}"):
            epoch(*made, lambda m, x, y: F.cross_entropy(m(x), y, reduction=found))
        total = flat(p.grad for p in made[0].parameters())
        return total * (len(records) if declared == "mean" else 1)

    model, records = mlp(), table()
    own = torch.autograd.grad(
        classify(model, records[0][0], records[0][1]), list(model.parameters())
    )
    assert relative_error(shift(records) - shift(records[1:]), flat(own)) < 1e-4


def test_a_generator_learns_through_a_private_critic():
    generator, critic, records = nn.Linear(2, 6), mlp(1), table()
    twin, adam = copy.deepcopy(critic), torch.optim.Adam(generator.parameters())
    critic, optimizer, loader = make_private(critic, records)
    for _ in range(3):
        for real, _ in loader:
            critic.zero_grad()
            fake = generator(randn(len(real), 2))
            (F.softplus(critic(fake.detach())) + F.softplus(-critic(real))).mean().backward()
            optimizer.step()
            adam.zero_grad()
            (expected,) = torch.autograd.grad(-twin(fake).mean(), generator.bias, retain_graph=True)
            (-critic(fake).mean()).backward()
            adam.step()
            torch.testing.assert_close(generator.bias.grad, expected)
    with pytest.raises(pk.PrivacyError, match="zero_grad"):
        optimizer.step()


def test_probing_leaves_the_model_as_it_found_it():
    def run(m, x):
        m.calls += 1
        m.sizes.append(len(x))
        m.steps.add_(1)
        if not m.ready:
            m.ready = True
            m.n[0].register_forward_hook(lambda module, given, out: None)
        return m.n(x)

    seen, model = [], Net(run, n=mlp(), calls=0, sizes=[], ready=False)
    model.register_buffer("steps", torch.zeros(()))
    model.n[2].register_forward_hook(lambda module, given, out: seen.append(len(out)))
    made = make_private(model, table())
    states = torch.get_rng_state(), random.getstate()
    for _ in range(2):
        epoch(*made)
    assert (model.calls, model.steps, model.sizes, seen) == (2, 2, [24, 24], [24, 24])
    assert len(model.n[0]._forward_hooks) == 1
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()


@SLOW
def test_an_output_whose_length_depends_on_the_data_names_its_remedy():
    with pytest.raises(pk.PrivacyError, match="total_length"):
        tagging(lambda x: None).run()


@SLOW
@pytest.mark.parametrize(
    "case",
    [
        *(
            CASES[name]
            for name in ("kept activation", "a collator's own class", "gradient penalty")
        ),
        CASES["picked by position"],
        CASES["a parameter beside a submodule"],
        Case(by_length, packing(False), texts, with_lengths(torch.tensor)),
    ],
)
def test_empty_draws(case):
    with pytest.warns(UserWarning, match="seeded"):
        assert len(case.run(batch_size=1, noise_generator=pk.NoiseStream(0)).accountant) > 11


class InBatches(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, row):
        return torch.full((6,), self.value), torch.tensor(row % 3)

    def __getitems__(self, rows):
        assert rows
        return [self[row] for row in rows]

    value = 0.0


def give_length(_):
    data = torch.utils.data.get_worker_info().dataset
    data.value = float(len(data) * isinstance(data, InBatches))


def test_a_worker_sees_the_data_set_itself():
    options = {"num_workers": 1, "worker_init_fn": give_length}
    *_, loader = make_private(mlp(), InBatches(), 6, loader=options)
    assert next(iter(loader))[0].unique().tolist() == [6]
