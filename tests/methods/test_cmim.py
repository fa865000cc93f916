import numpy as np
import pytest
import torch
import torch.nn.functional as F

import privkernels as pk

POWERS = [0.5, 1, 1.5, 2]


def test_the_first_batch_matches_the_known_vector():
    logits = torch.tensor([[2, 0, -1], [1, 0.5, 0], [0, 3, 1], [-1, 1, 2]], requires_grad=True)
    loss = pk.CMIMLoss(3, weight=0.5, beta=2, powers=4)(logits, torch.tensor([0, 0, 1, 1]))
    loss.backward()
    assert loss.item() == pytest.approx(0.71419038, abs=1e-6)
    assert logits.grad[0].tolist() == pytest.approx([-0.02555188, 0.01845659, 0.00709529], abs=1e-6)


def test_alternating_updates_match_a_loop_in_float64(monkeypatch):
    monkeypatch.setattr("privkernels.methods.cmim.loss.PIECE", 100)
    module, centroids, pending = pk.CMIMLoss(5, weight=0.5, beta=2, powers=4, momentum=0.7), {}, []
    for _ in range(5):
        logits, labels = (3 * torch.randn(6, 5)).requires_grad_(), torch.randint(5, (6,))
        expected = F.cross_entropy(logits.double(), labels)
        for label in labels.unique().tolist():
            p = torch.stack([(a * logits[labels == label].double()).softmax(1) for a in POWERS], 1)
            q = centroids.get(label, p.detach().mean(0))
            divergences = (p * (p / q).log()).sum(2).mean(0)
            expected = expected + 0.5 * len(p) / 6 * (25 * divergences).exp().mean().log() / 25
            centroids[label] = 0.7 * q + 0.3 * p.detach().mean(0)
        pending.append((module(logits, labels), expected, logits))
    for loss, expected, logits in pending:  # backward only now, after the centroids have moved
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
        torch.testing.assert_close(*(torch.autograd.grad(v, logits)[0] for v in (loss, expected)))


def test_centroids_stay_put_in_eval_mode_and_on_overflow():
    module, labels = pk.CMIMLoss(3), torch.tensor([0, 1, 1])
    assert module(1e4 * torch.randn(3, 3), labels).isfinite()
    before = module.log_centroids.clone()
    module(torch.full((3, 3), torch.inf), labels)
    assert module.eval()(torch.randn(3, 3), labels).isfinite()
    assert torch.equal(module.log_centroids, before)
    with pytest.raises(ValueError, match="labels must lie"):
        module(torch.randn(3, 3), labels + 2)


def test_the_trainer_concentrates_each_class(cli):
    recipe = "--epochs 12 --batch-size 64 --model mlp"
    plain = cli(f"train plain {recipe}")
    for centroids in ("average", "balanced"):
        metrics = cli(f"train cmim {recipe} --centroids {centroids} --cmi-weight 6 --beta 2")
        assert metrics["cmi"] < plain["cmi"] / 1.5
        assert metrics["test_accuracy"] > 0.9


def test_plain_runs_report_the_test_cmi(scratch):
    x, y, model = torch.randn(60, 4), torch.arange(60) % 3, torch.nn.Linear(4, 3)
    metrics = pk.train(pk.PlainConfig(epochs=1), model=model, data=(x, y), test_data=(x, y))
    groups = [model(x[y == label]).double().softmax(1) for label in range(3)]
    expected = sum((p * (p / p.mean(0)).log()).sum(1).mean().item() for p in groups) / 3
    assert metrics["cmi"] == pytest.approx(expected, rel=1e-4)


def test_the_default_teacher_fits_pictures_with_random_labels(cli):
    draws = np.random.default_rng(0)
    x, y = draws.integers(256, size=(120, 16, 16, 3), dtype=np.uint8), np.arange(120) % 20
    np.savez("a.npz", x=x, y=y)
    assert cli("train cmim --data a.npz")["train_accuracy"] == 1
