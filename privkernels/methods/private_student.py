"""Distillation under DP-SGD's step.

The guarantee rests on three things. The teacher is public, or its ε is added to the student's
(`training/inheritance.py` checks that). Its answer for a row depends on that row alone. And all
that is fitted, the heads included, learns through the private step.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..dp.errors import PrivacyError
from ..models import cache
from ..models.blocks import tap
from ..models.classifier import PADDING, Classifier
from ..models.probe import rows_differ
from ..runtime.snapshot import unchanged
from ..tasks.supervised import Classify
from ..training.config import StudentConfig
from ..training.plain import Plain
from ..training.private import Private
from ..training.trainer import Method, Objective, Rule
from .dpsgd.step import complete as complete_private
from .teaching import Distillation, frozen_outputs, with_larger_teacher, with_teachers_path

Config = TypeVar("Config", bound=StudentConfig)
Recipe = Callable[[Config, Classify, Optimizer], Objective[Config, Classify]]


def tapped(classifier: Classifier, names: Sequence[str], x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The logits, and the named layers' outputs. A text's are averaged over its own tokens, since
    its padding depends on the other texts."""
    outputs, logits = tap(classifier.module, names, lambda: classifier.call(classifier.module, x))
    if classifier.tokenise:
        own = (x != PADDING)[..., None]
        count = own.sum(1).clamp(min=1)
        outputs = [(out * own).sum(1) / count if out.ndim == 3 else out for out in outputs]
    return logits, outputs


def made_up_outputs(task: Classify, names: Sequence[str]) -> list[Tensor]:
    """These layers' outputs on rows that hold no data, for their shapes."""
    classifier = task.classifier
    with unchanged(task.module.eval()), torch.no_grad():
        return tapped(classifier, names, classifier.inputs(classifier.made_up(task.x)))[1]


class WithHeads(nn.Module):
    """The student and its heads as one model, so that one clip bounds a unit's pull on both."""

    def __init__(self, student: Classifier, names: Sequence[str], heads: nn.ModuleList) -> None:
        super().__init__()
        self.student, self.heads = student.module, heads
        self._classifier, self._names = student, tuple(names)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        logits, outputs = tapped(self._classifier, self._names, x)
        return logits, *(head(out) for head, out in zip(self.heads, outputs, strict=True))


class PrivateStudent(Distillation[Config]):
    """A subclass gives `criterion`, and may `attach` heads."""

    def __init__(self, config: Config, task: Classify, optimizer: Optimizer) -> None:
        super().__init__(config, task, optimizer)
        self._digest = cache.digest(self.teacher.module.state_dict().values())

    def attach(self, names: Sequence[str], heads: nn.ModuleList) -> None:
        """One head for each named layer of the student. They are never published."""
        heads = heads.to(self.config.device)
        self.optimizer.add_param_group({"params": heads.parameters()})
        self.task.scaffold = WithHeads(self.task.classifier, names, heads)
        self.saved = {"heads": heads}

    def criterion(self, outputs: list[Tensor], targets: Tensor, labels: Tensor) -> Tensor:
        """Each row's loss. `outputs` are the logits, and then each head's."""
        raise NotImplementedError

    def meet_teacher(self) -> None:
        self.targets = row_by_row(self.teacher, self.config.teacher_cache)

    def row_losses(self, fetched: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        (x, labels, targets), task = fetched, self.task
        with task.autocast():
            outputs = task.scaffold(x) if task.scaffold else [task.classifier.call(task.module, x)]
        return self.criterion([output.float() for output in outputs], targets, labels)

    def notices(self) -> list[str]:
        return []  # the split is secret, and does not follow the seed

    def metrics(self, test: Classify) -> dict[str, Any]:
        """The teacher's accuracy is exact, so it is only reported for separate test data."""
        return {} if test.public else super().metrics(test)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "teacher_digest": self._digest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["teacher_digest"] != self._digest:  # noise would be reused on other gradients
            raise ValueError("cannot resume with this teacher: the run began with other weights")
        super().load_state_dict(state)


def row_by_row(
    teacher: Classify, folder: str | None, kind: object = "logits"
) -> Callable[[np.ndarray, np.ndarray | None], Tensor]:
    """As `frozen_outputs`, but refuses a teacher that mixes rows. It may do so on some data only,
    so the first and last row of each of its batches are also run alone."""
    outputs = frozen_outputs(teacher, folder, kind)

    @torch.no_grad()
    def checked(rows: np.ndarray, seeds: np.ndarray | None) -> Tensor:
        with unchanged(teacher.module):
            found = outputs(rows, seeds)
        for place in {0, len(rows) - 1}:
            with unchanged(teacher.module):
                alone = teacher.logits(rows[[place]], None if seeds is None else seeds[[place]])
            first, second = (
                own.nan_to_num(0, 0, 0).cpu().numpy() for own in (alone[0], found[place])
            )
            if rows_differ(first, second, teacher.classifier.device, bfloat16=teacher.bfloat16):
                raise PrivacyError(
                    "the teacher's answer for a row is random, or depends on the other rows of its "
                    "batch, as under a BatchNorm without running statistics: use one that answers "
                    "each row by itself in eval mode",
                )
        return found

    if teacher.augment or teacher.takes_seeds:
        return checked
    for rows in teacher.pieces(np.arange(len(teacher)), teacher.micro_batch_size):
        checked(rows, None)
    return outputs


def either_way(
    plain: Recipe[Config], private: Recipe[Config], fill: Callable[[Config], Config]
) -> Method[Config, Classify]:
    """A method that is private if its config has a budget. That is asked of the final config, since
    a resumed run takes its budget from its folder. `fill` chooses the method's own settings."""

    def rule(config: Config, task: Classify, optimizer: Optimizer) -> Rule[Config, Classify]:
        return (Private if config.is_private else Plain)(config, task, optimizer)

    def objective(
        config: Config, task: Classify, optimizer: Optimizer
    ) -> Objective[Config, Classify]:
        return (private if config.is_private else plain)(config, task, optimizer)

    def complete(config: Config, task: Classify) -> Config:
        if config.is_private:
            return complete_private(with_teachers_path(fill(config)), task)
        return with_larger_teacher(fill(config), task)

    return Method(rule, complete, objective)
