"""What was spent is never forgotten, and is put in plain words."""

import copy
import gc
import io
import math
import pickle
import weakref

import pytest
import torch
from loops import Case, classify, epoch, make_private, mlp, table
from scipy import stats
from torch.utils.data import DataLoader

import privkernels as pk
from privkernels.dp.accounting import Accountant


def start(model=None, sigma=1.0, **options):
    engine = pk.PrivacyEngine(accountant="rdp")
    return engine, make_private(
        model or mlp(), table(), 8, engine=engine, noise_multiplier=sigma, **options
    )


def saved(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("route", ["wrapper", "inner", "before wrapping"])
def test_the_optimizers_state_carries_the_budget(route):
    first, made = start()
    epoch(*made)
    state = saved(made[1] if route == "wrapper" else made[1].original_optimizer)
    assert made[1]._stream.state_dict()["key"] not in str(state)
    second, model = pk.PrivacyEngine(accountant="rdp"), mlp()
    plain = torch.optim.SGD(model.parameters(), lr=0)
    if route == "before wrapping":
        plain.load_state_dict(state)
    again = second.make_private(
        module=model, optimizer=plain, data_loader=DataLoader(table(), 8),
        noise_multiplier=2, max_grad_norm=1,
    )  # fmt: skip
    if route != "before wrapping":
        (again[1] if route == "wrapper" else plain).load_state_dict(state)
    assert second.get_epsilon(1e-5) == first.get_epsilon(1e-5)
    epoch(*again)
    assert second.accountant.history == [(1, 1 / 3, 3), (2, 1 / 3, 3)]


def test_loading_neither_refunds_nor_charges_twice():
    engine, made = start()
    epoch(*made)
    early = saved(made[1])
    epoch(*made)
    branches = []
    for _ in range(2):
        branch, other = start()
        other[1].load_state_dict(early)
        epoch(*other)
        branches.append(saved(other[1]))
    for state, steps in zip(
        [early, saved(made[1]), *branches, *branches], [6, 6, 9, 12, 12, 12], strict=True
    ):
        made[1].load_state_dict(state)
        assert len(engine.accountant) == steps
    branch.accountant.load_state_dict(engine.accountant.state_dict())
    assert len(branch.accountant) == 12


def test_a_state_that_names_no_run_still_loads():
    engine, made = start()
    epoch(*made)
    made[1].load_state_dict(torch.optim.SGD(made[0].parameters(), lr=0).state_dict())
    engine.accountant.load_state_dict({"history": [(1.0, 1 / 3, 2)], "mechanism": "rdp"})
    assert len(engine.accountant) == 3
    engine.accountant.load_state_dict({"history": [(1.0, 1 / 3, 7)], "mechanism": "rdp"})
    assert len(engine.accountant) == 7
    with pytest.raises(ValueError, match="steps"):
        engine.accountant.load_state_dict({"history": [(1.0, 0.5, -7)]})


@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: m.to_standard_module(), torch.nn.Sequential]
)
def test_the_budget_survives_wrapping_the_model_again(wrap):
    _, made = start()
    epoch(*made)
    engine, again = start(wrap(made[0]))
    epoch(*again)
    assert len(engine.accountant) == 6
    epoch(*make_private(again[0], table(), 8, engine=engine, noise_multiplier=1))
    assert len(engine.accountant) == 9


def test_an_engine_is_pickled_with_its_budget_and_lets_models_go():
    engine, models = pk.PrivacyEngine(), []
    for _ in range(4):
        made = make_private(mlp(), table(), engine=engine, noise_multiplier=1)
        epoch(*made)
        models.append(weakref.ref(made[0]))
    key = made[1]._stream.state_dict()["key"]
    gc.collect()
    assert [model() is None for model in models] == [True] * 3 + [False]
    assert key.encode() not in pickle.dumps(engine)
    twin = pickle.loads(pickle.dumps(engine))
    epoch(*make_private(mlp(), table(), engine=twin, noise_multiplier=1))
    epoch(*made)
    twin.accountant.load_state_dict(engine.accountant.state_dict())
    assert (len(engine.accountant), len(twin.accountant)) == (5, 6)


@pytest.mark.filterwarnings("ignore:noise_generator is seeded")
def test_zero_gradients_are_noised_and_charged():
    engine, made = start(noise_generator=pk.NoiseStream(0))  # noise on a grid is now and then 0
    assert epoch(*made, lambda m, x, y: 0 * classify(m, x, y)).all()
    assert engine.accountant.history == [(1, 1 / 3, 3)]


def test_draws_that_are_never_stepped_on():
    model, optimizer, loader = start()[1]
    with pytest.raises(pk.PrivacyError, match="got no step"):
        epoch(model, optimizer, list(loader)[1:])
    model, optimizer, loader = make_private(mlp(), table())
    next(iter(loader))
    with pytest.raises(pk.PrivacyError, match="saw none of its batch"):
        optimizer.step()


