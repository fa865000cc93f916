"""A lower bound on ε from guesses about canaries in one run.

The test is that of Mahloujifar, Melis and Chaudhuri, "Auditing f-Differential Privacy in One Run"
(2024). It holds for any guesses, however they depend on each other, as long as each canary was
included by its own fair coin.
"""

import bisect
import functools
import math
from collections.abc import Callable

import numpy as np

from ...dp.accounting import bins, composition
from ...dp.accounting.correlation import Plan

# The least false-positive rate at which a test for one unit can reach a true-positive rate.
TradeOff = Callable[[float], float]

RISK = 0.05
GUESSES = (1500, 10_000)  # two tests that divide the risk: one for a large ε, one for a small
EPSILONS = np.r_[0, np.geomspace(0.002, 32, 120)]  # where a privacy curve is read
NOISES = 2.0 ** (np.arange(-127, 128) / 32)  # the noise multipliers to try, over the claimed one


def trade_off(deltas: np.ndarray) -> TradeOff:
    """Of a mechanism that has these δ at EPSILONS, for adding a unit and for removing one."""
    slopes = np.exp(-EPSILONS)
    return lambda found: max(0.0, float(((found - deltas) * slopes).max()))


def refutes(curve: TradeOff, canaries: int, guesses: int, right: int, risk: float) -> bool:
    """Whether a mechanism with this curve allows so many right guesses less often than `risk`.

    Suppose it did not. For a canary picked at random, `hit` is the chance that it is guessed right
    and that `count` or more are, and `miss` the same for a wrong guess. Flipping its coin turns a
    hit at one count into a miss at the next lower one, so the curve bounds that miss from below.
    The bounds add up as the count falls, and may pass the chance that it is guessed about at all.
    """
    hit, miss = risk * right / canaries, risk * (guesses - right) / canaries
    for count in reversed(range(right)):
        more = curve(hit) - miss
        if more <= 1e-6 * miss:
            return False
        hit, miss = hit + more * count / (guesses - count), miss + more
        if hit + miss > guesses / canaries:
            return True
    return False


def tallies(scores: np.ndarray, included: np.ndarray) -> list[tuple[int, int]]:
    """For each test, its guesses and the right ones. It takes the scores that are farthest from
    the median, and guesses that those above it were included."""
    leads = scores - np.median(scores)
    right = ((leads > 0) == included)[np.argsort(-abs(leads))]
    counts = (min(guesses, len(scores) // 2) for guesses in GUESSES)
    return [(count, int(right[:count].sum())) for count in counts]


@functools.lru_cache(maxsize=64)
def claim_of(plan: Plan, delta: float) -> tuple[TradeOff, float]:
    """The accountant's curve and its ε. The curve is Gaussian only if no step samples."""
    history, releases = composition.parts_of(plan, plan.steps)
    losses = composition.joint_losses(history, releases, max(delta, 1e-10), bins.QUICK)
    if losses is None:  # too little noise for the accountant, so nothing is claimed
        return trade_off(np.ones(len(EPSILONS))), math.inf
    deltas = np.array([losses.get_delta_for_epsilon(epsilon) for epsilon in EPSILONS])
    return trade_off(deltas), float(losses.get_epsilon_for_delta(delta))


def lower_bound(scores: np.ndarray, included: np.ndarray, plan: Plan, delta: float) -> float:
    """The ε of `plan` with the least noise that the guesses refute, at a confidence of 1 - RISK.

    This bounds a mechanism's ε if its curve is that of `plan` at some noise. That `plan`'s own
    claim is false, if the bound exceeds it, needs no such assumption.
    """
    tests = tallies(scores, included)

    def claim(factor: float) -> tuple[TradeOff, float]:
        return claim_of(plan._replace(sigma=plan.sigma * factor), delta)

    def is_refuted(factor: float) -> bool:
        curve, _ = claim(factor)
        return any(refutes(curve, len(scores), *test, RISK / len(tests)) for test in tests)

    least = bisect.bisect_left(NOISES, True, key=is_refuted)
    return claim(NOISES[least])[1] if least < len(NOISES) else 0.0
