"""ε for the Poisson-subsampled Gaussian mechanism, through dp-accounting."""

import contextlib
import functools
import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ..ops import _checks as check

Entry = tuple[float, float, int]  # noise multiplier, sample rate, steps
ACCOUNTANTS = ("pld", "rdp")
MOST_NOISE_LEVELS = 24


def accountant_name(name: str) -> str:
    name = "pld" if name == "prv" else name  # Opacus's name for the same kind of accounting
    check.one_of("accountant", name, ACCOUNTANTS)
    return name


class Accountant:
    def __init__(self, mechanism: str = "pld") -> None:
        self._mechanism = accountant_name(mechanism)
        self.history: list[Entry] = []

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        same = bool(self.history) and self.history[-1][:2] == (noise_multiplier, sample_rate)
        self.history.append(
            (noise_multiplier, sample_rate, self.history.pop()[2] + 1 if same else 1)
        )

    def __len__(self) -> int:
        return sum(steps for *_, steps in self.history)

    def mechanism(self) -> str:
        return self._mechanism

    def get_epsilon(self, delta: float) -> float:
        return _epsilon(tuple(self.history), _probability("delta", delta), self._mechanism)

    def state_dict(self) -> dict[str, Any]:
        return {"history": list(self.history), "mechanism": self._mechanism}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Never refunds: steps that this accountant has seen beyond the saved ones stay charged."""
        saved = [(float(s), float(q), int(n)) for s, q, n in state_dict["history"]]
        if not _extends(self.history, saved):
            self.history = saved if _extends(saved, self.history) else saved + self.history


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


def _steps(steps: int) -> int:
    if not 0 <= steps < math.inf or steps != int(steps):
        raise ValueError(f"steps must be a whole number, at least zero, not {steps}")
    return int(steps)


def _coarsened(history: tuple[Entry, ...]) -> list[Entry]:
    """A schedule can have thousands of noise levels; rounding them down only overstates ε."""
    levels = sorted({sigma for sigma, _, _ in history})
    size = -(-len(levels) // MOST_NOISE_LEVELS)
    floor = {sigma: levels[i - i % size] for i, sigma in enumerate(levels)}
    totals: Counter[tuple[float, float]] = Counter()
    for sigma, rate, steps in history:
        totals[floor[sigma], rate] += steps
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


@functools.lru_cache(maxsize=256)
def _epsilon(history: tuple[Entry, ...], delta: float, mechanism: str) -> float:
    import dp_accounting as dp

    if not any(steps for *_, steps in history):
        return 0.0
    least_noise = min(sigma for sigma, _, _ in history)
    if least_noise < 1e-6:
        return math.inf

    def event(sigma: float, rate: float, steps: int) -> Any:
        step = dp.GaussianDpEvent(sigma)
        return dp.SelfComposedDpEvent(
            step if rate == 1 else dp.PoissonSampledDpEvent(rate, step), steps
        )

    events = dp.ComposedDpEvent([event(*entry) for entry in _coarsened(history)])
    with _quiet():
        renyi = float(dp.rdp.RdpAccountant().compose(events).get_epsilon(delta))
    # Far beyond any useful guarantee, the losses overflow PLD's exponentials.
    if mechanism == "rdp" or not 0 < renyi < 5000 or least_noise < 0.04:
        return renyi
    # The grid follows ε and one step's range of losses, which bounds time and memory at any ε.
    # Any grid gives an upper bound.
    one_step = 0.5 / least_noise**2 + 10 / least_noise
    steps = sum(steps for *_, steps in history)
    interval = max(renyi * min(1e-4, 4e-3 / math.sqrt(steps)), one_step / 200_000)
    accountant = dp.pld.PLDAccountant(value_discretization_interval=interval)
    return min(renyi, float(accountant.compose(events).get_epsilon(delta)))


def get_epsilon(
    *,
    noise_multiplier: float,
    sample_rate: float,
    steps: int,
    delta: float,
    accountant: str = "pld",
) -> float:
    """ε after `steps` of DP-SGD with Poisson sampling, for adding or removing one record."""
    check.non_negative("noise_multiplier", noise_multiplier)
    entry = (
        noise_multiplier,
        _probability("sample_rate", sample_rate, allow_one=True),
        _steps(steps),
    )
    return _epsilon((entry,), _probability("delta", delta), accountant_name(accountant))


def get_noise_multiplier(
    *,
    target_epsilon: float,
    target_delta: float,
    sample_rate: float,
    epochs: float | None = None,
    steps: int | None = None,
    accountant: str = "pld",
) -> float:
    """The noise multiplier whose ε is at most the target, and within 0.1% of it."""
    check.positive("target_epsilon", target_epsilon)
    _probability("target_delta", target_delta)
    _probability("sample_rate", sample_rate, allow_one=True)
    if (epochs is None) == (steps is None):
        raise ValueError("give either epochs or steps")
    count = math.ceil(epochs / sample_rate - 1e-9) if epochs is not None else steps or 0
    check.positive("steps" if epochs is None else "epochs", count)

    def excess(log_sigma: float) -> float:
        spent = get_epsilon(
            noise_multiplier=math.exp(log_sigma),
            sample_rate=sample_rate,
            steps=count,
            delta=target_delta,
            accountant=accountant,
        )
        return math.log(min(max(spent, 1e-12), 1e30) / target_epsilon)

    # ln ε is nearly linear in ln σ, so secant steps need few of PLD's slow evaluations.
    low, high, aim = -math.inf, math.inf, -4e-4
    here, slope = 0.0, -1.5
    gap = excess(here)
    for _ in range(60):
        low, high = (here, high) if gap > 0 else (low, here)
        if -1e-3 <= gap <= 0 or high - low < 1e-4 or low > math.log(1e7):
            break
        there = here + max(-1.5, min(1.5, (aim - gap) / slope))
        if not low < there < high:
            there = (low + high) / 2
        new_gap = excess(there)
        here, gap, slope = there, new_gap, min(-0.1, (new_gap - gap) / (there - here))
    if high == math.inf:
        raise ValueError(f"target_epsilon={target_epsilon} is too small to reach with {accountant}")
    return math.exp(high)
