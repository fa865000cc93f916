"""All of a person's rows are protected together."""

import collections

import numpy as np
import pytest
import torch
from loops import (
    STRICT,
    classify,
    clipped,
    epoch,
    make_private,
    mlp,
    padded,
    pooling,
    record_gradients,
    table,
    texts,
)
from oracle import Net, relative_error
from scipy import stats
from torch import nn, randn
from torch.utils.data import DataLoader

import privkernels as pk

pytestmark = STRICT
UNITS = list("abacabdcefggfaebhhhijjkg")  # of one to four rows


def unit_gradients(model, loss, records, collate=None, units=UNITS):
    rows = record_gradients(model, loss, records, collate)
    return torch.stack([rows[[unit == u for u in units]].mean(0) for unit in dict.fromkeys(units)])


def tied():
    model = Net(lambda m, x: m.e(x).sum(1).tanh() @ m.e.weight.T, e=nn.Embedding(30, 16, 0))
    return model


def images():
    return [(randn(2, 3, 3), torch.tensor(i % 3)) for i in range(24)]


def convolutional():
    return nn.Sequential(
        nn.Conv2d(2, 64, 2), nn.GroupNorm(2, 64), nn.Conv2d(64, 8, 2), nn.Flatten()
    )


def row_by_row():
    return Net(lambda m, x: torch.stack([m.n(row) for row in x]), n=mlp())


def twice(model, x, y):
    return classify(model, x, y) + model(x.sin()).square().mean()


def reordered(model, x, y):
    order = x[:, 0].argsort()
    return classify(model, x[order], y[order])


def through_numpy(model, x, y):
    return classify(model, torch.from_numpy(x.numpy()).to(x.dtype), y)


def wholly_through_numpy(model, x, y):
    return classify(model, *(torch.from_numpy(t.numpy()) for t in (x, y)))


CASES = {
    "mlp": (mlp, classify, table, None),
    "padded": (pooling, classify, texts, padded),
    "tied": (tied, classify, texts, padded),
    "convolutional": (convolutional, classify, images, None),
    "row by row": (row_by_row, classify, table, None),
    "two calls": (mlp, twice, table, None),
    "reordered": (mlp, reordered, table, None),
    "through numpy": (mlp, through_numpy, table, None),
    "wholly through numpy": (mlp, wholly_through_numpy, table, None),
}


@pytest.mark.filterwarnings("ignore:.*one example at a time")
@pytest.mark.parametrize(("most", "views"), [(None, 1), (9, 1), (None, 2)])
@pytest.mark.parametrize("name", CASES)
def test_a_units_rows_are_averaged_and_clipped_once(name, most, views):
    make, loss, data, collate = CASES[name]
    model, records = make(), data()
    gradients = unit_gradients(model, loss, records, collate)
    bound = gradients.norm(dim=1).median().item()
    model, optimizer, loader = make_private(
        model, records, 11, collate,
        units=UNITS, rows_per_unit=4, max_grad_norm=bound, augmentation_multiplicity=views,
        trust_loop="numpy" in name,
    )  # fmt: skip
    if most:
        loader = pk.BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=most, optimizer=optimizer
        ).__enter__()
    assert optimizer.expected_batch_size == 11
    assert relative_error(epoch(model, optimizer, loader, loss), clipped(gradients, bound)) < 2e-5


@pytest.mark.filterwarnings("ignore:noise_generator is seeded")
def test_units_are_poisson_sampled_and_their_rows_drawn_evenly():
    units = np.repeat(np.arange(8), [1, 2, 3, 6, 1, 1, 9, 1])
    np.random.default_rng(0).shuffle(units)
    _, _, loader = make_private(
        mlp(), list(range(24)), 2, units=units, rows_per_unit=3, noise_generator=pk.NoiseStream(0)
    )
    assert len(loader) == 4
    taken, sizes = torch.zeros(24), np.bincount(units)
    for batch in (batch for _ in range(300) for batch in loader):
        rows = batch.tolist()
        taken[rows] += 1
        assert len(set(rows)) == len(rows)
        assert all(n == min(3, sizes[u]) for u, n in collections.Counter(units[rows]).items())
    chances = np.minimum(1, 3 / sizes[units]) / 4
    low, high = stats.binom.interval(1 - 1e-4, 1200, chances)
    assert ((low <= taken.numpy()) & (taken.numpy() <= high)).all()


