"""Which noise, and how much of it, keeps a run within its budget."""

import functools
from collections.abc import Callable
from typing import Any

from ...ops import _checks as check
from ..preparation import Preparation, check_room, gaussian_mu, total_epsilon
from . import bins, composition
from .correlation import Correlation, Plan
from .ledger import Accountant

NOISES = ("independent", "correlated", "auto")
BANDS = (2, 4, 8, 16)
DECAYS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.94, 0.97, 0.99)
MOST_STEPS = 10**7
FEWER_BANDS = 1.02  # each costs a draw of noise in every step, which must buy this much
WORTHWHILE = 0.9  # the most of DP-SGD's error for which "auto" takes correlated noise


def check_length(steps: int) -> None:
    if steps > MOST_STEPS:
        raise ValueError(
            f"correlated noise takes at most {MOST_STEPS:,} steps, not {steps:,}: use fewer "
            "steps, or independent noise"
        )


@functools.lru_cache(maxsize=32)
def estimate(count: int, steps: int, epsilon: float, delta: float) -> Plan:
    """The correlation of least error for `count` bins, with about the noise that it needs."""
    check_length(max(steps, count))
    noise = 1 / gaussian_mu(epsilon, delta)  # over the sensitivity; it varies little among them

    @functools.cache
    def tried(bands: int, place: int) -> Plan:
        nonlocal noise
        correlation, spans = Correlation(count, bands, DECAYS[place]), ((0, steps),)
        sensitivity = correlation.sensitivity(spans)
        for _ in range(8):
            if not (
                release := bins.Release(noise * sensitivity, correlation, spans)
            ).is_amplified():
                break
            excess = min(max(bins.estimated_epsilon(release, delta) / epsilon, 0.5), 2)
            noise *= excess**0.6
            if abs(excess - 1) < 0.04:
                break
        return Plan(noise * sensitivity, 1 / count, steps, correlation)

    found, place = [], DECAYS.index(0.85)
    for bands in BANDS:
        for way in (-1, 1):
            while 0 <= place + way < len(DECAYS) and (
                tried(bands, place).error() > tried(bands, place + way).error()
            ):
                place += way
        found.append(tried(bands, place))
    least = min(each.error() for each in found)
    return next(each for each in found if each.error() <= FEWER_BANDS * least)


def plan(
    noise: str,
    spent: Callable[[Plan], float],
    *,
    epsilon: float,
    delta: float,
    rate: float,
    per_epoch: int,
    steps: int,
    slack: float = 1e-3,
) -> Plan:
    """`spent` gives a plan's ε, with whatever else is to be charged. Independent noise samples at
    `rate`, and correlated noise has a bin for each of an epoch's steps."""
    check.one_of("noise", noise, NOISES)

    def calibrated(draft: Plan, *options: Any) -> Plan:
        sigma = composition.calibrate(
            lambda own: spent(draft._replace(sigma=own)), epsilon, *options
        )
        return draft._replace(sigma=sigma)

    def correlated() -> Plan:
        draft = estimate(per_epoch, steps, epsilon, delta)
        return calibrated(draft, 0.01, 1.01 * draft.sigma, bins.TRIES)

    if noise == "correlated":
        return correlated()
    usual = calibrated(Plan(1.0, rate, steps), slack)

    def gains(other: Plan) -> bool:
        return other.error() / other.rate < WORTHWHILE * usual.error() / usual.rate

    if (
        noise == "auto"
        and max(steps, per_epoch) <= MOST_STEPS
        and gains(estimate(per_epoch, steps, epsilon, delta))
    ):
        return other if gains(other := correlated()) else usual
    return usual


def given(noise: str, usual: Plan, per_epoch: int, delta: float) -> Plan:
    """For a noise multiplier in place of a budget, which leaves "auto" nothing to compare."""
    check.one_of("noise", noise, NOISES)
    if noise != "correlated":
        return usual
    epsilon = composition.renyi_epsilon(((usual.sigma, usual.rate, usual.steps),), delta)
    return estimate(per_epoch, usual.steps, min(max(epsilon, 0.01), 100), delta)._replace(
        sigma=usual.sigma
    )


def after(ledger: Accountant, delta: float) -> Callable[[Plan], float]:
    """A plan's ε, together with what the ledger holds."""
    return lambda plan: ledger.epsilon_with(*composition.parts_of(plan, plan.steps), delta)


@functools.lru_cache(maxsize=16)
def prepared(spent: Preparation, noise: str, mechanism: str, **run: Any) -> Plan:
    """The plan with which a preparation and a run come to the budget together."""
    check_room(spent, run["epsilon"], delta := run["delta"])
    return plan(noise, lambda own: total_epsilon(spent, own, own.steps, delta, mechanism), **run)
