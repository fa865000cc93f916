"""ε for Gaussian noise on sampled batches, through dp-accounting."""

import contextlib
import copy
import functools
import logging
import math
import os
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..ops import _checks as check
from ..ops.noise import SMALLEST_DELTA
from . import bins
from .bins import Release
from .correlation import Plan
from .errors import PrivacyError

Entry = tuple[float, float, int]  # noise multiplier, sample rate, steps
ACCOUNTANTS = ("pld", "rdp")
MOST_NOISE_LEVELS = 24
FINEST_PLD = 1e-12  # a smaller δ would drown in the rounding of its Fourier transforms


def accountant_name(name: str) -> str:
    name = "pld" if name == "prv" else name  # Opacus's name for the same kind of accounting
    check.one_of("accountant", name, ACCOUNTANTS)
    return name


class CorrelatedRun(NamedTuple):
    """`spans` names each unbroken stretch of steps. Stretches overlap where steps were redone."""

    plan: Plan
    spans: dict[str, tuple[int, int]]

    def release(self) -> Release:
        joined: list[tuple[int, int]] = []
        for first, end in sorted(self.spans.values()):
            before = next((span for span in joined if span[1] == first), None)
            joined = [
                *(s for s in joined if s is not before),
                (before[0] if before else first, end),
            ]
        assert self.plan.correlation
        return Release(self.plan.sigma, self.plan.correlation, tuple(sorted(joined)))


