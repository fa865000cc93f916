"""Opacus's usual loops, and what they may claim."""

import copy
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import Net, flat, loop_sum, relative_error
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import privkernels as pk
from privkernels import optimizers
from privkernels.accountants import RDPAccountant
from privkernels.data_loader import DPDataLoader
from privkernels.distributed import DifferentiallyPrivateDistributedDataParallel as DPDDP
from privkernels.layers import DPLSTM
from privkernels.optimizers import DPOptimizer
from privkernels.utils.adaptive_clipping.adaptive_clipping_utils import (
    PrivacyEngineAdaptiveClipping,
)
from privkernels.utils.batch_memory_manager import wrap_data_loader
from privkernels.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from privkernels.utils.fsdp_utils import FSDP2Wrapper
from privkernels.utils.uniform_sampler import UniformWithReplacementSampler

pytestmark = pytest.mark.filterwarnings("ignore:noise_generator is seeded")


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()


def table(rows=40):
    return TensorDataset(torch.randn(rows, 4, dtype=torch.float64), torch.randint(3, (rows,)))


def poisson(data, rate=0.25, **options):
    return DPDataLoader(data, sample_rate=rate, generator=pk.NoiseStream(0), **options)


def loss_of(model, x, y):
    return F.cross_entropy(model(x), y)


def grads(model):
    return flat(p.grad for p in model.parameters())


def manual(noise=1.0, told=0.25, wrapper=pk.GradSampleModule, **options):
    model = wrapper(mlp())
    settings = {"noise_multiplier": noise, "max_grad_norm": 0.8, "expected_batch_size": 10}
    optimizer = DPOptimizer(torch.optim.SGD(model.parameters(), lr=0.1), **settings | options)
    accountant = RDPAccountant()
    optimizer.attach_step_hook(accountant.get_optimizer_hook_fn(sample_rate=told))
    return model, optimizer, accountant


def train(model, optimizer, batches, loss=loss_of):
    for batch in batches:
        optimizer.zero_grad()
        loss(model, *batch).backward()
        optimizer.step()


def plain(batch):
    """Without its identity."""
    return pickle.loads(pickle.dumps(list(batch)))


def made_private(model, loader, engine=pk.PrivacyEngine, **options):
    engine = engine(accountant="rdp")
    settings = {"noise_multiplier": 0.0, "max_grad_norm": 0.8, "noise_generator": pk.NoiseStream(0)}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return engine, *engine.make_private(
        module=model, optimizer=optimizer, data_loader=loader, **settings | options
    )


@pytest.mark.filterwarnings("error:.*(charged|never stepped)")
@pytest.mark.parametrize("ghost", [False, True])
def test_the_manual_route_steps_on_the_oracles_sum(ghost):
    wrapper = pk.GradSampleModuleFastGradientClipping if ghost else pk.GradSampleModule
    model, optimizer, accountant = manual(noise=0.0, wrapper=wrapper)
    criterion = DPLossFastGradientClipping(model, optimizer, nn.CrossEntropyLoss())
    for x, y in poisson(table()):
        expected = loop_sum(copy.deepcopy(model._module), loss_of, plain((x, y)), 0.8)[0]
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        assert all(p.grad is None for p in model.parameters())
        assert len(model.per_sample_gradient_norms) == len(y)
        if not ghost:
            assert {len(each) for each in optimizer.grad_samples} == {len(y)}
        optimizer.step()
        assert relative_error(grads(model), expected / 10) < 1e-10
        assert all(p.grad_sample is None for p in model.parameters())
    assert accountant.history == [(0.0, 0.25, 4)]
    assert "identity" not in accountant.caveats


@pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:this step's batch")
@pytest.mark.parametrize(
    ("name", "bound", "reduction"),
    [
        ("DPOptimizer", 0.8, "mean"),
        ("DPOptimizer", 0.8, "sum"),
        ("DPPerLayerOptimizer", [0.1, 0.2, 0.3, 5.0], "mean"),
    ],
)
def test_the_manual_route_trains_as_opacus_does(name, bound, reduction):
    opacus = pytest.importorskip("opacus")
    start, batches, weights = mlp(), list(DataLoader(table(), 10)), []
    for package in (opacus, pk):
        model = package.GradSampleModule(copy.deepcopy(start))
        optimizer = getattr(package.optimizers, name)(
            torch.optim.Adam(model.parameters(), lr=0.1, eps=0.1),
            noise_multiplier=0.0,
            max_grad_norm=bound,
            expected_batch_size=10,
            loss_reduction=reduction,
        )
        train(model, optimizer, batches)
        weights.append(flat(model.parameters()) - flat(start.parameters()))
    assert relative_error(*weights) < 1e-5


