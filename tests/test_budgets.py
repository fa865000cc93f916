"""Correlated noise in the trainer, tuning, totals over runs, and planning."""

import json
from pathlib import Path
from unittest import mock

import dp_accounting as dp
import pytest

import privkernels as pk
from privkernels.dp.accounting.bins import Release
from privkernels.dp.accounting.composition import joint_epsilon
from privkernels.dp.accounting.correlation import Correlation
from privkernels.dp.mechanism.gaussian import Mechanism
from privkernels.training.trainer import Trainer

CORRELATED = "train dpsgd --noise correlated --epsilon 6 --epochs 3 --batch-size 400 --model linear"


def stopped(cli, line, before):
    step = Trainer.step

    def stopping(self, index):
        return 1 / 0 if index == before and not self.rule.quiet else step(self, index)

    with mock.patch.object(Trainer, "step", stopping), pytest.raises(ZeroDivisionError):
        cli(line)


def composed(entries, delta=1e-5):
    ledger = dp.pld.PLDAccountant(value_discretization_interval=2e-3)
    for sigma, rate, steps in entries:
        ledger.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(sigma)), steps)
    return ledger.get_epsilon(delta)


def test_a_correlated_run_resumes_to_the_same_weights(cli):
    whole = cli(f"{CORRELATED} --noise-seed 0 --out whole")
    assert (whole["noise"], whole["correlation"]["bins"]) == ("correlated", 4)
    assert 5.9 < whole["epsilon"] <= 6
    stopped(cli, f"{CORRELATED} --noise-seed 0 --out r", 6)
    assert cli("train dpsgd --resume --out r --noise-seed 0")["epsilon"] == whole["epsilon"]
    assert Path("r/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    own = whole["correlation"]
    asked = f"--sigma {whole['noise_multiplier']} --batch-size 400 --units 1437 --epochs 3"
    asked += f" --noise correlated --bands {own['bands']} --decay {own['decay']}"
    assert cli(f"epsilon {asked}")["epsilon"] == whole["epsilon"]
    twice = Release(whole["noise_multiplier"], Correlation(**own), ((0, 12), (0, 12)))
    total = cli("compare r whole")["totals"][0]["epsilon_if_not_seeded"]  # with the same bins
    assert total == joint_epsilon((), (twice,), 1e-5, "pld")
    assert 0 < cli("audit membership r --shadows 0")["epsilon_lower_bound"] < 6


def test_lost_steps_keep_the_bins_and_without_those_it_is_refused(cli, refusal):
    sampler, draws = pk.dp.mechanism.correlated.BinSampler, []
    sample = sampler.sample
    with mock.patch.object(sampler, "sample", lambda *a: draws.append(sample(*a)) or draws[-1]):
        stopped(cli, f"{CORRELATED} --out r", 9)
        Path("r/private/checkpoint.safetensors").unlink()
        assert cli("train dpsgd --resume --out r")["lost_steps"] == 4
    assert [rows.tolist() for rows, _ in draws[9:]] == [rows.tolist() for rows, _ in draws[:4]]
    stopped(cli, f"{CORRELATED} --out gone", 5)
    Path("gone/private/checkpoint.safetensors").unlink()
    assert "without a checkpoint" in refusal("train dpsgd --resume --out gone")


def test_every_trial_is_charged_and_a_bad_rate_is_mended(cli):
    charges, charge = [], Mechanism._charge

    def spy(self, **options):
        charges.append((self.noise_multiplier, self.sampler.rate))
        return charge(self, **options)

    with mock.patch.object(Mechanism, "_charge", spy):
        found = cli(
            "tune dpsgd --epsilon 8 --epochs 5 --lr 0.01 --factors 1 300 --noise-seed 0 --out r"
        )
    assert found["search"]["factor"] == 300
    assert json.loads(Path("r/config.json").read_text())["lr"] == found["search"]["lr"]
    assert len(charges) == 3 * found["steps"]
    scores = 1 / (pk.dp.preparation.gaussian_mu(8, 1e-5) * 0.2), 1, 1
    steps = [(*own, charges.count(own)) for own in set(charges)]
    assert composed([scores, *steps]) == pytest.approx(found["epsilon"], rel=0.005)
    assert 7.9 < found["epsilon"] <= 8
    assert found["test_accuracy"] > 0.8


@pytest.mark.parametrize("command", ["train", "tune"])
def test_a_tuned_run_resumes_with_its_cost_and_without_another_search(cli, command):
    stopped(cli, "tune dpsgd --epochs 2 --accountant rdp --factors 1 2 --model linear --out r", 1)
    with mock.patch("privkernels.methods.dpsgd.search._searched", side_effect=AssertionError):
        found = cli(f"{command} dpsgd --resume --out r")
    run = found["noise_multiplier"], found["sample_rate"], found["steps"]
    assert composed([run]) < 2.7 < 2.95 < found["epsilon"] <= 3


def test_a_seeded_search_never_becomes_private(cli, refusal):
    stopped(cli, "tune dpsgd --epochs 1 --accountant rdp --factors 1 2 --noise-seed 0 --out r", 0)
    Path("r/private/checkpoint.safetensors").unlink()
    assert "noise_seed must be given" in refusal("train dpsgd --resume --out r")


def test_compare_adds_up_runs_on_the_same_data(cli):
    runs = [cli(f"train dpsgd --epochs 1 --model linear --epsilon {e} --out {e}") for e in (1, 2)]
    total = cli("compare 1 2 ./2")
    entries = [(own["noise_multiplier"], own["sample_rate"], own["steps"]) for own in runs]
    assert total["total_epsilon"] == pytest.approx(composed(entries), rel=0.005)
    assert total["total_delta"] == 1e-5
    cli("train plain --epochs 1 --model linear --out plain")
    assert cli("compare 1 plain")["total_epsilon"] is None

    settings = json.loads(Path("1/config.json").read_text())
    Path("1/config.json").write_text(
        json.dumps(settings | {"preparation": {"first": 0.1, "delta": 0}})
    )
    total = cli("compare 1 2")
    assert (total["total_epsilon"], total["total_delta"]) == (sum(r["epsilon"] for r in runs), 2e-5)


def test_planning_recommends_a_batch_and_a_noise(cli, refusal):
    found = cli("epsilon --units 16 --epsilon 8 --epochs 4 --accountant rdp --plot plan.png")
    assert (found["batch_size"], found["noise"], found["steps"]) == (1, "correlated", 64)
    assert 7.9 < found["epsilon"] <= 8
    assert len(found["choices"]) == 10
    assert Path("plan.png").read_bytes().startswith(b"\x89PNG")
    assert "plan.png" in refusal("epsilon --units 16 --epsilon 8 --plot plan.png")
    assert "--bands" in refusal("epsilon --sigma 1 --sample-rate 0.1 --steps 9 --noise correlated")
    assert "leave out --batch-size" in refusal(
        "epsilon --sigma 1 --sample-rate 0.1 --steps 1 --plot other.png"
    )
