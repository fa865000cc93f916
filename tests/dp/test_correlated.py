import copy
import itertools
import os
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import flat, relative_error
from scipy import linalg, special
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import privkernels as pk
from privkernels.dp.accounting.correlation import Correlation, Plan

pytestmark = pytest.mark.filterwarnings("ignore:noise_generator is seeded")
PLAN = Plan(2.0, 1 / 4, 12, Correlation(4, 3, 0.5))
X = torch.randn(24, 5, generator=torch.Generator().manual_seed(0))
Y = torch.arange(24) % 3


class Loop:
    def __init__(self, plan=PLAN, rows=24, workers=0, order=None, engine=None, **options):
        torch.manual_seed(0)
        model = nn.Linear(5, 3)
        model.idle = nn.Parameter(torch.zeros(20_000))  # its gradient is the noise
        data = TensorDataset(X[:rows], Y[:rows], torch.arange(rows))
        data = order(data) if order else data
        self.engine, self.rows, self.noise = engine or pk.PrivacyEngine(), [], []
        self.model, self.optimizer, self.loader = self.engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            data_loader=DataLoader(data, 6, num_workers=workers),
            noise_multiplier=plan.sigma,
            _plan=plan,
            **{"max_grad_norm": 0.5, **options},
        )

    def step(self, batch):
        self.optimizer.zero_grad()
        F.cross_entropy(self.model(batch[0]), batch[1]).backward()
        self.optimizer.step()
        self.rows.append(torch.Tensor(batch[2].tolist()).long().tolist())
        self.noise.append(self.model.idle.grad * self.optimizer.expected_batch_size)

    def run(self, steps):
        for batch in itertools.islice(itertools.chain(*[self.loader] * 9), steps):
            self.step(batch)
        return self

    def saved(self):
        return copy.deepcopy(self.optimizer.state_dict())


def assert_correlated(noise):
    weights = [special.binom(0.5, j) * (-1) ** j for j in range(3)]
    mixing = np.tril(linalg.toeplitz(np.r_[weights, np.zeros(len(noise) - 3)]))
    np.testing.assert_allclose(torch.stack(noise).cov(), mixing @ mixing.T, atol=0.06)


def assert_bins(rows):
    assert sorted(itertools.chain(*rows[:4])) == [*range(24)]
    assert rows[4:] == rows[:-4]


def test_each_row_has_one_place_and_each_step_takes_back_earlier_noise():
    loop = Loop().run(12)
    assert_bins(loop.rows)
    assert_correlated(loop.noise)
    assert loop.rows != Loop().run(4).rows * 3
    assert len(loop.engine.accountant) == 12
    assert "correlated" in loop.engine.statement()


def test_the_bins_are_independent_and_uniform():
    sampler, counts = Loop().optimizer._mechanism.sampler, np.zeros((4, 4))
    for seed in range(800):
        sampler.assign(pk.NoiseStream(seed))
        own = {row: turn for turn in range(4) for row in sampler.sample(None)[0]}
        counts[own[0], own[1]] += 1
    assert 28 < counts.min() < counts.max() < 75


def test_a_persons_rows_are_averaged_and_clipped_once():
    people = np.arange(24) // 3
    loop = Loop(PLAN._replace(sigma=1e-7), units=people, rows_per_unit=2)
    for batch in itertools.chain(loop.loader, loop.loader):
        model = nn.Linear(5, 3).double()
        model.load_state_dict(loop.model.state_dict(), strict=False)
        loop.step(batch)
        rows, total = np.array(loop.rows[-1], int), torch.zeros(18, dtype=torch.float64)
        for own in (rows[people[rows] == person] for person in set(people[rows])):
            loss = F.cross_entropy(model(X[own].double()), Y[own])
            grad = flat(torch.autograd.grad(loss, [*model.parameters()]))
            total += grad * min(1, 0.5 / grad.norm())
        found = flat([loop.model.weight.grad, loop.model.bias.grad])
        assert (found - total / 2).norm() < 1e-4
    drawn = [sorted(set(people[rows])) for rows in loop.rows]
    assert drawn[:4] == drawn[4:]


@pytest.mark.parametrize("workers", [0, 1])
def test_breaking_off_looking_and_micro_batches_keep_the_order(workers):
    loop = Loop(workers=workers).run(3)
    next(iter(loop.loader))
    loop.run(5)
    assert_bins(loop.rows)
    parts = {"data_loader": loop.loader, "optimizer": loop.optimizer}
    with pk.BatchMemoryManager(max_physical_batch_size=2, **parts) as pieces:
        for batch in pieces:
            loop.optimizer.zero_grad()
            F.cross_entropy(loop.model(batch[0]), batch[1]).backward()
            loop.optimizer.step()
    assert [run.release().spans for run in loop.engine.accountant.runs.values()] == [((0, 12),)]


@pytest.mark.parametrize("fault", ["skipped", "again", "other", "noise", "bound"])
def test_what_the_bound_does_not_cover_is_refused(fault):
    loop = Loop(noise_generator=pk.NoiseStream(1))
    batches = iter(loop.loader)
    loop.step(batch := next(batches))
    if fault != "again":
        batch = next(batches)
    if fault == "skipped":
        batch = next(batches)
    batch = (X[:1], Y[:1], Y[:1]) if fault == "other" else batch
    loop.optimizer.noise_multiplier /= 1 + (fault == "noise")
    loop.optimizer.max_grad_norm *= 1 + (fault == "bound")
    cause = "cannot be traced" if fault == "other" else "correlated noise"
    with pytest.raises(pk.PrivacyError, match=cause):
        loop.step(batch)
    assert len(loop.engine.accountant) == 1


