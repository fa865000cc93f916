"""What the trainers spend follows the weights."""

import copy
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from oracle import flat, relative_error
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import privkernels as pk
from privkernels.dp.accounting import Accountant
from privkernels.dp.accounting.run_ledger import ledger_of
from privkernels.dp.preparation import gaussian_mu
from privkernels.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("scratch")
FIXTURES = Path(__file__).parent / "fixtures/format-2"
X = np.random.default_rng(0).normal(size=(400, 3)).astype("float32")
DATA = X, (X[:, 0] > 0).astype(int)
BOUNDED = {"gamma": 1.0, "sigma": 1.0, "threshold": 8, "threshold_epsilon": 2.0, "ceiling": 0.9}


def train(module=None, data=DATA, **settings):
    usual = {"epochs": 2, "batch_size": 80, "accountant": "rdp"}
    return pk.train(pk.DPSGDConfig(**usual | settings), model=module, data=data)


def own_loop(module):
    engine, optimizer = pk.PrivacyEngine(), torch.optim.SGD(module.parameters(), 0.1)
    module, optimizer, loader = engine.make_private(
        module=module, optimizer=optimizer, data_loader=DataLoader(X, 200), noise_multiplier=3.0,
        max_grad_norm=1.0,
    )  # fmt: skip
    for x in loader:
        optimizer.zero_grad()
        module(x).mean().backward()
        optimizer.step()
    return engine.accountant


def ledger(metrics):
    (found := Accountant("rdp")).load_state_dict(ledger_of(Path(metrics["run"])))
    return found


def move_house(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))


