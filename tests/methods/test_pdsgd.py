import copy
import json
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import flat, relative_error
from torch import nn

import privkernels as pk

pytestmark = pytest.mark.filterwarnings("ignore:.*attempts")
X = torch.randn(96, 6, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


def network(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 2))


def wrap(model, inner=None, **changes):
    settings = {"records": 96, "batch_size": 8, "attempts": 40, "sigma": 0.3, "gamma": 1.5}
    settings |= {"threshold": 3, "stream": pk.NoiseStream(0)} | changes
    return pk.PDSGD(inner or torch.optim.SGD(model.parameters(), 0.1), model, **settings)


def coupled(model, rows):
    """A loss that does not split by example."""
    logits = model(X[rows].to(model[0].weight.dtype))
    return F.cross_entropy(logits, Y[rows]) + logits.var(0).sum()


@pytest.mark.parametrize("counting", ["simple", "bins", "clique"])
@pytest.mark.parametrize("group", [1, 5])
def test_each_decision_matches_a_full_count_in_float64(counting, group):
    model, decisions = network(), []
    optimizer = wrap(model, counting=counting, group=group)
    for index in range(30):
        wide, key = copy.deepcopy(model).double(), pk.NoiseStream(index)
        batches = key._words(101)[5:].argsort().reshape(12, 8)
        grads = [flat(torch.autograd.grad(coupled(wide, b), [*wide.parameters()])) for b in batches]
        noisy = pk.ops.add_noise_(grads[0].float(), 0.3, stream=key).double()
        energy = torch.stack([(noisy - grad).square().sum() / 0.18 for grad in grads])
        ratios = energy - energy[0]
        attempt = optimizer._attempt(lambda rows: coupled(model, rows), pk.NoiseStream(index))
        count = {
            "simple": (ratios.abs() <= 1.5).sum(),
            "bins": ((ratios / 1.5 + attempt.offset).floor() == 0).sum(),
            "clique": max(
                ((w <= ratios) & (ratios <= w + 1.5)).sum() for w in ratios if -1.5 <= w <= 0
            ),
        }[counting]
        assert attempt.accepted == (count >= 3)
        moved = flat(wide.parameters()) - flat(model.parameters())
        assert torch.allclose(moved, 0.1 * noisy * attempt.accepted, atol=1e-6)
        decisions.append(attempt.accepted)
    assert 0 < sum(decisions) < 30
    assert optimizer.rejection_rate == pytest.approx(1 - sum(decisions) / 30)


def test_a_rejected_step_changes_nothing_and_no_step_changes_buffers():
    model = network(nn.BatchNorm1d(8), nn.Dropout(0.2))
    inner = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    optimizer, outcomes, random_state = wrap(model, inner, gamma=3), set(), torch.get_rng_state()

    def snapshot():
        state = [value for own in inner.state.values() for value in own.values()]
        return flat([*model.parameters(), *state])

    buffers = flat(model.buffers())
    with pytest.warns(UserWarning, match="running statistics of 1"):
        optimizer.step(lambda rows: coupled(model, rows))
    for _ in range(39):
        before = snapshot()
        accepted = bool(optimizer.step(lambda rows: coupled(model, rows)))
        assert torch.equal(before, snapshot()) != accepted
        assert (model[0].weight.grad is None) != accepted
        outcomes.add(accepted)
    assert outcomes == {True, False}
    assert torch.equal(buffers, flat(model.buffers()))
    assert torch.equal(random_state, torch.get_rng_state())
    with pytest.raises(pk.PrivacyError, match="all 40 attempts"):
        optimizer.step(lambda rows: coupled(model, rows))


@pytest.mark.parametrize(
    ("settings", "passes"),
    [({"gamma": 1e9}, 3), ({"gamma": 1e-9}, 11), ({"gamma": 1e-9, "threshold": 12}, 2),
     ({"threshold": 1}, 1), ({"ceiling": 1e-9}, 0), ({"gamma": 1e-9, "candidates": 5}, 4)],
)  # fmt: skip
def test_it_stops_once_the_outcome_is_certain(settings, passes):
    model, calls = network(), []
    wrap(model, **settings).step(lambda rows: calls.append(rows) or coupled(model, rows))
    assert len(calls) == passes
    assert len({row for rows in calls for row in rows.tolist()}) == 8 * passes


