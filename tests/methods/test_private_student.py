"""Distillation with a guarantee. tests/neighbours holds it to its ε."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from oracle import flat
from torch import nn

import privkernels as pk
from privkernels.dp.accounting import Accountant
from privkernels.dp.accounting.run_ledger import ledger_of
from privkernels.methods import registry
from privkernels.training.setup import Given
from privkernels.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("scratch")
QUICK = {"epochs": 1, "batch_size": 100, "accountant": "rdp"}


def examples(count=300, seed=0):
    y = np.arange(count) % 3
    return np.random.default_rng(seed).normal(size=(count, 6)).astype("f") + 2 * np.eye(6)[y], y


def saved(name, seed):
    np.savez(name, **dict(zip("xy", examples(seed=seed), strict=True)))
    return name


def network(*middle):
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), *middle, nn.Linear(5, 4), nn.Linear(4, 3))


def test_a_step_clips_each_rows_pull_on_the_student_and_its_heads_together():
    (x, y), teacher, student = examples(12), network(), network()
    config = pk.PKDConfig(
        noise_multiplier=1e-9, public_teacher=True, batch_size=12, max_grad_norm=6.0, hint_weight=2
    )
    np.savez("a.npz", x=x, y=y)
    Path("schema.json").write_text('{"manifest": 1, "size": 12, "classes": [0, 1, 2]}')
    config.data, config.schema, config.lr = "a.npz", "schema.json", 0.1
    setup = registry.prepare(config, Given(student, test_data=examples(9, 1), teacher=teacher))
    trainer = registry.method_of(config).trainer(setup.config, setup.train)
    heads = [head.linear for head in setup.train.scaffold.heads]
    twin, *twin_heads = (copy.deepcopy(part).double() for part in (student, *heads))
    weights, rows = [p for part in (twin, *twin_heads) for p in part.parameters()], []
    for row, label in zip(torch.from_numpy(x).double(), torch.from_numpy(y), strict=True):
        with torch.no_grad():
            wide = copy.deepcopy(teacher).double()
            soft = (wide(row) / 4).softmax(0)
        loss = F.cross_entropy(twin(row), label)
        loss += 16 * (soft * (soft.log() - (twin(row) / 4).log_softmax(0))).sum()
        for head, depth in zip(twin_heads, (2, 3), strict=True):
            hint = wide[:depth](row).detach()
            hint = (hint - hint.mean()) / (hint.var(correction=0) + 1e-5).sqrt()
            loss += 2 * (head(twin[:depth](row)) - hint).square().mean()
        rows.append(flat(torch.autograd.grad(loss, weights)))
    norms = torch.stack(rows).norm(dim=1)
    bound = float(norms.median())
    trainer.rule._mechanism.max_grad_norm = bound
    trainer.fit(1)
    found = flat(p.grad for part in (student, *heads) for p in part.parameters())
    expected = (torch.stack(rows) * (bound / norms).clamp(max=1)[:, None]).mean(0)
    torch.testing.assert_close(found.double(), expected, atol=1e-5, rtol=1e-4)


def test_a_teacher_without_privacy_must_be_declared_and_be_of_other_people():
    pk.train(pk.PlainConfig(data=saved("a.npz", 0), epochs=1, out="teacher"))
    shutil.copy("a.npz", "copy.npz")
    usual = {"data": saved("b.npz", 1), "teacher": "teacher", "epsilon": 8, **QUICK}
    refused = {
        "has no ε": [{}, {"other_people": True}],
        "same data": [{"data": name, "public_teacher": True} for name in ("a.npz", "copy.npz")],
        "finished teacher": [{"teacher": name, "public_teacher": True} for name in (None, "mlp")],
    }
    for message, cases in refused.items():
        for case in cases:
            with pytest.raises(pk.PrivacyError, match=message):
                pk.train(pk.KDConfig(**usual | case, out="student"))
    with pytest.raises(pk.PrivacyError, match="has no ε"):
        pk.train(pk.KDConfig(**usual, out="student"), teacher=network())
    assert not Path("student").exists()
    metrics = pk.train(pk.KDConfig(**usual, public_teacher=True, out="student"))
    assert metrics["private"]
    assert 7.9 < metrics["epsilon"] <= 8
    assert "teacher_accuracy" not in metrics
    assert "declared public" in metrics["guarantee"]
    assert ledger_of(Path("student"))["caveats"] == ["public_teacher"]


def test_a_private_teachers_steps_are_charged_and_its_rules_read_the_table():
    x, y = examples(900)
    pd.DataFrame(x).add_prefix("x").assign(label=y).to_csv("a.csv", index=False)
    first = pk.train(pk.DPSGDConfig(data="a.csv", noise_multiplier=1.0, **QUICK, out="teacher"))
    usual = {"data": "a.csv", "teacher": "teacher", **QUICK}
    with pytest.raises(pk.PrivacyError, match=r"the teacher .* leaves nothing"):
        pk.train(pk.PKDConfig(**usual, epsilon=first["epsilon"]))
    second = pk.train(pk.PKDConfig(**usual, noise_multiplier=1.0, out="student"))
    assert second["epsilon"] > second["inherited_epsilon"] >= 0.99 * first["epsilon"]
    ledger = Accountant.of(ledger_of(Path("student")))
    assert len(ledger) == first["steps"] + second["steps"]
    assert ledger.get_epsilon(1e-5) == pytest.approx(second["epsilon"], rel=1e-3)


@pytest.mark.parametrize("augment", [False, True])
def test_a_teacher_that_mixes_rows_is_refused_before_any_step(augment):
    teacher = nn.Sequential(nn.Flatten(), Centre(), nn.Linear(48, 3))
    student = nn.Sequential(nn.Flatten(), nn.Linear(48, 3))
    data = torch.randn(300, 3, 4, 4), torch.arange(300) % 3
    before = flat(student.parameters()).clone()
    config = pk.KDConfig(epsilon=8, public_teacher=True, augment=augment, **QUICK)
    with pytest.raises(pk.PrivacyError, match="other rows"):
        pk.train(config, data=data, model=student, teacher=teacher)
    assert torch.equal(flat(student.parameters()), before)


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def test_it_resumes_as_a_private_run_and_with_the_same_teacher_only(monkeypatch):
    teacher, step = network(), Trainer.step

    def run(out, teacher=teacher, **settings):
        usual = QUICK | {"epochs": 2, "noise_seed": 0, "public_teacher": True, "epsilon": 8}
        config = pk.PKDConfig(**usual | settings, data="a.npz", out=out)
        return pk.train(config, teacher=teacher)

    def interrupted(self, index):
        if index == 4:
            raise KeyboardInterrupt
        return step(self, index)

    saved("a.npz", 0)
    run("whole")
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run("broken")
    with pytest.raises(ValueError, match="other weights"):
        run("broken", network(), resume=True)
    with pytest.raises(pk.PrivacyError, match="has no ε"):
        run("broken", resume=True, epsilon=None, public_teacher=False, accountant="pld")
    run("broken", resume=True)
    for name in ("model.safetensors", "metrics.json"):
        assert Path("broken", name).read_bytes() == Path("whole", name).read_bytes()
    assert json.loads(Path("whole/metrics.json").read_text())["student_modules"]


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (pk.KDConfig, {"public_teacher": True}, "give epsilon too"),
        (pk.PKDConfig, {"delta": 1e-6}, "give epsilon too"),
        (pk.KDConfig, {"epsilon": 3, "loss": "dist"}, "compares examples"),
        (pk.KDConfig, {"epsilon": 3, "teacher_epochs": 2}, "trains no teacher"),
        (pk.PKDConfig, {"epsilon": 3, "variant": "paper"}, "measurements of the data"),
        (pk.PKDConfig, {"noise_multiplier": 1, "pairing": "cka"}, "measurements of the data"),
        (pk.PKDConfig, {"epsilon": 3, "stage_share": 0.3}, "measurements of the data"),
    ],
)
def test_settings_that_do_not_go_with_the_budget_are_refused(kind, settings, message):
    with pytest.raises(ValueError, match=message):
        kind(**settings)


def test_a_teachers_rules_decide_nothing_about_the_students_people():
    for name, seed in (("public.csv", 0), ("own.csv", 1)):
        x, y = examples(600, seed)
        table = pd.DataFrame(x).add_prefix("x").assign(label=y)
        table.assign(patient_id=1000 * seed + np.arange(600) // 3).to_csv(name, index=False)
    pk.train(pk.PlainConfig(data="public.csv", unit="patient_id", epochs=1, out="teacher"))
    usual = {"data": "own.csv", "teacher": "teacher", "public_teacher": True, "epsilon": 8, **QUICK}
    with pytest.raises(ValueError, match="'patient_id' looks like a person's id"):
        pk.train(pk.KDConfig(**usual))
    assert pk.train(pk.KDConfig(**usual, unit="patient_id"))["private"]


def test_a_private_teacher_that_is_declared_public_is_charged_by_later_runs():
    pk.train(pk.DPSGDConfig(data=saved("a.npz", 0), epsilon=4, **QUICK, out="teacher"))
    usual = {"teacher": "teacher", "public_teacher": True, "epsilon": 1, **QUICK}
    assert pk.train(pk.KDConfig(data=saved("b.npz", 1), **usual, out="student"))["epsilon"] <= 1
    with pytest.raises(pk.PrivacyError, match="leaves nothing"):
        pk.train(pk.DPSGDConfig(data="a.npz", epsilon=2, **QUICK), model=pk.load("student").module)


@pytest.mark.parametrize("in_python", [False, True])
def test_weights_that_learnt_the_same_data_without_noise_are_refused(in_python):
    def train(kind, seed, settings, **given):
        if in_python:
            return pk.train(kind(**settings), data=examples(seed=seed), **given)
        return pk.train(kind(data=saved(f"{seed}.npz", seed), **settings), **given)

    model, private = network(), {"epsilon": 8, **QUICK}
    train(pk.DPSGDConfig, 0, private | {"epsilon": 1}, model=model)
    train(pk.PlainConfig, 0, {"epochs": 1}, model=model)
    twin = network()
    twin.load_state_dict(model.state_dict())
    with pytest.raises(pk.PrivacyError, match=r"the model has .* without noise"):
        train(pk.DPSGDConfig, 0, private, model=twin)
    with pytest.raises(pk.PrivacyError, match=r"the teacher has .* without noise"):
        train(pk.KDConfig, 0, private, teacher=model)
    assert train(pk.DPSGDConfig, 1, private, model=model)["private"]


def test_the_same_records_are_known_in_another_form():
    (x, y), model = examples(), network()
    pk.train(pk.PlainConfig(epochs=1), data=(x, y), model=model)
    dataset = torch.utils.data.TensorDataset(torch.tensor(x).float(), torch.tensor(y))
    for data in (dataset, (x[:90], y[:90])):
        with pytest.raises(pk.PrivacyError, match="without noise"):
            pk.train(pk.DPSGDConfig(**QUICK), data=data, model=model)
    with pytest.raises(pk.PrivacyError, match="without noise"):
        pk.train(pk.DPSGDConfig(data=saved("a.npz", 0), **QUICK), model=model)
    folder = pk.train(pk.PlainConfig(epochs=1), data=(x, y))["run"]
    with pytest.raises(pk.PrivacyError, match="without noise"):
        pk.train(pk.KDConfig(teacher=folder, public_teacher=True, epsilon=3), data=(x, y))


@pytest.mark.parametrize(
    "habit", ["oversampled", "doubled", "a small part", "plain between", "private between"]
)
def test_a_baseline_is_known_through_ordinary_changes(habit):
    (x, y), model = examples(6000 if habit == "a small part" else 300), network()
    rows = np.r_[
        : len(x), np.tile(np.flatnonzero(y == 0), {"oversampled": 4, "doubled": 1}.get(habit, 0))
    ]
    pk.train(pk.PlainConfig(epochs=1, batch_size=100), data=(x[rows], y[rows]), model=model)
    if habit.endswith("between"):
        config = (
            pk.PlainConfig(epochs=1) if "plain" in habit else pk.DPSGDConfig(epsilon=1, **QUICK)
        )
        pk.train(config, data=examples(seed=1), model=model)
    with pytest.raises(pk.PrivacyError, match="without noise"):
        pk.train(pk.DPSGDConfig(**QUICK), data=(x[:150], y[:150]), model=model)


@pytest.mark.parametrize("levels", [2, 3, 4, 6])
def test_other_people_with_equal_rows_are_other_data(levels):
    draws, model = np.random.default_rng(0), network()
    public, private = (draws.integers(levels, size=(n, 6)).astype("f") for n in (600, 2000))
    pk.train(pk.PlainConfig(epochs=1), data=(public, public[:, 0].astype(int) % 3), model=model)
    data = private, private[:, 0].astype(int) % 3
    assert pk.train(pk.DPSGDConfig(**QUICK), data=data, model=model)["private"]


def test_a_table_is_known_whatever_rules_each_run_learns():
    def table(seed):
        x, y = examples(1000, seed)
        return pd.DataFrame(x, columns=[*"abcdef"]).assign(kind=np.array([*"uvw"])[y], label=y)

    model = nn.Sequential(nn.AdaptiveAvgPool1d(5), nn.Linear(5, 3))  # for any width
    pk.train(pk.PlainConfig(epochs=1), data=table(0), model=model)
    table(0).assign(patient=range(1000)).sample(frac=1).iloc[:, ::-1].to_csv("a.csv", index=False)
    for config, data in ({}, table(0)), ({"data": "a.csv"}, None):
        with pytest.raises(pk.PrivacyError, match="without noise"):
            pk.train(pk.DPSGDConfig(**config, **QUICK), data=data, model=model)
    assert pk.train(pk.DPSGDConfig(**QUICK), data=table(1), model=model)["private"]
