"""The noised statistics, and ε for a run that is planned from one of them."""

import math

import numpy as np
import pytest
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import privkernels as pk
from privkernels.data import ranges
from privkernels.data.statistics import EXACT
from privkernels.dp import preparation
from privkernels.dp.accounting import planning
from privkernels.dp.accounting.correlation import Plan
from privkernels.dp.mechanism.statistics import NoisedStatistics
from privkernels.dp.preparation import Preparation, gaussian_delta, gaussian_mu, total_epsilon

DELTA = 1e-5
SPENT = Preparation(first=0.07, later=0.3, delta=5e-7, order=6.0)


def noised(mu=1.0, delta=1e-6, seed=0):
    return NoisedStatistics(mu, delta, pk.NoiseStream(seed))


class Spy(NoisedStatistics):
    """Keeps each exact answer over the bound that its noise was scaled to."""

    def __init__(self):
        super().__init__(1, 1e-6, pk.NoiseStream(0))
        self.answers = []

    def _release(self, exact, bound, share):
        self.answers.append(exact / bound)
        return super()._release(exact, bound, share)


@given(st.lists(st.tuples(st.floats(), st.integers(0, 5)), min_size=1, max_size=40))
def test_one_unit_moves_no_answer_by_more_than_its_bound(rows):
    draws = np.random.default_rng(0)
    base = draws.normal(size=90), np.arange(90) % 6, draws.integers(40, size=90)
    extra = *map(np.array, zip(*rows, strict=True)), np.full(len(rows), 40)
    found = []
    for values, bins, units in (base, [np.r_[a, b] for a, b in zip(base, extra, strict=True)]):
        found.append(spy := Spy())
        with np.errstate(all="ignore"):
            spy.total(np.stack([values, -values], 1), units, 2, 0.3)
        spy.histogram(bins, 6, units, 0.3)
        spy.frequent(bins, units, 3, 0.3)
    for before, after in zip(found[0].answers, found[1].answers, strict=True):
        # Frequent keys are sorted by their counts, which only brings two answers closer.
        assert np.linalg.norm(before - after) <= 1 + 1e-9


def test_the_noise_is_what_was_charged_and_the_budget_holds():
    statistics = noised(mu=0.5)
    errors = statistics.histogram(np.zeros(0, int), 20_000, None, 0.25)
    assert stats.kstest(errors, stats.norm(0, 4).cdf).pvalue > 0.01
    with pytest.raises(RuntimeError, match="budget"):
        statistics.histogram(np.zeros(0, int), 1, None, 0.8)


def test_a_value_that_one_unit_adds_passes_with_less_than_delta():
    keys, owners = np.arange(40_000) // 2, np.arange(40_000)  # each has just come into play
    assert 150 < len(noised(delta=0.01).frequent(keys, owners, 1, 1)) < 250
    assert not noised(1e6, 0.4).frequent(np.zeros(999, int), np.zeros(999, int), 1, 1)


@pytest.mark.parametrize(
    ("mean", "spread"), [(2010, 8), (-3e-6, 1e-6), (0, 1e9), (37, 0.5), (5e4, 3e4)]
)
@pytest.mark.parametrize("exact", [True, False])
def test_a_range_is_found_at_any_scale(mean, spread, exact):
    values = np.r_[np.random.default_rng(0).normal(mean, spread, 20_000), 1e300, np.nan]
    signs = [(values < 0).mean() > 0.01, False, (values > 0).mean() > 0.01]
    low, high, *_ = ranges.learn(values, signs, 20_000, None, EXACT if exact else noised(0.1), 1)
    assert abs((low + high) / 2 - mean) < 0.2 * spread
    assert 0.8 < (high - low) / (8 * spread) < 1.6


@pytest.mark.parametrize("run", [(1.4, 0.03, 600), (0.7, 0.004, 1000), (9.0, 1.0, 40)])
def test_the_total_is_just_above_that_of_a_fixed_plan(run):
    sigma, rate, steps = run
    losses = from_gaussian_mechanism(sigma, sampling_prob=rate, value_discretization_interval=1e-3)
    before = from_gaussian_mechanism(
        1 / math.hypot(SPENT.first, SPENT.later), value_discretization_interval=1e-3
    )
    fixed = losses.self_compose(steps).compose(before).get_epsilon_for_delta(DELTA - SPENT.delta)
    total = total_epsilon(SPENT, Plan(*run), steps, DELTA, "pld")
    assert 0.998 * fixed < total < 1.02 * fixed
    assert total < total_epsilon(SPENT, Plan(*run), steps, DELTA, "rdp") < 1.35 * total


@pytest.mark.parametrize("first", [0.07, 0.6])
def test_no_choice_of_plans_by_the_counts_noise_exceeds_delta(first):
    """For each loss of the count, take whichever permitted plan is worst just there."""
    spent, epsilon = Preparation(first=first, later=0.1, order=6.0), 3.0
    losses = first * (np.linspace(-9, 9, 3001) + first / 2)
    chances = stats.norm.pdf(losses, first**2 / 2, first) * (losses[1] - losses[0])
    curves, later = [], from_gaussian_mechanism(1 / spent.later, value_discretization_interval=1e-3)
    for rate, steps in ((1.0, 1), (0.2, 3), (0.01, 50)):
        run = {"epsilon": epsilon, "delta": DELTA, "rate": rate, "per_epoch": 1, "steps": steps}
        sigma = planning.prepared(spent, "independent", "pld", **run).sigma
        plan = from_gaussian_mechanism(
            sigma, sampling_prob=rate, value_discretization_interval=1e-3
        )
        plan = plan.self_compose(steps).compose(later)
        curves.append(plan.get_delta_for_epsilon(epsilon - losses[::-1])[::-1])
    assert 0.3 * DELTA < chances @ np.max(curves, 0) <= DELTA


def test_scores_cost_a_held_out_unit_no_more_than_training_costs_the_others():
    mu = preparation.mu_for_scores(SPENT, 3.0, DELTA)
    whole = math.hypot(SPENT.first, SPENT.later, mu)
    assert 0.97 * gaussian_mu(3.0, DELTA) < whole
    assert gaussian_delta(whole, 3.0) <= DELTA - SPENT.delta
