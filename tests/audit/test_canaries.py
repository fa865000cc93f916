"""The one-run bound against mechanisms whose privacy is known exactly, and the audit of a run."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import privkernels as pk
from privkernels.audit.membership import canaries, one_run
from privkernels.audit.membership.one_run import EPSILONS, RISK
from privkernels.dp.accounting.correlation import Plan


def gaussian(mu):
    above, below = (stats.norm.cdf(sign * mu / 2 - EPSILONS / mu) for sign in (1, -1))
    return one_run.trade_off(above - np.exp(EPSILONS) * below)


def is_refuted(curve, scores, included):
    tests = one_run.tallies(scores, included)
    return any(one_run.refutes(curve, len(scores), *test, RISK / len(tests)) for test in tests)


@pytest.mark.parametrize("mu", [0.1, 0.7, 2])
def test_a_full_batch_run_claims_the_gaussian_curve(mu):
    curve, _ = one_run.claim_of(Plan(2 / mu, 1.0, 4), 1e-5)
    for found in (1e-4, 0.01, 0.3):
        exact = stats.norm.cdf(stats.norm.ppf(found) - mu)
        assert 0.97 * exact < curve(found) <= exact


@pytest.mark.parametrize("mu", [0.2, 1])
def test_the_gaussian_mechanism_is_refuted_only_with_less_noise_than_it_claims(mu):
    draws, refuted = np.random.default_rng(0), []
    for _ in range(60):
        included = draws.random(20_000) < 0.5
        scores = mu * included + draws.normal(size=len(included))
        refuted.append([is_refuted(gaussian(own), scores, included) for own in (mu, mu / 3)])
    rightly, understated = np.mean(refuted, 0)
    assert rightly <= RISK
    assert understated == 1


@pytest.mark.parametrize("epsilon", [0.1, 1, 3])
@pytest.mark.parametrize("guesses", [20, 500])
def test_randomised_response_is_refuted_no_more_often_than_the_risk(epsilon, guesses):
    truthful = 1 / (1 + math.exp(-epsilon))
    curve = one_run.trade_off((truthful - np.exp(EPSILONS) * (1 - truthful)).clip(min=0))
    counts = np.arange(guesses + 1)
    refuted = np.array([one_run.refutes(curve, 500, guesses, right, RISK) for right in counts])
    assert stats.binom.pmf(counts[refuted], guesses, truthful).sum() <= RISK
    assert refuted.any() or (epsilon, guesses) == (3, 20)


@pytest.mark.parametrize(("chance", "refuted"), [(RISK, False), (RISK / 4, True)])
def test_the_guesses_need_not_be_independent(chance, refuted):
    """A mechanism that now and then publishes everything is (0, `chance`)-private."""
    curve = one_run.trade_off(np.full(len(EPSILONS), chance))
    assert one_run.refutes(curve, 1000, 1000, 1000, RISK) == refuted


def test_a_sampled_run_is_held_to_its_own_curve():
    """With little noise, the Gaussian curve of the sums' total would accuse a sound run."""
    plan, draws = Plan(0.6, 0.02, 25), np.random.default_rng(0)
    included = draws.random(100_000) < 0.5
    shape = plan.steps, len(included)
    sums, noise = included * (draws.random(shape) < plan.rate), draws.normal(0, plan.sigma, shape)
    sound, halved = (
        canaries.scores_of(torch.from_numpy(sums + noise / less), plan) for less in (1, 2)
    )
    curve, _ = one_run.claim_of(plan, 1e-5)
    assert not is_refuted(curve, sound, included)
    assert is_refuted(curve, halved, included)
    assert is_refuted(gaussian(plan.rate * plan.steps**0.5 / plan.sigma), sound, included)


@pytest.fixture
def halve_the_noise(monkeypatch):
    noise = pk.ops.noise.noise_and_scale_
    return lambda: monkeypatch.setattr(
        "privkernels.dp.mechanism.sums.noise_and_scale_",
        lambda sums, std, *rest: noise(sums, std / 2, *rest),
    )


def test_the_default_audit_of_a_full_batch_run(cli, halve_the_noise):
    cli("train dpsgd --epsilon 3 --epochs 2 --batch-size 9999 --out r")
    sound = cli("audit membership r --shadows 0")
    assert 2 <= sound["epsilon_lower_bound"] < sound["epsilon"] <= 3
    assert "claim is false" not in sound["verdict"]
    halve_the_noise()
    broken = cli("audit membership r --shadows 0")
    assert 4 < broken["epsilon_lower_bound"] < broken["epsilon_detectable"]
    assert "claim is false" in broken["verdict"]


def test_canaries_are_people_where_the_run_protects_people(cli, monkeypatch):
    draws = np.random.default_rng(0)
    rows = (f"{i // 2},{draws.normal():.2f},{'ab'[i % 2]}\n" for i in range(3000))
    Path("a.csv").write_text("who,x,label\n" + "".join(rows))
    cli("train dpsgd --data a.csv --unit who --epsilon 3 --epochs 2 --batch-size 600 --out r")
    sound = cli("audit membership r --shadows 0 --canaries 100000")
    assert 1 < sound["epsilon_lower_bound"] < sound["epsilon_of_steps"] < sound["epsilon"]
    choose = pk.dp.mechanism.sampling.Units.choose

    def as_rows(units, drawn, stream):
        rows, _ = choose(units, drawn, stream)
        return rows, np.ones_like(rows)

    monkeypatch.setattr(pk.dp.mechanism.sampling.Units, "choose", as_rows)
    assert "claim is false" in cli("audit membership r --shadows 0 --canaries 100000")["verdict"]
