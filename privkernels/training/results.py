"""A finished model's scores: exact on data that is the user's to publish, and otherwise noised."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from ..data.statistics import EXACT, Statistics
from ..dp.mechanism.statistics import NoisedStatistics
from ..ops.noise import NoiseStream
from ..tasks.task import Scores, Task
from .private import Private
from .setup import Setup
from .trainer import C, Method, T, Trainer

FOR_CALIBRATION = 0.15  # of a held-out part's budget


@dataclass
class Results:
    scores: dict[str, Scores] = field(default_factory=dict)  # by the part of the data
    temperature: float | None = None

    @classmethod
    def of(cls, content: dict[str, Any]) -> "Results":
        scores = {name: Scores(**own) for name, own in content["scores"].items()}
        return cls(scores, content["temperature"])

    def metrics(self, tasks: dict[str, T]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, task in tasks.items():
            found |= task.named(name, self.scores[name].figures)
        found |= {f"baseline_{name}": v for name, v in self.scores["test"].baselines.items()}
        for name, task in tasks.items():
            exact = task.public is None
            found[f"{name}_examples"] = len(task) if exact else task.public.rows  # type: ignore[union-attr]
        if self.temperature:
            found["calibration_temperature"] = self.temperature
        return found


def score(
    method: Method[C, T], trainer: Trainer[C, T], setup: Setup[C, T]
) -> tuple[Results, Results]:
    """Those that may be published, and the exact ones. No unit is in two parts of the data, so each
    part has the whole budget."""
    config, rule, ranks = setup.config, trainer.rule, trainer.task.ranks
    outputs = {name: method.outputs(config, task) for name, task in setup.held_out.items()}
    # Not from the run's key, so that no noise meets other figures if the run is finished twice.
    stream = NoiseStream(getattr(config, "noise_seed", None))._child("scores")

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
    elif not getattr(config, "no_calibration", True) and setup.prepared.manifest.version:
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