@pytest.mark.parametrize(("rank", "held"), [(0, 2), (2, 1)])
def test_streaming_holds_two_gradients_beyond_p_grad(monkeypatch, rank, held):
    model, storages, peaks = network(), [], []

    def note(tensor):
        storages.append(weakref.ref(tensor.untyped_storage()))
        peaks.append(len({id(s) for ref in storages if (s := ref()) is not None}))

    def noise(tensors, std, stream):
        note(tensors[0])
        return pk.ops.add_noise_(tensors, std, stream=stream)

    monkeypatch.setattr("privkernels.methods.pdsgd.optimizer.add_noise_", noise)
    model[0].weight.register_post_accumulate_grad_hook(lambda p: note(p.grad))
    optimizer = wrap(model, gamma=0.5, sketch_rank=rank)
    for _ in range(5):
        optimizer.step(lambda rows: coupled(model, rows))
    assert max(peaks) == held + 1


def test_groups_micro_batches_and_dropout_give_the_same_run():
    def run(parts=1, **settings):
        torch.manual_seed(0)
        model = network(nn.Dropout(0.3))
        model[1].p *= parts == 1
        optimizer = wrap(model, **settings)
        for _ in range(15):
            optimizer.step(
                lambda rows: (
                    F.cross_entropy(model(X[r]), Y[r]) / abs(parts) for r in rows.chunk(abs(parts))
                )
            )
        assert optimizer.accepted
        return flat(model.parameters())

    assert relative_error(run(group=4), run()) < 1e-5
    assert relative_error(run(parts=2), run(parts=-1)) < 1e-5


def test_a_sketch_keeps_the_size_of_the_log_ratios():
    table, model = torch.randn(40, 50, 60) / 10, nn.Linear(60, 50, bias=False)

    def mean_ratio(rank):
        optimizer = wrap(model, records=40, batch_size=1, sigma=1.0, gamma=1e9, sketch_rank=rank)
        attempts = [
            optimizer.step(lambda rows: (model.weight * table[rows]).sum()) for _ in range(40)
        ]
        return np.mean([ratio for attempt in attempts for _, ratio in attempt.alternatives])

    assert mean_ratio(0) == pytest.approx(30, rel=0.1)
    assert mean_ratio(6) == pytest.approx(30, rel=0.1)


@pytest.mark.parametrize("threshold", [1, 2])
def test_a_seed_that_is_not_finite_is_rejected(threshold):
    model = network()
    optimizer = wrap(model, threshold=threshold, gamma=1e9)
    for _ in range(40):
        attempt = optimizer.step(lambda rows: coupled(model, rows) / (0 not in rows))
        assert attempt.accepted == (0 not in attempt.seed_rows)
    assert optimizer.accepted < 40


def test_flipped_labels_are_rejected_far_more_often():
    x = torch.randn(400, 6)
    y, model = (x[:, 0] > 0).long(), nn.Linear(6, 2)
    y[:12] = 1 - y[:12]
    with torch.no_grad():
        model.weight.zero_()[1, 0] = 12
    optimizer = wrap(
        model,
        torch.optim.SGD(model.parameters(), 0),
        records=400,
        attempts=300,
        sigma=0.1,
        gamma=2,
        candidates=6,
    )
    attempts = [
        optimizer.step(lambda rows: F.cross_entropy(model(x[rows]), y[rows])) for _ in range(300)
    ]
    tainted, rejected = np.array([((a.seed_rows < 12).any(), not a) for a in attempts]).T
    assert rejected[tainted].mean() > 3 * rejected[~tainted].mean()


def test_noise_is_secret_and_never_repeats():
    model, shared = network(), pk.NoiseStream(3)

    def released(optimizer):
        optimizer.step(lambda rows: 0 * coupled(model, rows))
        return flat(p.grad for p in model.parameters())

    draws = [released(wrap(model, stream=stream)) for stream in (shared, shared, None, None)]
    assert len({draw[0].item() for draw in draws}) == 4
    assert torch.cat(draws).std().item() == pytest.approx(0.3, rel=0.15)
    first, second = wrap(model), wrap(model)
    released(first)
    assert first.state_dict().keys() == {"attempted", "accepted", "gamma", "tallies", "optimizer"}
    second.load_state_dict(first.state_dict())
    assert second.attempted == 1


