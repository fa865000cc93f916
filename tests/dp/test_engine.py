import copy
import io
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from oracle import Net, example_gradients, flat, loop_sum, private, relative_error, step, wavy
from scipy import stats
from torch import nn, randn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import privkernels as pk
from privkernels.dp.mechanism.sampling import poisson_sample

pytestmark = pytest.mark.filterwarnings("ignore:noise_generator is seeded")


def records(count=40):
    return TensorDataset(randn(count, 4), torch.arange(count) % 3)


def cross_entropy(model, x, y):
    return F.cross_entropy(model(x), y)


def setup(dataset=None, batch_size=10, model=None, lr=0.0, seed=0, loader=None, **options):
    model, engine = model or nn.Linear(4, 3), pk.PrivacyEngine(accountant="rdp")
    made = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9),
        data_loader=DataLoader(dataset or records(), batch_size=batch_size, **(loader or {})),
        noise_generator=None if seed is None else pk.NoiseStream(seed),
        **{"noise_multiplier": 1.0, "max_grad_norm": 0.5, **options},
    )
    return engine, *made


def epoch(model, optimizer, loader):
    return [step(model, optimizer, cross_entropy, batch) for batch in loader]


def test_poisson_samples_are_independent_coin_flips():
    stream, taken = pk.NoiseStream(0), torch.zeros(3000, 50)
    for row in taken:
        row[poisson_sample(50, 0.2, stream)] = 1
    assert (taken.mean(0) - 0.2).abs().max() < 4 * math.sqrt(0.16 / 3000)
    assert (taken.T.corrcoef() - torch.eye(50)).abs().max() < 4.5 / math.sqrt(3000)
    assert taken.sum(1).var().item() == pytest.approx(50 * 0.16, rel=0.1)
    huge = poisson_sample(10**12, 1e-8, stream)
    assert stats.kstest(huge / 10**12, "uniform").pvalue > 1e-3
    assert abs(len(huge) - 10_000) < 400


def test_torch_seed_fixes_neither_batches_nor_noise():
    def run():
        torch.manual_seed(0)
        _, model, optimizer, loader = setup(records(400), 200, seed=None)
        x, y = next(iter(loader))
        return x, step(model, optimizer, lambda *batch: 0 * cross_entropy(*batch), (x, y))

    assert not any(map(torch.equal, run(), run()))


def test_the_divisor_is_the_expected_batch_size():
    _, model, optimizer, loader = setup(noise_multiplier=0)
    for batch in loader:
        expected = loop_sum(model, cross_entropy, batch, 0.5)[0] / 10
        assert relative_error(step(model, optimizer, cross_entropy, batch), expected) < 2e-6


@pytest.mark.parametrize(
    ("options", "std"),
    [
        ({}, 2 * 0.5 / 10),
        ({"loss_reduction": "sum"}, 2 * 0.5),
        ({"clipping": "per_layer", "max_grad_norm": [3, 4, 12, 84]}, 2 * 85 / 10),
    ],
)
def test_every_parameter_gets_its_own_noise(options, std):
    model = Net(
        lambda m, x: m.a(x), u=torch.zeros(20_000), v=torch.zeros(20_000), a=nn.Linear(4, 3)
    )
    _, model, optimizer, _ = setup(model=model, noise_multiplier=2, **options)
    draws = []
    for _ in range(2):
        optimizer.step()
        draws += [model.u.grad, model.v.grad]
    assert torch.stack(draws).std(1).tolist() == pytest.approx([std] * 4, rel=0.02)
    assert (torch.stack(draws).corrcoef() - torch.eye(4)).abs().max() < 0.03


@pytest.mark.parametrize("most", [None, 1])
def test_empty_batches_are_noised_and_counted(most):
    rows = [{"x": randn(4), "y": i % 3, "name": f"row {i}"} for i in range(12)]
    seed = next(s for s in range(50) if not len(next(iter(setup(rows, 1, seed=s)[3]))["y"]))
    model = Net(lambda m, x: m.a(x.view(len(x), -1)), a=nn.Linear(4, 3))  # fails on no rows
    engine, model, optimizer, loader = setup(rows, 1, model, seed=seed)
    if most:
        manager = pk.BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=1, optimizer=optimizer
        )
        loader = manager.__enter__()
    for index, batch in enumerate(loader):
        assert len(batch["name"]) == len(batch["x"])
        optimizer.zero_grad()
        cross_entropy(model, batch["x"], batch["y"]).backward()
        optimizer.step()
        if index == 0:
            assert batch["x"].shape == (0, 4)
            assert (model.a.weight.grad.abs() > 0).all()
    assert engine.accountant.history == [(1.0, 1 / 12, 12)]


