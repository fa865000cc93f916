"""The ledger of what was spent."""

import copy
import itertools
import math
import os
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from ...ops import _checks as check
from ..errors import PrivacyError
from ..preparation import Preparation, epsilon_with
from . import bins
from .bins import Release
from .composition import (
    Entry,
    checked_delta,
    checked_probability,
    joint_epsilon,
    parts_of,
    privacy_profile,
    totals_of,
)
from .correlation import Plan

ACCOUNTANTS = ("pld", "rdp")
# For so many runs, ε takes a unit as trained on or held out. Older ones charge it as both.
MOST_SPLITS = 3


def accountant_name(name: str) -> str:
    name = "pld" if name == "prv" else name  # Opacus's name for the same kind of accounting
    check.one_of("accountant", name, ACCOUNTANTS)
    return name


class CorrelatedRun(NamedTuple):
    """`spans` names each unbroken stretch of steps. Stretches overlap where steps were redone."""

    plan: Plan
    spans: dict[str, tuple[int, int]]

    def is_finished(self) -> bool:
        return any(end >= self.plan.steps for _, end in self.spans.values())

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


class Prepared(NamedTuple):
    """What a trainer's run released besides its steps."""

    preparation: Preparation
    scores: float  # the μ that a unit pays in place of the steps and trials, if it was held out


