"""Warm-up, one stage for each chosen student module, and the final phase. They change over at the
start of an epoch."""

import contextlib
import dataclasses
import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...losses import dkd_loss, kd_loss
from ...models.blocks import as_map, owners, pooled
from ...ops import cka_matrix
from ...report import Page, plots
from ...similarity import grouped
from ...similarity.boundaries import THRESHOLDS, partition
from ...similarity.streaming import informative, similarities, variances
from ...tasks.supervised import Classify
from ...training.settings import resolve
from ...training.trainer import seeded
from ..private_student import either_way
from ..teaching import Distillation
from . import OF_STAGES, PRIVATE, VARIANTS, PKDConfig, plan
from .heads import Heads
from .private import PrivatePKD
from .probe import Network, in_batches, probe_rows
from .targets import GRID, Answer, Targets

KEEP_LEVELS = {"variance": 1e-4, "fraction": 0.25, "share": 0.99}
# While heavier hints count, the whole loss is scaled down until they have this weight.
SCALED_HINT_WEIGHT = 3.0
LEAST_HINT_SHARE, MOST_HINT_SHARE = 0.3, 0.7


@dataclasses.dataclass(frozen=True)
class VariantSettings:
    """The settings whose defaults depend on the variant."""

    keep_level: float
    min_selected: int
    order: str
    warmup_share: float
    stage_share: float
    hint_weight: float


@dataclasses.dataclass
class Progress:
    cka: Tensor  # the teacher's blocks and then the student's, after the warm-up
    student_ends: list[int]
    pairs: list[tuple[int, int]]  # a student module, and its teacher module
    waiting: list[list[int]]  # stages as positions in `pairs`, the current one first
    trace: list[float]  # the current stage's similarity after each epoch
    log: list[dict[str, Any]]  # finished stages


