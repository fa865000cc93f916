"""What was spent follows the weights, by every route, and never reaches weights that are public."""

import copy
import io
import json
import pickle
import sqlite3
from pathlib import Path

import pytest
import safetensors.torch
import torch
from loops import epoch, make_private, mlp, table
from torch import nn

import privkernels as pk
from privkernels.dp import spending
from privkernels.dp.accounting import Accountant
from privkernels.dp.accounting.correlation import Plan
from privkernels.dp.preparation import Preparation, total_epsilon
from privkernels.dp.spending import index, modules

pytestmark = pytest.mark.usefixtures("scratch")


def start(model, **options):
    engine = pk.PrivacyEngine(accountant="rdp")
    made = make_private(model, table(), 8, engine=engine, noise_multiplier=1, **options)
    made[1].param_groups[0]["lr"] = 0.5
    return engine, made


def trained(model=None):
    epoch(*(made := start(model or mlp())[1]))
    return made[0]


def steps(model):
    spending.look_up(ledger := Accountant(), model)
    return len(ledger)


def loaded(state, model=None):
    (model := model or mlp()).load_state_dict(state)
    return model


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def renamed(model):
    state = nn.ModuleDict({"module": model}).state_dict()
    return loaded({name.removeprefix("module."): value for name, value in state.items()})