def test_the_noise_is_as_large_as_charged_and_ignores_torchs_seed():
    def noise(generator):
        torch.manual_seed(0)
        model = pk.GradSampleModule(nn.Linear(100, 100))
        optimizer = DPOptimizer(
            torch.optim.SGD(model.parameters(), lr=0),
            noise_multiplier=1.5,
            max_grad_norm=2.0,
            expected_batch_size=10,
            generator=generator,
        )
        with pytest.warns(UserWarning, match="without amplification"):
            optimizer.step()
        return grads(model)

    assert noise(pk.NoiseStream(0)).std() == pytest.approx(0.3, rel=0.03)
    assert not noise(None).equal(noise(None))
    with pytest.raises(pk.PrivacyError, match="secure_mode"):
        manual(generator=torch.Generator(), secure_mode=True)


def test_the_hook_charges_the_rate_that_was_used():
    model, optimizer, accountant = manual(told=0.01)
    with pytest.warns(UserWarning, match="told sample_rate=0.01"):
        train(model, optimizer, poisson(table()))
    train(model, optimizer, poisson(table(), 0.5))
    assert accountant.history == [(1.0, 0.25, 4), (1.0, 0.5, 2)]
    assert accountant.statement().startswith("No guarantee")  # its draws were seeded


def test_batches_that_were_not_drawn_earn_no_amplification():
    model, optimizer, accountant = manual()
    with pytest.warns(UserWarning, match="without amplification|told sample_rate"):
        train(model, optimizer, DataLoader(table(), 10, shuffle=True))
    assert accountant.history == [(0.5, 1.0, 4)]

    model, optimizer, accountant = manual()
    loader = poisson(table())
    kept = list(loader)
    with pytest.warns(UserWarning, match="not freshly sampled|told sample_rate"):
        train(model, optimizer, kept + kept)
    assert accountant.history == [(1.0, 0.25, 4), (0.5, 1.0, 4)]


def test_unused_draws_do_not_vouch_for_another_loaders_batches():
    model, optimizer, accountant = manual(trust_loop=True)
    data = table()
    loader = poisson(data)
    assert [len(y) for _ in range(20) for _, y in loader].count(10) >= 4
    with pytest.raises(pk.PrivacyError, match="Poisson batch had"):
        train(model, optimizer, DataLoader(data, 10))
    assert not accountant.history


@pytest.mark.filterwarnings("error:.*(charged|never stepped)")
@pytest.mark.parametrize("route", ["sampler", "fetched ahead", "lost identity"])
def test_batches_without_identity_are_matched_by_size_on_trust(route):
    data = table()
    draws = UniformWithReplacementSampler(
        num_samples=40, sample_rate=0.25, generator=pk.NoiseStream(0)
    )
    loader = poisson(data) if route == "lost identity" else DataLoader(data, batch_sampler=draws)
    with pytest.raises(pk.PrivacyError, match="cannot be traced"):
        train(*manual()[:2], map(plain, loader))
    model, optimizer, accountant = manual(trust_loop=True)
    for _ in range(2):
        train(model, optimizer, list(loader) if route == "fetched ahead" else map(plain, loader))
    assert accountant.history == [(1.0, 0.25, 8)]
    assert "matched to the sampled batches by size" in accountant.statement()


def test_micro_batches_and_empty_batches_are_one_step_each():
    data, results = table(), []
    for most in (3, 40):
        torch.manual_seed(0)
        model, optimizer, accountant = manual(generator=pk.NoiseStream(1))
        with pk.BatchMemoryManager(
            data_loader=poisson(data), max_physical_batch_size=most, optimizer=optimizer
        ) as loader:
            train(model, optimizer, loader)
        assert accountant.history == [(1.0, 0.25, 4)]
        results.append(flat(model.parameters()))
    assert relative_error(*results) < 1e-10
    model, optimizer, accountant = manual(told=0.1)
    rare = poisson(table(5), 0.1)
    train(
        model, optimizer, wrap_data_loader(data_loader=rare, max_batch_size=1, optimizer=optimizer)
    )
    assert accountant.history == [(1.0, 0.1, 10)]


def test_the_accountant_misses_no_step_and_counts_none_twice():
    model, optimizer, accountant = manual()
    loader, late, seen = poisson(table()), RDPAccountant(), []
    optimizer.attach_step_hook(seen.append)
    schedule = pk.schedulers.ExponentialNoise(optimizer, gamma=2)
    train(model, optimizer, loader)
    schedule.step()
    optimizer.step_hook = hook = late.get_optimizer_hook_fn(0.25)
    train(model, optimizer, loader)
    hook(optimizer)
    assert accountant.history == late.history == [(1.0, 0.25, 4), (2.0, 0.25, 4)]
    assert seen == [optimizer] * 4

    file = io.BytesIO()
    torch.save([optimizer.state_dict(), accountant.state_dict()], file)
    file.seek(0)
    saved = torch.load(file)
    _, resumed, fresh = manual()
    resumed.load_state_dict(saved[0])
    assert fresh.get_epsilon(1e-5) == accountant.get_epsilon(1e-5)
    fresh.load_state_dict(saved[1])
    assert len(fresh) == len(copy.deepcopy(fresh)) == 8


