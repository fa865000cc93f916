"""Each of Opacus's names by itself."""

import copy
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import Net, example_gradients, flat, private, relative_error, wavy
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset, WeightedRandomSampler

import privkernels as pk
from privkernels import layers
from privkernels.accountants import GaussianAccountant, RDPAccountant, create_accountant
from privkernels.data_loader import DPDataLoader
from privkernels.grad_sample import GradSampleModule, register_grad_sampler
from privkernels.grad_sample.functorch import make_functional
from privkernels.utils import module_utils
from privkernels.utils.uniform_sampler import UniformWithReplacementSampler
from privkernels.validators import (
    ModuleValidator,
    errors,
    register_module_fixer,
    register_module_validator,
)

pytestmark = pytest.mark.filterwarnings("ignore:noise_generator is seeded")


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()


def inputs(*shape):
    return torch.randn(shape, dtype=torch.float64)


def losses(model, x):
    return model(x).flatten(1).cumsum(1).sin().sum(1)


def grad_samples(model):
    return torch.cat([p.grad_sample.flatten(1) for p in model.parameters() if p.requires_grad], 1)


def test_every_path_and_argument_is_opacus_own(subtests):
    opacus = pytest.importorskip("opacus")
    theirs = {m.name for m in pkgutil.walk_packages(opacus.__path__, "opacus.", lambda _: None)}
    root = Path(pk.__file__).parent
    files = [f for f in root.rglob("*.py") if f.read_text().startswith('"""Opacus\'s path')]
    assert len(files) > 30
    absent = {"wrap_model", "rand_on_empty"}  # of make_private; see docs/migration.md
    for file in files:
        path = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        assert f"opacus.{path}" in theirs
        ours, real = (importlib.import_module(f"{p}.{path}") for p in ("privkernels", "opacus"))
        for name in ours.__all__:
            got, wanted = getattr(ours, name), getattr(real, name)
            if got.__module__.startswith("torch") or issubclass(
                type(got), type(ModuleValidator.fix)
            ):
                continue
            if isinstance(got, type) and issubclass(got, Exception):
                continue
            with subtests.test(name):
                taken = inspect.signature(got).parameters.values()
                needed = inspect.signature(wanted).parameters.values()
                if all(p.kind != p.VAR_KEYWORD for p in taken):
                    named = {p.name for p in needed if p.kind != p.VAR_KEYWORD}
                    assert named - absent <= {p.name for p in taken}


def test_the_top_of_the_package_stays_lazy_and_small():
    code = "import sys, privkernels; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(pk.__file__).parents[1])
    assert pk.GradSampleModule is GradSampleModule
    assert "GradSampleModule" not in pk.__all__
    assert pk.__getattr__("accountants").RDPAccountant is RDPAccountant