@pytest.mark.parametrize(("most", "workers"), [(1, 0), (4, 2)])
def test_micro_batches_change_nothing(most, workers):
    def train(most):
        torch.manual_seed(0)
        engine, model, optimizer, loader = setup(lr=0.1, loader={"num_workers": workers})
        with pk.BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=most, optimizer=optimizer
        ) as pieces:
            for x, y in pieces:
                assert len(x) <= most
                optimizer.zero_grad()
                cross_entropy(model, x, y).backward()
                optimizer.step()
        return flat(model.parameters()), engine.accountant.history

    (whole, history), (cut, same_history) = train(1000), train(most)
    assert relative_error(cut, whole) < 1e-6
    assert history == same_history == [(1.0, 0.25, 4)]


def test_the_loop_may_cut_a_batch_itself():
    engine, model, optimizer, loader = setup(noise_multiplier=0)
    x, y = next(iter(loader))
    for piece in zip(x.split(3), y.split(3), strict=True):
        cross_entropy(model, *piece).backward()
    optimizer.step()
    expected = loop_sum(model, cross_entropy, (x, y), 0.5)[0] / 10
    assert relative_error(flat(p.grad for p in model.parameters()), expected) < 2e-6
    assert engine.accountant.history == [(0, 0.25, 1)]


def test_two_poisson_batches_in_one_step_are_refused():
    _, model, optimizer, loader = setup()
    batches = iter(loader)
    cross_entropy(model, *next(batches)).backward()
    with pytest.raises(pk.PrivacyError, match="two Poisson batches"):
        cross_entropy(model, *next(batches)).backward()
    with pytest.raises(pk.PrivacyError):
        optimizer.step()


@pytest.mark.parametrize("change", [lambda t: torch.cat([t, t]), lambda t: t[:2]])
def test_a_doubled_or_truncated_batch_is_refused(change):
    _, model, optimizer, loader = setup()
    with pytest.raises(pk.PrivacyError, match="exactly once"):
        step(model, optimizer, cross_entropy, tuple(map(change, next(iter(loader)))))


def test_batches_from_elsewhere_claim_no_amplification():
    engine, model, optimizer, loader = setup()
    batch = next(iter(loader))
    step(model, optimizer, cross_entropy, batch)
    with pytest.warns(UserWarning, match="without amplification"):
        step(model, optimizer, cross_entropy, batch)
    assert engine.accountant.history == [(1.0, 0.25, 1), (0.5, 1.0, 1)]
    engine, *parts = setup(poisson_sampling=False)
    epoch(*parts)
    assert engine.accountant.history == [(0.5, 1.0, 4)]


@pytest.mark.parametrize("sampler", [WeightedRandomSampler(torch.ones(40).cpu(), 40), range(20)])
def test_a_custom_sampler_is_refused(sampler):
    with pytest.raises(pk.PrivacyError, match="custom sampler"):
        setup(loader={"sampler": sampler})


def test_the_loader_repeats_each_record_for_its_views():
    _, model, optimizer, loader = setup(noise_multiplier=0, augmentation_multiplicity=3)
    x, y = next(iter(loader))
    assert torch.equal(x, x[::3].repeat_interleave(3, 0))
    expected = loop_sum(model, cross_entropy, (x[::3], y[::3]), 0.5)[0] / 10
    assert relative_error(step(model, optimizer, cross_entropy, (x, y)), expected) < 2e-6


def test_per_layer_and_automatic_clipping():
    model, batch = (
        nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 3)).double(),
        (randn(6, 2, 16).double(),),
    )
    examples, bounds = list(example_gradients(model, wavy, batch)), [2.0, 0.5, 100.0, 0.1]
    expected = sum(
        flat(g * min(1, c / g.norm()) for g, c in zip(e, bounds, strict=True)) for e in examples
    )
    got = step(model, private(model, bounds, clipping="per_layer"), wavy, batch)
    assert relative_error(got, expected) < 1e-11
    expected = sum(2 * flat(e) / (flat(e).norm() + 0.01) for e in examples)
    assert (
        relative_error(
            step(model, private(model, 2.0, clipping="automatic"), wavy, batch), expected
        )
        < 1e-11
    )


ADAPTIVE = {
    "clipping": "adaptive",
    "target_unclipped_quantile": 0.5,
    "clipbound_learning_rate": 0.2,
    "max_clipbound": 1e9,
    "min_clipbound": 1e-9,
}


