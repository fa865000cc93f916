"""Can a student learn more from this teacher's answers than from the labels alone?"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import models
from ...methods import CONFIGS, PlainConfig
from ...methods.registry import method_of
from ...ops import _checks as check
from ...ops import power_cmi
from ...tasks.supervised import Classify
from ...training.finished import FinishedRun
from . import findings
from .attacks import BASELINE, FLOOR, VIEWS, Attack, available
from .defences import DEFENCES
from .students import Students

PROTOCOLS = {"both": ("paper", "less-data"), "paper": ("paper",), "less-data": ("less-data",)}
LESS = 8  # times fewer records than the teacher's


def _chosen(
    names: Sequence[str], temperatures: Sequence[float], smoothing: float, augmented: bool
) -> dict[str, Attack]:
    for heat in temperatures:
        check.positive("temperatures", heat)
    known = available(tuple(temperatures), smoothing)
    if not augmented:
        del known[VIEWS]
    for name in names:
        check.one_of("attacks", name, [key for key in known if key != BASELINE])
    return {name: known[name] for name in ((BASELINE, FLOOR, *names) if names else known)}


def audit_distillation(
    run: str | Path,
    *,
    student: str | None = None,
    protocol: str | None = None,
    queries: str | None = None,
    unlabelled: bool = False,
    defence: str = "none",
    attacks: Sequence[str] = (),
    temperatures: Sequence[float] = (1, 4, 16),
    smoothing: float = 0.1,
    seeds: int = 3,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    cache: str | Path | None = None,
    model: str | None = None,
    trust_code: bool = False,
    device: str | None = None,
) -> dict[str, Any]:
    """Trains knock-off students of a finished run, beside one that sees only smoothed labels.

    Args:
        run: The teacher's run folder.
        student: The students' model. By default the small one for the data's shape.
        protocol: "paper" gives the students the teacher's labelled set, "less-data" an eighth of
            it, and "both", the default, does one after the other.
        queries: Other data to learn from, in place of a protocol.
        unlabelled: Ignore the queries' labels, and use the teacher's top answers for them.
        defence: "stingy" or "reverse-sigmoid" rewrites the teacher's answers first.
        attacks: The attacks to run. By default all.
        temperatures: The temperatures of the kd attacks.
        smoothing: The baseline's label smoothing.
        seeds: Students for each attack.
        epochs: The students' number of epochs.
        batch_size: The students' batch size.
        lr: The students' peak learning rate.
        cache: A folder for the students' accuracies, which audits may share. By default the run's
            own, so that an interrupted audit goes on.
        model: The teacher's architecture, as MODULE:FUNCTION, if it was given in Python.
        trust_code: Allow importing the model code that the run names, even though this machine has
            no record of training it.
        device: cpu, cuda or cuda:N.

    Returns:
        The first protocol's `margin` of the best attack over the baseline, its interval and
        `verdict`, and the `floor` that top answers alone give; the same for each of `protocols`;
        the teacher's accuracy and calibration; and the path of the `report`. No privacy guarantee
        covers these results.

    Raises:
        ValueError: The run is not a finished classifier, its data has changed, or a setting is
            wrong.
    """
    check.one_of("defence", defence, list(DEFENCES))
    check.one_of("protocol", protocol or "both", list(PROTOCOLS))
    check.positive("seeds", seeds)
    if queries and protocol:
        raise ValueError("give queries or protocol, not both")
    finished = FinishedRun(run, model=model, device=device, trust_code=trust_code)
    chosen = _chosen(attacks, temperatures, smoothing, finished.settings.augment)
    config, splits = finished.config(CONFIGS[finished.settings.method]), finished.splits()
    name = student or models.default_name(finished.shape)
    recipe = dataclasses.replace(
        finished.config(PlainConfig),
        model=name, lora_rank=0, finetune="full", optimizer=None, label_smoothing=smoothing,
        epochs=epochs, batch_size=batch_size, lr=lr,
    )  # fmt: skip
    source = finished.examples(queries, labelled=not unlabelled, whole=True) if queries else None
    task = finished.classification(splits["train"] if source is None else source)
    task.pretrained, test = models.is_pretrained(name), finished.classification(splits["test"])

    def ask(about: Classify) -> Tensor:
        answers = method_of(config).outputs(config, about)[:, : len(about.classes)]
        return DEFENCES[defence](answers)

    folder = finished.folder.audit("distillation" + ("" if defence == "none" else f"-{defence}"))
    kept = Path(cache).expanduser() if cache else folder.path / "students"
    students = Students(recipe, chosen, seeds, ask, test, kept)
    answers, on_test = ask(task), ask(test)
    if unlabelled:
        task.y = answers.argmax(1)
    few = np.random.default_rng(0).permutation(len(task))[: max(2, len(task) // LESS)]
    protocols = {}
    for key in ("queries",) if queries else PROTOCOLS[protocol or "both"]:
        own, given = (task[few], answers[few]) if key == "less-data" else (task, answers)
        protocols[key] = {
            **findings.summary(students.accuracies(own, given), chosen),
            "queries": len(own),
            "teacher_fit": None if unlabelled else own.score(given),
            "teacher_confidence": given.softmax(1).amax(1).mean().item(),
        }
    results = {
        **next(iter(protocols.values())),
        "teacher_accuracy": test.score(on_test),
        "teacher_test_confidence": on_test.softmax(1).amax(1).mean().item(),
        "teacher_cmi": power_cmi(on_test, test.y, torch.ones(1)).item(),
        "teacher_calibration_error": findings.calibration(on_test, test.y)[0],
        "defence": defence,
        "student_model": name,
        "protocols": protocols,
    }
    page = folder.page("Distillation audit")
    findings.describe(page, results, on_test, test.y, task.classes)
    return folder.write_findings(results, page)
