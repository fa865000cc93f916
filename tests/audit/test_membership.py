import csv
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from sklearn.metrics import roc_auc_score
from torch import nn

import privkernels as pk
from privkernels.audit.membership import attacks, roc

MEMBER = np.arange(1500) < 900


def test_measures_agree_with_counting():
    scores = (np.random.default_rng(0).normal(size=1500) + MEMBER).round(1)  # with ties
    result = roc.summary(scores, MEMBER)
    assert result["auc"] == pytest.approx(roc_auc_score(MEMBER, scores))
    points = [((scores[~MEMBER] >= t).mean(), (scores[MEMBER] >= t).mean()) for t in [*scores, 99]]
    assert result["advantage"] == pytest.approx(max(true - false for false, true in points))
    for name, rate in roc.RATES.items():
        assert result[name] == pytest.approx(max(true for false, true in points if false <= rate))
    flat = roc.summary(np.zeros(1500), MEMBER)
    assert (flat["auc"], flat["advantage"], flat["tpr_at_1%_fpr"]) == (0.5, 0, 0)


@pytest.mark.parametrize("shift", [0, 1])
def test_intervals_cover_the_truth(shift):
    truth = {"auc": stats.norm.cdf(shift / 2**0.5), "advantage": 2 * stats.norm.cdf(shift / 2) - 1}
    truth |= {name: stats.norm.sf(stats.norm.isf(rate) - shift) for name, rate in roc.RATES.items()}
    draws = np.random.default_rng(1)
    results = [roc.summary(draws.normal(size=1500) + shift * MEMBER, MEMBER) for _ in range(100)]
    for name, value in truth.items():
        intervals = [result[f"{name}_interval"] for result in results]
        assert sum(low <= value <= high for low, high in intervals) >= 90


@pytest.mark.parametrize("leak", [0, 1])
def test_calibrated_attacks_see_through_how_hard_a_record_is(leak):
    draws = np.random.default_rng(2)
    labels, inside = draws.integers(3, size=1500), draws.random((4, 1500)) < 0.5
    inside, ease = np.stack([inside, ~inside], 1).reshape(8, -1), draws.normal(2 * labels - 2, 1.5)
    target, shadows = (
        ease + leak * seen + draws.normal(0, 0.4, seen.shape) for seen in (MEMBER, inside)
    )
    evidence = attacks.Evidence(target, labels, shadows, inside, draws.random(1500) < 0.5, ~MEMBER)
    auc = {name: roc_auc_score(MEMBER, attack(evidence)) for name, attack in attacks.ALL.items()}
    if not leak:
        assert all(abs(value - 0.5) < 0.04 for value in auc.values())
        return
    assert auc["population"] == pytest.approx(auc["loss"], abs=0.01)
    assert 0.58 < auc["loss"] < auc["shadow"] < auc["rmia"]
    assert min(auc["reference"], auc["lira"]) > 0.9


def test_confidence_survives_saturation():
    logits = torch.tensor([[200.0, 0, 0], [300, 0, 0], [0, -torch.inf, -torch.inf]])
    assert attacks.confidence(logits, torch.zeros(3).long()) == pytest.approx(
        [200 - np.log(2), 300 - np.log(2), 1e6]
    )


def memoriser(x, y):
    model = nn.Linear(x.shape[1], 4)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(30):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def test_any_model_from_python(tmp_path):
    seen, unseen, other = ((torch.randn(300, 150), torch.randint(4, (300,))) for _ in range(3))
    model, trainings = memoriser(*seen), []

    def train(x, y):
        trainings.append(len(x))
        return memoriser(x, y)

    for _ in range(2):
        leaky = pk.audit_model_membership(model, seen, unseen, train=train, out=tmp_path)
    assert trainings == [300] * 8
    assert leaky["auc"] > 0.85
    assert leaky["attacks"].keys() == {"loss", "population", "shadow", "reference", "lira", "rmia"}
    low, high = pk.audit_model_membership(model, other, unseen, train=train)["auc_interval"]
    assert low < 0.5 < high
    assert pk.audit_model_membership(model.forward, seen, unseen)["attacks"].keys() == {
        "loss",
        "population",
    }
    assert model.training
    with pytest.raises(ValueError, match="labels must"):
        pk.audit_model_membership(model, seen, (unseen[0], unseen[1] + 1))


def test_a_run(cli, refusal, monkeypatch):
    draws = np.random.default_rng(0)
    x, y = draws.normal(size=(300, 200)), draws.choice(["=1+1", "<b>", "c"], 300)
    np.savez("a.npz", x=x, y=y)
    for seed in (0, 1):
        cli(f"train plain --data a.npz --epochs 10 --seed {seed} --out r{seed}")
    public = {path: path.read_bytes() for path in Path("r0").glob("*.*")}
    result = cli("audit membership r0 --shadows 4 --cache shared")
    assert result["auc"] == max(row["auc"] for row in result["attacks"].values()) > 0.85
    assert public == {path: path.read_bytes() for path in Path("r0").glob("*.*")}
    page = Path(result["report"])
    assert page.parent.parent == Path("r0/private")
    assert stat.S_IMODE(page.stat().st_mode) == 0o600
    assert "<b>" not in page.read_text()
    assert not any(str(Path.cwd()) in path.read_text() for path in page.parent.glob("*.*"))
    rows = list(csv.DictReader(page.with_name("exposed.csv").read_text().splitlines()))
    assert sorted(int(row["training_row"]) for row in rows) == list(range(result["members"]))
    assert {row["label"] for row in rows} == {"'=1+1", "<b>", "c"}

    monkeypatch.setattr("privkernels.training.trainer.Trainer.fit", None)  # the cache must do
    assert cli("audit membership r0 --shadows 4 --cache shared") == result
    assert cli("audit membership r1 --shadows 4 --cache shared")["attacks"]["lira"]["auc"] > 0.85
    assert "even number" in refusal("audit membership r0 --shadows 3")
    assert "not a run folder" in refusal("audit membership nowhere")
    np.savez("a.npz", x=x + 1, y=y)
    assert "has changed" in refusal("audit membership r0")


def test_an_audit_imports_a_strangers_model_only_on_request(cli, refusal, monkeypatch, tmp_path):
    Path("own.py").write_text(
        "from torch import nn\n"
        "def make(num_classes):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(64, num_classes))\n"
    )
    cli("train plain --model own.py:make --epochs 1 --out r")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    assert "--trust-code" in refusal("audit membership r --shadows 0")
    assert cli("audit membership r --shadows 0 --trust-code")["members"] > 1000


def test_lira_allows_for_a_target_that_saw_more_data_than_its_shadows():
    draws = np.random.default_rng(3)
    inside, ease = draws.random((2, 1500)) < 0.5, draws.normal(0, 2, 1500)
    inside = np.concatenate([inside, ~inside])
    shadows = ease + 0.7 * inside + draws.normal(0, 0.8, inside.shape)
    target = 1.4 * ease + 1.5 + 0.7 * MEMBER + draws.normal(0, 0.5, 1500)
    evidence = attacks.Evidence(
        target, 0 * MEMBER, shadows, inside, draws.random(1500) < 0.5, ~MEMBER
    )
    lira, reference = (
        roc_auc_score(MEMBER, f(evidence)) for f in (attacks.lira, attacks.reference)
    )
    assert lira > reference + 0.03