class Accountant:
    """The ledger of what was spent. `history` lists (noise multiplier, sample rate, steps) for the
    steps with independent noise. Those with correlated noise are in `runs`, and what the trainers
    released besides their steps is in `prepared`."""

    def __init__(self, mechanism: str = "pld") -> None:
        self._mechanism = accountant_name(mechanism)
        self.history = []
        self.runs: dict[str, CorrelatedRun] = {}
        self.prepared: dict[str, Prepared] = {}
        self.journal: Path | None = None  # where steps are noted before their weights are saved
        self.position: dict[str, Any] | None = None  # of the latest correlated step, for resuming
        self.unit: str | None = None  # "row" or "person"
        self.unit_name: str | None = None  # the column that says whose a row is, where it is known
        self.caveats: set[str] = set()
        self.has_fixed_total = False  # by a budget for all that the weights have spent
        # Steps on other people stay with the weights, but are not in this ε: one ledger a unit.
        self.aside: list[Accountant] = []
        self.loaded: list[Mapping[str, Any]] = []  # the states that have added steps to this one
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()  # those that spend from it
        # The models that carry it, each with what to call on it when ε is asked for.
        self.carriers: MutableMapping[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
        # Each ledger signs its own steps, so that a state loaded twice is not charged twice, and
        # two runs from one checkpoint are both charged.
        self.name = os.urandom(8).hex()
        self._inherited: dict[str, Counter[tuple[float, float]]] = {}

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "Accountant":
        (ledger := cls(state.get("mechanism", "pld"))).load_state_dict(state)
        return ledger

    @property
    def history(self) -> list[Entry]:
        if self.runs or self.prepared:
            warnings.warn(
                "`history` leaves out the steps with correlated noise and a trainer's "
                "preparation, so an ε from it is too small: use state_dict() and "
                "load_state_dict()",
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

    def has_spent(self) -> bool:
        return bool(len(self) or self.prepared)

    def has_inherited(self) -> bool:
        return bool(self._inherited or self.prepared) or len(self.runs) > 1

    def charge_run(
        self, name: str, plan: Plan, steps: int, preparation: Preparation, scores: float = 0.0
    ) -> None:
        """Charges a trainer's run up to `steps`, as far as it is not yet charged under `name`.

        `scores` is the μ of what a unit releases if it is held out, and so not trained on.
        """
        if plan.correlation:
            self.cover(name, plan, name, 0, steps)
        elif steps:
            self._add_signed(name, totals_of([(plan.sigma, plan.rate, steps)]))
        if preparation or scores:
            self._add_prepared(name, Prepared(preparation, scores))

    def _add_signed(self, name: str, steps: Counter[tuple[float, float]]) -> None:
        counted = self._signed().get(name, Counter())
        for setting, count in (new := steps - counted).items():
            self._append(*setting, count)
        if name != self.name:
            self._inherited[name] = counted + new

    def _add_prepared(self, name: str, new: Prepared) -> None:
        """A run only ever adds to what it has released."""
        known = self.prepared.get(name, new)
        larger = max(known.preparation, new.preparation, key=lambda p: (p.later, len(p.trials)))
        self.prepared[name] = Prepared(larger, max(known.scores, new.scores))

    def cover(self, run: str, plan: Plan, span: str, first: int, end: int) -> None:
        """Charges these steps of a correlated run, if they are not yet charged."""
        spans = self.runs.setdefault(run, CorrelatedRun(plan, {})).spans
        if checked_steps(end) > checked_steps(first):
            spans[span] = max(spans.get(span, (0, 0)), (first, end))

    def mechanism(self) -> str:
        return self._mechanism

    def get_optimizer_hook_fn(self, sample_rate: float) -> Callable[[Any], None]:
        """Opacus's step hook. It copies what the mechanism charged, whatever rate it is told."""
        return lambda optimizer: self.load_state_dict(optimizer._mechanism.accountant.state_dict())

    def protect(self, unit: str | None, name: str | None = None) -> None:
        """An ε for rows says nothing of people, nor one for customers of households, so they do not
        add up."""
        if self.has_spent() and self._differs(unit, name):
            raise _other_unit(self.unit_name or self.unit, name or unit)
        self.unit_name = name or (None if self._differs(unit, name) else self.unit_name)
        self.unit = unit or self.unit

    def _differs(self, unit: str | None, name: str | None) -> bool:
        pairs = (self.unit, unit), (self.unit_name, name)
        return any(own and other and own.casefold() != other.casefold() for own, other in pairs)

    def put_aside(self, state: Mapping[str, Any]) -> None:
        """Keeps these steps without charging them."""
        found = Accountant()
        found.load_state_dict(state)
        others, found.aside = found.aside, []
        for new in filter(Accountant.has_spent, [*others, found]):
            alike = (own for own in self.aside if not own._differs(new.unit, new.unit_name))
            if (own := next(alike, None)) is None:
                self.aside.append(new)
            else:
                own.load_state_dict(new.state_dict())

    def charge_aside(self) -> None:
        """For a run that may be on those people again."""
        if self.aside:
            for other in self.aside:
                self.load_state_dict(other.state_dict())
            self.aside = []
            self.caveats.discard("other_people")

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
        for model, note in list(self.carriers.items()):
            note(model)
        if self.prepared:
            return self.epsilon_with((), (), checked_delta("delta", delta))
        history, releases = self.parts()
        delta, (run, *others) = checked_delta("delta", delta), self.runs.values() or [None]
        if run and not others and (ahead := self._ahead(run)):
            soon = joint_epsilon(history, releases, delta, self._mechanism, bins.QUICK)
            return min(soon, joint_epsilon(history, ahead, delta, self._mechanism))
        return joint_epsilon(history, releases, delta, self._mechanism)

    def epsilon_with(
        self, history: tuple[Entry, ...], releases: tuple[Release, ...], delta: float
    ) -> float:
        """ε, if these were charged too."""
        if not self.prepared:
            own, runs = self.parts()
            return joint_epsilon(own + history, runs + releases, delta, self._mechanism)
        # No count depends on anything before it, so they are one release that comes first.
        each = [own.preparation for own in self.prepared.values()]
        first = Preparation(
            first=math.hypot(*(own.first for own in each)),
            delta=sum(own.delta for own in each),
            order=each[0].order,
        )
        return max(
            epsilon_with(first, own + history, runs + releases, delta, self._mechanism)
            for own, runs in map(self._after_first, self._splits())
        )

    def _splits(self) -> list[tuple[str, ...]]:
        """Each set of runs from which one unit may have been held out."""
        names = [name for name, own in self.prepared.items() if own.scores][-MOST_SPLITS:]
        sizes = range(len(names) + 1)
        return [split for size in sizes for split in itertools.combinations(names, size)]

    def _after_first(
        self, held_out: tuple[str, ...]
    ) -> tuple[tuple[Entry, ...], tuple[Release, ...]]:
        """All that such a unit pays but for the counts."""
        steps, signed, either = totals_of(self._history), self._signed(), self._splits()[-1]
        for name, (spent, scores) in self.prepared.items():
            if name in held_out:
                steps -= signed.get(name, Counter())
            mu = math.hypot(spent.later, scores * (name in held_out or name not in either))
            steps += totals_of((*spent.entries(mu), *(() if name in held_out else spent.trials)))
        runs = (run.release() for name, run in self.runs.items() if name not in held_out)
        return tuple((*setting, count) for setting, count in steps.items()), tuple(runs)

    @staticmethod
    def _ahead(run: CorrelatedRun) -> tuple[Release, ...]:
        """The whole of a run that is on its way, which bounds the steps so far too."""
        (first, end), *redone = run.release().spans
        on_its_way = not first and not redone and end < run.plan.steps
        return parts_of(run.plan, run.plan.steps)[1] if on_its_way else ()

    def attack_success(self) -> float:
        """The most often that anyone can tell, at even odds, whether a given unit was used."""
        return (1 + self._profile()[0]) / 2

    def _profile(self) -> list[float]:
        """δ at each of `attacks.EPSILONS`, for the unit that is protected least."""
        rare = sum(own.preparation.delta for own in self.prepared.values())
        profiles = [privacy_profile(*self.parts(own)) for own in self._splits()]
        return [min(1.0, 2 * rare + max(deltas)) for deltas in zip(*profiles, strict=True)]

    def parts(
        self, held_out: tuple[str, ...] = ()
    ) -> tuple[tuple[Entry, ...], tuple[Release, ...]]:
        if self.prepared:
            history, releases = self._after_first(held_out)
            each = (own.preparation for own in self.prepared.values())
            return (
                *(entry for own in each for entry in own.entries(own.first)),
                *history,
            ), releases
        history = tuple((sigma, rate, steps) for sigma, rate, steps in self._history)
        return history, tuple(run.release() for run in self.runs.values())

    def _signed(self) -> dict[str, Counter[tuple[float, float]]]:
        own = totals_of(self._history)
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
        prepared = {
            name: {**asdict(own.preparation), "scores": own.scores}
            for name, own in self.prepared.items()
        }
        return {
            **({"prepared": prepared} if prepared else {}),
            **({"runs": runs, "position": self.position} if runs else {}),
            "history": list(self._history),
            "mechanism": self._mechanism,
            "signed": signed,
            "unit": self.unit,
            **({"unit_name": self.unit_name} if self.unit_name else {}),
            **({"aside": [other.state_dict() for other in self.aside]} if self.aside else {}),
            "caveats": sorted(self.caveats),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Never refunds: it adds the saved steps that this accountant has not yet counted."""
        saved = _checked(state_dict["history"])
        unit, unit_name = state_dict.get("unit") or "row", state_dict.get("unit_name")
        runs, prepared = state_dict.get("runs", {}), state_dict.get("prepared", {})
        if (saved or runs or prepared) and self._differs(unit, unit_name):
            raise _other_unit(unit_name or unit, self.unit_name or self.unit)
        known = len(self), len(self.prepared)
        for name, figures in prepared.items():
            spent = Preparation(**{key: figures[key] for key in figures.keys() - {"scores"}})
            self._add_prepared(name, Prepared(spent, figures["scores"]))
        for name, run in runs.items():
            for span, (first, end) in run["spans"].items():
                self.cover(name, Plan.of(run), span, first, end)
        if "signed" in state_dict and totals_of(saved) == totals_of(
            entry for steps in state_dict["signed"].values() for entry in _checked(steps)
        ):
            for name, steps in state_dict["signed"].items():
                self._add_signed(name, totals_of(_checked(steps)))
        elif not _extends(self._history, saved):  # Opacus's, or one from before they were signed
            self.history = saved if _extends(saved, self._history) else saved + self._history
        if saved or runs or prepared:
            self.unit, self.unit_name = unit, self.unit_name or unit_name
        if (len(self), len(self.prepared)) != known:
            self.loaded.append(copy.deepcopy(state_dict))
        for other in state_dict.get("aside", ()):
            self.put_aside(other)
        self.caveats |= set(state_dict.get("caveats", ()))

    def __getstate__(self) -> dict[str, Any]:
        """A copy signs its own steps."""
        changing = "history", "caveats", "runs", "prepared", "aside"
        own = copy.deepcopy({name: vars(self)[name] for name in changing})
        local = "optimizers", "carriers", "journal", "loaded", "has_fixed_total"
        kept = {name: value for name, value in vars(self).items() if name not in local}
        return {**kept, **own, "_inherited": self._signed(), "name": os.urandom(8).hex()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Accountant()) | state)


def _other_unit(before: str | None, now: str | None) -> PrivacyError:
    return PrivacyError(
        f"the steps so far protect a {before}, and the coming ones a {now}, so no one ε covers "
        "both: pass the same units, under the same column name. If the earlier steps were on other "
        "people's data, pass other_people=True, with a new engine."
    )


def _checked(history: Iterable[Any]) -> list[Entry]:
    entries = [(float(sigma), float(rate), checked_steps(steps)) for sigma, rate, steps in history]
    for sigma, rate, _ in entries:
        check.non_negative("noise_multiplier", sigma)
        checked_probability("sample_rate", rate, allow_one=True)
    return entries


def _extends(history: list[Entry], start: list[Entry]) -> bool:
    if not start or len(history) < len(start):
        return not start
    last, counterpart = start[-1], history[len(start) - 1]
    same_before = history[: len(start) - 1] == start[:-1]
    return same_before and last[:2] == counterpart[:2] and last[2] <= counterpart[2]


def checked_steps(steps: int) -> int:
    if not 0 <= steps < math.inf or steps != int(steps):
        raise ValueError(f"steps must be a whole number, at least zero, not {steps}")
    return int(steps)