def test_epsilon_is_that_of_the_units():
    engine, model = pk.PrivacyEngine(), mlp()
    made = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=DataLoader(table(), 4),
        target_epsilon=2,
        target_delta=1e-6,
        epochs=2,
        max_grad_norm=1,
        units=UNITS,
        rows_per_unit=2,
    )
    for _ in range(2):
        epoch(*made)
    assert engine.accountant.history == [(made[1].noise_multiplier, 1 / 3, 6)]
    assert 1.99 < engine.get_epsilon(1e-6) <= 2
    assert "δ = 1e-06, for adding or removing one unit, with all its rows" in engine.statement()


@pytest.mark.parametrize(
    "ids",
    [
        lambda codes: codes,
        lambda codes: np.array(codes) * 1.5,
        lambda codes: torch.tensor(codes) * 10**15,
        lambda codes: list(torch.tensor(codes)),
        lambda codes: np.array([f"é{code}" for code in codes]),
        lambda codes: [("ward", code) for code in codes],
    ],
)
def test_any_kind_of_id(ids):
    made = make_private(mlp(), table(), 100, units=ids([i % 5 for i in range(24)]), rows_per_unit=2)
    assert made[1].expected_batch_size == 5
    assert len(next(iter(made[2]))[0]) == 10


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"units": UNITS[1:]}, "23 ids"),
        ({"units": "patient"}, "one id for each row"),
        ({"units": np.zeros((24, 1))}, "shape"),
        ({"units": [*UNITS[1:], None]}, "row 23"),
        ({"units": np.r_[np.nan, np.zeros(23)]}, "row 0"),
        ({"units": [1] * 23 + ["1"]}, "as text and as a number"),
        ({"units": UNITS, "rows_per_unit": 0}, "rows_per_unit"),
        ({"rows_per_unit": 2}, "needs units"),
        ({"units": UNITS, "poisson_sampling": False}, "poisson_sampling"),
    ],
)
def test_bad_units_are_named(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        make_private(mlp(), table(), **options)


@pytest.mark.parametrize("loss", [classify, through_numpy])
def test_a_collator_that_reorders_would_split_people(loss):
    def sorting(records):
        return torch.utils.data.default_collate(sorted(records, key=lambda r: r[0][0].item()))

    made = make_private(
        mlp(),
        table(),
        collate=sorting,
        units=UNITS,
        rows_per_unit=4,
        trust_loop=loss is through_numpy,
    )
    with pytest.raises(pk.PrivacyError, match="in their order"):
        epoch(*made, loss)


def test_a_unit_cut_in_two_by_the_loop():
    model, _, loader = make_private(mlp(), table(), units=[0] * 12 + [1] * 12, rows_per_unit=12)
    x, y = next(iter(loader))
    classify(model, x[:5], y[:5]).backward()
    with pytest.raises(pk.PrivacyError, match="twice"):
        classify(model, x[5:], y[5:]).backward()


@pytest.mark.parametrize("rows_per_unit", [1, 4])
def test_a_batch_from_elsewhere_could_hold_all_of_one_person(rows_per_unit):
    model, optimizer, _ = make_private(mlp(), table(), units=UNITS, rows_per_unit=rows_per_unit)
    with pytest.raises(pk.PrivacyError, match=r"private (data )?loader"):
        epoch(model, optimizer, DataLoader(table(), 8))


def test_rows_and_people_do_not_share_a_ledger():
    made = make_private(mlp(), table(), noise_multiplier=1)
    epoch(*made)
    with pytest.raises(pk.PrivacyError, match="same units"):
        make_private(made[0], table(), units=UNITS)
    _, optimizer, _ = make_private(made[0], table(), units=UNITS, other_people=True)
    with pytest.raises(pk.PrivacyError, match="same units"):
        optimizer.load_state_dict(made[1].state_dict())
