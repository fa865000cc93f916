"""The invariant itself: through the whole loop, one unit adds at most one clip norm."""

import contextlib
import copy
import math
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import STRICT, epoch, make_private, masked_mean
from oracle import Net, flat
from torch import nn, randn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate

import privkernels as pk
from privkernels.audit.membership import one_run
from privkernels.dp.accounting.correlation import Plan

pytestmark = [STRICT, pytest.mark.filterwarnings("ignore:noise_generator is seeded")]
D, BOUND = 4, 0.3


def pad(records, length=0):
    x = pad_sequence([x for x, _ in records], batch_first=True)
    mask = (
        torch.arange(max(length, x.shape[1])) < torch.tensor([len(x) for x, _ in records])[:, None]
    )
    return (
        F.pad(x, (0, 0, 0, mask.shape[1] - x.shape[1])),
        mask,
        torch.stack([y for _, y in records]),
    )


def changed(change):
    return lambda records: (lambda x, mask, y: (change(x), mask, y))(*pad(records))


class Image(torch.Tensor):
    """As torchvision's and MONAI's tensors are."""


def logged(m, x, k, y):
    out = m(x, k)
    loss = F.cross_entropy(out, y)
    m.log = [loss.item() * len(y), (out.argmax(1) == y).float().mean().item()]
    return loss


def proximal(m):
    return sum((p - 1).square().sum() for p in m.parameters()) / 10


def each(out, y):
    return F.cross_entropy(out, y, reduction="none")


# Each stage has its sound choices first, and then its unsound ones.
COLLATORS = (
    [pad, lambda r: pad(r, 30), changed(torch.tanh), changed(lambda x: F.normalize(x, dim=2))],
    [
        changed(lambda x: x / x.abs().max()),
        changed(lambda x: x - x.mean((0, 1))),
        changed(lambda x: x + x.roll(1, 0)),
    ],
)
STEPS = (
    [
        lambda x: x,
        lambda x: x.clamp(-2, 2),
        lambda x: x.view(len(x), -1).sin().view(x.shape),
        lambda x: x.mul_(0.5),
    ],
    [
        lambda x: x / x.std(0).mean(),
        lambda x: x + x.flip(0),
        lambda x: x / x.norm().item(),
        lambda x: x / (x.abs().max().item() + 1e-3),
        lambda x: x / max(x.abs().flatten().tolist()),
        lambda x: x / float(np.std(x.numpy())),
        lambda x: torch.from_numpy(x.numpy() - x.numpy().mean(0)),
        lambda x: x - torch.tensor(x[:, 0].tolist()).mean(0),
        lambda x: x / 30 if x.abs().max() > 10 else x,
    ],
)
# These leave torch, but keep the rows apart. Only PrivateStep can check that.
STEPS_IN_PYTHON = [
    lambda x: torch.from_numpy(np.tanh(x.numpy())),
    lambda x: torch.stack([row / (1 + row.abs().max().item()) for row in x]),
]
LAYERS = (
    [
        lambda: nn.Linear(D, D),
        lambda: nn.LayerNorm(D),
        lambda: nn.Sequential(nn.Linear(D, D), nn.Tanh()),
        nn.PReLU,
    ],
    [
        lambda: Net(lambda m, x: x - m.a(x).mean(0), a=nn.Linear(D, D)),
        lambda: Net(lambda m, x: m.a(x).softmax(1), a=nn.Linear(D, D)),
    ],
)
POOLS = (
    [
        masked_mean,
        lambda h, mask: h[:, 0],
        lambda h, mask: h.masked_fill(~mask[..., None], -9).amax(1),
    ],
    [lambda h, mask: h.mean(1), lambda h, mask: h[:, -1]],
)
LOSSES = (
    [
        lambda m, x, k, y: F.cross_entropy(m(x, k), y),
        lambda m, x, k, y: (each(m(x, k), y) * (1 + y)).sum() / len(y),
        lambda m, x, k, y: F.softplus(m(x, k) - m(-x, k)).mean(),
        lambda m, x, k, y: each(m(x, k), y).mean() + m.pooled.square().mean(),
        lambda m, x, k, y: F.cross_entropy(m(x, k), y) + proximal(m),
        logged,
    ],
    [
        lambda m, x, k, y: each(m(x, k), y).square().mean().sqrt(),
        lambda m, x, k, y: (each(m(x, k), y) * k.sum(1)).sum() / k.sum(),
        lambda m, x, k, y: F.cross_entropy(m(x, k) @ m(-x, k).T, torch.arange(len(y))),
        lambda m, x, k, y: each(m(x, k), y).mean() + m.pooled.norm(),
        lambda m, x, k, y: each(m(x, k), y).logsumexp(0),
        lambda m, x, k, y: (each(m(x, k), y) * k.sum(1)).mean() / k.sum().item(),
        lambda m, x, k, y: (lambda loss: loss / (1 + loss.item()))(F.cross_entropy(m(x, k), y)),
        lambda m, x, k, y: F.cross_entropy(m(x, k), y) * (1 + proximal(m) * y.numpy().mean()),
    ],
)
ROW_LOSSES = (  # for PrivateStep
    [
        lambda m, x, k, y: each(m(x, k), y),
        lambda m, x, k, y: each(m(x, k), y) * torch.tensor([1 + label for label in y.tolist()]),
        lambda m, x, k, y: each(m(x, k), y) + proximal(m),
    ],
    [
        lambda m, x, k, y: each(m(x, k), y) / np.bincount(y.numpy()).max(),
        lambda m, x, k, y: (lambda own: own / own.max().item())(each(m(x, k), y)),
        lambda m, x, k, y: each(m(x, k), y) * each(m(x, k), y).softmax(0),
    ],
)


