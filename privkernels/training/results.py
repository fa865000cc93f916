"""A finished model's scores: exact on data that is the user's to publish, and otherwise noised."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from ..data.statistics import EXACT, Statistics
from ..dp.mechanism.statistics import NoisedStatistics
from ..ops.noise import NoiseStream
from ..tasks.task import Scores, Task
from . import sizes
from .preparation import PreparedData
from .private import Private
from .setup import Setup
from .trainer import C, Method, T, Trainer

FOR_CALIBRATION = 0.15  # of a held-out part's budget
SWAMPED = "the noise swamps it, since so few units were counted"
UNCOUNTED = "the noised count is too rough to tell"


@dataclass
class Results:
    scores: dict[str, Scores] = field(default_factory=dict)  # by the part of the data
    temperature: float | None = None

    @classmethod
    def of(cls, content: dict[str, Any]) -> "Results":
        scores = {name: Scores(**own) for name, own in content["scores"].items()}
        return cls(scores, content["temperature"])

    def metrics(self, tasks: dict[str, T], prepared: PreparedData | None = None) -> dict[str, Any]:
        """`tasks` are the parts of the data. Their sizes are exact unless `prepared` is given."""
        test = self.scores["test"]
        found: dict[str, Any] = {f"baseline_{k}": v for k, v in test.baselines.items()}
        spans: dict[str, Any] = {f"baseline_{k}": v for k, v in test.baseline_intervals.items()}
        for name, own in reversed(self.scores.items()):
            found = tasks[name].named(name, own.figures) | found
            spans = tasks[name].named(name, own.intervals) | spans
        if self.temperature:
            found["calibration_temperature"] = self.temperature
        counts, rough = _sizes(tasks, prepared)
        return _with_intervals(found | counts, spans | rough)


def _sizes(
    tasks: dict[str, T], prepared: PreparedData | None
) -> tuple[dict[str, int], dict[str, sizes.Interval]]:
    found: dict[str, int] = {}
    spans: dict[str, sizes.Interval] = {}
    for name, task in tasks.items():
        if prepared is None or task.public is None:
            found[f"{name}_examples"] = len(task)
            continue
        units, rows = task.public.units, task.public.rows
        by_unit = name == "train" and task.units is not None
        counts = {"examples": rows} | ({"units": units} if by_unit else {})
        found |= {f"{name}_{kind}": count for kind, count in counts.items()}
        noised = sizes.intervals(prepared, units, rows)
        spans |= {f"{name}_{kind}": noised[kind] for kind in counts if kind in noised}
    return found, spans


def sizes_of(tasks: dict[str, T], prepared: PreparedData) -> dict[str, Any]:
    """The part of the metrics that says how large these parts of the data are."""
    return _with_intervals(*_sizes(tasks, prepared))


def _with_intervals(figures: dict[str, Any], intervals: dict[str, Any]) -> dict[str, Any]:
    swamped = [name for name, interval in intervals.items() if interval is None]
    found = {}
    for name, value in figures.items():
        if name not in swamped:
            found[name] = value
        if intervals.get(name):
            found[f"{name}_interval"] = intervals[name]
    reasons = {name: UNCOUNTED if name.endswith("examples") else SWAMPED for name in swamped}
    return found | ({"left_out": reasons} if reasons else {})


def for_the_owner(exact: Results, tasks: dict[str, T]) -> str:
    """The exact scores, as a line for the terminal."""
    figures = (tasks[name].named(name, own.figures) for name, own in exact.scores.items())
    listed = ", ".join(
        f"{name.replace('_', ' ')} {value:.4g}"
        for own in figures
        for name, value in own.items()
        if isinstance(value, float)
    )
    return f"Exact scores, not for publishing, since ε does not cover them: {listed}."


def score(
    method: Method[C, T], trainer: Trainer[C, T], setup: Setup[C, T]
) -> tuple[Results, Results]:
    """Returns the scores that may be published, and the exact ones. No unit is in two held-out
    parts, so each part may use the whole budget."""
    config, rule, ranks = setup.config, trainer.rule, trainer.task.ranks
    outputs = {name: method.outputs(config, task) for name, task in setup.held_out.items()}
    # A fresh key, since a run that is finished twice must not add the same noise to other figures.
    stream = NoiseStream(trainer.settings.privacy.noise_seed)._child("scores")

    def statistics_for(task: Task) -> Statistics:
        if task.public is None or not isinstance(rule, Private):
            return EXACT
        return NoisedStatistics(rule.mu_for_scores, 0, stream)

    asked = {name: statistics_for(task) for name, task in setup.held_out.items()}
    if isinstance(rule, Private):
        rule.charge(rule.steps, scored=any(own.noised for own in asked.values()))
    public, shares = Results(), dict.fromkeys(asked, 1.0)
    if setup.prepared.released:
        public = Results.of(setup.prepared.released)
    elif not trainer.settings.data.no_calibration and setup.prepared.manifest.version:
        name = "validation" if "validation" in asked else "test"
        found = setup.held_out[name].calibrate(outputs[name], asked[name], FOR_CALIBRATION)
        public.temperature = ranks.broadcast(found)
        shares[name] -= FOR_CALIBRATION if found else 0
    exact = Results(temperature=public.temperature)
    for name, task in setup.held_out.items():
        cooled = outputs[name] / (public.temperature or 1)
        exact.scores[name] = task.scores(cooled, EXACT)
        if not asked[name].noised:
            public.scores[name] = exact.scores[name]
        elif name not in public.scores:
            public.scores[name] = task.scores(cooled, asked[name], shares[name])
    if any(statistics.noised for statistics in asked.values()):
        setup.prepared.released = ranks.broadcast(dataclasses.asdict(public))
        public = Results.of(setup.prepared.released)
    return public, exact