class Accountant:
    """The ledger of what was spent. `history` lists (noise multiplier, sample rate, steps) for the
    steps with independent noise. Those with correlated noise are in `runs`."""

    def __init__(self, mechanism: str = "pld") -> None:
        self._mechanism = accountant_name(mechanism)
        self.history = []
        self.runs: dict[str, CorrelatedRun] = {}
        self.position: dict[str, Any] | None = None  # of the latest correlated step, for resuming
        self.unit: str | None = None  # "row" or "person"
        self.caveats: set[str] = set()
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()  # those that spend from it
        # Each ledger signs its own steps, so that a state loaded twice is not charged twice, and
        # two runs from one checkpoint are both charged.
        self.name = os.urandom(8).hex()
        self._inherited: dict[str, Counter[tuple[float, float]]] = {}

    @property
    def history(self) -> list[Entry]:
        if self.runs:
            warnings.warn(
                "history leaves out the steps with correlated noise, so an ε from it is too small: "
                "use state_dict() and load_state_dict()",
                stacklevel=2,
            )
        return self._history

    @history.setter
    def history(self, entries: list[Entry]) -> None:
        vars(self)["history"] = entries

    @property
    def _history(self) -> list[Entry]:
        return vars(self)["history"]

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        self._append(float(noise_multiplier), float(sample_rate), 1)

    def _append(self, sigma: float, rate: float, steps: int) -> None:
        if self._history and tuple(self._history[-1][:2]) == (sigma, rate):
            steps += self._history.pop()[2]
        self._history.append((sigma, rate, steps))

    def __len__(self) -> int:
        spans = (span for run in self.runs.values() for span in run.spans.values())
        return sum(steps for *_, steps in self._history) + sum(end - first for first, end in spans)

    def cover(self, run: str, plan: Plan, span: str, first: int, end: int) -> None:
        """Charges these steps of a correlated run, if they are not yet charged."""
        spans = self.runs.setdefault(run, CorrelatedRun(plan, {})).spans
        if _steps(end) > _steps(first):
            spans[span] = max(spans.get(span, (0, 0)), (first, end))

    def mechanism(self) -> str:
        return self._mechanism

    def get_optimizer_hook_fn(self, sample_rate: float) -> Callable[[Any], None]:
        """Opacus's step hook. It copies what the mechanism charged, whatever rate it is told."""
        return lambda optimizer: self.load_state_dict(optimizer._mechanism.accountant.state_dict())

    def protect(self, unit: str | None) -> None:
        """An ε for rows says nothing of people, nor the reverse, so the two do not add up."""
        if unit and len(self) and self.unit not in (None, unit):
            raise _other_unit(self.unit, unit)
        self.unit = unit or self.unit

    def check_models(self) -> None:
        """Raises if the loop has done something to a model that no ε covers."""
        for optimizer in list(self.optimizers):
            optimizer._check_model()

    def saving(self) -> None:
        """Has the mechanisms keep what they need to resume from this point."""
        for optimizer in list(self.optimizers):
            optimizer._mechanism.saving()

    def get_epsilon(self, delta: float) -> float:
        self.check_models()
        history, releases = self.parts()
        delta, (run, *others) = _delta("delta", delta), self.runs.values() or [None]
        if run and not others and (ahead := self._ahead(run)):
            soon = joint_epsilon(history, releases, delta, self._mechanism, bins.QUICK)
            return min(soon, joint_epsilon(history, ahead, delta, self._mechanism))
        return joint_epsilon(history, releases, delta, self._mechanism)

    @staticmethod
    def _ahead(run: CorrelatedRun) -> tuple[Release, ...]:
        """The whole of a run that is on its way, which bounds the steps so far too."""
        (first, end), *redone = run.release().spans
        on_its_way = not first and not redone and end < run.plan.steps
        return parts_of(run.plan, run.plan.steps)[1] if on_its_way else ()

    def attack_success(self) -> float:
        """The most often that anyone can tell, at even odds, whether a given unit was used."""
        return attack_success(*self.parts())

    def parts(self) -> tuple[tuple[Entry, ...], tuple[Release, ...]]:
        history = tuple((sigma, rate, steps) for sigma, rate, steps in self._history)
        return history, tuple(run.release() for run in self.runs.values())

    def _signed(self) -> dict[str, Counter[tuple[float, float]]]:
        own = _totals(self._history)
        for steps in self._inherited.values():
            own -= steps
        return {**self._inherited, self.name: own} if own else dict(self._inherited)

    def state_dict(self) -> dict[str, Any]:
        signed = {
            name: [(*setting, count) for setting, count in steps.items()]
            for name, steps in self._signed().items()
        }
        runs = {
            name: {**plan.figures(), "steps": plan.steps, "spans": dict(spans)}
            for name, (plan, spans) in self.runs.items()
        }
        return {
            **({"runs": runs, "position": self.position} if runs else {}),
            "history": list(self._history),
            "mechanism": self._mechanism,
            "signed": signed,
            "unit": self.unit,
            "caveats": sorted(self.caveats),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Never refunds: it adds the saved steps that this accountant has not yet counted."""
        saved = _checked(state_dict["history"])
        unit = state_dict.get("unit") or "row"
        runs = state_dict.get("runs", {})
        if (saved or runs) and self.unit not in (None, unit):
            raise _other_unit(unit, self.unit)
        for name, run in runs.items():
            for span, (first, end) in run["spans"].items():
                self.cover(name, Plan.of(run), span, first, end)
        if "signed" in state_dict and _totals(saved) == _totals(
            entry for steps in state_dict["signed"].values() for entry in _checked(steps)
        ):
            known = self._signed()
            for name, steps in state_dict["signed"].items():
                counted = known.get(name, Counter())
                for setting, count in (new := _totals(_checked(steps)) - counted).items():
                    self._append(*setting, count)
                if name != self.name:
                    self._inherited[name] = counted + new
        elif not _extends(self._history, saved):  # Opacus's, or one from before they were signed
            self.history = saved if _extends(saved, self._history) else saved + self._history
        self.unit = unit if saved or runs else self.unit
        self.caveats |= set(state_dict.get("caveats", ()))

    def __getstate__(self) -> dict[str, Any]:
        """A copy signs its own steps."""
        own = copy.deepcopy({name: vars(self)[name] for name in ("history", "caveats", "runs")})
        kept = {name: value for name, value in vars(self).items() if name != "optimizers"}
        return {**kept, **own, "_inherited": self._signed(), "name": os.urandom(8).hex()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Accountant()) | state)


def _other_unit(before: str | None, now: str | None) -> PrivacyError:
    return PrivacyError(
        f"the steps so far protect a {before}, and the coming ones a {now}, so no one ε covers "
        "both: pass the same units. If the earlier steps were on other data, give a new engine a "
        "copy.deepcopy of the model and a new optimizer.",
        section="budget",
    )


def _checked(history: Iterable[Any]) -> list[Entry]:
    entries = [(float(sigma), float(rate), _steps(steps)) for sigma, rate, steps in history]
    for sigma, rate, _ in entries:
        check.non_negative("noise_multiplier", sigma)
        _probability("sample_rate", rate, allow_one=True)
    return entries


def _totals(history: Iterable[Entry]) -> Counter[tuple[float, float]]:
    totals: Counter[tuple[float, float]] = Counter()
    for sigma, rate, steps in history:
        totals[sigma, rate] += steps
    return +totals


def _extends(history: list[Entry], start: list[Entry]) -> bool:
    if not start or len(history) < len(start):
        return not start
    last, counterpart = start[-1], history[len(start) - 1]
    same_before = history[: len(start) - 1] == start[:-1]
    return same_before and last[:2] == counterpart[:2] and last[2] <= counterpart[2]


def _probability(name: str, value: float, *, allow_one: bool = False) -> float:
    if not (0 < check.number(name, value) < 1 or (allow_one and value == 1)):
        raise ValueError(f"{name} must lie between 0 and 1, not {value}")
    return float(value)


def _delta(name: str, value: float) -> float:
    if _probability(name, value) < SMALLEST_DELTA:
        raise ValueError(f"{name} must be at least {SMALLEST_DELTA}, which the noise's tail covers")
    return float(value)


def _steps(steps: int) -> int:
    if not 0 <= steps < math.inf or steps != int(steps):
        raise ValueError(f"steps must be a whole number, at least zero, not {steps}")
    return int(steps)


def _coarsened(history: tuple[Entry, ...]) -> list[Entry]:
    """A schedule can have thousands of noise levels; rounding them down only overstates ε."""
    levels = sorted({sigma for sigma, _, _ in history})
    size = -(-len(levels) // MOST_NOISE_LEVELS)
    floor = {sigma: levels[i - i % size] for i, sigma in enumerate(levels)}
    totals = _totals((floor[sigma], rate, steps) for sigma, rate, steps in history)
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
    whole = renyi_epsilon((run,), _delta("delta", delta))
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
    return _epsilon(((sigma, rate, steps),), _delta("delta", delta), mechanism)


@functools.lru_cache(maxsize=16)
def _renyi(history: tuple[Entry, ...]) -> Any:
    import dp_accounting as dp

    with _quiet():
        return dp.rdp.RdpAccountant().compose(_events(history))


def renyi_divergences(history: tuple[Entry, ...]) -> tuple[Any, Any]:
    """The orders, and the divergence at each."""
    return _renyi(history).orders, _renyi(history).rdp


def renyi_epsilon(history: tuple[Entry, ...], delta: float) -> float:
    return _epsilon(history, delta, "rdp")


@functools.lru_cache(maxsize=256)
def _epsilon(history: tuple[Entry, ...], delta: float, mechanism: str) -> float:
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
    cap = _epsilon(unamplified(history, releases), delta, mechanism)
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
def attack_success(history: tuple[Entry, ...], releases: tuple[Release, ...] = ()) -> float:
    """δ at ε = 0 is the total variation between the two worlds: the best test's advantage."""
    if releases:
        cap = attack_success(unamplified(history, releases))
        losses = cap < 1 and joint_losses(history, releases, 1e-5, bins.QUICK)
        return min(cap, (1 + float(losses.get_delta_for_epsilon(0))) / 2) if losses else cap
    renyi = _epsilon(history, 1e-5, "rdp")
    if not renyi:
        return (1 + 1e-5 * bool(history)) / 2
    losses = _loss_distribution(history, renyi)
    return min(1.0, (1 + float(losses.get_delta(0))) / 2) if losses else 1.0


def get_epsilon(
    *,
    noise_multiplier: float,
    sample_rate: float,
    steps: int,
    delta: float,
    accountant: str = "pld",
) -> float:
    """ε after `steps` of DP-SGD with Poisson sampling, for adding or removing one record.

    Args:
        noise_multiplier: The noise's standard deviation over the clip norm.
        sample_rate: The chance that a step takes a given unit: the expected batch over the units.
        steps: How many are taken.
        delta: The δ at which ε is wanted.
        accountant: "pld", or the looser "rdp".

    Returns:
        An upper bound on ε.

    Raises:
        ValueError: An argument is out of range.
    """
    check.non_negative("noise_multiplier", noise_multiplier)
    entry = (
        noise_multiplier,
        _probability("sample_rate", sample_rate, allow_one=True),
        _steps(steps),
    )
    return _epsilon((entry,), _delta("delta", delta), accountant_name(accountant))


def check_target(epsilon: float, delta: float, tolerance: float | None = None) -> float:
    """Returns the share of ε by which a run may fall short of it."""
    check.positive("target_epsilon", epsilon)
    _delta("target_delta", delta)
    if tolerance is None:
        return 1e-3
    check.positive("epsilon_tolerance", tolerance)
    return min(1e-3, tolerance / epsilon)


def get_noise_multiplier(
    *,
    target_epsilon: float,
    target_delta: float,
    sample_rate: float,
    epochs: float | None = None,
    steps: int | None = None,
    accountant: str = "pld",
    epsilon_tolerance: float | None = None,
) -> float:
    """The noise multiplier whose ε is at most the target, and within 0.1% of it.

    Args:
        target_epsilon: The budget, for adding or removing one unit under Poisson sampling.
        target_delta: Its δ.
        sample_rate: The chance that a step takes a given unit: the expected batch over the units.
        epochs: Give this or `steps`.
        steps: How many are taken.
        accountant: "pld", or the looser "rdp".
        epsilon_tolerance: Asks for an ε that is closer still, by this much at most.

    Returns:
        The noise's standard deviation over the clip norm.

    Raises:
        ValueError: An argument is out of range, or no noise reaches the target.
    """
    slack = check_target(target_epsilon, target_delta, epsilon_tolerance)
    _probability("sample_rate", sample_rate, allow_one=True)
    if (epochs is None) == (steps is None):
        raise ValueError("give either epochs or steps")
    count = math.ceil(epochs / sample_rate - 1e-9) if epochs is not None else steps or 0
    check.positive("steps" if epochs is None else "epochs", count)

    def spent(sigma: float) -> float:
        return _epsilon(((sigma, float(sample_rate), count),), target_delta, kind)

    kind, count = accountant_name(accountant), _steps(count)
    return calibrate(spent, target_epsilon, slack)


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
        raise ValueError(f"target_epsilon={target} is too small to reach with this accountant")
    return math.exp(high)
