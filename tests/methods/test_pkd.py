import copy
import itertools
import math
from pathlib import Path

import pytest
import torch
from oracle import flat
from torch import nn

import privkernels as pk
from privkernels.methods.pkd import plan
from privkernels.training.finished import saved_config
from privkernels.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("scratch")


def test_the_search_and_the_pairing():
    depths = torch.tensor([0.0, 0.1, 0.5, 0.9])
    cka = 1 - (depths[:, None] - depths).abs()
    assert plan.select(cka, 1) == [0, 3]
    assert plan.select(cka, 3) == [0, 2, 3]  # a tie, which goes to the deeper
    assert plan.select(cka[:2, :2], 1) == [1]
    assert plan.select(cka[:1, :1], 1) == [0]
    for rows, columns in ((3, 5), (3, 3), (4, 2)):
        cka = torch.rand(rows, columns)
        ways = (
            itertools.combinations if rows <= columns else itertools.combinations_with_replacement
        )
        best = max(ways(range(columns), rows), key=lambda way: cka[range(rows), way].sum())
        assert plan.assign(cka) == list(best)


def convnet(*strides):
    layers = [
        nn.Sequential(
            nn.Conv2d(6 if i else 1, 6, 3, s, 1), nn.BatchNorm2d(6), nn.ReLU(inplace=True)
        )
        for i, s in enumerate(strides)
    ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3))


def distil(student=None, teacher=None, **options):
    y = torch.arange(60) % 3
    data = torch.randn(60, 1, 8, 8) + y[:, None, None, None], y
    config = pk.PKDConfig(**{"epochs": 7, "batch_size": 30, "distance_threshold": 1e-6} | options)
    student, teacher = student or convnet(1, 2, 1), teacher or convnet(1, 1, 2, 1, 2)
    return pk.train(config, model=student, teacher=teacher, data=data, test_data=data)


def order(metrics, side="student"):
    return [stage[f"{side}_modules"] for stage in metrics["stages"]]


def test_a_stage_moves_only_its_own_module(monkeypatch):
    student, teacher, moved, step = convnet(1, 2, 1), convnet(1, 1, 2), [], Trainer.step
    untouched = copy.deepcopy(teacher.state_dict())

    def watched(self, index):
        parts = [student[i] for i in (0, 1, 2, 5)]
        before = [flat(part.state_dict().values()) for part in parts]
        loss = step(self, index)
        after = [flat(part.state_dict().values()) for part in parts]
        moved.append([i for i in range(4) if not torch.equal(before[i], after[i])])
        return loss

    monkeypatch.setattr(Trainer, "step", watched)
    assert order(distil(student, teacher, one_to_one=True, weight_decay=0.1)) == [[0], [1], [2]]
    assert moved[::2] == moved[1::2] == [[0, 1, 2, 3], [0], [1], [2], *[[0, 1, 2, 3]] * 3]
    torch.testing.assert_close(teacher.state_dict(), untouched)
    assert all(p.requires_grad for p in student.parameters())


def test_variants():
    metrics = distil(partition="resolution", one_to_one=True, order="reverse", loss="dkd")
    assert metrics["teacher_modules"] == [["0", "1"], ["2", "3"], ["4"]]
    assert order(metrics) == order(metrics, "teacher") == [[2], [1], [0]]
    metrics = distil(
        order="simultaneous", features="last", min_selected=3, cka_weight=1, guidance=1
    )
    assert (order(metrics), order(metrics, "teacher")) == ([[0, 1, 2]], [[4, 4, 4]])
    metrics = distil(student_boundaries=("1",), teacher_blocks=("0.0", "3"), keep="fraction")
    assert metrics["student_modules"] == [["0", "1"], ["2"]]
    assert metrics["teacher_modules"] == [["0.0"], ["3"]]
    assert metrics["features_kept"] == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize(
    ("options", "reason", "epochs"),
    [({"stop_similarity": 1e-3}, "similarity", 1), ({"stop_similarity": 2}, "budget", 3),
     ({"stop_similarity": 2, "patience": 1, "lr": 1e-30}, "no gain", 2)],
)  # fmt: skip
def test_what_ends_a_stage(options, reason, epochs):
    student = nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.Tanh(), nn.Linear(9, 3))
    (stage,) = distil(student, stage_share=0.5, **options)["stages"]
    assert (stage["ended_by"], stage["epochs"]) == (reason, epochs)


def test_it_trains_its_own_teacher(cli):
    metrics = cli("train pkd --epochs 4 --batch-size 64 --variant paper --out r")
    assert metrics["teacher_accuracy"] > 0.7
    assert len(metrics["teacher_modules"]) > 1
    assert len(metrics["student_modules"]) > 1
    assert "by threshold" in Path("r/report.html").read_text()


def test_across_architectures_from_a_run(cli, refusal):
    teacher = cli("train plain --model cnn --epochs 3 --out t")["test_accuracy"]
    Path("tiny.py").write_text(
        "from privkernels.models.vit import ViT\ndef vit(): return ViT((1, 8, 8), 10, 16, 3)"
    )
    for method in ("pkd", "kd --loss ofa", "kd --loss dkd", "kd --loss dist"):
        metrics = cli(f"train {method} --teacher t --model tiny.py:vit --epochs 3 --batch-size 128")
        assert metrics["teacher_accuracy"] == teacher
    cli("train kd --teacher t --epochs 1 --seed 1")
    assert "this run holds out" in cli.errors
    assert "no layer 'x'" in refusal("train pkd --teacher t --student-blocks x --out bad")
    assert "the blocks are" in refusal("train pkd --teacher t --student-boundaries 0 --out bad")
    assert "neither a run folder" in refusal("train pkd --teacher nowhere --out bad")
    assert not Path("bad").exists()


