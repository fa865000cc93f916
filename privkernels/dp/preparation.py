"""ε for a run that is planned from a noised count. docs/guarantees.md has the argument.

The plan depends on the count's noise, so the two do not compose as fixed mechanisms would. Instead,
each value of the count's privacy loss is allotted a δ beforehand, and any plan must keep to all.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from .accounting import bins, composition
from .accounting.bins import Release
from .accounting.composition import Entry
from .accounting.correlation import Plan

Curve = Callable[[np.ndarray], np.ndarray]  # δ at each ε

# The allotment grows with the loss as a mixture of exponentials: their rates over the order, and
# their weights. The slower ones make room for the heavy tail of a run with little noise.
MIXTURE = ((0.25, 0.1), (0.5, 0.25), (1.0, 0.6), (2.0, 0.05))


@dataclass(frozen=True)
class Preparation:
    """What was spent before training, in Gaussian DP's μ."""

    first: float = 0.0  # on what the plan depends on: the count, and a manifest's own cost
    later: float = 0.0  # on classes, types and ranges; itself a part of the plan
    delta: float = 0.0  # the chance that a rare value passed its threshold
    order: float = 1.0  # near the slope of ln δ in ε, and fixed before the count
    trials: tuple[Entry, ...] = ()  # the runs of a search for settings, which are not Gaussian

    def __post_init__(self) -> None:
        object.__setattr__(self, "trials", tuple(map(tuple, self.trials)))  # JSON has lists

    def __bool__(self) -> bool:
        return bool(self.first or self.later or self.trials)

    def then(self, mu: float = 0.0, trials: tuple[Entry, ...] = ()) -> "Preparation":
        """With more releases, whose number and noise the plan has fixed."""
        return replace(self, later=math.hypot(self.later, mu), trials=self.trials + trials)

    def beyond(self, scores: float, shared: "Preparation") -> float:
        """What a held-out unit's `scores` cost beyond these releases, of which it pays only the
        `shared` ones. A ledger charges it for all the Gaussian ones, and then for this."""
        return math.sqrt(max(0.0, scores**2 + shared.later**2 - self.later**2))

    def epsilon(self, delta: float) -> float:
        """Of the preparation alone, without any trials."""
        mu = math.hypot(self.first, self.later)
        return gaussian_epsilon(mu, delta - self.delta) if mu else 0.0

    def entries(self, mu: float) -> tuple[Entry, ...]:
        return ((1 / mu, 1.0, 1),) if mu else ()

    def as_history(self) -> tuple[Entry, ...]:
        """All its releases, as if no plan had followed the count."""
        return *self.entries(math.hypot(self.first, self.later)), *self.trials


def gaussian_delta(mu: float, epsilon: np.ndarray | float) -> np.ndarray:
    from scipy.special import log_ndtr, ndtr

    return ndtr(mu / 2 - epsilon / mu) - np.exp(epsilon + log_ndtr(-mu / 2 - epsilon / mu))


def gaussian_epsilon(mu: float, delta: float) -> float:
    from scipy.optimize import brentq

    if gaussian_delta(mu, 0.0) <= delta:
        return 0.0
    return brentq(lambda epsilon: gaussian_delta(mu, epsilon) - delta, 0, mu * (mu + 20))


def gaussian_mu(epsilon: float, delta: float) -> float:
    from scipy.optimize import brentq

    return brentq(lambda mu: gaussian_delta(mu, epsilon) - delta, 1e-12, 20 + 2 * epsilon**0.5)


def _allotment(spent: Preparation, delta: float) -> tuple[np.ndarray, np.ndarray]:
    """The upper ends of ranges of the first release's loss, and a δ for each. Their mean, with the
    chance of a loss beyond them all, is `delta`."""
    from scipy.special import ndtr, ndtri, softmax

    if not spent.first:
        return np.zeros(1), np.array([delta])
    beyond = delta / 1000
    ends = np.linspace(-2.5, -ndtri(beyond), 400)
    chances = -np.diff(ndtr(-ends), prepend=1)
    losses = spent.first * (ends + spent.first / 2)
    shares = sum(
        weight * softmax(np.log(chances) + rate * spent.order * losses) for rate, weight in MIXTURE
    )
    return losses, (delta - beyond) * shares / chances


def _total(spent: Preparation, delta: float, curve: Curve, largest: float) -> float:
    """The least ε at which `curve` keeps to the allotment. `largest` is about its own ε."""
    losses, deltas = _allotment(spent, delta - spent.delta)
    grid = np.linspace(-losses[-1], 3 * largest, 2**10)
    reached = np.minimum.accumulate(curve(grid))
    places = np.searchsorted(-reached, -deltas)
    if places.max() == len(grid):
        return math.inf
    # δ is convex in exp(ε), so between two points of the grid it lies under their chord.
    above, below = reached[(places - 1).clip(min=0)], reached[places]
    back = (deltas - below) / (above - below).clip(min=1e-300) * (places > 0)
    epsilons = grid[places] + np.log1p(back.clip(max=0.999) * np.expm1(grid[0] - grid[1]))
    return float((losses + epsilons)[deltas < 1].max(initial=0))