MODELS = {
    "conv": lambda: (
        nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(36, 3)),
        inputs(5, 2, 5, 5),
    ),
    "tied": lambda: (
        Net(lambda m, x: m.norm(m.e(x)) @ m.e.weight.T, e=nn.Embedding(9, 4), norm=nn.LayerNorm(4)),
        torch.randint(9, (5, 3)),
    ),
    "attention": lambda: (
        Net(
            lambda m, x: m.a(x, 2 * x, x.cos())[0],
            a=layers.DPMultiheadAttention(4, 2, batch_first=True),
        ),
        inputs(5, 3, 4),
    ),
    "rnn": lambda: (
        Net(lambda m, x: m.r(x)[0], r=layers.DPRNN(4, 3, 2, True, True), unused=nn.Linear(1, 1)),
        inputs(5, 3, 4),
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_grad_sample_is_each_examples_gradient(name, reduction):
    model, x = MODELS[name]()
    expected = torch.stack([flat(g) for g in example_gradients(model.double(), losses, (x,))])
    wrapped = GradSampleModule(model, loss_reduction=reduction)
    getattr(losses(wrapped, x), reduction)().backward()
    assert relative_error(grad_samples(wrapped), expected) < 1e-11
    assert relative_error(wrapped.get_norm_sample(), expected.norm(dim=1)) < 1e-11
    total = getattr(expected, reduction)(0)
    assert relative_error(flat(p.grad for p in model.parameters()), total) < 1e-11


def test_grad_sample_on_the_slow_path():
    model = Net(lambda m, x: torch.stack([m.a(row) for row in x]), a=mlp())
    x = inputs(5, 4)
    expected = torch.stack([flat(g) for g in example_gradients(model, wavy, (x,))])
    wrapped = GradSampleModule(model)
    with pytest.warns(UserWarning, match="one example at a time"):
        wavy(wrapped, x).backward()
    assert relative_error(grad_samples(wrapped), expected) < 1e-10


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("kind", ["DPLSTM", "DPGRU", "DPRNN"])
def test_recurrent_layers_load_opacus_weights_and_agree(kind):
    opacus = pytest.importorskip("opacus")
    wrapped, x = [], torch.randn(3, 5, 4)  # the batch comes second
    for package in (opacus, pk):
        layer = getattr(importlib.import_module(f"{package.__name__}.layers"), kind)
        net = Net(lambda m, x: m.r(x)[0], r=layer(4, 3, 1, True, False, 0, True))
        wrapped.append(package.GradSampleModule(net, batch_first=False))
        assert not wrapped[-1].load_state_dict(wrapped[0].state_dict(), strict=False).missing_keys
        wrapped[-1](x).sin().mean().backward()
    theirs, ours = wrapped
    for name, p in ours.r.named_parameters():
        assert relative_error(p.grad_sample, getattr(theirs.r, name).grad_sample) < 1e-5


def test_the_wrappers_hooks():
    model, x = mlp(), inputs(5, 4)
    wrapped, weight = GradSampleModule(model), model[0].weight
    with pytest.raises(ValueError, match="already wrapped"):
        GradSampleModule(model)
    for rows in (5, 0, 2):
        wrapped(x[:rows]).sin().sum(1).mean().backward()
    assert [len(each) for each in weight.grad_sample] == [5, 0, 2]
    wrapped.forbid_grad_accumulation()
    with pytest.raises(pk.PrivacyError, match="accumulation"):
        wavy(wrapped, x).backward()
    wrapped.zero_grad()
    with pytest.warns(UserWarning, match="outside the GradSampleModule"):
        wavy(wrapped, nn.Linear(4, 4).double()(x)).backward()
    wrapped.disable_hooks()
    wavy(wrapped, x).backward()
    assert (weight.grad_sample, wrapped.hooks_enabled) == (None, False)
    wrapped.enable_hooks()
    twin = copy.deepcopy(wrapped)
    wavy(twin, x).backward()
    assert weight.grad_sample is None
    assert relative_error(twin._module[0].weight.grad_sample.mean(0), weight.grad) < 1e-12
    assert wrapped.to_standard_module() is model
    wavy(model, x).backward()
    assert not hasattr(weight, "grad_sample")
    assert "forward" not in vars(model)


def test_the_private_modules_hooks():
    model, x = mlp(), inputs(5, 4)
    optimizer = private(model, bound=1e-3)
    model.disable_hooks()
    wavy(model, x).backward()
    assert model[0].weight.grad.norm() > 0.01
    model.enable_hooks()
    wavy(model, x).backward()
    optimizer.step()  # on the clipped gradient alone
    assert 0 < flat(p.grad for p in model.parameters()).norm() <= 5e-3
    model.cleanup()
    with pytest.raises(pk.PrivacyError, match="standard"):
        optimizer.step()


def test_make_functional_gives_plain_gradients():
    model, x = mlp(), inputs(5, 4)
    expected = torch.stack([flat(g) for g in example_gradients(model, wavy, (x,))])
    call, parameters = make_functional(GradSampleModule(model), disable_autograd_tracking=True)
    one = torch.func.grad(lambda weights, row: wavy(lambda x: call(weights, x), row[None]))
    grads = torch.func.vmap(one, (None, 0))(parameters, x)
    assert relative_error(torch.cat([g.flatten(1) for g in grads], 1), expected) < 1e-12


def test_a_registered_sampler_is_said_to_be_unused():
    with pytest.warns(UserWarning, match="will not be called"):
        assert register_grad_sampler(nn.Linear)(wavy) is wavy


def test_accountants_agree_with_opacus_and_never_estimate():
    accountants = pytest.importorskip("opacus.accountants")
    found = {}
    for name in ("rdp", "prv", "gdp"):
        with pytest.warns(UserWarning) if name == "gdp" else torch.no_grad():  # noqa: PT030
            theirs = accountants.create_accountant(name)
        theirs.history = [(1.5, 0.05, 20)]
        ours = create_accountant(name)
        ours.load_state_dict(theirs.state_dict())
        for each in (ours, theirs):
            each.step(noise_multiplier=1.5, sample_rate=0.05)
        found[name] = ours, theirs
        assert ours.history == theirs.history
    for name in ("rdp", "prv"):
        ours, theirs = (each.get_epsilon(1e-5) for each in found[name])
        assert ours == pytest.approx(theirs, abs=0.02)
    bound, estimate = (each.get_epsilon(1e-5) for each in found["gdp"])
    assert bound == found["prv"][0].get_epsilon(1e-5) > 1.1 * estimate
    ours, theirs = (each.get_privacy_spent(delta=1e-5, alphas=[2, 8, 32]) for each in found["rdp"])
    assert ours == pytest.approx(theirs)
    with pytest.raises(ValueError, match="Poisson"):
        GaussianAccountant().get_epsilon(1e-5, poisson=False)
    with pytest.raises(ValueError, match="mechanism"):
        create_accountant("moments")


def test_epsilon_tolerance():
    plan = {"sample_rate": 0.5, "steps": 4, "accountant": "rdp"}
    sigma = pk.get_noise_multiplier(
        target_epsilon=8, target_delta=1e-5, epsilon_tolerance=1e-4, **plan
    )
    assert 0 <= 8 - pk.get_epsilon(noise_multiplier=sigma, delta=1e-5, **plan) <= 1e-4


def test_the_sampler_is_poisson_and_ignores_torchs_seed():
    def draws(generator=None, steps=400):
        torch.manual_seed(0)
        options = {"num_samples": 50, "sample_rate": 0.2, "steps": steps, "generator": generator}
        return list(UniformWithReplacementSampler(**options))

    batches = draws(pk.NoiseStream(0))
    sizes = torch.tensor([len(batch) for batch in batches]).double()
    assert (sizes.mean(), sizes.var()) == pytest.approx((10, 8), rel=0.15)
    assert torch.tensor([i for batch in batches for i in batch]).bincount().min() > 50
    assert batches == draws(pk.NoiseStream(0))
    assert draws(steps=5) != draws(steps=5)
    for rate, steps in ((1 / 93, 93), (0.6, 1), (0.15, 6)):
        assert len(DPDataLoader(range(9), sample_rate=rate)) == steps
    for rate in (0, 1.5, float("nan")):
        with pytest.raises(ValueError, match="sample_rate"):
            DPDataLoader(range(9), sample_rate=rate)


def test_the_loader():
    data = TensorDataset(torch.randn(20, 3), torch.arange(20))
    rare = DPDataLoader(data, sample_rate=0.02, generator=pk.NoiseStream(0))
    assert {(x.shape, y.shape) for x, y in rare} >= {((0, 3), (0,)), ((1, 3), (1,))}

    def converted():
        seeded = DataLoader(data, 5, shuffle=True, generator=torch.Generator().manual_seed(0))
        return [y.tolist() for _, y in DPDataLoader.from_data_loader(seeded)]

    assert len(converted()) == 4
    assert converted() != converted()
    with pytest.raises(pk.PrivacyError, match="count twice"):
        DPDataLoader(ConcatDataset([data, data]), sample_rate=0.1)
    with pytest.raises(pk.PrivacyError, match="custom sampler"):
        DPDataLoader.from_data_loader(DataLoader(data, sampler=WeightedRandomSampler([1] * 20, 20)))


def test_validators_and_fixers(monkeypatch):
    monkeypatch.setattr(ModuleValidator, "VALIDATORS", {})
    monkeypatch.setattr(ModuleValidator, "FIXERS", {})
    norm, engine = nn.BatchNorm1d(4), pk.PrivacyEngine()
    model = nn.Sequential(norm, nn.InstanceNorm1d(4, track_running_stats=True), norm, nn.PReLU())
    kinds = [errors.ShouldReplaceModuleError, errors.IllegalModuleConfigurationError]
    assert [type(error) for error in ModuleValidator.validate(model)] == kinds
    rest = {"optimizer": None, "data_loader": None}
    assert not engine.is_compatible(module=model, **rest)
    with pytest.raises(errors.UnsupportedModuleError, match="layer 0: BatchNorm"):
        engine.validate(module=model, **rest)
    fixed = engine.get_compatible_module(model)
    assert engine.is_compatible(module=fixed, **rest)
    assert (type(fixed[0]), fixed[2], model[0]) == (nn.GroupNorm, fixed[0], norm)
    assert type(ModuleValidator.fix(norm, replace_bn_with_in=True)) is nn.InstanceNorm1d
    with pytest.raises(TypeError, match="groups"):
        ModuleValidator.fix(model, groups=2)

    register_module_validator([nn.BatchNorm1d])(lambda layer: [])
    assert not ModuleValidator.is_valid(norm)
    register_module_validator(nn.PReLU)(lambda layer: [Exception("no PReLU")])
    with pytest.raises(pk.PrivacyError, match="no PReLU"):
        private(fixed)
    register_module_fixer(nn.PReLU)(lambda layer, slope: nn.LeakyReLU(slope))
    assert ModuleValidator.fix_and_validate(model, slope=0.3)[3].negative_slope == 0.3


def test_module_utils_agree_with_opacus():
    theirs, model = pytest.importorskip("opacus.utils.module_utils"), mlp()
    model[0].requires_grad_(False)
    for name in ("parametrized_modules", "trainable_modules", "trainable_parameters"):
        assert list(getattr(module_utils, name)(model)) == list(getattr(theirs, name)(model))
    clone = module_utils.clone_module(model)
    assert module_utils.are_state_dict_equal(clone.state_dict(), model.state_dict())
    nn.init.zeros_(module_utils.get_submodule(clone, "2").bias)
    assert not module_utils.are_state_dict_equal(clone.state_dict(), model.state_dict())


def test_opacus_examples_find_their_names():
    folder = Path(pytest.importorskip("opacus").__file__).parents[1] / "examples"
    if not (folder / "mnist.py").exists():
        pytest.skip("this Opacus came without its examples")
    failing = set()
    for script in folder.glob("*.py"):
        for line in re.findall(r"^from opacus(.*)", script.read_text(), re.MULTILINE):
            try:
                exec(f"from privkernels{line}", {})
            except ImportError:
                failing.add(script.stem)
    assert failing <= {"tensor_parallelism_llama", "tensor_parallelism_toy"}


def test_the_loop_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/migration.md").read_text()
    data = TensorDataset(inputs(40, 4), torch.randint(3, (40,)))
    names = {"torch": torch, "model": mlp(), "dataset": data}
    exec(page.split("```python")[-1].split("```")[0], names)
    assert names["accountant"].history == [(1.0, 0.25, 4)]
