"""Loops in which one record can move the others' gradients, or reach the model without noise."""

import random
from collections import Counter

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
    mlp,
    padded,
    pooling,
    table,
    texts,
)
from oracle import Net
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn, randn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, default_collate

import privkernels as pk

pytestmark = STRICT


def before(change):
    return Case(lambda m, x, y: classify(m, change(x), y))


def collating(change):
    return Case(collate=lambda records: change(*default_collate(records)))


def after(reduce):
    return Case(lambda m, x, y: reduce(F.cross_entropy(m(x), y, reduction="none"), y))


def mixup(x, order):
    return 0.7 * x + 0.3 * x[order]


def centred_through_a_view(x):
    x[:, 0].sub_(x[:, 0].mean())
    return x


def rebalanced(x, y):
    rows = torch.where(torch.arange(len(y)) % 4 == 0, 0, torch.arange(len(y)))
    return x[rows], y[rows]


def over_tokens(reduce):
    def loss(model, x, _):
        return reduce(F.cross_entropy(model(x).mT, x, reduction="none") * (x > 0), x)

    return Case(loss, language, texts, padded)


def hooked(model, x, y):
    kept = []
    with model[0].register_forward_hook(lambda module, given, out: kept.append(out)):
        return classify(model, x, y) + kept[0].var(0).mean()


def pairwise_hinge(model, x, y):
    scores = model(x)[:, 0]
    return ((1 - scores[:, None] + scores).relu() * (y[:, None] > y)).mean()


def graph(model, x, y):
    near = (torch.cdist(x, x) < 2.5).float()
    return F.cross_entropy(near @ model(x), y)


def unmasked():
    return pooling(lambda values, mask: values.mean(1))


def last_token():
    return pooling(lambda values, mask: values[:, -1])


def positions():
    def run(m, x):
        return m.o(((m.e(x) * m.p(torch.arange(x.shape[1]))) * (x > 0)[..., None]).sum(1))

    return Net(run, e=nn.Embedding(30, 8), p=nn.Embedding(20, 8), o=nn.Linear(8, 3))


class Standardising(list):
    def __getitems__(self, rows):
        x, y = default_collate([self[row] for row in rows])
        return list(zip(x - x.mean(0), y, strict=True))


def one_long_text():
    return [(torch.randint(1, 30, (40 if i == 7 else 6,)), torch.tensor(i % 3)) for i in range(24)]


