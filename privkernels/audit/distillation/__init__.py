"""Can a student learn more from this teacher's answers than from the labels alone?"""

import dataclasses
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ... import models
from ...methods import CONFIGS, PlainConfig
from ...methods.registry import method_of
from ...ops import _checks as check
from ...ops import power_cmi
from ...tasks.supervised import Classify
from ...training.finished import FinishedRun
from ...training.labelled import build_model
from ...training.plain import Plain, complete
from ...training.trainer import Method, Objective, seeded
from . import findings
from .attacks import BASELINE, Attack, available
from .defences import DEFENCES


class _Student(Objective[PlainConfig, Classify]):
    """Asks about each query once, so an augmented image keeps its original's answer."""

    def __init__(self, *shared: Any, attack: Attack, answers: Tensor) -> None:
        super().__init__(*shared)
        with seeded(self.config.seed):
            self._targets = attack.targets(answers, self.task.y).to(self.config.device)
        self._loss = attack.loss

    def loss(self, rows: np.ndarray, words: np.ndarray | None) -> Tensor:
        logits = self.task.logits(rows, words)
        return self._loss(logits, self._targets[rows], self.task.labels(rows))


def _chosen(names: Sequence[str], temperatures: Sequence[float]) -> dict[str, Attack]:
    for heat in temperatures:
        check.positive("temperatures", heat)
    known = available(tuple(temperatures))
    for name in names:
        check.one_of("attacks", name, [key for key in known if key != BASELINE])
    return {name: known[name] for name in ((BASELINE, *names) if names else known)}


def audit_distillation(
    run: str | Path,
    *,
    student: str | None = None,
    queries: str | None = None,
    unlabelled: bool = False,
    defence: str = "none",
    attacks: Sequence[str] = (),
    temperatures: Sequence[float] = (1, 4, 16),
    seeds: int = 3,
    epochs: int | None = None,
    batch_size: int | None = None,
    model: str | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Trains knock-off students of a finished run, beside one that sees only smoothed labels.

    They learn from `queries`, by default the run's training data. With `unlabelled`, the teacher's
    top answer stands in for each label. `defence` rewrites the teacher's answers first.
    """
    check.one_of("defence", defence, list(DEFENCES))
    check.positive("seeds", seeds)
    chosen, finished = _chosen(attacks, temperatures), FinishedRun(run, model=model, device=device)
    config, splits = finished.config(CONFIGS[finished.settings.method]), finished.splits()
    asked = (
        finished.examples(queries, labelled=not unlabelled, whole=True)
        if queries
        else splits["train"]
    )
    task, test = finished.classification(asked), finished.classification(splits["test"])

    def ask(about: Classify) -> Tensor:
        answers = method_of(config).outputs(config, about)[:, : len(about.classes)]
        return DEFENCES[defence](answers)

    answers, on_test = ask(task), ask(test)
    if unlabelled:
        task.y = answers.argmax(1)
    name = student or models.default_name(finished.shape)
    recipe = dataclasses.replace(
        finished.config(PlainConfig),
        **dict.fromkeys(["optimizer", "lr"]),  # type: ignore[arg-type]
        model=name,
        lora_rank=0,
        epochs=epochs,
        batch_size=batch_size,
    )
    recipe = complete(recipe, dataclasses.replace(task, pretrained=models.is_pretrained(name)))
    accuracies: dict[str, list[float]] = {key: [] for key in chosen}
    for seed, key in tqdm([(s, k) for s in range(seeds) for k in chosen], "students", disable=None):
        learner = build_model(recipe, finished.shape, task.manifest, seed)
        method = Method(Plain, complete, partial(_Student, attack=chosen[key], answers=answers))
        method.trainer(dataclasses.replace(recipe, seed=seed), task.with_model(learner)).fit()
        accuracies[key].append(test.with_model(learner).accuracy())
    results = {
        **findings.judge(accuracies),
        "teacher_accuracy": test.score(on_test),
        "teacher_cmi": power_cmi(on_test, test.y, torch.ones(1)).item(),
        "teacher_calibration_error": findings.calibration(on_test, test.y)[0],
        "defence": defence,
        "student_model": name,
        "queries": len(task),
        "students": {
            key: {
                "accuracy": statistics.mean(values),
                "by_seed": values,
                "reconstruction": chosen[key].reconstruction,
            }
            for key, values in accuracies.items()
        },
    }
    folder = finished.folder.audit("distillation" + ("" if defence == "none" else f"-{defence}"))
    page = folder.page("Distillation audit")
    findings.describe(page, results, on_test, test.y, task.classes)
    return folder.write_findings(results, page)