def private_epoch(model, optimizer, loader, losses):
    """As `epoch`, through PrivateStep."""
    step = pk.PrivateStep(optimizer, lambda batch: losses(model, *batch))
    for batch in loader:
        step(batch)
    return flat(p.grad for p in model.parameters()) * optimizer.expected_batch_size


@pytest.mark.parametrize("seed", range(120))
def test_one_hostile_unit_is_refused_or_moves_the_sum_by_one_clip_norm(seed):
    dice, sound = random.Random(seed), []
    torch.manual_seed(seed)

    def pick(stage):
        sound.append(dice.random() > 0.14)
        return dice.choice(stage[not sound[-1]])

    collate, pool = pick(COLLATORS), pick(POOLS)
    if dice.random() < 0.3:
        steps = STEPS[0] + STEPS_IN_PYTHON, STEPS[1]
        train, change, reduce = private_epoch, pick(steps), pick(ROW_LOSSES)
    else:
        train, change, reduce = epoch, pick(STEPS), pick(LOSSES)
    kind = dice.choice([torch.Tensor, torch.Tensor, Image])

    def batch_of(records):
        x, mask, y = collate(records)
        return x.as_subclass(kind), mask, y

    def run(m, x, mask):
        m.pooled = pool(m.layers(x), mask)
        return m.head(m.pooled)

    layers = nn.Sequential(*(pick(LAYERS)() for _ in range(dice.randint(1, 2))))
    model, most = Net(run, layers=layers, head=nn.Linear(D, 3)), dice.choice([1, 1, 3])
    shortest = dice.randint(1, 6)
    lengths = range(shortest, shortest + dice.choice([1, 6]))
    units = [u for u in range(dice.randint(5, 40)) for _ in range(dice.randint(1, most))]
    records = [(randn(dice.choice(lengths), D), torch.tensor(dice.randrange(3))) for _ in units]
    size, length = dice.choice([1, 30, 1e4, math.nan]), dice.choice([shortest, 25])
    hostile = [(size * randn(length, D), torch.tensor(0)) for _ in range(most)]
    place = dice.randint(0, len(records))

    def total(records, units):
        people = {"units": units, "rows_per_unit": most} if most > 1 else {}
        made = make_private(
            copy.deepcopy(model), records, 999, batch_of,
            max_grad_norm=BOUND, noise_generator=pk.NoiseStream(seed), **people,
        )  # fmt: skip
        return train(*made, lambda m, x, mask, y: reduce(m, change(x), mask, y))

    if not all(sound):  # a model that mixes rows may first be put on the slow path
        warnings.simplefilter("ignore")
    with contextlib.nullcontext() if all(sound) else contextlib.suppress(pk.PrivacyError):
        larger = total(
            [*records[:place], *hostile, *records[place:]],
            [*units[:place], *[99] * most, *units[place:]],
        )
        assert (larger - total(records, units)).norm() <= BOUND * 1.001