MIXING = {
    "standardised": before(lambda x: (x - x.mean(0)) / x.std(0)),
    "scaled by the largest": before(lambda x: x / x.abs().max()),
    "scaled by a number that was read": before(lambda x: x / x.std().item()),
    "centred through a view": before(centred_through_a_view),
    "mixup": before(lambda x: mixup(x, torch.randperm(len(x)))),
    "rolled": before(lambda x: x.roll(1, 0)),
    "a frozen network with BatchNorm": before(nn.BatchNorm1d(6, affine=False)),
    "standardised by the collator": collating(lambda x, y: (x - x.mean(0), y)),
    "mixup in the collator": collating(lambda x, y: (mixup(x, np.random.permutation(len(x))), y)),
    "mixup now and then": collating(lambda x, y: (x + x.flip(0) * (random.random() < 0.3), y)),
    "labels ranked by the collator": collating(
        lambda x, y: (x, (x[:, 0] > x[:, 0].median()).long())
    ),
    "rebalanced by the collator": collating(rebalanced),
    "rebalanced": Case(lambda m, x, y: classify(m, *rebalanced(x, y))),
    "a graph": Case(graph),
    "pairs": Case(pairwise_hinge),
    "two calls, crossed": Case(lambda m, x, y: F.mse_loss(m(x), m(x.flip(0)).flip(0).roll(1, 0))),
    "the hardest half": after(lambda losses, y: losses.topk(len(y) // 2).values.mean()),
    "those over the median": after(lambda losses, y: (losses * (losses > losses.median())).mean()),
    "softmax weights": after(lambda losses, y: (losses * losses.detach().softmax(0)).sum()),
    "class frequencies": after(
        lambda losses, y: (losses / (y[:, None] == y).float().mean(1)).mean()
    ),
    "the mean of one class": after(lambda losses, y: losses[y == 0].mean()),
    "the first rows": after(lambda losses, y: losses[:10].sum() / len(y)),
    "weights by position": after(lambda losses, y: (losses * torch.linspace(0, 1, len(y))).mean()),
    "a mean and a sum": after(lambda losses, y: losses.mean() + 0.1 * losses.square().sum()),
    "normalised by itself": after(lambda losses, y: losses.mean() / losses.mean().detach()),
    "those over the mean": after(
        lambda losses, y: (losses * (losses > losses.mean().detach())).mean()
    ),
    "flooding": after(lambda losses, y: (losses.mean() - 0.01).abs()),
    "a capped loss": after(lambda losses, y: losses.mean().clamp(max=100)),
    "a count that was read": over_tokens(
        lambda losses, x: losses.sum(1).mean() / (x > 0).sum().item()
    ),
    "the longest of a list": Case(
        lambda m, x, y, lengths: classify(m, x, y) * (1 / max(lengths)),
        pooling,
        texts,
        lambda records: (*padded(records), [len(ids) for ids, _ in records]),
    ),
    "a number from the collator": Case(
        lambda m, x, y, largest: classify(m, x / largest, y),
        collate=collating(lambda x, y: (x, y, x.max().item())).collate,
    ),
    "weights in a list from the collator": Case(
        lambda m, x, y, w: (F.cross_entropy(m(x), y, reduction="none") * torch.tensor(w)).mean(),
        collate=collating(lambda x, y: (x, y, x[:, 0].softmax(0).tolist())).collate,
    ),
    "standardised by the data set": Case(records=lambda: Subset(Standardising(table()), range(20))),
    "dist_loss": Case(lambda m, x, y: pk.losses.dist_loss(m(x), x[:, :3])),
    "a kept activation": Case(lambda m, x, y: classify(m, x, y) + m.hidden.norm() / 10, keeping),
    "a hooked activation": Case(hooked),
    "the batch's tokens": over_tokens(lambda losses, x: losses.sum() / (x > 0).sum()),
}
PADDING = {
    "pooled": Case(classify, unmasked, texts, padded),
    "pooled, one long row": Case(classify, unmasked, one_long_text, padded),
    "the last token": Case(classify, last_token, texts, padded),
    "positions on the left": Case(classify, positions, texts, lambda r: padded(r, "left")),
    "a mean over the padding": over_tokens(lambda losses, x: losses.mean()),
    "divided by the length": over_tokens(lambda losses, x: (losses.sum(1) / x.size(1)).mean()),
    "divided by the size": over_tokens(lambda losses, x: losses.sum() / x.numel()),
    "trimmed in the loop": Case(
        lambda m, x, y: classify(m, x[:, : (x > 0).sum(1).max()], y),
        unmasked,
        lambda: [(F.pad(ids, (0, 20 - len(ids))), y) for ids, y in texts()],
    ),
}


def epochs_of(made, count, loss=classify):
    for _ in range(count):
        epoch(*made, loss)


def assert_refused(case, cause, epochs=1):
    model, engine = case.model(), pk.PrivacyEngine()
    stream = pk.NoiseStream(0)  # which also fixes the rows that are replaced
    with pytest.warns(UserWarning, match="seeded"):
        made = make_private(
            model, case.records(), None, case.collate, engine, noise_generator=stream
        )
    with pytest.raises(pk.PrivacyError, match=cause):
        epochs_of(made, epochs, case.loss)
    return engine, made


@pytest.mark.parametrize("name", MIXING)
def test_mixing_is_refused_before_any_step(name):
    engine, (model, _, _) = assert_refused(MIXING[name], r"per.example|exactly once")
    assert not len(engine.accountant)
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("name", PADDING)
def test_padding_that_shows_is_refused_and_a_fixed_length_mends_it(name):
    case = PADDING[name]
    assert_refused(case, "one fixed length")
    if case.collate and name != "positions on the left":

        def fixed(records):
            ids, labels = padded(records)
            return F.pad(ids, (0, 40 - ids.shape[1])), labels

        Case(case.loss, case.model, case.records, fixed).assert_exact()


def test_a_caught_refusal_does_not_let_the_step_through():
    model, optimizer, loader = make_private(mlp(), table())
    x, y = next(iter(loader))
    with pytest.raises(pk.PrivacyError):
        classify(model, x - x.mean(0), y).backward()
    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        optimizer.step()


def cox(model, x, events):
    risk = model(x)[:, 0]
    return -((risk - risk.logcumsumexp(0)) * events).mean()


@pytest.mark.parametrize("beside", [0, 1])
def test_a_check_without_gradient_is_not_remembered(beside):
    events = iter([0] * 2 + [1])

    def loss(model, x, y):
        return cox(model, x, torch.full((len(x),), next(events))) + beside * classify(model, x, y)

    engine, _ = assert_refused(Case(loss), "another's gradient", epochs=3)
    assert len(engine.accountant) == 2


@pytest.mark.parametrize("where", ["loop", "model", "weight"])
def test_mixing_that_starts_later_is_refused_at_once(where):
    def run(m, x):
        return m.n(x - x.mean(0) if where == "model" and m.late else x)

    def loss(model, x, y):
        out = model(x - x.mean(0) if where == "loop" and model.late else x)
        return F.cross_entropy(out, y) + float(where == "weight" and model.late) * out.std()

    made = make_private(Net(run, n=mlp(), late=False), table())
    for _ in range(2):
        epoch(*made, loss)
    made[0].late = True
    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        epoch(*made, loss)


def test_a_secret_check_finds_what_leaves_no_trace():
    share = [0.0]

    def collate(records):
        x, y = default_collate(records)
        return x - share[0] * x.mean(0), y

    made = make_private(mlp(), table(), collate=collate)
    epoch(*made)
    share[0] = 1.0
    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        epochs_of(made, 21)


@pytest.mark.parametrize("case", [PADDING["pooled"], MIXING["the batch's tokens"]])
def test_equal_lengths_in_the_first_batch_prove_nothing(case):
    records = [(torch.randint(1, 30, (6,)), y) for _, y in table()]
    made = make_private(case.model(), records, collate=case.collate)
    epoch(*made, case.loss)
    records[5] = torch.randint(1, 30, (12,)), records[5][1]
    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        epoch(*made, case.loss)


def test_a_record_that_turns_all_gradients_to_nan():
    records = [*table(), (torch.full((6,), torch.nan), torch.tensor(0))]
    assert_refused(Case(MIXING["standardised"].loss, mlp, lambda: records), "another's gradient")


@pytest.mark.parametrize("kept", ["inputs", "outputs"])
def test_data_kept_from_an_earlier_batch(kept):
    memory = [torch.zeros(6 if kept == "inputs" else 3)]

    def loss(model, x, y):
        out = model(x - memory[0]) if kept == "inputs" else model(x) - memory[0]
        memory[0] = (x if kept == "inputs" else out.detach()).mean(0)
        return F.cross_entropy(out, y)

    assert_refused(Case(loss), "earlier one", epochs=2)


def test_a_model_that_remembers_the_batch_before():
    def run(m, x):
        out, m.centre = m.n(x - m.centre), x.mean(0)
        return out

    assert_refused(Case(model=lambda: Net(run, n=mlp(), centre=0)), "batch before, through centre")


def test_a_statistic_handed_to_the_model_on_the_side():
    def loss(model, x, y):
        model.centre = x.mean(0)
        return classify(model, x, y)

    model = Net(lambda m, x: m.n(x - m.centre), n=mlp())
    assert_refused(Case(loss, lambda: model), "not among its arguments")


WRITES = {
    "in place": lambda m, x: m.centre.lerp_(x.sum(0), 0.1),
    "assigned": lambda m, x: setattr(m, "centre", x.mean(0)),
    "through a view": lambda m, x: m.centre[:2].copy_(x[0, :2]),
    "as data": lambda m, x: setattr(m.n[0].weight, "data", x[:16].clone()),
    "into a parameter": lambda m, x: m.n[2].bias.data.add_(m(x).detach().mean(0)),
    "a view of a product": lambda m, x: setattr(m, "centre", torch.einsum("bi,bj->ij", x, x)),
    "in a list": lambda m, x: torch._foreach_lerp_([m.centre], [x.mean(0)], 0.1),
    "a loss": lambda m, x: m.centre.add_(m(x).mean().detach()),
    "as a state": lambda m, x: m.load_state_dict({"centre": x.mean(0)}, strict=False),
    "by BatchNorm without gradients": lambda m, x: torch.no_grad()(m.norm.train())(x),
}


@pytest.mark.parametrize("name", WRITES)
def test_state_written_from_the_data(name):
    norm, engine = nn.BatchNorm1d(6, affine=False).eval(), pk.PrivacyEngine()
    model = Net(lambda m, x: m.n(x), n=mlp(), norm=norm)
    model.register_buffer("centre", torch.zeros(6))
    model, optimizer, loader = make_private(model, table(), engine=engine)
    batch = next(iter(loader))
    epoch(model, optimizer, [batch])
    model.centre.add_(1).to(batch[0])  # neither takes the data's values
    engine.get_epsilon(1e-5)
    WRITES[name](model, batch[0])
    for ask in (lambda: engine.accountant.get_epsilon(1e-5), engine.statement, optimizer.step):
        with pytest.raises(pk.PrivacyError, match="written from the data"):
            ask()


OUTSIDE = {
    "head": lambda other: lambda m, x, y: F.cross_entropy(other(m(x).repeat(1, 2)), y),
    "encoder": lambda other: lambda m, x, y: classify(m, other(x), y),
    "temperature": lambda other: lambda m, x, y: F.cross_entropy(m(x) * other.bias[0].exp(), y),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_a_parameter_outside_the_module_is_refused_and_both_remedies_work(name):
    other = nn.Linear(6, 6)
    assert_refused(Case(OUTSIDE[name](other)), "outside the private module")
    assert other.bias.grad is None
    if name != "temperature":
        both = lambda: nn.ModuleDict({"a": mlp(), "b": nn.Linear(6, 6)})  # noqa: E731
        Case(lambda m, x, y: OUTSIDE[name](m["b"])(m["a"], x, y), both).assert_exact()
    assert len(Case(OUTSIDE[name](other.requires_grad_(False))).run().accountant) == 1


def test_two_private_models_in_one_loss():
    head = make_private(nn.Linear(3, 3), table())[0]
    assert_refused(Case(lambda m, x, y: F.cross_entropy(head(m(x)), y)), "two private models")


def test_the_same_rows_in_two_backward_passes():
    model, _, loader = make_private(mlp(), table())
    x, y = next(iter(loader))
    classify(model, x[:12], y[:12]).backward()
    with pytest.raises(pk.PrivacyError, match="exactly once"):
        classify(model, x[6:18], y[6:18]).backward()


@pytest.mark.parametrize(
    "repeat",
    [
        lambda data: Subset(data, [*range(24), 0]),
        lambda data: Subset(data, torch.tensor([23, -1])),
        lambda data: ConcatDataset([data, Subset(Subset(data, [3, 4]), [1])]),
    ],
)
def test_repeated_indices(repeat):
    data = repeat(table())
    with pytest.raises(pk.PrivacyError, match="same record"):
        make_private(mlp(), data)
    make_private(mlp(), data, units=[0] * len(data))


def test_a_batch_sampler_that_repeats():
    model = mlp()
    loader = pk.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0),
        data_loader=DataLoader(table(), batch_sampler=[[0, 1, 0]]),
        noise_multiplier=1,
        max_grad_norm=1,
        poisson_sampling=False,
    )[2]
    with pytest.raises(pk.PrivacyError, match="repeat"):
        next(iter(loader))


def test_an_optimizer_that_is_not_the_current_private_one():
    model, first, loader = make_private(mlp(), table())
    for plain in (first.original_optimizer, torch.optim.Adam(model.parameters())):
        with pytest.raises(pk.PrivacyError, match="not the model's private optimizer"):
            epoch(model, plain, DataLoader(table(), 8))
        first.zero_grad()
    _, second, loader = make_private(model, table())
    with pytest.raises(pk.PrivacyError, match="made private again"):
        first.step()
    assert epoch(model, second, loader).any()


def test_the_trainers_check_a_model_of_the_users(scratch):
    model = Net(lambda m, x: m.n(x - x.mean(0) * (len(x) > 3)), n=mlp())
    config = pk.DPSGDConfig(noise_multiplier=1, epochs=1, accountant="rdp", out="run")
    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        pk.train(config, model=model, data=(randn(90, 6).numpy(), np.arange(90) % 3))


def test_a_threshold_from_the_loss_of_a_batch_from_elsewhere():
    model, optimizer, _ = make_private(mlp(), table(), poisson_sampling=False)
    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        epoch(model, optimizer, DataLoader(table(), 24), MIXING["those over the mean"].loss)


def test_what_a_replay_cannot_rebuild_is_refused_or_owned_up_to():
    discounted = over_tokens(lambda losses, x: (losses @ torch.linspace(0, 1, x.size(1))).mean())
    assert_refused(discounted, "padded length.*PrivateStep.*trust_loop")
    assert "padded length" in discounted.run(trust_loop=True).statement()

    class Opaque(torch.autograd.Function):
        forward = staticmethod(lambda ctx, out: torch.tensor(out.std().item()))
        backward = staticmethod(lambda ctx, grad: grad.expand(24, 3))

    opaque = Case(lambda m, x, y: (out := m(x)).mean() + Opaque.apply(out))
    assert_refused(opaque, "cannot be checked")
    assert "could not be replayed" in opaque.run(trust_loop=True).statement()


COINS = {
    "Python": lambda: random.random() < 0.15,
    "NumPy": lambda: np.random.rand() < 0.15,
    "torch": lambda: torch.rand(1) < 0.15,
}


@pytest.mark.parametrize("coin", COINS)
@pytest.mark.parametrize("place", ["model", "function"])
def test_mixing_behind_a_coin_is_refused_as_soon_as_it_falls(place, coin):
    def perhaps_mixed(x, here):
        if here and COINS[coin]():
            mixed.append(len(x))
            return (x + x.roll(1, 0)) / 2
        return x

    def losses(batch):
        x = perhaps_mixed(batch[0], place == "function")
        return F.cross_entropy(model(x), batch[1], reduction="none")

    def train():
        for batch in (batch for _ in range(200) for batch in loader):
            mixed.clear()
            take(batch)
            assert mixed[:1] != [24] or len(mixed) > 1  # in the step itself, and not in a check

    mixed, model = [], Net(lambda m, x: m.n(perhaps_mixed(x, place == "model")), n=mlp())
    _, optimizer, loader = make_private(model, table())
    take = pk.PrivateStep(optimizer, losses)
    with pytest.raises(pk.PrivacyError, match=r"mixes|another's gradient"):
        train()


@pytest.mark.parametrize("place", ["collator", "function"])
def test_a_running_maximum(place):
    def scaled(x, here):
        if here:
            top[...] = np.maximum(top, x.abs().amax(0).numpy())
        return x / torch.tensor(top[0])

    def collate(records):
        x, y = default_collate(records)
        return scaled(x, place == "collator"), y

    def losses(batch):
        return F.cross_entropy(model(scaled(batch[0], True)), batch[1], reduction="none")

    top, model = np.ones((50, 6), np.float32), mlp()  # too large for a check to set back
    made = make_private(model, table(), collate=collate if place == "collator" else None)
    with pytest.raises(pk.PrivacyError, match="keeps something from one batch"):
        epoch(*made) if place == "collator" else pk.PrivateStep(made[1], losses)(
            next(iter(made[2]))
        )


def test_a_collator_that_begins_to_mix_in_a_later_epoch():
    def collate(records):
        x, y = default_collate(records)
        return (x + x.roll(1, 0) if late else x), y

    late, made = False, make_private(mlp(), table(), collate=collate)
    for _ in range(2):
        epoch(*made)
    late = True
    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        epoch(*made)


def test_a_scaler_that_is_fitted_after_each_step():
    model, optimizer, loader = make_private(mlp(), table())
    scaler = StandardScaler().fit(np.eye(6))

    def train():
        for x, y in [*loader][:1]:
            classify(model, x - torch.tensor(scaler.mean_).float(), y).backward()
            optimizer.step()
            scaler.partial_fit(x.numpy())

    train()
    with pytest.raises(pk.PrivacyError, match="Python read from a private batch"):
        train()


def test_class_weights_that_are_counted_after_each_step():
    model, optimizer, loader = make_private(mlp(), table())
    seen = Counter(range(3))

    def train():
        for x, y in loader:
            weights = torch.tensor([1 / seen[label] for label in range(3)])
            (F.cross_entropy(model(x), y, reduction="none") * weights[y]).mean().backward()
            optimizer.step()
            seen.update(y.tolist())

    train()
    with pytest.raises(pk.PrivacyError, match="Python read from a private batch"):
        train()


@pytest.mark.parametrize("store", [torch.clone, Tensor.numpy, list])
def test_a_data_set_that_draws_a_partner_for_each_record(store):
    class Augmented(Dataset):
        def __init__(self, partners):
            self.rows, self.partners = store(torch.randn(24, 6)), partners

        def __len__(self):
            return 24

        def __getitem__(self, row):
            other = self.rows[random.randrange(24) if self.partners else row]
            return torch.as_tensor(self.rows[row] + random.random() * other), row % 3

    epoch(*make_private(mlp(), Augmented(False)))
    with pytest.raises(pk.PrivacyError, match="from other records"):
        epoch(*make_private(mlp(), Subset(Augmented(True), range(20))))


class LongestSoFar:
    width = 0

    def __call__(self, records):
        ids, labels = padded(records)
        self.width = max(self.width, ids.shape[1])
        return F.pad(ids, (0, self.width - ids.shape[1])), labels


def longest_in(array):
    def collate(records):
        ids, labels = padded(records)
        array[0] = max(int(array[0]), ids.shape[1])
        return F.pad(ids, (0, int(array[0]) - ids.shape[1])), labels

    return collate


def longest_on(holder):
    def collate(records):
        ids, labels = padded(records)
        holder.width = max(holder.width, ids.shape[1])
        return F.pad(ids, (0, holder.width - ids.shape[1])), labels

    holder.width = 0
    return collate


class Slotted:
    __slots__ = ("width",)


@pytest.mark.parametrize("holder", [Slotted(), type("Class", (), {}), lambda: None, nn.Identity()])
def test_the_longest_length_so_far_is_found_wherever_it_is_kept(holder):
    made = make_private(pooling(lambda x, _: x.mean(1)), texts(), collate=longest_on(holder))
    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        epoch(*made)
    assert holder.width == 11


def test_the_longest_length_so_far_is_found_beside_a_setting_that_the_loop_changes():
    model = pooling(lambda values, _: values.mean(1))
    model, optimizer, loader = make_private(model, texts(), collate=(collator := LongestSoFar()))
    batches = (setattr(collator, "step", step) or batch for step, batch in enumerate(loader))
    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        epoch(model, optimizer, batches)


def test_a_collator_that_mixes_once_it_has_counted_enough_calls_is_found():
    calls = []

    def collate(records):
        calls.append(1)
        x, y = default_collate(records)
        return x - x.mean(0) * (len(calls) > 6), y

    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        epoch(*make_private(mlp(), table(1600), 12, collate))


def growing_vocabulary():
    known = {}

    def collate(records):
        ids = [[known.setdefault(int(i), len(known) + 1) for i in x[:5]] for x, _ in records]
        return torch.tensor(ids), torch.stack([y for _, y in records])

    return collate


@pytest.mark.parametrize(
    "collator",
    [
        LongestSoFar,
        growing_vocabulary,
        lambda: longest_in(torch.zeros(1)),
        lambda: longest_in(np.zeros(1)),
    ],
)
def test_a_collator_that_has_already_taken_in_the_batch_is_found(collator):
    made = make_private(pooling(lambda values, _: values.mean(1)), texts(), collate=collator())
    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        epoch(*made)


def test_the_longest_length_so_far_is_sound_under_a_mask_and_stays_as_it_was():
    Case(classify, pooling, texts, collator := LongestSoFar()).assert_exact()
    assert collator.width == 11


def one_long_text(place):
    records = [(torch.randint(1, 30, (5,)), torch.tensor(i % 3)) for i in range(400)]
    records[place] = torch.randint(1, 30, (20,)), torch.tensor(0)
    return records


def test_a_long_row_that_arrives_late_in_the_epoch_is_found():
    records, collator = one_long_text(0)[1:], LongestSoFar()
    model = pooling(lambda values, _: values.mean(1))
    model, optimizer, loader = make_private(model, records, 16, collator)

    def batches():
        for step, batch in enumerate(loader):
            yield batch
            if step == 18:
                records[::2] = [(ids.repeat(4), label) for ids, label in records[::2]]

    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        epoch(model, optimizer, batches())


def test_the_loaders_own_trials_leave_no_record_in_the_collator():
    *_, loader = make_private(pooling(), one_long_text(0), 1, collator := LongestSoFar())
    next(iter(loader.batch_sampler))
    assert collator.width == 0
    assert len(loader._records([])[0]) == collator.width == 0


def test_a_collators_log_is_whole_after_the_checks():
    log, sizes = [], []

    def collate(records):
        log.extend(records)
        return padded(records)

    model, optimizer, loader = make_private(pooling(), texts(200), 20, collate)
    for batch in loader:
        epoch(model, optimizer, [batch])
        sizes.append(len(batch[0]))
    assert len(log) == sum(sizes)


def test_mixing_in_a_buffer_that_the_collator_reuses_is_found():
    buffer = np.zeros((40, 6), np.float32)

    def collate(records):
        x, y = default_collate(records)
        buffer[: len(x)] = (x - x.mean(0)).numpy()
        return torch.from_numpy(buffer[: len(x)]), y

    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        epoch(*make_private(mlp(), table(), collate=collate))
