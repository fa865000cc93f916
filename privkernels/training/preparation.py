"""Completes a manifest: exactly for a run with no guarantee, and otherwise under noise."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..data.manifest import Manifest
from ..data.statistics import Statistics
from ..dp.mechanism.statistics import NoisedStatistics
from ..dp.preparation import Preparation, gaussian_mu
from ..ops.noise import NoiseStream
from .config import PrivateConfig

# Shares of the budget, in Gaussian DP's μ², for counting the units and for learning the labels and
# columns. Each 1% that is spent here raises the training noise by about 0.5%.
COUNT, FOR_LABELS, FOR_A_TABLE = 0.01, (0.03, 0.12), (0.1, 0.25)  # the least and the most
FOR_THE_COUNT = 0.04  # in `describe`, which has no training to save for
RARE_VALUES = 0.05  # their share of δ


class Learner(Protocol):
    declared: Manifest

    def with_size(self, statistics: Statistics) -> Manifest: ...

    def questions(self) -> int | None:
        """How many columns are to be learnt beside the labels, or None if nothing is."""

    def learn(self, manifest: Manifest, statistics: Statistics) -> Manifest: ...


@dataclass
class PreparedData:
    """What was learnt about the data before training. A resumed run must reuse it, since learning
    it again would cost ε."""

    manifest: Manifest
    cost: Preparation | None = None  # None for data that is treated as public
    split: str | None = None  # the secret that decides who is held out
    released: dict[str, Any] = field(default_factory=dict)  # the noised scores, once drawn
    seeded: bool = False  # its noise came from noise_seed, and protects nothing
    search: dict[str, Any] | None = None  # what tuning spent and found

    def content(self) -> dict[str, Any]:
        cost = self.cost if self.cost is None else dataclasses.asdict(self.cost)
        return {**vars(self), "manifest": self.manifest.content(), "cost": cost}

    @classmethod
    def of(cls, content: dict[str, Any]) -> "PreparedData":
        cost = content["cost"] and Preparation(**content["cost"])
        return cls(
            Manifest.of(content["manifest"]),
            cost,
            content.get("split"),
            content.get("released", {}),
            content.get("seeded", False),
            content.get("search"),
        )

    @classmethod
    def published(cls, settings: dict[str, Any]) -> "PreparedData":
        """From config.json, which lacks the secret."""
        if "manifest" in settings:
            cost, search = settings.get("preparation"), settings.get("search")
            return cls.of({"manifest": settings["manifest"], "cost": cost, "search": search})
        names = ("label", "decimal", "classes", "class_names", "images")
        known: dict[str, Any] = {name: settings.get(name) for name in names}
        columns = settings.get("columns", {})
        manifest = Manifest(**known, task="classify", columns=columns, multiline=True)
        return cls(manifest.but(version=0, revision=0))


def budget_of(config: PrivateConfig) -> float:
    """About a run's whole budget, in Gaussian DP's μ."""
    if config.noise_multiplier:
        return min(4, max(0.5, 1 / config.noise_multiplier))
    return gaussian_mu(config.epsilon or config.usual_epsilon, config.delta or 1e-5)


def privately(
    learner: Learner, config: PrivateConfig, delta_of: Callable[[int], float]
) -> PreparedData:
    """Completes the manifest under noise. The units are counted first, at a fixed cost, and their
    number decides how much the labels and columns may cost."""
    manifest, stream = learner.declared, NoiseStream(config.noise_seed)._child("preparation")
    spent = manifest.spent or {"mu": 0.0, "delta": 0.0, "unit": manifest.unit}
    if spent["unit"] != manifest.unit:
        raise ValueError(
            f"the schema was learnt with --unit {spent['unit']}, and protects no other unit: "
            "describe the data again"
        )
    budget = budget_of(config)
    count = 0.0 if manifest.size else budget * math.sqrt(COUNT)
    if count:
        manifest = learner.with_size(NoisedStatistics(count, 0, stream))
    size, columns = manifest.size or 0, learner.questions()
    later, delta = 0.0, delta_of(size)
    if columns is not None:
        wanted = max(1200, 400 * math.sqrt(columns)) / size
        least, most = FOR_A_TABLE if columns else FOR_LABELS
        later = min(max(wanted, budget * math.sqrt(least)), budget * math.sqrt(most))
    rare = RARE_VALUES * delta if later else 0.0
    if spent["delta"] + rare > delta / 2:
        raise ValueError(
            f"the schema has spent δ = {spent['delta']:g}: delta must be 2.5 times that or more, "
            "so raise it"
        )
    manifest = learner.learn(manifest, NoisedStatistics(later, rare, stream))
    order = 4.3 / math.hypot(budget, spent["mu"] if config.noise_multiplier else 0)
    cost = Preparation(math.hypot(count, spent["mu"]), later, spent["delta"] + rare, order)
    split = stream._child("split")._words(4).tobytes().hex()
    return PreparedData(manifest, cost, split, seeded=config.noise_seed is not None)
