"""Training a student for each attack and seed."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from ..._version import __version__
from ...methods import PlainConfig
from ...models import cache
from ...runtime import storage
from ...runtime.transfer import take
from ...tasks.supervised import Classify
from ...tasks.task import Batch
from ...training.checkpoints import FREE_ON_RESUME
from ...training.classifiers import build_model
from ...training.plain import Plain, complete
from ...training.settings import ModelSettings, resolve
from ...training.trainer import Method, Objective, seeded
from .attacks import BASELINE, FLOOR, VIEWS, Attack

Ask = Callable[[Classify], Tensor]


class _Student(Objective[PlainConfig, Classify]):
    """Learns from the teacher's stored `answers`, so an augmented image keeps its original's
    answer. With `ask`, the teacher is queried on every augmented view instead."""

    def __init__(self, *shared: Any, attack: Attack, answers: Tensor, ask: Ask | None) -> None:
        super().__init__(*shared)
        with seeded(self.config.seed):
            self._targets = attack.targets(answers, self.task.y).to(self.config.device)
        self._loss, self._ask = attack.loss, ask

    def fetch(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        (x, labels), targets = self.task.fetch(batch), take(self._targets, batch.rows)
        if self._ask:
            views = dataclasses.replace(self.task, x=x.cpu(), y=self.task.y[batch.rows])
            targets = self._ask(views).to(targets)
        return x, labels, targets

    def loss(self, fetched: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        x, labels, targets = fetched
        return self._loss(self.task.call(x), targets, labels)


@dataclass
class Students:
    """Trains the students. Each one's accuracy is cached in `folder`, under a digest of all that it
    depends on."""

    recipe: PlainConfig
    attacks: dict[str, Attack]
    seeds: int
    ask: Ask
    test: Classify
    folder: Path

    def accuracies(self, queries: Classify, answers: Tensor) -> dict[str, list[float]]:
        """Where the top answers are the labels, their student would be the baseline itself."""
        redundant = FLOOR if answers.argmax(1).equal(queries.y) else None
        found: dict[str, list[float]] = {name: [] for name in self.attacks if name != redundant}
        recipe = complete(self.recipe, queries)
        settings = {k: v for k, v in vars(recipe).items() if k not in {*FREE_ON_RESUME, "out"}}
        data = [cache.digest([task.y], task.x) for task in (queries, self.test)]
        trials = [(seed, name) for seed in range(self.seeds) for name in found]
        for seed, name in tqdm(trials, "students", disable=None):
            facts = __version__, settings | {"seed": seed}, data, name
            path = self.folder / f"{cache.digest([answers] * (name != BASELINE), (), facts)}.json"
            if not path.exists():
                own = dataclasses.replace(recipe, seed=seed)
                accuracy = json.dumps(self._trained(own, name, queries, answers))
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                storage.write_atomically(path, accuracy.encode(), 0o600)
            found[name].append(json.loads(path.read_text()))
        return found

    def _trained(self, recipe: PlainConfig, name: str, queries: Classify, answers: Tensor) -> float:
        def ask(views: Classify) -> Tensor:
            return self.ask(dataclasses.replace(views, classifier=queries.classifier))

        learner = build_model(
            resolve(ModelSettings, recipe), queries.shape, queries.manifest, recipe.seed
        )
        student = partial(
            _Student, attack=self.attacks[name], answers=answers, ask=ask if name == VIEWS else None
        )
        Method(Plain, complete, student).trainer(recipe, queries.with_model(learner)).fit()
        return self.test.with_model(learner).accuracy()