def test_a_resumed_run_keeps_its_bins_and_earlier_noise_but_draws_afresh():
    whole = Loop().run(5)
    state = whole.saved()
    assert whole.optimizer._mechanism.secret()["key"]["key"] not in str(state)
    resumed = Loop()
    resumed.optimizer.load_state_dict(state)
    whole.run(7), resumed.run(7)
    assert resumed.rows == whole.rows[5:]
    assert_correlated(whole.noise[:5] + resumed.noise)
    assert relative_error(resumed.noise[0], whole.noise[5]) > 1
    planned = whole.engine.get_epsilon(1e-5)
    assert resumed.engine.get_epsilon(1e-5) == planned

    resumed.engine.accountant.load_state_dict(whole.engine.accountant.state_dict())
    assert len(resumed.engine.accountant) == 19
    assert resumed.engine.get_epsilon(1e-5) > 1.2 * planned


def test_a_finished_run_leaves_no_key(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVKERNELS_KEYS", str(tmp_path))
    (loop := Loop().run(PLAN.steps - 1)).saved()
    assert len([*tmp_path.iterdir()]) == 1
    loop.run(1).saved()
    assert not [*tmp_path.iterdir()]


def test_resuming_needs_the_key_and_the_same_units(tmp_path):
    loop = Loop().run(5)
    loop.engine.save_checkpoint(path=tmp_path / "saved", module=loop.model)
    again = Loop()
    again.engine.load_checkpoint(path=tmp_path / "saved", module=again.model)
    assert again.run(1).rows == [loop.rows[1]]
    with pytest.raises(pk.PrivacyError, match="other rows"):
        Loop(rows=23).optimizer.load_state_dict(loop.saved())
    other = Loop(PLAN._replace(steps=20))
    with pytest.warns(UserWarning, match="adds to that of"):
        other.optimizer.load_state_dict(state := loop.saved())
    assert len(other.run(1).engine.accountant.runs) == 2
    shutil.rmtree(os.environ["PRIVKERNELS_KEYS"])
    with pytest.raises(pk.PrivacyError, match="without its key"):
        Loop().optimizer.load_state_dict(state)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"order": lambda data: TensorDataset(*(t.flip(0) for t in data.tensors))}),
        (
            {"order": lambda d: Subset(d, range(24))},
            {"order": lambda d: Subset(d, [1, 0, *range(2, 24)])},
        ),
        (
            {"units": [f"p{i // 2}" for i in range(24)]},
            {"units": [f"p{11 - i // 2}" for i in range(24)]},
        ),
    ],
)
def test_another_order_is_refused_on_resuming(before, after):
    state = Loop(**before).run(2).saved()
    Loop(**before).optimizer.load_state_dict(state)
    with pytest.raises(pk.PrivacyError, match="same order"):
        Loop(**after).optimizer.load_state_dict(state)


def test_a_batch_from_before_a_load_is_refused():
    loop = Loop()
    batch = next(iter(loop.loader))
    loop.optimizer.load_state_dict(Loop().run(4).saved())
    with pytest.raises(pk.PrivacyError, match="not the next"):
        loop.step(batch)


def test_each_optimizer_of_an_engine_resumes_its_own_run():
    first = Loop().run(2)
    Loop(engine=first.engine).run(5)
    first.optimizer.load_state_dict(first.saved())
    ledger = first.run(2).engine.accountant
    assert [run.release().spans for run in ledger.runs.values()] == [((0, 4),), ((0, 5),)]
    with pytest.warns(UserWarning, match="leaves out the steps"):
        assert not ledger.history

    parts = {"module": first.model, "optimizer": first.optimizer, "data_loader": first.loader}
    _, first.optimizer, first.loader = first.engine.make_private(
        **parts, noise_multiplier=2.0, max_grad_norm=0.5, _plan=PLAN
    )
    assert len(first.run(1).engine.accountant.runs) == 3


def test_a_budget_is_kept_and_grows_on_the_way():
    model, engine = nn.Linear(5, 3), pk.PrivacyEngine()
    parts = {"module": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    parts |= {"data_loader": DataLoader(TensorDataset(X, Y), 6), "max_grad_norm": 1.0}
    parts |= {"target_epsilon": 8, "target_delta": 1e-5, "epochs": 2}
    for wrong, cause in (
        ({"noise": "pink"}, "noise"),
        ({"poisson_sampling": False}, "own batches"),
    ):
        with pytest.raises(ValueError, match=cause):
            engine.make_private_with_epsilon(**parts | {"noise": "correlated"} | wrong)
    _, optimizer, loader = engine.make_private_with_epsilon(**parts, noise="correlated")
    spent = [engine.get_epsilon(1e-5)]
    for _ in range(3):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        spent.append(engine.get_epsilon(1e-5))
    assert 0 == spent[0] < spent[1] < 7.9 < spent[2] <= 8 < spent[3]
