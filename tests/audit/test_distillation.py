from pathlib import Path

import numpy as np
import pytest
import torch

from privkernels.audit.distillation import attacks, defences, findings
from privkernels.ops import power_cmi


@pytest.mark.parametrize(
    ("gain", "verdict"), [(0.05, "distillable"), (0, "too close to call"), (-0.05, "resisted")]
)
def test_verdicts(gain, verdict):
    draws, verdicts = np.random.default_rng(0), []
    for _ in range(100):
        table = 0.6 + draws.normal(0, 0.03, 3) + draws.normal(0, 0.005, (8, 3))
        table[1:] += gain
        result = findings.judge(
            dict(zip([attacks.BASELINE, *"abcdefg"], table.tolist(), strict=True))
        )
        assert result["margin"] == pytest.approx(table[1:].mean(1).max() - table[0].mean())
        verdicts.append(result["verdict"])
    assert verdicts.count(verdict) >= 92
    assert findings.judge({attacks.BASELINE: [0.1], "a": [0.9]})["verdict"] == "too close to call"


def test_calibration():
    answers = torch.tensor([[0.9, 0.1]] * 10 + [[0.3, 0.7]] * 10).log()
    labels = torch.tensor([0] * 6 + [1] * 4 + [1] * 7 + [0] * 3)
    assert findings.calibration(answers, labels)[0] == pytest.approx(0.15)


def test_rival_defences():
    logits = 3 * torch.randn(8, 40)
    stingy = defences.stingy(logits)
    assert torch.equal(stingy.isfinite(), logits.argsort(1).argsort(1) >= 36)
    p = logits[0].double().softmax(0).numpy()
    bent = (p - (1 / (1 + ((1 - p) / p) ** 0.1) - 0.5)).clip(0, 1)
    assert defences.reverse_sigmoid(logits)[0].exp().numpy() == pytest.approx(
        bent / bent.sum(), rel=1e-4
    )


@pytest.mark.parametrize("defence", defences.DEFENCES)
@pytest.mark.parametrize("classes", [2, 6])
def test_every_attack_copes_with_every_defence(defence, classes):
    labels = torch.arange(24) % classes
    answers = defences.DEFENCES[defence](200 * torch.randn(24, classes))
    for attack in attacks.available((4,)).values():
        logits = torch.randn(24, classes, requires_grad=True)
        attack.loss(logits, attack.targets(answers, labels), labels).backward()
        assert logits.grad.isfinite().all()


def test_the_markov_attack_keeps_labels_and_spread():
    labels = torch.arange(200) % 5
    answers = 2 * torch.randn(200, 5) + 6 * torch.eye(5)[labels]
    targets = attacks.available(())["markov"].targets(answers, labels)
    assert torch.allclose((targets / 4).exp().sum(1), torch.ones(200))
    assert (targets.argmax(1) == labels).float().mean() >= (
        answers.argmax(1) == labels
    ).float().mean()
    assert power_cmi(targets, labels, [0.25]) > 0


def test_a_teacher_that_knows_more_than_the_labels_is_distillable(cli, refusal):
    draws = np.random.default_rng(0)
    x = draws.normal(size=(2100, 8))
    y = x[:, :4].argmax(1)
    np.savez("a.npz", x=x[:2000], y=y[:2000])
    np.savez(
        "few.npz", x=x[2000:], y=np.where(np.arange(100) % 2, y[2000:], draws.integers(4, size=100))
    )
    np.savez("foreign.npz", x=x[2000:], y=["?"] * 100)
    teacher = cli("train plain --data a.npz --epochs 5 --out t")
    result = cli("audit distillation t --queries few.npz --epochs 15 --temperatures 4")
    assert result["verdict"] == "distillable"
    assert result["margin"] > 0.1
    assert result["teacher_cmi"] == pytest.approx(teacher["cmi"])
    marked = [name for name, row in result["students"].items() if row["reconstruction"]]
    assert marked == ["markov", "high_temperature"]
    assert Path(result["report"]).read_text().count("<svg") == 2
    assert "not trained on" in refusal("audit distillation t --queries foreign.npz")
    result = cli(
        "audit distillation t --queries foreign.npz --unlabelled "
        "--attacks knockoff --defence stingy --seeds 2"
    )
    assert result["students"]["knockoff"]["accuracy"] > 0.8
    assert "attacks must be" in refusal("audit distillation t --attacks x")


def test_both_protocols_and_the_floor(cli, monkeypatch):
    """The teacher cannot fit labels that are noise, so its top answers are cleaner than they."""
    draws = np.random.default_rng(0)
    x = draws.normal(size=(1200, 8))
    y = x[:, :4].argmax(1)
    noisy = np.where(np.arange(800) % 2, y[:800], draws.integers(4, size=800))
    np.savez("a.npz", x_train=x[:800], y_train=noisy, x_test=x[800:], y_test=y[800:])
    metrics = cli(
        "train cmim --data a.npz --model linear --epochs 5 --lr 0.05 --cmi-weight 0.1 --out t"
    )
    assert "raise --epochs" in cli.errors
    line = "audit distillation t --attacks kd_4 --epochs 12 --seeds 2"
    result = cli(line)
    same, less = result["protocols"]["paper"], result["protocols"]["less-data"]
    assert (same["queries"], less["queries"]) == (800, 100)
    assert result["teacher_fit"] == metrics["train_accuracy"] < 0.7
    students = {name: row["accuracy"] for name, row in less["students"].items()}
    assert less["floor"] == students["top_answer"] - students["label_smoothing"] > 0.05
    assert "more epochs" in Path(result["report"]).read_text()
    monkeypatch.setattr("privkernels.training.trainer.Trainer.fit", None)  # the cache must do
    assert cli(line) == result


def test_a_student_may_ask_about_each_view(cli, monkeypatch):
    cli("train plain --model cnn --augment --epochs 1 --out t")
    seen = []
    monkeypatch.setitem(defences.DEFENCES, "none", lambda z: seen.append(len(z)) or z)
    cli("audit distillation t --protocol less-data --attacks kd_views --epochs 2 --seeds 1")
    assert sum(seen[2:]) == 2 * (seen[0] // 8)
