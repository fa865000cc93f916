import math

import pytest
import torch
from scipy import optimize, stats
from torch.utils.data import DataLoader

import privkernels as pk
from privkernels.dp.accounting import Accountant
from privkernels.dp.accounting.composition import epsilon_on_the_way
from privkernels.dp.accounting.statement import rounded_up
from privkernels.ops.noise import tail_delta

# DP-Cap's and TAN's published runs: records, batch, noise, steps, delta, RDP and PLD epsilon.
PUBLISHED = [
    (233e6, 1_310_720, 0.728, 5708, None, 8.0726, 7.360),
    (233e6, 1_300_000, 0.728, 5708, None, 8.0157, 7.303),
    (233e6, 1_310_720, 1.18, 2854, None, 1.9977, 1.783),
    (233e6, 1_310_720, 1.5, 1427, None, 1.0263, 0.880),
    (233e6, 98_304, 0.474, 5708, None, 7.9774, 6.791),
    (233e6, 200_000, 0.513, 5708, None, 7.9957, 6.860),
    (233e6, 400_000, 0.564, 5708, None, 8.0495, 7.012),
    (23.3e6, 131_072, 0.728, 5708, None, 7.3749, 6.679),
    (2.33e6, 13_107, 0.728, 5708, None, 6.6555, 5.983),
    (233e6, 98_304, 0.48, 6000, 1 / 466e6, 7.9961, 6.832),
    (1_281_167, 32_768, 2.5, 18_000, 8e-7, 7.9798, 7.486),
]


@pytest.mark.parametrize(("records", "batch", "sigma", "steps", "delta", "rdp", "pld"), PUBLISHED)
def test_published_runs(records, batch, sigma, steps, delta, rdp, pld):
    run = {
        "noise_multiplier": sigma,
        "sample_rate": batch / records,
        "steps": steps,
        "delta": delta or 1 / records,
    }
    assert pk.get_epsilon(**run, accountant="rdp") == pytest.approx(rdp, abs=2e-3)
    assert pk.get_epsilon(**run) == pytest.approx(pld, abs=2e-3)


def exact_gaussian_epsilon(mu, delta):
    def excess(eps):
        return (
            stats.norm.cdf(mu / 2 - eps / mu)
            - math.exp(eps) * stats.norm.cdf(-mu / 2 - eps / mu)
            - delta
        )

    return optimize.brentq(excess, 0, 200)


@pytest.mark.parametrize("levels", [1, 3, 500])
def test_schedules_are_bounded_by_the_closed_form(levels):
    accountant, sigmas = Accountant(), [20 - 5 * i / levels for i in range(levels)]
    for sigma in sigmas:
        accountant.step(noise_multiplier=sigma, sample_rate=1.0)
    exact = exact_gaussian_epsilon(math.sqrt(sum(sigma**-2 for sigma in sigmas)), 1e-5)
    assert exact <= accountant.get_epsilon(1e-5) <= 1.01 * exact


@pytest.mark.parametrize(
    ("target", "accountant"), [(0.1, "pld"), (3, "pld"), (3, "rdp"), (1000, "pld")]
)
def test_calibration_meets_the_target_for_the_steps_taken(target, accountant):
    model, engine = torch.nn.Linear(1, 1), pk.PrivacyEngine(accountant=accountant)
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0),
        data_loader=DataLoader(torch.randn(103, 1), batch_size=10),
        target_epsilon=target,
        target_delta=1e-5,
        epochs=2,
        max_grad_norm=1,
    )
    assert engine.get_epsilon(1e-5) == 0
    with pk.BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=7, optimizer=optimizer
    ) as pieces:
        for x in (x for _ in range(2) for x in pieces):
            model(x).mean().backward()
            optimizer.step()
    assert len(engine.accountant) == 22
    assert 0.995 * target <= engine.get_epsilon(1e-5) <= target


def test_no_noise_and_bad_arguments():
    run = {"noise_multiplier": 0, "sample_rate": 0.1, "steps": 5, "delta": 1e-5}
    assert pk.get_epsilon(**run) == math.inf
    for name, value in {"sample_rate": 2, "steps": 1.5, "delta": 0, "accountant": "gdp"}.items():
        with pytest.raises(ValueError, match=name):
            pk.get_epsilon(**{**run, name: value})


@pytest.mark.parametrize("delta", [1e-12, 1e-16, 1e-30])
def test_tiny_deltas_are_bounded_by_the_closed_form(delta):
    spent = pk.get_epsilon(noise_multiplier=10, sample_rate=1, steps=100, delta=delta)
    assert 1 <= spent / exact_gaussian_epsilon(1, delta) < 1.1
    assert tail_delta(spent, 1e24) < 1e-9 * delta


def test_a_delta_beyond_the_noises_tail_is_refused():
    with pytest.raises(ValueError, match="at least 1e-30"):
        pk.get_epsilon(noise_multiplier=10, sample_rate=1, steps=100, delta=1e-31)


def test_epsilon_on_the_way_is_that_of_a_shorter_run():
    run = {"noise_multiplier": 2.0, "sample_rate": 0.1, "delta": 1e-5}
    for steps in (0, 10, 100):
        found = epsilon_on_the_way((2.0, 0.1, 100), steps, 1e-5, "pld")
        assert found == pytest.approx(pk.get_epsilon(**run, steps=steps), rel=1e-4)


def test_a_stated_epsilon_is_never_rounded_down():
    found = [rounded_up(value, 3) for value in (3.0, 2.9991, 1234.5601, math.inf)]
    assert found == ["3", "3", "1234.561", "∞"]