@pytest.mark.parametrize(("augment", "again"), [(False, False), (True, True)])
def test_the_teacher_is_cached_unless_inputs_vary(augment, again):
    def queries(epochs):
        teacher, sizes = convnet(1), []
        teacher.register_forward_hook(lambda _, x, out: sizes.append(len(out)))
        data = torch.randn(40, 1, 8, 8), torch.arange(40) % 3
        pk.train(
            pk.KDConfig(epochs=epochs, augment=augment), teacher=teacher, data=data, test_data=data
        )
        return sum(sizes)

    assert (queries(3) > queries(1)) == again


def unexplained(**options):
    """The share of a teacher's first map that the trained student's first map cannot predict."""
    torch.manual_seed(0)
    teacher, student = convnet(1, 1), convnet(1, 1)
    for model in (teacher, student):
        model[0] = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.Tanh())
    x, y = torch.randn(120, 3, 8, 8), torch.arange(120) % 3
    config = pk.PKDConfig(epochs=8, batch_size=20, lr=0.03, distance_threshold=1e-6, **options)
    pk.train(config, model=student, teacher=teacher, data=(x, y), test_data=(x, y))
    own, theirs = (
        m.eval()[0](x).permute(0, 2, 3, 1).flatten(0, 2).double() for m in (student, teacher)
    )
    own = nn.functional.pad(own, (0, 1), value=1)
    return (theirs - own @ own.pinverse() @ theirs).var(0).sum() / theirs.var(0).sum()


def test_hints_teach_the_teachers_maps():
    assert unexplained() < unexplained(variant="hinted", hint_weight=0) - 0.3


@pytest.mark.parametrize(
    ("modules", "teachers", "partners"),
    [(5, 5, [0, 1, 2, 3, 4]), (3, 5, [1, 3, 4]), (4, 2, [0, 0, 1, 1])],
)
def test_a_partner_ends_at_least_as_deep(modules, teachers, partners):
    assert plan.by_depth([*range(modules)], modules, teachers) == partners


@pytest.mark.parametrize(("share", "scale"), [(None, 0.1), (0.75, 0.1), (1.0, 1.0)])
def test_hints_lead_and_a_teacher_counts_as_often_as_it_is_right(monkeypatch, share, scale):
    x, y = torch.randn(30, 5), torch.arange(30) % 3
    student, teacher = (
        nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
        for _ in range(2)
    )
    with torch.no_grad():
        own, theirs = student(x).double(), teacher(x).double()
    soft, right = (theirs / 4).softmax(1), (theirs.argmax(1) == y).double().mean()
    kd = 16 * (soft * (soft.log() - (own / 4).log_softmax(1))).sum(1).mean()
    base = (nn.functional.cross_entropy(own, y) + right * kd).item()
    losses, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *args: losses.append(step(*args)) or losses[-1])
    config = pk.PKDConfig(
        epochs=4, batch_size=30, lr=1e-12, hint_share=share, student_boundaries=("1",)
    )
    pk.train(config, model=student, teacher=teacher, data=(x, y), test_data=(x, y))
    # Each of the two heads starts at zero, and its hint has a variance of 1.
    hinted = scale * (base + 30 * 2)
    share = share or right.clamp(0.3, 0.7)
    expected = [hinted if index < 4 * share else base for index in range(4)]
    assert [loss.item() for loss in losses] == pytest.approx(expected, rel=1e-4)


def test_a_run_from_before_hints_ended_keeps_its_loss():
    config = saved_config(pk.PKDConfig, {"variant": "hinted", "hint_weight": 100.0})
    assert (config.hint_weight, config.hint_share, config.kd_weight) == (100, 1, 1)


def test_a_stages_head_starts_from_a_fitted_probe(monkeypatch):
    losses, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *args: losses.append(step(*args)) or losses[-1])
    monkeypatch.setattr("privkernels.methods.pkd.step.kd_loss", lambda *_: 0)
    for heads in ("zeros", "fitted"):
        student = nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.Tanh(), nn.Linear(9, 3))
        distil(student, heads=heads)
    assert losses[2].item() == pytest.approx(math.log(3))
    assert losses[14 + 2] < 0.5


def test_students_share_a_teachers_outputs_until_it_changes():
    teacher, sizes = convnet(1, 1), []
    teacher.register_forward_hook(lambda _, x, out: sizes.append(len(out)))
    data = torch.randn(40, 1, 8, 8), torch.arange(40) % 3

    def asked():
        sizes.clear()
        config = pk.KDConfig(epochs=1, teacher_cache="kept")
        pk.train(config, teacher=teacher, data=data, test_data=(data[0][:5], data[1][:5]))
        return sum(sizes)

    first = asked()
    assert asked() == first - 40
    teacher[0][0].weight.data += 1
    assert asked() == first