ROUTES = {
    "deepcopy": copy.deepcopy,
    "pickle": reloaded,
    "a copy of a pickle": lambda m: copy.deepcopy(reloaded(m)),
    "a pickle's state_dict": lambda m: loaded(reloaded(m).state_dict()),
    "state_dict": lambda m: loaded(m.state_dict()),
    "a copy's state_dict": lambda m: loaded(copy.deepcopy(m).state_dict()),
    "safetensors": lambda m: loaded(safetensors.torch.load(safetensors.torch.save(m.state_dict()))),
    "renamed": renamed,
    "bfloat16": lambda m: loaded(m.state_dict()).bfloat16().float(),
    "float16": lambda m: loaded({name: value.half() for name, value in m.state_dict().items()}),
    "one layer": lambda m: nn.Sequential(
        loaded(m[0].state_dict(), nn.Linear(6, 16)), nn.Tanh(), nn.Linear(16, 3)
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_training_goes_on_from_what_was_spent(route):
    engine, made = start(ROUTES[route](trained()))
    epoch(*made)
    assert len(engine.accountant) == steps(loaded(made[0].state_dict())) == 6
    assert "includes the earlier private runs" in engine.statement()


def test_weights_that_are_loaded_after_make_private():
    state = trained().state_dict()
    engine, made = start(mlp())
    assert "initial weights count as public" in engine.statement()
    for _ in range(2):
        made[0].load_state_dict(state)
    assert len(engine.accountant) == 3


def test_weights_that_are_saved_without_a_state_dict():
    engine, made = start(mlp())
    epoch(*made)
    engine.get_epsilon(1e-5)
    assert steps(loaded(dict(made[0].named_parameters()))) == 3


def test_other_people():
    model = trained()
    state = copy.deepcopy(model.state_dict())
    engine, made = start(model, other_people=True)
    made[0].load_state_dict(state)
    epoch(*made)
    assert len(engine.accountant) == 3
    assert "other_people=True" in engine.statement()
    for later in (made[0], reloaded(made[0]), loaded(made[0].state_dict())):
        engine = start(later)[0]  # which may be on the first people again
        assert len(engine.accountant) == 6
        assert "other_people=True" not in engine.statement()


@pytest.mark.parametrize("inherited", [0, 3])
def test_a_reset_to_the_initial_weights_leaves_what_they_had_spent(inherited):
    model = trained() if inherited else mlp()
    initial = copy.deepcopy(model.state_dict())
    trained(model)
    model[0].load_state_dict({name: initial[f"0.{name}"] for name in ("weight", "bias")})
    assert steps(model) == inherited + 3
    model.load_state_dict(initial)
    index._path().unlink(missing_ok=True)
    assert steps(model) == inherited
    assert steps(trained(model)) == inherited + 3


def test_a_trained_layer_that_lives_on_in_another_form_is_no_reset():
    model = nn.Sequential(nn.Linear(6, 6).requires_grad_(False), mlp())
    trained(model)
    model[1] = nn.Linear(6, 3)
    assert steps(model) == 3


def test_weights_stay_charged_with_an_optimizers_state_that_came_later():
    epoch(*(first := start(mlp())[1]))
    model = loaded({name: 2 * value for name, value in first[0].state_dict().items()})
    start(model)[1][1].load_state_dict(first[1].state_dict())
    assert steps(model) == 3


def test_an_average_of_the_weights_is_charged_and_an_untouched_copy_is_not():
    made = start(mlp())[1]
    untouched, average = copy.deepcopy(made[0]), torch.optim.swa_utils.AveragedModel(made[0])
    for _ in range(2):
        epoch(*made)
        average.update_parameters(made[0])
    assert (steps(untouched), steps(loaded(average.module.state_dict()))) == (0, 6)


def test_an_average_that_was_made_before_the_run():
    model = mlp()
    average, ema, other = torch.optim.swa_utils.AveragedModel(model), copy.deepcopy(model), mlp()
    trained(model)
    assert steps(ema) == 0
    average.update_parameters(model), ema.load_state_dict(average.module.state_dict())
    other.load_state_dict(mlp().state_dict())
    assert (steps(average.module), steps(ema), steps(other)) == (3, 3, 0)


def test_a_held_out_unit_pays_for_no_search():
    shared, plan = Preparation(first=0.05, later=0.1), Plan(4.0, 0.05, 100)
    spent = shared.then(0.2, ((3.0, 0.05, 200),))
    epsilon, ledger = total_epsilon(spent, plan, 100, 1e-5, "rdp"), Accountant("rdp")
    held_out = Accountant("rdp")
    ledger.charge_run("run", plan, 100, spent, spent.beyond(0.5, shared))
    held_out.charge_run("run", plan, 0, shared.then(0.5))
    assert ledger.get_epsilon(1e-5) == pytest.approx(held_out.get_epsilon(1e-5))
    assert ledger.get_epsilon(1e-5) > epsilon


def test_public_weights_are_never_charged():
    body, public = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 6).state_dict()
    model = nn.Sequential(body, mlp())
    first = copy.deepcopy(model.state_dict())
    made = start(model)[1]
    body.load_state_dict(public)
    epoch(*made)
    model.state_dict()
    copy.deepcopy(model).half().state_dict()
    nn.init.zeros_(model[1][0].weight), nn.init.constant_(model[1][2].weight, 0.1)
    model.state_dict()
    model.load_state_dict(first)
    model.state_dict()
    fresh = nn.Sequential(loaded(public, nn.Linear(6, 6)), mlp())
    assert steps(fresh) == steps(fresh.half()) == steps(loaded(first, fresh.float())) == 0
    nn.init.zeros_(fresh[1][0].weight), nn.init.constant_(fresh[1][2].weight, 0.1)
    assert steps(fresh) == 0


def test_a_pickle_needs_no_privkernels():
    assert b"privkernels" not in pickle.dumps(model := trained().to_standard_module())
    assert steps(loaded(reloaded(model).state_dict(), reloaded(model))) == 3


@pytest.mark.filterwarnings("ignore:.*torch.jit", "error::torch.jit.TracerWarning")
def test_a_trained_model_can_be_exported():
    model, x = trained(), torch.randn(2, 6)
    for exported in (torch.export.export(model, (x,)).module(), torch.jit.trace(model, x)):
        with torch.no_grad():
            assert torch.equal(exported(x), model(x))
    assert steps(loaded(model.state_dict())) == 3


def test_the_index_stays_small_under_a_save_in_every_step(monkeypatch):
    rare = copy.deepcopy(trained().state_dict())
    monkeypatch.setattr(modules, "FULL_SAVES", 0)
    monkeypatch.setattr(index, "MOST_BYTES", 30_000)
    model = trained()
    for _ in range(80):
        nn.init.normal_(model[0].weight)
        state = model.state_dict()
    assert index._path().stat().st_size < 45_000
    assert steps(loaded(rare)) == steps(loaded(state)) == 3


def test_an_index_that_cannot_be_written_or_read(monkeypatch):
    model = trained()
    model.state_dict()
    index._path().write_bytes(b"damaged" * 100)
    with pytest.raises(pk.PrivacyError, match="what saved weights have spent") as raised:
        start(mlp())
    assert isinstance(raised.value.__cause__, sqlite3.Error)
    monkeypatch.setenv("XDG_STATE_HOME", str(index._path()))
    with pytest.warns(UserWarning, match="XDG_STATE_HOME"):
        state = model.state_dict()
    assert (steps(model), steps(loaded(state))) == (3, 0)


def test_a_folders_record_must_match_its_weights():
    (ledger := Accountant()).step(noise_multiplier=1, sample_rate=0.1)
    Path("model.safetensors").write_bytes(b"one")
    spending.write_record(Path(), ledger)
    ledger.step(noise_multiplier=1, sample_rate=0.1)
    spending.note_steps(Path(), ledger)
    spending.look_up(found := Accountant(), mlp(), folders=[Path()])
    assert len(found) == 2
    Path("model.safetensors").write_bytes(b"two")
    with pytest.raises(pk.PrivacyError, match="not those that its ε is about"):
        spending.look_up(found, mlp(), folders=[Path()])


@pytest.mark.parametrize("kind", ["pld", "rdp"])
def test_a_ledger_carries_a_trainers_preparation(kind):
    spent, plan = Preparation(0.05, 0.2, 1e-7, 8.0), Plan(2.0, 0.1, 50)
    ledger = Accountant(kind)
    for done in (20, 50, 30):
        ledger.charge_run("a", plan, done, spent)
    alone = total_epsilon(spent, plan, 50, 1e-5, kind)
    assert len(ledger) == 50
    assert ledger.get_epsilon(1e-5) == pytest.approx(alone, rel=0.01)
    (twin := Accountant(kind)).load_state_dict(json.loads(json.dumps(ledger.state_dict())))
    twin.load_state_dict(ledger.state_dict())
    assert twin.get_epsilon(1e-5) == ledger.get_epsilon(1e-5)

    twin.charge_run("a", plan, 50, spent, scores=0.01)  # whoever is held out pays less
    assert twin.get_epsilon(1e-5) == ledger.get_epsilon(1e-5)
    twin.charge_run("a", plan, 50, spent, scores=1.0)
    held_out = total_epsilon(spent, Plan(1.0, 1.0, 1), 1, 1e-5, kind)
    assert twin.get_epsilon(1e-5) == pytest.approx(held_out, rel=0.01)
    ledger.charge_run("b", plan, 50, spent)
    assert 1.3 * alone < ledger.get_epsilon(1e-5) < 2 * alone