DRAWS = {
    "torch": lambda count: randn(count),
    "NumPy": lambda count: torch.from_numpy(np.random.randn(count)).float(),
    "Python": lambda count: torch.tensor([random.gauss(0, 1) for _ in range(count)]),
}


@pytest.mark.parametrize("place", ["collator", "loop", "model", "PrivateStep"])
@pytest.mark.parametrize("source", DRAWS)
def test_random_numbers_follow_the_secret_key_and_no_public_seed(source, place):
    """One more row shifts the others along the batch. Whoever knew each place's noise would see
    all of them move, which no clipping bounds."""

    def noised(x, here):
        return x + DRAWS[source](len(x))[:, None] if place in here else x

    def collate(records):
        x, y = default_collate(records)
        return noised(x, ["collator"]), y

    def losses(m, x, y):
        return each(m(noised(x, ["loop", "PrivateStep"])), y)

    records = [(randn(D), torch.tensor(i % 3)) for i in range(20)]
    model = Net(lambda m, x: m.head(noised(x, ["model"])), head=nn.Linear(D, 3))

    def total(key, seed):
        for reseed in (torch.manual_seed, np.random.seed, random.seed):
            reseed(seed)
        made = make_private(
            copy.deepcopy(model), records, None, collate, noise_generator=pk.NoiseStream(key)
        )
        if place == "PrivateStep":
            return private_epoch(*made, losses)
        return epoch(*made, lambda *batch: losses(*batch).mean())

    assert torch.equal(total(key=0, seed=0), total(key=0, seed=1))
    assert (total(key=0, seed=0) - total(key=1, seed=0)).norm() > 0.1


def audit(count, rate, steps, rows_per_unit=1, protect_people=False):
    """Each canary is a person whose rows all push one weight of their own. The run claims ε = 3."""
    included = np.random.default_rng(0).random(count) < 0.5
    rows = torch.from_numpy(np.flatnonzero(included).repeat(rows_per_unit))
    model, engine = nn.Embedding(count, 1), pk.PrivacyEngine()
    nn.init.zeros_(model.weight)
    people = {"units": rows, "rows_per_unit": rows_per_unit} if protect_people else {}
    units = len(rows) // (rows_per_unit if protect_people else 1)
    budget = {"target_epsilon": 3, "target_delta": 1e-5, "sample_rate": rate, "steps": steps}
    plan = Plan(pk.dp.get_noise_multiplier(**budget), rate, steps)
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1),
        data_loader=DataLoader(TensorDataset(rows), math.ceil(units * rate)),
        noise_multiplier=plan.sigma,
        max_grad_norm=1,
        noise_generator=pk.NoiseStream(0),
        **people,
    )
    for (batch,) in (batch for _ in range(round(steps * rate)) for batch in loader):
        optimizer.zero_grad()
        (-100 * model(batch)).mean().backward()
        optimizer.step()
    assert engine.get_epsilon(1e-5) == pytest.approx(3, abs=0.01)
    return one_run.lower_bound(model.weight.detach()[:, 0].numpy(), included, plan, 1e-5)


def test_canaries_show_two_thirds_of_a_full_batch_runs_epsilon():
    assert 2 <= audit(400_000, 1, 1) < 3


@pytest.mark.parametrize("rows_per_unit", [1, 3])
def test_canaries_stay_under_a_sampled_runs_epsilon(rows_per_unit):
    assert 1 < audit(50_000, 0.5, 4, rows_per_unit, protect_people=rows_per_unit > 1) < 3


@pytest.mark.parametrize("fault", ["half the noise", "no clipping", "rows for people"])
def test_canaries_catch_a_broken_mechanism(fault, monkeypatch):
    if fault == "half the noise":
        monkeypatch.setattr(
            pk.dp.mechanism.clipping.FlatClipping, "gradient_noise", lambda _, s: s / 2
        )
    if fault == "no clipping":
        monkeypatch.setattr(
            pk.dp.mechanism.clipping.FlatClipping, "factors", lambda _, n, c: n * 0 + 1
        )
    assert audit(50_000, 0.5, 4, 3 if fault == "rows for people" else 1) > 3