def _renyi_curve(history: tuple[Entry, ...]) -> Curve:
    """Canonne, Kamath and Steinke's conversion (2020), which holds at any ε."""
    orders, divergences = composition.renyi_divergences(history)
    offsets = (orders - 1) * (divergences + np.log1p(-1 / orders)) - np.log(orders)

    def curve(epsilons: np.ndarray) -> np.ndarray:
        logs = functools.reduce(
            np.minimum, (c - (a - 1) * epsilons for a, c in zip(orders, offsets, strict=True)), 0.0
        )
        return np.exp(logs)

    return curve


def _renyi_total(spent: Preparation, history: tuple[Entry, ...], delta: float) -> float:
    curve, renyi = _renyi_curve(history), composition.renyi_epsilon(history, delta)
    return min(_total(spent, delta, curve, reach * renyi) for reach in (1, 10))


def _gaussian_total(spent: Preparation, mu: float, delta: float) -> float:
    mu = math.hypot(spent.later, mu)
    largest = gaussian_epsilon(mu, delta / 100) + mu
    return _total(spent, delta, functools.partial(gaussian_delta, mu), largest)


@functools.lru_cache(maxsize=256)
def total_epsilon(
    spent: Preparation, plan: Plan, steps: int, delta: float, mechanism: str
) -> float:
    """Of the preparation and the first `steps` of a run."""
    sigma, rate, run = plan.sigma, plan.rate, plan[:3]
    own, releases = composition.parts_of(plan, steps)
    work, most = bins.WORK, math.inf
    if releases and steps < plan.steps:
        work, most = bins.QUICK, total_epsilon(spent, plan, plan.steps, delta, mechanism)
    if not spent and releases:
        return min(most, composition.joint_epsilon((), releases, delta, mechanism, work))
    if not spent:
        return composition.epsilon_on_the_way(run, steps, delta, mechanism)
    if sigma < 1e-6:
        return math.inf
    if releases or spent.trials:
        return min(most, epsilon_with(spent, own, releases, delta, mechanism, work))
    if rate == 1 and mechanism == "pld":
        return _gaussian_total(spent, math.sqrt(steps) / sigma, delta)
    if losses := composition.losses_on_the_way(run, steps, delta, mechanism, spent.later):
        largest = composition.renyi_epsilon((run,), delta) + spent.epsilon(delta)
        if (found := _total(spent, delta, losses.get_delta_for_epsilon, largest)) < math.inf:
            return found
    return _renyi_total(spent, (*spent.entries(spent.later), *own), delta)


@functools.lru_cache(maxsize=64)
def epsilon_with(
    spent: Preparation,
    history: tuple[Entry, ...],
    releases: tuple[Release, ...],
    delta: float,
    mechanism: str,
    work: int = bins.WORK,
) -> float:
    """Of the preparation and any steps, with independent and with correlated noise."""
    if not spent:
        return composition.joint_epsilon(history, releases, delta, mechanism, work)
    history = (*spent.trials, *spent.entries(spent.later), *history)
    whole = composition.unamplified(history, releases)
    if spent.delta >= delta or any(sigma < 1e-6 for sigma, _, _ in whole):
        return math.inf
    if not any(steps for _, _, steps in whole):
        return spent.epsilon(delta)
    losses = None
    if releases or mechanism == "pld":
        losses = composition.joint_losses(history, releases, delta, work)
    if losses:
        largest = composition.renyi_epsilon(whole, delta) + spent.epsilon(delta)
        if (found := _total(spent, delta, losses.get_delta_for_epsilon, largest)) < math.inf:
            return found
    return _renyi_total(spent, whole, delta)


def check_room(spent: Preparation, epsilon: float, delta: float) -> None:
    if spent and _gaussian_total(spent, 1e-6, delta) >= 0.99 * epsilon:
        raise ValueError(
            f"the manifest and the preparation cost ε = {spent.epsilon(delta):.3g}, which leaves "
            f"nothing of epsilon = {epsilon:g} for training: raise epsilon"
        )


def mu_for_scores(spent: Preparation, epsilon: float, delta: float) -> float:
    """What a unit that is held out can spend, so that its total is no more than a trained one's."""
    low, high = 0.0, gaussian_mu(epsilon, delta)
    for _ in range(16):
        middle = (low + high) / 2
        fits = _gaussian_total(spent, middle, delta) <= epsilon
        low, high = (middle, high) if fits else (low, middle)
    return low