@pytest.mark.filterwarnings("ignore:batches were drawn")
def test_the_manual_routes_refusals():
    model, optimizer, accountant = manual()
    loader = poisson(table())
    with pytest.raises(pk.PrivacyError, match="change another's gradient"):
        train(model, optimizer, loader, lambda m, x, y: loss_of(m, x - x.mean(0), y))
    for second, reason in ((loader, "two Poisson"), (poisson(table()), "two loaders")):
        optimizer.zero_grad()
        loss_of(model, *next(iter(loader))).backward()
        with pytest.raises(pk.PrivacyError, match=reason):
            loss_of(model, *next(iter(second))).backward()
        with pytest.raises(pk.PrivacyError, match=reason):
            optimizer.step()
    optimizer.zero_grad()
    loss_of(model, *next(iter(loader))).backward()
    optimizer.params[0].grad_sample.mul_(2)
    with pytest.raises(pk.PrivacyError, match="only a copy"):
        optimizer.step()
    assert not accountant.history
    optimizer.params[1].detach()[:4].copy_(next(iter(loader))[0][0])
    with pytest.raises(pk.PrivacyError, match="written from the data"):
        accountant.get_epsilon(1e-5)
    with pytest.raises(pk.PrivacyError, match="no GradSampleModule"):
        manual(wrapper=lambda model: model)
    with pytest.raises(ValueError, match="expected_batch_size"):
        manual(expected_batch_size=None)
    with pytest.raises(ValueError, match="same max_grad_norm"):
        manual(wrapper=lambda m: pk.GradSampleModuleFastGradientClipping(m, max_grad_norm=5))
    with pytest.raises(TypeError, match="never be called"):
        type("Laplace", (DPOptimizer,), {"add_noise": lambda self: None})


@pytest.mark.parametrize("wrapper", [pk.GradSampleModule, DPDDP])
def test_make_private_takes_opacus_wrappers_and_loader(wrapper):
    inner, seen = mlp(), []
    model = wrapper(inner)
    loss_of(model, *table()[:4]).backward()
    engine, model, optimizer, loader = made_private(model, poisson(table(), 0.3))
    assert isinstance(optimizer, DPOptimizer)
    assert not isinstance(optimizer, optimizers.DPPerLayerOptimizer)
    assert not isinstance(optimizer.original_optimizer, DPOptimizer)
    charge = engine.accountant.get_optimizer_hook_fn(sample_rate=loader.sample_rate)
    optimizer.attach_step_hook(lambda private: (charge(private), seen.append(grads(model))))
    for batch in loader:
        expected = loop_sum(inner, loss_of, plain(batch), 0.8)[0]
        train(model, optimizer, [batch])
        assert relative_error(seen[-1], expected / 12) < 1e-10
    assert engine.accountant.history == [(0.0, 0.3, 3)]
    assert not hasattr(inner[0].weight, "grad_sample")


def test_adaptive_clipping():
    bounds = {"min_clipbound": 1e-3, "max_clipbound": 9.0, "max_grad_norm": 0.01}
    _, model, optimizer, criterion, loader = made_private(
        mlp(), poisson(table()), PrivacyEngineAdaptiveClipping, grad_sample_mode="ghost", **bounds
    )
    train(model, optimizer, loader, lambda m, x, y: criterion(m(x), y))
    model = pk.GradSampleModule(mlp())
    by_hand = optimizers.get_optimizer_class("adaptive", distributed=False)(
        torch.optim.SGD(model.parameters(), lr=0.1),
        noise_multiplier=0.0,
        expected_batch_size=10,
        target_unclipped_quantile=0.5,
        clipbound_learning_rate=0.2,
        unclipped_num_std=0.5,
        generator=pk.NoiseStream(0),
        **bounds,
    )
    train(model, by_hand, poisson(table()))
    for each in (optimizer, by_hand):  # all are clipped, so it grows by e^0.1 a step
        assert each.max_grad_norm == pytest.approx(0.015, rel=0.2)