class PKD(Distillation[PKDConfig]):
    targets: Targets

    def __init__(self, config: PKDConfig, task: Classify, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(config, task, optimizer)
        self._variant, self._epochs = resolve(VariantSettings, config), self.settings.batches.epochs
        self._warmup = math.ceil(self._variant.warmup_share * self._epochs)
        if self._epochs < (least := self._warmup + 1 + bool(config.stage_share)):
            raise ValueError(f"pkd needs at least {least} epochs, for its phases: raise epochs")
        self._teacher = Network.of(self.teacher, config.teacher_blocks)
        self._student = Network.of(task, config.student_blocks)
        plan.named_ends(self._teacher.blocks, config.teacher_boundaries, "teacher")
        plan.named_ends(self._student.blocks, config.student_boundaries, "student")
        self._order = self.stream._child("probe")._words(len(task)).argsort()
        self._probe = probe_rows(task.y.numpy(), config.probe_per_class, self._order)
        if len(self._probe) < 4:
            raise ValueError("the probe set needs four examples: raise probe_per_class")
        self._progress: Progress | None = None

    def _probe_batches(self) -> Iterator[np.ndarray]:
        return in_batches(self._probe, self.task.micro_batch_size)

    def meet_teacher(self) -> None:
        config, teacher = self.config, self._teacher
        teacher.frozen = True
        spreads = variances(map(teacher.read, self._probe_batches()))
        teacher.masks = {
            name: informative(spread, config.keep, self._variant.keep_level)
            for name, spread in zip(teacher.blocks, spreads, strict=True)
        }
        if config.teacher_boundaries:
            ends = plan.named_ends(teacher.blocks, config.teacher_boundaries, "teacher")
        elif config.partition == "even":
            ends = plan.evenly(len(teacher.blocks))
        elif config.partition == "resolution":
            ends = plan.by_resolution([as_map(x).shape[2:] for x in teacher.read(self._probe[:2])])
        else:
            names = [f"{name} of the teacher" for name in teacher.blocks]
            cka = similarities(map(teacher.read, self._probe_batches()), names)
            ends = plan.by_cka(cka, config.distance_threshold)
        self._teacher_ends = ends
        self.targets = Targets(
            teacher,
            [teacher.blocks[i] for i in ends],
            self._probe,
            self._order,
            hints=bool(config.hint_weight),
            folder=config.teacher_cache,
        )
        # A student can pass a weak teacher, whose answers and hints would then hold it back.
        accuracy = self._teacher_accuracy()
        self._kd_weight = accuracy if config.kd_weight is None else config.kd_weight
        usual_share = min(max(accuracy, LEAST_HINT_SHARE), MOST_HINT_SHARE)
        self._hint_share = config.hint_share or usual_share

    def _teacher_accuracy(self) -> float:
        right = [
            self.targets(rows, None).logits.argmax(1) == self.task.labels(rows)
            for rows in self._probe_batches()
        ]
        return torch.cat(right).float().mean().item()

    def _compare(self, teacher: list[str], student: list[str]) -> Tensor:
        batches = (
            self._teacher.read(rows, teacher) + self._student.read(rows, student)
            for rows in self._probe_batches()
        )
        names = [f"{n} of the teacher" for n in teacher] + [f"{n} of the student" for n in student]
        return similarities(batches, names)

    def _make_plan(self) -> Progress:
        config, blocks, n = self.config, self._student.blocks, len(self._teacher.blocks)
        cka, count = self._compare(self._teacher.blocks, blocks), len(self._teacher_ends)
        if config.student_boundaries:
            ends = plan.named_ends(blocks, config.student_boundaries, "student")
        else:
            forced = count if config.one_to_one else None
            ends = plan.by_cka(cka[n:, n:], config.distance_threshold, forced)
        if config.one_to_one and len(ends) != count:
            raise ValueError(f"one_to_one needs {count} student modules, not {len(ends)}")
        own = [n + end for end in ends]
        picked = plan.select(
            cka[own][:, own], count if config.one_to_one else self._variant.min_selected
        )
        partners = plan.assign(cka[[own[i] for i in picked]][:, self._teacher_ends])
        if config.pairing == "depth":
            partners = plan.by_depth(picked, len(ends), count)
        if config.features == "last":
            partners = [count - 1] * len(picked)
        stages = [[i] for i in range(len(picked))]
        orders = {
            "forward": stages,
            "reverse": stages[::-1],
            "simultaneous": [[*range(len(picked))]],
        }
        pairs = list(zip(picked, partners, strict=True))
        return Progress(
            cka, ends, pairs, orders[self._variant.order] if config.stage_share else [], [], []
        )

    def _adopt(self, progress: Progress) -> None:
        """Gives each chosen module a head of zeros, and finds its parameters."""
        self._progress, student, rows = progress, self._student, self._probe[:2]
        ends = [student.blocks[end] for end in progress.student_ends]
        owned = owners(self.task.classifier.module, ends, lambda: self.task.logits(rows))
        self._taps = [ends[module] for module, _ in progress.pairs]
        self._owned = [owned[module] for module, _ in progress.pairs]
        self._partners = [partner for _, partner in progress.pairs]
        if self.config.stage_share or self.config.guidance:
            self.targets.fit_probes(self._partners)
        hints = self.targets(rows, None).hints
        self._heads = heads = Heads(
            student.read(rows, self._taps),
            self.task.width(),
            hints and [hints[partner] for partner in self._partners],
        )
        parameters = [*heads.logits.parameters(), *heads.hints.parameters()]
        lr = self.optimizer.param_groups[0]["lr"]
        self.optimizer.add_param_group({"params": parameters, "lr": lr})
        self.saved = {"heads": heads.logits} | ({"hints": heads.hints} if hints else {})

    def _begin_epoch(self, epoch: int) -> None:
        if epoch == self._warmup:
            self._adopt(self._make_plan())
            if self.config.heads == "fitted":
                with seeded(self.config.seed):
                    self._heads.fit(self._student, self._taps, self.targets, self._partners)
            self.task.module.train()
        elif (progress := self._progress) and progress.waiting:
            progress.trace.append(self._similarity(progress))
            if reason := self._reason_to_stop(progress, epoch):
                modules = [progress.pairs[i] for i in progress.waiting.pop(0)]
                progress.log.append({
                    "student_modules": [student for student, _ in modules],
                    "teacher_modules": [teacher for _, teacher in modules],
                    "epochs": len(progress.trace),
                    "similarity": progress.trace[-1],
                    "ended_by": reason,
                })  # fmt: skip
                progress.trace = []
            if epoch == self._epochs - 1:  # the last epoch is always the final phase's
                progress.waiting = []

    def _similarity(self, progress: Progress) -> float:
        """The lowest CKA between a module of the current stage and its teacher module."""
        stage, last = progress.waiting[0], self.config.stop_against == "last"
        ends = [self._teacher_ends[-1 if last else progress.pairs[i][1]] for i in stage]
        cka = self._compare(
            [self._teacher.blocks[end] for end in ends], [self._taps[i] for i in stage]
        )
        return cka.diagonal(len(stage)).min().item()

    def _reason_to_stop(self, progress: Progress, epoch: int) -> str | None:
        config, trace = self.config, progress.trace
        stages = len(progress.waiting) + len(progress.log)
        if trace[-1] >= config.stop_similarity:
            return "similarity"
        if len(trace) - 1 - int(np.argmax(trace)) >= config.patience:
            return "no gain"
        spent = len(trace) + 1 > self._variant.stage_share * self._epochs / stages
        return "budget" if spent or epoch == self._epochs - 1 else None

    @property
    def _stage(self) -> list[int]:
        return self._progress.waiting[0] if self._progress and self._progress.waiting else []

    @contextlib.contextmanager
    def _only(self, trained: set[Tensor]) -> Iterator[None]:
        """Freezes the other parameters, and the running statistics beside them."""
        module = self.task.classifier.module
        frozen = [p for p in module.parameters() if p.requires_grad and p not in trained]
        resting = [
            layer
            for layer in module.modules()
            if layer.training and layer._buffers and not trained & set(layer.parameters())
        ]
        try:
            for parameter in frozen:
                parameter.requires_grad_(False)
            for layer in resting:
                layer.training = False
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad_(True)
            for layer in resting:
                layer.training = True

    def stepping(self, index: int, rows: np.ndarray) -> contextlib.AbstractContextManager[None]:
        steps = self.settings.batches.steps_per_epoch(len(self.task))
        epoch, position = divmod(index, steps)
        has_hints = index < self._hint_share * self._epochs * steps
        self._hint_weight = self._variant.hint_weight if has_hints else 0.0
        if not position:
            self._begin_epoch(epoch)
        if not self._stage:
            return contextlib.nullcontext()
        return self._only({p for i in self._stage for p in self._owned[i]})

    def _base_loss(self, logits: Tensor, target: Tensor, labels: Tensor) -> Tensor:
        heat, plain = self.teaching.temperature, self.config.loss == "kd"
        term = kd_loss(logits, target, heat) if plain else dkd_loss(logits, target, labels, heat)
        return F.cross_entropy(logits, labels) + self._kd_weight * term

    def phase(self) -> Hashable:
        return self._progress is None, self._hint_weight, *self._stage

    def loss(self, fetched: tuple[Tensor, Tensor, Answer]) -> Tensor:
        config, stage, (x, labels, answer) = self.config, self._stage, fetched
        weight = 1 if stage else config.guidance
        goes_on = self._progress and (config.guidance or self._hint_weight)
        guided = stage or (range(len(self._taps)) if goes_on else [])
        names = [self._taps[i] for i in guided]
        outputs, logits = self._student.tap(names, x, stop=bool(stage))
        terms = [] if stage else [self._base_loss(logits, answer.logits, labels)]
        for i, output in zip(guided, outputs, strict=True):
            if self._hint_weight:
                hint = answer.hints[self._partners[i]]
                terms.append(self._hint_weight * self._heads.hint_loss(i, output, hint))
            if weight:
                terms.append(weight * self._stage_loss(i, pooled(output, GRID), answer, labels))
        total = torch.stack(terms).sum()
        if self._hint_share == 1:
            return total
        # Adam remembers large gradients for thousands of steps. Those of the hints would leave it
        # with short steps when they end.
        return total / max(1, self._hint_weight / SCALED_HINT_WEIGHT)

    def _stage_loss(self, index: int, summary: Tensor, answer: Answer, labels: Tensor) -> Tensor:
        partner, weight = self._partners[index], self.config.cka_weight
        target = self.targets.logits(answer, partner)
        loss = self._base_loss(self._heads.logits[index](summary), target, labels)
        compared = self.together(summary, answer.features[partner]) if weight else None
        if compared and len(compared[0]) >= 4:
            return loss + weight * (1 - cka_matrix(compared[0], compared[1])[0, 0])
        return loss

    def _modules(self) -> tuple[list[list[str]], list[list[str]]]:
        assert self._progress is not None
        teacher = grouped(self._teacher.blocks, self._teacher_ends)
        return teacher, grouped(self._student.blocks, self._progress.student_ends)

    def metrics(self, test: Classify) -> dict[str, Any]:
        assert self._progress is not None
        teacher, student = self._modules()
        kept = torch.cat(list((self._teacher.masks or {}).values())).float().mean().item()
        return {
            **super().metrics(test),
            "teacher_modules": teacher,
            "student_modules": student,
            "features_kept": kept,
            "stages": self._progress.log,
        }

    def illustrate(self, page: Page, private: Page) -> None:
        assert self._progress is not None
        cka, n, (teacher, student) = self._progress.cka, len(self._teacher.blocks), self._modules()
        heat_map = plots.heat_map(cka[:n, n:], ("teacher", teacher), ("student", student))
        page.figure("Similarity of the blocks when they were paired", heat_map)
        sweeps = {
            name: (blocks, [partition(own, threshold) for threshold in THRESHOLDS])
            for name, blocks, own in (
                ("teacher", self._teacher.blocks, cka[:n, :n]),
                ("student", self._student.blocks, cka[n:, n:]),
            )
        }
        page.figure("Where modules end, by threshold", plots.boundaries(THRESHOLDS, sweeps))

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "progress": self._progress and vars(self._progress)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["progress"]:
            super().load_state_dict(state)  # the teacher, whose outputs give the heads' shapes
            self.start()
            self._adopt(Progress(**state["progress"]))
        super().load_state_dict(state)


def _fill(config: PKDConfig) -> PKDConfig:
    level, heat = config.keep_level or KEEP_LEVELS[config.keep], config.temperature or 4.0
    if config.is_private:
        usual: dict[str, Any] = {k: v for k, v in PRIVATE.items() if getattr(config, k) is None}
        return dataclasses.replace(config, temperature=heat, **usual)
    staged = config.given(OF_STAGES)
    variant = config.variant or ("paper" if staged and not config.hint_weight else "hinted")
    open_ = {k: v for k, v in VARIANTS[variant].items() if getattr(config, k) is None}
    return dataclasses.replace(config, variant=variant, keep_level=level, temperature=heat, **open_)


METHOD = either_way(PKD, PrivatePKD, _fill)
