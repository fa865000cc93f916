"""No random number that meets a private batch follows a public seed."""

import argparse
import random
import types

import numpy as np
import pytest
import torch
from loops import Case, classify, epoch, make_private, mlp, table
from oracle import Net
from torch.utils.data import default_collate

import privkernels as pk
from privkernels.dp.randomness.holders import held_by

MODULE_GENERATOR = np.random.default_rng(0)


def seed_everything(*_):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)


def states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


GLOBAL = {
    "torch": lambda n: torch.randn(n, 6),
    "numpy": lambda n: torch.from_numpy(np.random.randn(n, 6)).float(),
    "python": lambda n: torch.tensor([[random.random()] for _ in range(n)]),
}
ROUTES = {
    "for": lambda loader: loader,
    "listed": list,
    "next": lambda loader: [next(iter(loader))],
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("library", GLOBAL)
def test_the_loop_draws_from_the_key_and_the_user_keeps_their_states(library, route):
    def run():
        seed_everything()
        model, optimizer, loader = make_private(mlp(), table())
        own = states()
        for x, y in ROUTES[route](loader):
            classify(model, x + (noise := GLOBAL[library](len(x))), y).backward()
            optimizer.step()
            assert states() == own
        assert states() == own
        return noise

    assert not run().equal(run())


@pytest.mark.parametrize("library", GLOBAL)
def test_the_model_draws_from_the_key(library):
    def run():
        seed_everything()
        model = Net(lambda m, x: m.n(x + GLOBAL[library](len(x))), n=mlp())
        return epoch(*make_private(model, table()))

    assert not run().equal(run())


@pytest.mark.parametrize("where", ["loop", "model"])
@pytest.mark.parametrize("seed", [torch.manual_seed, np.random.seed, random.seed])
def test_a_seed_inside_the_loop_is_refused(seed, where):
    def seeded(x, here):
        if here == where:
            seed(0)
            random.random()
        return x

    model = Net(lambda m, x: m.n(seeded(x, "model")), n=mlp())
    with pytest.raises(pk.PrivacyError, match="seeds a global"):
        Case(lambda m, x, y: classify(m, seeded(x, "loop"), y), lambda: model).run()


def test_a_seed_between_steps_or_after_a_look_is_the_users():
    made = make_private(mlp(), table())
    assert next(iter(made[2]))[0].shape == (24, 6)
    for _ in range(2):
        seed_everything()
        own = states()
        epoch(*made, lambda m, x, y: classify(m, x + sum(random.random() for _ in range(999)), y))
        assert states() == own


def forked(shape):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return torch.randn(shape)


@pytest.mark.parametrize(
    "noise",
    [
        lambda shape: torch.randn(shape, generator=torch.Generator().manual_seed(0)),
        lambda shape: torch.from_numpy(np.random.default_rng(0).normal(size=shape)).float(),
        forked,
    ],
)
def test_public_noise_for_each_place_is_refused(noise):
    with pytest.raises(pk.PrivacyError, match="global random generators"):
        Case(lambda m, x, y: classify(m, x + noise(x.shape), y)).run()


def test_the_generators_of_the_function_with_the_loop_run_from_the_key():
    def run():
        own, other = torch.Generator().manual_seed(0), np.random.default_rng(0)
        model, optimizer, loader = make_private(mlp(), table())
        for x, y in loader:
            noise = torch.randn(x.shape, generator=own), torch.tensor(other.random(x.shape))
            classify(model, x + torch.rand(len(x), 1) * sum(noise).float(), y).backward()
            optimizer.step()
        assert other.random() == np.random.default_rng(0).random()
        return torch.stack(noise)

    assert not (run() == run()).any()


@pytest.mark.parametrize("holder", [argparse.Namespace, dict])
def test_the_generators_among_the_loops_settings_run_from_the_key(holder):
    def run():
        settings = holder(rng=np.random.default_rng(0))
        model, optimizer, loader = make_private(mlp(), table())
        for x, y in loader:
            noise = getattr(settings, "__dict__", settings)["rng"].random(x.shape)
            classify(model, x + torch.rand(len(x), 1) * torch.tensor(noise).float(), y).backward()
            optimizer.step()
        return noise

    assert not (run() == run()).any()


def test_the_generators_in_the_loops_closures_run_from_the_key():
    def noising():
        own = np.random.default_rng(0)
        return lambda m, x, y: classify(m, x + torch.tensor(own.random(x.shape)).float(), y)

    model, records = mlp(), table()
    assert not epoch(*make_private(model, records), noising()).equal(
        epoch(*make_private(model, records), noising())
    )


class Lazy(list):
    own = None

    def __getitem__(self, row):
        self.own = self.own or np.random.default_rng(0)
        return self.own.random(), 0


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_that_is_made_on_first_use(workers):
    def run():
        return next(iter(make_private(mlp(), Lazy(range(4)), loader={"num_workers": workers})[2]))[
            0
        ]

    assert not (run() == run()).any()


class Transform:
    shared = np.random.RandomState(0)

    def __init__(self):
        self.python, self.torch = random.Random(0), torch.Generator().manual_seed(0)

    def __call__(self):
        own = self.python.random(), torch.rand((), generator=self.torch).item()
        shared = self.shared.rand(), MODULE_GENERATOR.random()
        return torch.tensor([*own, *shared, np.random.rand(), torch.rand(()).item()])


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.transforms = [Transform()]

    def __len__(self):
        return 4

    def __getitem__(self, row):
        return self.transforms[0](), 0


@pytest.mark.parametrize("route", ["here", "workers", "accelerate"])
def test_the_generators_that_a_data_set_holds_run_from_the_key(route):
    def run():
        seed_everything()
        Transform.shared.seed(0)
        MODULE_GENERATOR.bit_generator.state = np.random.default_rng(0).bit_generator.state
        options = (
            {"num_workers": 1, "worker_init_fn": seed_everything} if route == "workers" else {}
        )
        model, optimizer, loader = make_private(mlp(), data := Augmented(), loader=options)
        if route == "accelerate":
            loader = pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(loader)
        ((x, y),) = loader
        epoch(model, optimizer, [(x, y)])
        assert data.transforms[0].python.getstate() == random.Random(0).getstate()
        return x.numpy()

    assert not (run() == run()).any()


def test_generators_are_found_in_closures_and_modules():
    own = np.random.default_rng(1)
    assert held_by(lambda: own.random()) == [own.bit_generator]
    assert not held_by(random.randint, np.random.rand.__self__, torch.default_generator)
    (utils := types.ModuleType("utils")).__dict__.update(__file__="utils.py", rng=own)
    assert held_by(eval("lambda: utils.rng.random()", {"utils": utils})) == [own.bit_generator]


def test_a_collator_that_seeds_itself_goes_by_the_rows_places():
    def collate(records):
        np.random.seed(0)
        x, y = default_collate(records)
        return x + GLOBAL["numpy"](len(x)), y

    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        Case(collate=collate).run()


def test_mixing_on_a_coin_of_torchs_is_refused():
    def collate(records):
        x, y = default_collate(records)
        return (x + x.flip(0) if torch.rand(1) < 0.3 else x), y

    with pytest.raises(pk.PrivacyError, match="another's gradient"):
        Case(collate=collate).run()