def test_adaptive_clipping_finds_the_median():
    dataset = records(400)
    _, model, optimizer, loader = setup(
        dataset, 100, max_grad_norm=20, unclipped_num_std=2, **ADAPTIVE
    )
    for _ in range(20):
        epoch(model, optimizer, loader)
    assert optimizer.max_grad_norm == pytest.approx(
        loop_sum(model, cross_entropy, dataset.tensors)[1], rel=0.1
    )


def test_adaptive_clipping_pays_for_its_count():
    model = Net(lambda m, x: x, w=torch.zeros(2000))
    engine, model, optimizer, _ = setup(model=model, unclipped_num_std=0.625, **ADAPTIVE)
    moves, noises = [], []
    for _ in range(400):
        before = optimizer.max_grad_norm
        optimizer.step()
        noises.append(model.w.grad.std() * 10 / before)
        moves.append(math.log(optimizer.max_grad_norm / before) * 10 / 0.2)
    # Sensitivities 1 and 1/2: (1 / (5/3))² + (0.5 / 0.625)² = 1, the multiplier charged.
    assert torch.stack(noises).mean().item() == pytest.approx(5 / 3, rel=0.01)
    assert torch.tensor(moves).std().item() == pytest.approx(0.625, rel=0.12)
    assert engine.accountant.history == [(1.0, 0.25, 400)]
    with pytest.raises(ValueError, match="unclipped_num_std"):
        setup(unclipped_num_std=0.5, **ADAPTIVE)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_changes_nothing(unscale_first):
    model, (x, y) = nn.Linear(4, 3), records(6).tensors
    expected, bound = loop_sum(model, cross_entropy, (x, y))
    results = []
    for scale in (1.0, 2.0**16, 1e38):
        optimizer, scaler = (
            private(model, bound),
            torch.amp.GradScaler(x.device.type, init_scale=scale),
        )
        scaler.scale(cross_entropy(model, x, y)).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        results.append(flat(p.grad for p in model.parameters()))
    assert all(torch.equal(result, results[0]) for result in results)
    assert relative_error(results[0], expected) < 2e-6


def test_the_model_keeps_its_names_and_can_be_copied():
    model = nn.Sequential(nn.Linear(4, 3))
    keys = list(model.state_dict())
    _, wrapped, optimizer, loader = setup(model=model)
    epoch(wrapped, optimizer, loader)
    assert wrapped is model is wrapped._module
    assert list(wrapped.state_dict()) == keys
    assert set(optimizer.state_dict()) == {"state", "param_groups"}
    for plain in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        model.to_standard_module(),
    ):
        plain.zero_grad()
        plain(torch.ones(2, 4)).sum().backward()
        assert plain[0].bias.grad.tolist() == [2, 2, 2]
    with pytest.raises(TypeError, match="noise key"):
        pickle.dumps(optimizer)


def test_a_loss_prints_and_saves_as_a_plain_tensor():
    model = nn.Linear(4, 3)
    private(model)
    loss = wavy(model, randn(5, 4))
    assert f"{loss:.3f}" == f"{loss.item():.3f}"
    assert repr(loss).startswith("tensor(")
    assert type(pickle.loads(pickle.dumps(loss))) is type(loss.detach()) is torch.Tensor


def test_input_gradients_are_not_recorded():
    model, x = nn.Linear(4, 3), randn(5, 4, requires_grad=True)
    optimizer = private(model)
    (saliency,) = torch.autograd.grad(model(x).sum(), x)
    torch.testing.assert_close(saliency, model.weight.detach().sum(0).expand(5, 4))
    optimizer.step()
    assert not model.weight.grad.any()


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adafactor])
def test_any_optimizer_and_rate_scheduler(kind):
    model, batch = nn.Linear(4, 3), records(1).tensors
    twin = copy.deepcopy(model)
    for net, optimizer in (
        (model, private(model, 1e9, optimizer=kind(model.parameters()))),
        (twin, kind(twin.parameters())),
    ):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for _ in range(3):
            step(net, optimizer, cross_entropy, batch)
            scheduler.step()
    assert relative_error(flat(model.parameters()), flat(twin.parameters())) < 1e-6


def test_schedulers_are_followed_by_the_accountant():
    engine, model, optimizer, loader = setup()
    schedulers = [
        pk.ExponentialNoise(optimizer, gamma=0.5),
        pk.StepGradClip(optimizer, step_size=2, gamma=0.1),
    ]
    bounds = []
    for _ in range(3):
        epoch(model, optimizer, loader)
        bounds.append(optimizer.max_grad_norm)
        for scheduler in schedulers:
            scheduler.step()
    assert engine.accountant.history == [(1, 0.25, 4), (0.5, 0.25, 4), (0.25, 0.25, 4)]
    assert bounds == [0.5, 0.5, 0.05]
    pk.LambdaNoise(optimizer, noise_lambda=lambda epoch: 8)
    pk.LambdaGradClip(optimizer, scheduler_function=lambda epoch: 20)
    assert (optimizer.noise_multiplier, optimizer.max_grad_norm) == (1, 1)


