"""ε for composed Gaussian releases on sampled batches, through dp-accounting."""

import contextlib
import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...ops import _checks as check
from ...ops.noise import SMALLEST_DELTA
from . import bins
from .attacks import EPSILONS
from .bins import Release
from .correlation import Plan

Entry = tuple[float, float, int]  # noise multiplier, sample rate, steps
MOST_NOISE_LEVELS = 24
FINEST_PLD = 1e-12  # a smaller δ would drown in the rounding of its Fourier transforms


def totals_of(history: Iterable[Entry]) -> Counter[tuple[float, float]]:
    totals: Counter[tuple[float, float]] = Counter()
    for sigma, rate, steps in history:
        totals[sigma, rate] += steps
    return +totals


def checked_probability(name: str, value: float, *, allow_one: bool = False) -> float:
    if not (0 < check.number(name, value) < 1 or (allow_one and value == 1)):
        raise ValueError(f"{name} must lie between 0 and 1, not {value}")
    return float(value)


def checked_delta(name: str, value: float) -> float:
    if checked_probability(name, value) < SMALLEST_DELTA:
        raise ValueError(
            f"{name} must be at least {SMALLEST_DELTA}, because the noise sampler's tail supports "
            "no smaller value"
        )
    return float(value)


def _coarsened(history: tuple[Entry, ...]) -> list[Entry]:
    """A schedule can have thousands of noise levels; rounding them down only overstates ε."""
    levels = sorted({sigma for sigma, _, _ in history})
    size = -(-len(levels) // MOST_NOISE_LEVELS)
    floor = {sigma: levels[i - i % size] for i, sigma in enumerate(levels)}
    totals = totals_of((floor[sigma], rate, steps) for sigma, rate, steps in history)
    return [(sigma, rate, steps) for (sigma, rate), steps in totals.items()]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """dp-accounting logs each Rényi order that it leaves out, which only loosens the bound."""
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _events(history: tuple[Entry, ...]) -> Any:
    import dp_accounting as dp

    def event(sigma: float, rate: float, steps: int) -> Any:
        step = dp.GaussianDpEvent(sigma)
        return dp.SelfComposedDpEvent(
            step if rate == 1 else dp.PoissonSampledDpEvent(rate, step), steps
        )

    return dp.ComposedDpEvent([event(*entry) for entry in _coarsened(history)])


def _interval(history: tuple[Entry, ...], renyi: float, coarsest: float = 1e-4) -> float | None:
    """PLD's grid, given RDP's ε. None far beyond any useful guarantee, where the losses overflow
    its exponentials."""
    least_noise = min(sigma for sigma, _, _ in history)
    if not 0 < renyi < 5000 or least_noise < 0.04:
        return None
    # The grid follows ε and one step's range of losses, which bounds time and memory at any ε.
    # Any grid gives an upper bound.
    one_step = 0.5 / least_noise**2 + 10 / least_noise
    steps = sum(steps for *_, steps in history)
    return max(renyi * min(coarsest, 4e-3 / math.sqrt(steps)), one_step / 200_000)


def _loss_distribution(history: tuple[Entry, ...], renyi: float) -> Any:
    import dp_accounting as dp

    if (interval := _interval(history, renyi)) is None:
        return None
    return dp.pld.PLDAccountant(value_discretization_interval=interval).compose(_events(history))


@functools.lru_cache(maxsize=8)
def _one_step(sigma: float, rate: float, interval: float) -> Any:
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    return from_gaussian_mechanism(
        sigma, sampling_prob=rate, value_discretization_interval=interval
    )


def losses_on_the_way(run: Entry, steps: int, delta: float, mechanism: str, mu: float = 0.0) -> Any:
    """The loss distribution of a run's first `steps`, and of a Gaussian release, if PLD applies.
    On the whole run's grid, one step's distribution (most of the work) serves every time."""
    sigma, rate, _ = run
    whole = renyi_epsilon((run,), checked_delta("delta", delta))
    # A run with a preparation needs whole curves, which dp-accounting sums in Python.
    interval = _interval((run,), whole, 1e-3 if mu else 1e-4)
    if interval is None or mechanism != "pld" or delta < FINEST_PLD:
        return None
    if not mu:
        return _one_step(sigma, rate, interval).self_compose(steps)
    interval = 2.0 ** math.floor(math.log2(max(interval, mu / 500)))
    before = _one_step(1 / mu, 1.0, interval)
    return _one_step(sigma, rate, interval).self_compose(steps).compose(before)


def epsilon_on_the_way(run: Entry, steps: int, delta: float, mechanism: str) -> float:
    sigma, rate, total = run
    if (
        rate < 1
        and 0 < steps < total
        and (losses := losses_on_the_way(run, steps, delta, mechanism))
    ):
        return float(losses.get_epsilon_for_delta(delta))
    return epsilon_of(((sigma, rate, steps),), checked_delta("delta", delta), mechanism)


@functools.lru_cache(maxsize=16)
def _renyi(history: tuple[Entry, ...]) -> Any:
    import dp_accounting as dp

    with _quiet():
        return dp.rdp.RdpAccountant().compose(_events(history))


def renyi_divergences(history: tuple[Entry, ...]) -> tuple[Any, Any]:
    """The orders, and the divergence at each."""
    return _renyi(history).orders, _renyi(history).rdp


def renyi_epsilon(history: tuple[Entry, ...], delta: float) -> float:
    return epsilon_of(history, delta, "rdp")


@functools.lru_cache(maxsize=256)
def epsilon_of(history: tuple[Entry, ...], delta: float, mechanism: str) -> float:
    if not any(steps for *_, steps in history):
        return 0.0
    if min(sigma for sigma, _, _ in history) < 1e-6:
        return math.inf
    with _quiet():
        renyi = float(_renyi(history).get_epsilon(delta))
    losses = (
        _loss_distribution(history, renyi) if mechanism == "pld" and delta >= FINEST_PLD else None
    )
    return min(renyi, float(losses.get_epsilon(delta))) if losses else renyi


def unamplified(history: tuple[Entry, ...], releases: tuple[Release, ...]) -> tuple[Entry, ...]:
    return *history, *(release.unamplified() for release in releases)


def joint_losses(
    history: tuple[Entry, ...], releases: tuple[Release, ...], delta: float, work: int = bins.WORK
) -> Any:
    """The loss distribution of independent steps and correlated runs, if PLD applies."""
    whole = unamplified(history, releases)
    interval = _interval(whole, renyi_epsilon(whole, delta), 2e-4)
    if interval is None or delta < FINEST_PLD:
        return None
    interval = 2.0 ** math.floor(math.log2(interval))  # so that a search meets the same steps again
    plain = unamplified(history, tuple(each for each in releases if not each.is_amplified()))
    parts = [
        _one_step(sigma, rate, interval).self_compose(n)
        for sigma, rate, n in (_coarsened(plain) if plain else ())
    ]
    parts += [
        bins.loss_distribution(r, delta, interval, work) for r in releases if r.is_amplified()
    ]
    return functools.reduce(lambda one, other: one.compose(other), parts)


@functools.lru_cache(maxsize=64)
def joint_epsilon(
    history: tuple[Entry, ...],
    releases: tuple[Release, ...],
    delta: float,
    mechanism: str,
    work: int = bins.WORK,
) -> float:
    cap = epsilon_of(unamplified(history, releases), delta, mechanism)
    if not any(release.is_amplified() for release in releases) or cap == math.inf:
        return cap
    losses = joint_losses(history, releases, delta, work)
    return min(cap, float(losses.get_epsilon_for_delta(delta))) if losses else cap


def parts_of(plan: Plan, steps: int) -> tuple[tuple[Entry, ...], tuple[Release, ...]]:
    """A run's first `steps`, as `joint_epsilon` takes them."""
    if plan.correlation and steps:
        return (), (Release(plan.sigma, plan.correlation, ((0, steps),)),)
    return ((plan.sigma, plan.rate, steps),), ()


@functools.lru_cache(maxsize=16)
def privacy_profile(
    history: tuple[Entry, ...], releases: tuple[Release, ...] = ()
) -> tuple[float, ...]:
    """δ at each of `EPSILONS`. At ε = 0 it is the best test's advantage."""
    if releases:
        cap = privacy_profile(unamplified(history, releases))
        losses = cap[0] < 1 and joint_losses(history, releases, 1e-5, bins.QUICK)
        if not losses:
            return cap
        return tuple(map(min, cap, (float(losses.get_delta_for_epsilon(e)) for e in EPSILONS)))
    renyi = epsilon_of(history, 1e-5, "rdp")
    if not renyi:
        return (1e-5 * bool(history),) * len(EPSILONS)
    losses = _loss_distribution(history, renyi)
    return tuple(min(1.0, float(losses.get_delta(e))) if losses else 1.0 for e in EPSILONS)


def calibrate(
    spent: Callable[[float], float],
    target: float,
    slack: float = 1e-3,
    start: float = 1.0,
    tries: int = 61,
) -> float:
    """The noise multiplier at which `spent` is at most the target, and within `slack` of it."""

    def excess(log_sigma: float) -> float:
        return math.log(min(max(spent(math.exp(log_sigma)), 1e-12), 1e30) / target)

    # ln ε is nearly linear in ln σ, so secant steps need few of PLD's slow evaluations.
    low, high, aim = -math.inf, math.inf, -0.4 * slack
    here, slope = math.log(start), -1.5
    gap = excess(here)
    for _ in range(tries - 1):
        low, high = (here, high) if gap > 0 else (low, here)
        if -slack <= gap <= 0 or high - low < slack / 10 or low > math.log(1e7):
            break
        there = here + max(-1.5, min(1.5, (aim - gap) / slope))
        if not low < there < high:
            there = (low + high) / 2
        new_gap = excess(there)
        here, gap, slope = there, new_gap, min(-0.1, (new_gap - gap) / (there - here))
    if high == math.inf:
        raise ValueError(
            f"target_epsilon={target} is too small to reach with this accountant: raise it, or "
            "raise delta"
        )
    return math.exp(high)