def test_epsilon_is_the_total_of_all_runs_on_a_model():
    quick = {"batch_size": 1000}  # RDP is slow to compute for a sample
    first = train(module := nn.Linear(3, 2), out="first", **quick)
    with pytest.raises(pk.PrivacyError, match="--other-people"):
        train(module)
    with pytest.raises(pk.PrivacyError, match="pass the same units"):
        pk.train(pk.DPSGDConfig(epsilon=9), model=module, data=DATA, units=np.arange(400) // 2)
    assert train(copy.deepcopy(module), other_people=True, **quick)["epsilon"] <= 3
    second = train(module, epsilon=5, out="second", **quick)
    assert 4.99 < second["epsilon"] <= 5
    assert first["epsilon"] <= second["inherited_epsilon"] < 3.3  # RDP is loose on the scores
    # Gaussian DP's μ² adds up, and these runs are nearly Gaussian.
    rest = (gaussian_mu(5, 1e-5) ** 2 - gaussian_mu(3, 1e-5) ** 2) ** 0.5
    assert second["scores_mu"] < rest
    assert len(ledger(second)) == first["steps"] + second["steps"]
    assert f"{first['steps']} private steps, which ε includes" in second["guarantee"]
    assert pk.compare(["first", "second"])["total_epsilon"] == pytest.approx(5, rel=0.1)


def test_steps_on_other_people_stay_with_a_run_and_a_reset_clears_its_own(monkeypatch, tmp_path):
    quick = {"noise_multiplier": 2.0, "batch_size": 1000}
    initial = copy.deepcopy((module := nn.Linear(3, 2)).state_dict())
    train(module, **quick)
    module.load_state_dict(initial)
    steps = len(own_loop(module))
    assert steps == 2
    metrics = train(module, other_people=True, **quick)
    assert len(ledger(metrics)) == metrics["steps"]
    move_house(monkeypatch, tmp_path)
    later = own_loop(pk.load(metrics["run"], model=nn.Linear(3, 2)).module)
    assert len(later) == len(own_loop(module)) == steps + metrics["steps"] + 2


def test_a_run_by_another_column_is_refused():
    rows = (f"{i},{i // 4},{x:.3f},{int(x > 0)}\n" for i, x in enumerate(X[:, 0]))
    Path("t.csv").write_text("".join(["buyer,home,x,label\n", *rows]))
    quick = {"noise_multiplier": 2.0, "batch_size": 1000, "epochs": 1, "accountant": "rdp"}
    # With a learnt rule for x, the two runs could give the module inputs of different widths.
    schema = {"buyer": "ignore", "home": "ignore", "x": {"range": [-3, 3]}}
    Path("s.json").write_text(json.dumps(schema))
    quick |= {"schema": "s.json"}
    first = pk.train(pk.DPSGDConfig(data="t.csv", unit="buyer", **quick))
    module = pk.load(first["run"]).module
    assert ledger(first).unit_name == "buyer"
    with pytest.raises(pk.PrivacyError, match="a buyer, and the coming ones a home"):
        pk.train(pk.DPSGDConfig(data="t.csv", unit="home", **quick), model=module)


def test_it_follows_between_the_trainer_and_ones_own_loop(monkeypatch, tmp_path):
    steps = len(own_loop(module := nn.Linear(3, 2)))
    metrics = train(module, noise_multiplier=2.0, batch_size=1000)
    steps += metrics["steps"]
    assert len(ledger(metrics)) == steps
    (bare := nn.Linear(3, 2)).load_state_dict(load_file(f"{metrics['run']}/model.safetensors"))
    assert len(own_loop(bare)) == len(own_loop(module)) == steps + 2
    move_house(monkeypatch, tmp_path)
    spent = own_loop(pk.load(metrics["run"], model=nn.Linear(3, 2)).module)
    assert len(spent) == steps + 2
    assert spent.prepared.keys() == {metrics["ledger_name"]}


@pytest.mark.parametrize("noise", ["independent", "correlated"])
def test_a_resumed_run_inherits_once_and_not_from_itself(noise):
    steps = len(own_loop(module := nn.Linear(3, 2)))
    step, settings = Trainer.step, {"noise_multiplier": 2.0, "noise": noise, "out": "r"}
    stopping = mock.patch.object(Trainer, "step", lambda s, i: 1 / (i - 7) and step(s, i))
    with stopping, pytest.raises(ZeroDivisionError):
        train(module, **settings)
    assert len(own_loop(copy.deepcopy(module))) == steps + 7 + 2
    metrics = train(module, **settings, resume=True, micro_batch_size=50)
    assert len(ledger(metrics)) == len(own_loop(module)) - 2 == steps + metrics["steps"]


def test_runs_of_version_0_3_open_resume_and_are_charged():
    shutil.copytree(FIXTURES, "old")
    saved = json.loads(Path("old/finished/metrics.json").read_text())
    resumed = train(out="old/unfinished", resume=True, noise_seed=0)
    assert resumed["epsilon"] == pytest.approx(saved["epsilon"])
    weights = (load_file(f"old/{run}/model.safetensors") for run in ("finished", "unfinished"))
    assert relative_error(*(flat(own.values()) for own in weights)) < 1e-4
    more = train(pk.load("old/finished").module, noise_multiplier=2.0, batch_size=1000)
    assert saved["epsilon"] <= more["inherited_epsilon"] < 3.3
    assert not more["private"]  # since that run was seeded


def test_it_follows_a_language_runs_folders_which_hold_no_path(monkeypatch, tmp_path):
    from chatting import peft, save_model, transformers

    save_model("mine/tiny")
    texts = [{"text": f"a {i}"} for i in range(60)]
    settings = {"noise_multiplier": 2.0, "epochs": 1, "batch_size": 1000}
    first = train(data=texts, model=f"hf:{tmp_path}/mine/tiny", out="r", **settings)
    files = [p for p in Path("r").rglob("*") if p.is_file() and "private" not in p.parts]
    assert not [path for path in files if b"mine/" in path.read_bytes()]
    move_house(monkeypatch, tmp_path)
    shutil.copytree("r/model", "shared")
    base = transformers.AutoModelForCausalLM.from_pretrained("mine/tiny")
    pk.dp.spending.look_up(found := Accountant(), peft.PeftModel.from_pretrained(base, "r/adapter"))
    assert len(found) == first["steps"]
    second = train(data=texts, model="hf:shared", **settings)
    assert len(ledger(second)) == first["steps"] + second["steps"]

    Path("r/model/privacy.json").unlink()  # as version 0.3.0 wrote it
    shutil.copy("mine/tiny/config.json", "r/model")
    old = transformers.AutoModelForCausalLM.from_pretrained("r/model")
    pk.dp.spending.look_up(found := Accountant(), old)
    assert len(found) == first["steps"]


def test_it_follows_init_and_an_exported_encoder(cli, refusal, monkeypatch, tmp_path):
    line = "train vip --data scenes:20 --steps 1 --batch-size 4 --workers 0 --accountant rdp"
    first = cli(f"{line} --noise-multiplier 1 --init random --out mine/first")
    move_house(monkeypatch, tmp_path)
    second = cli(f"{line} --noise-multiplier 1 --init mine/first")
    assert second["inherited_epsilon"] == pytest.approx(first["epsilon"])
    assert second["epsilon"] > first["epsilon"]
    assert "from first had taken" in second["guarantee"]
    assert "same data" in refusal(f"{line} --init mine/first --other-people")
    cli("export mine/first --out encoder")
    assert json.loads(Path("encoder/privacy.json").read_text())["ledger"]["history"]


def test_pdsgds_epsilon_never_starts_again():
    config = pk.PDSGDConfig(**BOUNDED, epochs=1, batch_size=20)
    pk.train(config, model=(module := nn.Linear(3, 2)), data=DATA)
    with pytest.raises(pk.PrivacyError, match="--other-people"):
        pk.train(config, model=module, data=DATA)
    with pytest.raises(pk.PrivacyError, match="by PD-SGD"):
        train(module)

    def wrapped(**options):
        inner, sizes = torch.optim.SGD(module.parameters(), 0.1), {"records": 48, "batch_size": 4}
        return pk.PDSGD(inner, module, **sizes, attempts=9, **BOUNDED, **options)

    assert wrapped(other_people=True).privacy(1e-3)
    module = nn.Linear(3, 2)
    first = wrapped()
    first.step(lambda rows: module(torch.from_numpy(X)[rows]).mean())
    with pytest.raises(pk.PrivacyError, match="Load the state"):
        (second := wrapped()).privacy(1e-3)
    second.load_state_dict(first.state_dict())
    assert second.privacy(1e-3) == first.privacy(1e-3)


def test_the_attackers_success_holds_for_those_who_are_held_out():
    from scipy.stats import norm

    metrics = train(nn.Linear(3, 2), epsilon=8, batch_size=8, epochs=1)
    cost = json.loads(Path(metrics["run"], "config.json").read_text())["preparation"]
    mu = np.linalg.norm([cost["first"], cost["later"], metrics["scores_mu"]])
    assert metrics["attack_success"] == pytest.approx(norm.cdf(mu / 2), abs=1e-3)


def test_a_delta_that_permits_publishing_records_is_refused():
    with pytest.raises(ValueError, match="whole records"):
        train(nn.Linear(3, 2), delta=0.01)