def test_noise_covers_the_bound_that_was_used():
    model = Net(lambda m, x: m.a(x), w=torch.zeros(9000), a=nn.Linear(4, 3))
    optimizer = private(model, 5.0, noise=1.0)
    wavy(model, randn(3, 4)).backward()
    optimizer.max_grad_norm = 0.01
    optimizer.step()
    assert model.w.grad.std().item() == pytest.approx(5, rel=0.05)


@pytest.mark.parametrize("seed", [None, 0])
def test_checkpoints_keep_the_accounting_and_never_replay_noise(tmp_path, seed):
    def fresh():
        engine, model, optimizer, _ = setup(seed=seed, lr=0.1)
        scheduler = pk.StepNoise(optimizer, step_size=1, gamma=0.9)
        return engine, {
            "path": tmp_path / "c",
            "module": model,
            "optimizer": optimizer,
            "noise_scheduler": scheduler,
        }

    def noise(parts):
        parts["optimizer"].step()
        return parts["module"].weight.grad.flatten() / parts["optimizer"].noise_multiplier

    engine, parts = fresh()
    first = noise(parts)
    parts["noise_scheduler"].step()
    engine.save_checkpoint(**parts, checkpoint_dict={"epoch": (1, "a")})
    assert parts["optimizer"]._stream.state_dict()["key"].encode() not in parts["path"].read_bytes()
    resumed, again = fresh()
    assert resumed.load_checkpoint(**again)["epoch"] == (1, "a")
    assert resumed.get_epsilon(1e-5) == engine.get_epsilon(1e-5)
    assert again["optimizer"].noise_multiplier == 0.9
    torch.testing.assert_close(again["module"].state_dict(), parts["module"].state_dict())
    torch.testing.assert_close(
        again["optimizer"].state_dict()["state"], parts["optimizer"].state_dict()["state"]
    )
    assert not torch.allclose(noise(again), first)
    resumed.load_checkpoint(**again)  # going back refunds nothing
    assert len(resumed.accountant) == 2


def test_a_pickle_is_never_loaded():
    file = io.BytesIO()
    torch.save({"module_state_dict": {}}, file)
    with pytest.raises(ValueError, match="pickled"):
        pk.PrivacyEngine().load_checkpoint(path=io.BytesIO(file.getvalue()), module=nn.ReLU())


def test_ghost_mode_returns_the_criterion():
    model, (x, y) = nn.Linear(4, 3), (randn(5, 2, 4), torch.tensor([[0, 1]] * 4 + [[2, -100]]))
    expected, _ = loop_sum(
        model, lambda model, x, y: F.cross_entropy(model(x)[0], y[0]), (x, y), 0.5
    )
    options = {
        "grad_sample_mode": "ghost",
        "criterion": nn.CrossEntropyLoss(),
        "poisson_sampling": False,
    }
    _, model, optimizer, criterion, _ = setup(
        batch_size=1, model=model, noise_multiplier=0, **options
    )

    def loss(model, x, y):
        return criterion(model(x).flatten(0, 1), y.flatten(), shape=(5, 2, 3))

    assert relative_error(step(model, optimizer, loss, (x, y)), expected) < 2e-6


def test_validator():
    model = nn.Sequential(
        nn.Conv2d(3, 48, 1),
        nn.Sequential(nn.BatchNorm2d(48)),
        nn.InstanceNorm2d(48, track_running_stats=True),
    )
    assert [str(error)[:9] for error in pk.ModuleValidator.validate(model)] == [
        "layer 1.0",
        "layer 2: ",
    ]
    fixed = pk.ModuleValidator.fix_and_validate(model)
    assert fixed[1][0].num_groups == 16
    assert not pk.ModuleValidator.is_valid(model)
    assert pk.verify(fixed[:2], lambda model, x: wavy(model, x), randn(3, 3, 2, 2)).ok


@pytest.mark.parametrize(
    "options",
    [
        {"max_grad_norm": 0},
        {"noise_multiplier": -1},
        {"clipping": "soft"},
        {"loss_reduction": "none"},
        {"max_grad_norm": [1, 1]},
        {"augmentation_multiplicity": 0},
        {"max_norm": 1},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        setup(**options)