def test_a_gan():
    critic = nn.Sequential(
        nn.Conv2d(1, 4, 2), nn.GroupNorm(2, 4), nn.LeakyReLU(0.2, True), nn.Conv2d(4, 1, 3)
    )
    critic = Net(lambda m, x: m.main(x).sigmoid().view(-1, 1).squeeze(1), main=critic).double()
    generator = nn.ConvTranspose2d(3, 1, 4).double()
    update, before = torch.optim.Adam(generator.parameters()), flat(generator.parameters())
    pictures = DataLoader(torch.randn(24, 1, 4, 4, dtype=torch.float64), 8)
    engine, critic, optimizer, loader = made_private(critic, pictures)

    def judged(model, x, label):
        return F.binary_cross_entropy(model(x), x.new_full((len(x),), label))

    def both(model, real, fake):
        return judged(model, real, 1.0) + judged(model, fake, 0.0)

    for real in loader:
        fake = generator(torch.randn(len(real), 3, 1, 1, dtype=torch.float64))
        expected = loop_sum(critic, both, plain((real, fake.detach())), 0.8)[0]
        train(critic, optimizer, [(real, fake.detach())], both)
        assert relative_error(grads(critic), expected / 8) < 1e-10
        train(critic, update, [(fake, 1.0)], judged)
    assert len(engine.accountant) == 3
    assert not flat(generator.parameters()).equal(before)


def test_a_character_lstm_must_not_read_the_batchs_padding():
    names = [(torch.randint(1, 9, (2 + i % 5,)), torch.tensor(i % 3)) for i in range(24)]

    def collate(records):
        texts, labels = zip(*records, strict=True)
        return pad_sequence(texts, batch_first=True), torch.stack(labels)

    def build(pick):
        net = Net(
            lambda m, x: m.out(pick(m.rnn(m.embedding(x))[0], x)),
            embedding=nn.Embedding(9, 4),
            rnn=DPLSTM(4, 5, batch_first=True),
            out=nn.Linear(5, 3),
        )
        return made_private(net.double(), DataLoader(names, 8, collate_fn=collate))[1:]

    with pytest.raises(pk.PrivacyError, match="padded"):
        train(*build(lambda states, x: states[:, -1]))
    model, optimizer, loader = build(
        lambda states, x: states[torch.arange(len(x)), (x > 0).sum(1) - 1]
    )
    for batch in loader:
        expected = loop_sum(model, loss_of, plain(batch), 0.8)[0]
        train(model, optimizer, [batch])
        assert relative_error(grads(model), expected / 8) < 1e-10


def distributed_cases():
    """Run by two ranks, and by one process."""
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    results = {}
    for name in ("wrapped", "sharded", "sharded engine"):
        torch.manual_seed(0)
        model, data = mlp(), table()
        model = DPDDP(model) if name == "wrapped" or ranks == 1 else FSDP2Wrapper(model)
        if name == "sharded engine":
            engine, model, optimizer, _, loader = made_private(
                model, DataLoader(data, 10), noise_multiplier=1.0, grad_sample_mode="ghost_fsdp"
            )
            accountant = engine.accountant
        else:
            model = pk.GradSampleModuleFastGradientClipping(model)
            optimizer = optimizers.DistributedDPOptimizer(
                torch.optim.SGD(model.parameters(), lr=0.1),
                noise_multiplier=1.0,
                max_grad_norm=0.8,
                expected_batch_size=10 / ranks,
                generator=pk.NoiseStream(1),
            )
            loader, accountant = poisson(data, distributed=True), RDPAccountant()
            optimizer.attach_step_hook(accountant.get_optimizer_hook_fn(0.25))
        train(model, optimizer, loader)
        whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
        results[name] = flat(whole), accountant.history
    if ranks > 1:  # each would add its own noise to a share of one draw
        with pytest.raises(pk.PrivacyError, match="distributed optimizer"):
            train(*manual()[:2], poisson(data, distributed=True))
    return results


def one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(distributed_cases(), Path(folder, str(rank)))
    torch.distributed.destroy_process_group()


def test_two_ranks_train_as_one_process_does(tmp_path):
    paths = os.pathsep.join(str(Path(file).parents[1]) for file in (pk.__file__, __file__))
    settings = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-Wignore", __file__, tmp_path]
    subprocess.run(command, env=settings, check=True, timeout=200)
    for name, (alone, _) in distributed_cases().items():
        for weights, history in (torch.load(tmp_path / rank)[name] for rank in "01"):
            assert history == [(1.0, 0.25, 4)]
            assert relative_error(weights, alone) < 1e-10, name


if __name__ == "__main__":
    import torch._dynamo  # imported once for both ranks, since that takes most of the time
    import torch.distributed.fsdp

    torch.multiprocessing.start_processes(one_rank, (sys.argv[1],), nprocs=2, start_method="fork")