@pytest.mark.parametrize(
    "mistake",
    [{"sigma": 0}, {"gamma": -1}, {"threshold": 13}, {"threshold": 1.5}, {"batch_size": 97},
     {"candidates": 13}, {"ceiling": 0}, {"counting": "x"}, {"attempts": 0}, {"group": 0}],
)  # fmt: skip
def test_mistakes_name_the_argument(mistake):
    with pytest.raises(ValueError, match=next(iter(mistake))):
        wrap(network(), **mistake)


def test_the_default_run(cli, tmp_path):
    metrics = cli("train pdsgd --noise-seed 1 --out r")
    assert metrics["test_accuracy"] > 0.9
    assert 0.15 < metrics["rejection_rate"] < 0.4
    assert not metrics["private"]
    assert "epsilon" not in metrics
    key = pk.NoiseStream(1).state_dict()["key"]
    assert not any(key.encode() in path.read_bytes() for path in (tmp_path / "r").glob("*.*"))


def test_a_run_with_an_epsilon(cli):
    recipe = "--batch-size 32 --epochs 1 --sigma 2 --gamma 1 --threshold 12 --candidates 40"
    metrics = cli(f"train pdsgd {recipe} --threshold-epsilon 1.5 --ceiling 0.5")
    assert metrics["private"]
    assert metrics["epsilon"] == pytest.approx(metrics["steps"] * metrics["step_epsilon"])
    assert metrics["accepted_steps"] < metrics["steps"]
    assert "replacing one" in metrics["guarantee"]
    assert "epsilon" not in cli(f"train pdsgd {recipe} --ceiling 0.5")
    assert "will have no ε" in cli.errors


@pytest.mark.parametrize(("gamma", "advice"), [(1e-9, "raise sigma"), (1e9, "lower gamma")])
def test_a_test_that_decides_nothing_is_pointed_out_early(cli, gamma, advice):
    assert advice in cli(f"train pdsgd --epochs 4 --gamma {gamma}")["advice"]
    assert cli.errors.index(advice) < cli.errors.index("epoch 4")
    model = network()
    optimizer = wrap(model, gamma=gamma, attempts=1)
    with pytest.warns(UserWarning, match=advice):
        optimizer.step(lambda rows: coupled(model, rows))


@pytest.mark.parametrize("options", ["--augment --counting bins", "--model mlp --group 3"])
def test_the_record_is_verified_and_forgeries_are_not(cli, tmp_path, options):
    accepted = cli(f"train pdsgd --epochs 2 --record --noise-seed 4 --out r {options}")[
        "accepted_steps"
    ]
    result = cli("audit deniability r")
    assert (result["verified"], result["accepted_steps"]) == (True, accepted)
    assert result["fewest_alternatives"] >= 2
    path = tmp_path / "r/private/deniability.jsonl"
    first, *rest = path.read_text().splitlines()
    entry = json.loads(first)
    forgeries = {
        "not in the record": [],
        "overlap": [entry | {"alternatives": [entry["seed"]] * 2}],
        "recorded log ratios": [entry | {"log_ratios": [0.0] * len(entry["log_ratios"])}],
        "too few": [entry | {key: entry[key][:1] for key in ("alternatives", "log_ratios")}],
        "another seed": [entry | {"needed": 1}],
        "was not accepted": [entry, entry | {"attempt": 999}],
    }  # fmt: skip
    for problem, entries in forgeries.items():
        path.write_text("\n".join([*map(json.dumps, entries), *rest]))
        assert problem in pk.audit_deniability("r")["problem"]
    path.write_text("\n".join([first, *rest]))
    cli(f"train pdsgd --epochs 1 --out other {options}")
    (tmp_path / "other/model.safetensors").replace(tmp_path / "r/model.safetensors")
    assert "weights" in pk.audit_deniability("r")["problem"]
    with pytest.raises(SystemExit, match="1"):
        cli("audit deniability r")


def test_the_search(cli):
    recipe = "tune pdsgd --model mlp --epochs 4 --noise-seed 0 --thresholds 3 --trial-attempts 40"
    result = cli(f"{recipe} --sigmas 0.02 5 --tolerance 0.2")
    assert [row["sigma"] for row in result["noise_only"]] == [0.02, 5]
    assert {row["sigma"] for row in result["with_test"]} == {0.02}
    assert 0 < result["best"]["rejection_rate"] < 1
    result = cli(f"{recipe} --sigmas 0.02 --gammas 1e-9 1e9")
    cells = [(row["rejection_rate"], row["validation_accuracy"]) for row in result["with_test"]]
    assert cells == [(1, None), (0, None)]
    assert result["best"] is None