def test_an_old_batch_does_not_pass_for_a_fresh_one_of_its_size():
    engine = pk.PrivacyEngine()
    model, optimizer, loader = make_private(mlp(), table(), engine=engine, noise_multiplier=1)
    old = next(iter(loader))
    epoch(model, optimizer, [old])
    next(iter(loader))
    with pytest.warns(UserWarning, match="without amplification"):
        epoch(model, optimizer, [old])
    assert engine.accountant.history == [(1, 1, 1), (0.5, 1, 1)]
    assert "not freshly sampled" in engine.statement()


@pytest.mark.parametrize(("sigma", "steps"), [(5, 1), (20, 30), (0.5, 1)])
def test_the_attackers_success_is_that_of_the_best_test(sigma, steps):
    accountant = Accountant("rdp")
    accountant.history = [(sigma, 1.0, steps)]
    best = stats.norm.cdf(math.sqrt(steps) / sigma / 2)
    assert best - 1e-12 <= accountant.attack_success() < best + 1e-4


def test_the_statement():
    engine = pk.PrivacyEngine()
    assert "ε = 0, δ = 1e-05" in engine.statement()
    sigma = pk.get_noise_multiplier(
        target_epsilon=3, target_delta=1e-5, sample_rate=1 / 30, steps=600
    )
    engine.accountant.history = [(sigma, 1 / 30, 600)]
    text = engine.statement()
    for words in ("600 steps", "ε = 3,", "one row", "at most 63.0", "Assumptions"):
        assert words in text
    assert "could not be traced" not in text
    assert Case().run().statement().startswith("No guarantee")
    with pytest.warns(UserWarning, match="seeded"):
        seeded = Case().run(noise_multiplier=1, noise_generator=pk.NoiseStream(0))
    assert "not private" in copy.deepcopy(seeded).statement()
    lost = Case(lambda m, x, y: classify(m, torch.tensor(x.tolist()), y)).run(
        noise_multiplier=1, trust_loop=True
    )
    assert "could not be traced" in lost.statement(1e-6)


@pytest.mark.filterwarnings("ignore:batches were drawn")
def test_old_unused_draws_do_not_vouch_for_another_loaders_batches():
    with pytest.warns(UserWarning, match="seeded"):
        made = make_private(mlp(), table(), 8, noise_generator=pk.NoiseStream(0), trust_loop=True)
    model, optimizer, loader = made
    sizes = [len(y) for _ in range(30) for _, y in loader]
    size = next(size for size in sizes if size not in sizes[:2] + sizes[-2:])
    with pytest.warns(UserWarning, match="without amplification"):
        epoch(model, optimizer, DataLoader(table(size), size))


def test_another_private_loaders_batches_earn_no_amplification():
    engine, (model, _, larger) = start()
    _, optimizer, _ = make_private(model, table(), 1, engine=engine, noise_multiplier=1)
    with pytest.warns(UserWarning, match="without amplification"):
        epoch(model, optimizer, larger)
    assert engine.accountant.history == [(0.5, 1, 3)]
    model, optimizer, _ = make_private(mlp(), table(), units=[0] * 24)
    with pytest.raises(pk.PrivacyError, match="its own private data loader"):
        epoch(model, optimizer, larger)


def test_an_assigned_accountant_takes_over():
    earlier, made = start()
    epoch(*made)
    engine, made = start()
    epoch(*made)
    engine.accountant = pickle.loads(pickle.dumps(earlier.accountant))
    epoch(*made)
    assert len(engine.accountant) == len(start(made[0])[0].accountant) == 9


def test_the_budget_follows_whatever_was_trained():
    body, head = torch.nn.Linear(6, 6).requires_grad_(False), mlp()
    _, made = start(torch.nn.Sequential(body, head))
    epoch(*made)
    assert not len(start(torch.nn.Sequential(body, mlp()))[0].accountant)
    body.requires_grad_()
    epoch(*made)
    assert len(start(torch.nn.Sequential(body, mlp()))[0].accountant) == 6
    head[0], head[2] = torch.nn.Linear(6, 16), torch.nn.Linear(16, 3)  # as merging an adapter does
    assert len(start(head)[0].accountant) == 6


def test_an_optimizer_that_accelerate_has_wrapped():
    model, engine = mlp(), pk.PrivacyEngine()
    plain = torch.optim.SGD(model.parameters(), lr=0)
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    accelerator.sync_gradients = True  # the whole process's, which a refused trainer leaves off
    made = engine.make_private(
        module=model,
        optimizer=accelerator.prepare(plain),
        data_loader=DataLoader(table(), 8),
        noise_multiplier=1,
        max_grad_norm=1,
    )
    epoch(*made)
    resumed, again = start()
    again[1].load_state_dict(saved(plain))
    assert len(resumed.accountant) == 3
