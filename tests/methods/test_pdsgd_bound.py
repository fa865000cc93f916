"""PD-SGD's pass rates and its privacy bound, against closed forms and numerical integration."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch import nn

import privkernels as pk
from privkernels.methods.pdsgd.criterion import Criterion, compose


def test_published_vectors():
    assert Criterion(1, 1, 30, 100, "bins", 1, 0.5).step_bounds()[14] == pytest.approx(
        (1.166547, 1.11816e-9), rel=1e-5
    )
    criterion = Criterion(1, 1, 200, 1000, "clique", 0.1, 0.5)
    epsilon, delta = criterion.step_bounds()[99]
    assert (epsilon, delta) == pytest.approx((0.126820, 1.19170e-8), rel=1e-5)
    assert compose(epsilon, 1000, 1e-5) == pytest.approx(36.39, abs=0.005)
    best = criterion.privacy(1000, 2.2e-5)
    assert 36 < best["epsilon"] <= 36.39
    assert 1000 * best["step_delta"] < 2.2e-5
    assert math.isfinite(Criterion(1, 5000, 30, 100, "bins", 1, 0.5).privacy(10, 1e-5)["epsilon"])


def pass_chance(count, criterion):
    beta, k = math.exp(-criterion.threshold_epsilon), count - criterion.threshold
    tail = beta ** np.abs(np.where(k <= 0, k, k + 1)) / (1 + beta)
    return criterion.ceiling * np.where(k <= 0, tail, 1 - tail)


GRID = np.linspace(-12, 22, 6801)


def outcomes(gradients, criterion):
    """The chance of each accepted y on the grid, and last of a rejection, in one dimension."""
    energy = (GRID[:, None] - np.array(gradients)) ** 2 / (2 * criterion.sigma**2)
    gaps = energy[:, None, :] - energy[:, :, None]  # [y, seed, other]
    if criterion.counting == "simple":
        counts = (abs(gaps) <= criterion.gamma).sum(2)
    elif criterion.counting == "bins":
        bins = energy // criterion.gamma
        counts = (bins[:, None, :] == bins[:, :, None]).sum(2)
    else:
        covers = (gaps >= 0) & (gaps <= criterion.gamma)  # [y, window's start, other]
        counts = (covers * covers.sum(2, keepdims=True)).max(1)
    density = stats.norm.pdf(GRID[:, None], gradients, criterion.sigma)
    accepted = (density * pass_chance(counts, criterion)).mean(1) * (GRID[1] - GRID[0])
    return np.append(accepted, 1 - accepted.sum())


def true_delta(others, moved, criterion, epsilon):
    p, q = (outcomes([*others, last], criterion) for last in moved)
    return max((a - math.exp(epsilon) * b).clip(0).sum() for a, b in ((p, q), (q, p)))


@pytest.mark.parametrize("counting", ["bins", "clique"])
@pytest.mark.parametrize("seed", range(8))
def test_the_bound_holds_in_one_dimension(counting, seed):
    draws = np.random.default_rng(seed)
    m = int(draws.integers(2, 12))
    settings = (
        int(draws.integers(1, m + 1)),
        m,
        counting,
        draws.uniform(0.2, 2),
        draws.uniform(0.1, 0.99),
    )
    criterion, others = Criterion(1, draws.uniform(0.1, 2), *settings), draws.normal(0, 0.5, m - 1)
    for epsilon, delta in criterion.step_bounds():
        assert true_delta(others, (0, draws.choice([1, 12])), criterion, epsilon) <= delta + 1e-12


def test_known_cases_and_why_simple_counting_gets_no_bound():
    criterion = Criterion(1, 0.5, 6, 8, "clique", 1, 0.5)
    epsilon, delta = criterion.step_bounds()[1]
    assert (epsilon, delta) == pytest.approx((1.60123, 8.369e-4), rel=1e-4)
    assert true_delta([0] * 7, (0, 12), criterion, epsilon) == pytest.approx(3.079e-4, rel=1e-2)
    epsilon, delta = Criterion(1, 0.5, 21, 21, "bins", 1, 0.5).step_bounds()[9]
    simple = Criterion(1, 0.5, 21, 21, "simple", 1, 0.5)
    assert true_delta([-0.4, 0.4] * 10, (0, 12), simple, epsilon) > 1000 * delta


def mechanism(gradients, attempts, **settings):
    """The real optimizer, on batches of one record whose gradients are given."""
    model, table = nn.Linear(gradients.shape[1], 1, bias=False), gradients.float()
    optimizer = pk.PDSGD(
        torch.optim.SGD(model.parameters(), 0), model, records=len(table), batch_size=1,
        attempts=attempts, sigma=1.0, stream=pk.NoiseStream(0), **settings,
    )  # fmt: skip
    released = []
    for _ in range(attempts):
        if optimizer.step(lambda rows: model(table[rows]).sum()):
            released.append(model.weight.grad[0, 0].item())
    return np.array(released)


def assert_rate(released, attempts, expected):
    assert stats.binomtest(len(released), attempts, expected).pvalue > 1e-3


@pytest.mark.filterwarnings("ignore:.*attempts")
@pytest.mark.parametrize(
    ("distance", "gamma", "simple", "bins"),
    [(1, 1, 0.62466, 0.33151), (2, 1, 0.24173, 0.12094), (10, 50, 0.5, 0.07979)],
)
def test_pass_rates(distance, gamma, simple, bins):
    law = stats.norm(distance**2 / 2, distance)
    assert law.cdf(gamma) - law.cdf(-gamma) == pytest.approx(simple, abs=1e-5)
    tent = integrate.quad(lambda x: (1 - abs(x) / gamma) * law.pdf(x), -gamma, gamma, points=[0])
    assert tent[0] == pytest.approx(bins, abs=1e-5)
    pair = torch.stack([torch.zeros(25), torch.full((25,), distance / 5)])
    for counting, expected in (("simple", simple), ("bins", bins)):
        assert_rate(
            mechanism(pair, 800, gamma=gamma, threshold=2, counting=counting), 800, expected
        )


def test_the_optimizer_follows_the_law_that_was_integrated():
    gradients = [0, 0.2, 0.5, -0.3, 3]
    settings = {"gamma": 0.7, "threshold": 3, "threshold_epsilon": 0.8, "ceiling": 0.7}
    law = outcomes(gradients, Criterion(1, candidates=5, **settings))
    released = mechanism(torch.tensor(gradients)[:, None], 2500, **settings)
    assert_rate(released, 2500, 1 - law[-1])
    cdf = law[:-1].cumsum() / law[:-1].sum()
    assert stats.kstest(released, lambda y: np.interp(y, GRID, cdf)).pvalue > 1e-3


def test_the_threshold_is_geometric():
    criterion = Criterion(1, 1, 5, 9, "bins", 0.7, 0.6)
    needed = np.array(
        [criterion.draw(w)[0] for w in pk.NoiseStream(1)._words(80_000).reshape(-1, 4)]
    )
    for count in range(1, 10):
        assert (needed <= count).mean() == pytest.approx(pass_chance(count, criterion), abs=0.012)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"counting": "simple"}, "bins or clique"),
        ({"ceiling": 1.0}, "ceiling"),
        ({"threshold_epsilon": None}, "threshold_epsilon"),
        ({"sketch_rank": 2}, "sketches"),
        ({"target_rejection": 0.5, "ceiling": 1.0}, "fixed gamma"),
        ({"threshold": 3}, "raise threshold"),
    ],
)
def test_no_epsilon_outside_the_theorem(change, reason):
    def privacy(**changes):
        model = nn.Linear(9, 2)
        settings = {"threshold": 30, "threshold_epsilon": 1, "ceiling": 0.5} | changes
        return pk.PDSGD(
            torch.optim.SGD(model.parameters(), 1), model, records=100, batch_size=1, attempts=7,
            sigma=1, gamma=1, **settings,
        ).privacy(1e-5)  # fmt: skip

    bound = privacy()
    assert bound["epsilon"] == pytest.approx(7 * bound["step_epsilon"])
    with pytest.raises(pk.PrivacyError, match=reason):
        privacy(**change)
