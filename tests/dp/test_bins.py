"""The accountant for correlated noise, against dense matrices, quadrature and published values."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, special, stats

from privkernels.dp.accounting import Accountant, bins, composition, planning
from privkernels.dp.accounting.correlation import Correlation, Plan
from privkernels.dp.preparation import Preparation, gaussian_epsilon, gaussian_mu, total_epsilon

DELTA = 1e-5


def inverse(correlation, steps):
    column = [special.binom(correlation.decay, j) * (-1) ** j for j in range(correlation.bands)]
    return np.tril(linalg.toeplitz(np.r_[column, np.zeros(steps)][:steps]))


def signals(correlation, steps):
    uses = np.arange(steps)[:, None] % correlation.bins == np.arange(correlation.bins)
    return np.linalg.solve(inverse(correlation, steps), uses * 1.0)


def epsilon(plan, delta=DELTA):
    return composition.joint_epsilon(*composition.parts_of(plan, plan.steps), delta, "pld")


@given(st.integers(1, 9), st.integers(1, 16), st.floats(0, 1), st.integers(1, 40), st.data())
def test_the_matrices(count, bands, decay, steps, data):
    correlation, first = Correlation(count, bands, decay), data.draw(st.integers(0, steps - 1))
    own, spans = signals(correlation, steps), ((0, steps), (first, steps))
    gram = own.T @ own + own[first:].T @ own[first:]
    assert own.min() > -1e-12
    np.testing.assert_allclose(correlation.gram(spans), gram, atol=1e-9)
    assert correlation.sensitivity(spans) ** 2 == pytest.approx(gram.diagonal().max())
    piled = inverse(correlation, steps).cumsum(0)
    assert correlation.error(steps) == pytest.approx(np.linalg.norm(piled) / steps**0.5)


@pytest.mark.parametrize(
    ("bands", "decay", "sensitivity", "error"),
    [(2, 0.9, 6.488857, 13.0548), (16, 0.5, 4.110166, 11.8290)],
)
def test_the_values_without_sampling(bands, decay, sensitivity, error):
    correlation = Correlation(256, bands, decay)
    assert correlation.sensitivity(((0, 2048),)) == pytest.approx(sensitivity, abs=1e-6)
    sigma = sensitivity / gaussian_mu(8, DELTA)
    assert sigma * correlation.error(2048) == pytest.approx(error, abs=1e-3)


@pytest.mark.parametrize(("bands", "sigma"), [(2, 11.4), (1, 3.25)])
def test_the_values_with_bins(bands, sigma):
    """Those are estimates, which a bound must exceed."""
    assert 3 < epsilon(Plan(sigma, 1 / 30, 600, Correlation(30, bands, 0.9))) < 3.15


@pytest.mark.parametrize(("sigma", "decay", "steps"), [(1.0, 0.5, 3), (6.0, 0.9, 8), (0.7, 0.0, 1)])
def test_both_directions_are_bounded_at_every_epsilon(sigma, decay, steps):
    correlation = Correlation(2, 3, decay)
    own = np.linalg.qr(np.r_[signals(correlation, steps), np.zeros((1, 2))], "r") / sigma
    line = np.linspace(-12, 14, 900)
    points = np.stack(np.meshgrid(line, line), -1).reshape(-1, 2)
    q = stats.norm.pdf(points).prod(1) * (line[1] - line[0]) ** 2
    p = q * np.exp(points @ own - (own**2).sum(0) / 2).mean(1)
    found = bins.loss_distribution(bins.Release(sigma, correlation, ((0, steps),)), DELTA, 1e-3)
    for level in (-1, 0, 0.3, 1, 2, 4, 6, 9):
        for pmf, a, b in ((found._pmf_remove, p, q), (found._pmf_add, q, p)):
            exact = (a - math.exp(level) * b).clip(min=0).sum()
            assert pmf.get_delta_for_epsilon(level) >= exact + 0.99 * bins.RISK * DELTA * (
                exact < 0.5
            )
        exact = (p - math.exp(level) * q).clip(min=0).sum()
        assert found._pmf_remove.get_delta_for_epsilon(level) < 1.35 * exact + DELTA


def test_a_mean_bound_fails_no_more_often_than_its_risk():
    draws, chance = np.random.default_rng(0), 0.01
    bounds = [
        bins._mean_bounds((draws.random(500) < chance) * 1, np.zeros(500), np.zeros(1), 0.1)[0]
        for _ in range(1000)
    ]
    assert np.mean(np.exp(bounds) < chance) <= 0.1
    assert np.median(np.exp(bounds)) < 3 * chance


@pytest.mark.parametrize(
    ("count", "sigma", "delta"), [(1, 9, DELTA), (5000, 1, DELTA), (4, 9, 1e-20)]
)
def test_where_nothing_is_amplified_it_is_one_gaussian(count, sigma, delta):
    correlation = Correlation(count, 2, 0.5)
    exact = gaussian_epsilon(correlation.sensitivity(((0, 8),)) / sigma, delta)
    assert exact <= epsilon(Plan(sigma, 1 / count, 8, correlation), delta) < 1.06 * exact


def test_few_epochs_leave_under_half_the_noise():
    run = {"epsilon": 8, "delta": DELTA, "rate": 1 / 64, "per_epoch": 64, "steps": 192}
    spent = planning.after(Accountant(), DELTA)
    usual, best = (planning.plan(noise, spent, **run) for noise in ("independent", "auto"))
    assert usual.error() == pytest.approx(5.33, abs=0.01)
    assert 0.38 < best.error() / usual.error() < 0.42
    assert 7.9 < spent(best) <= 8


def test_many_epochs_keep_independent_noise():
    run = {"epsilon": 3, "delta": DELTA, "rate": 1 / 8, "per_epoch": 8, "steps": 320}
    assert (
        planning.plan("auto", planning.after(Accountant("pld"), DELTA), **run).noise
        == "independent"
    )


def test_a_preparation_and_other_steps_add_to_it():
    plan, mu = Plan(6.0, 1.0, 5, Correlation(1, 2, 0.5)), 0.4
    own = plan.correlation.sensitivity(((0, 5),)) / 6
    exact = gaussian_epsilon(math.hypot(own, mu, 0.3), DELTA)
    spent = Preparation(later=mu).then(trials=((10.0, 1.0, 9),))
    assert exact <= total_epsilon(spent, plan, 5, DELTA, "pld") < 1.01 * exact
    plan = Plan(3.0, 1 / 4, 8, Correlation(4, 2, 0.5))
    alone, both = (total_epsilon(each, plan, 8, DELTA, "pld") for each in (Preparation(), spent))
    assert total_epsilon(spent, plan, 3, DELTA, "pld") < both
    assert 1.1 * alone < both < alone + spent.epsilon(DELTA)
