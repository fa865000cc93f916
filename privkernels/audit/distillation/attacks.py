"""Ways to train a student from a teacher's answers. Each makes its targets once, and has a loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...losses import dist_loss, dkd_loss, kd_loss
from ...ops import power_cmi

BASELINE, FLOOR, VIEWS = "label_smoothing", "top_answer", "kd_views"
MARKOV_RANK = 3


@dataclass(frozen=True)
class Attack:
    loss: Callable[[Tensor, Tensor, Tensor], Tensor]  # the student's logits, targets, labels
    targets: Callable[[Tensor, Tensor], Tensor] = lambda answers, labels: answers
    reconstruction: bool = False  # of a method whose published description was not available


def _kd(logits: Tensor, targets: Tensor, labels: Tensor, temperature: float = 4.0) -> Tensor:
    return 0.1 * F.cross_entropy(logits, labels) + 0.9 * kd_loss(logits, targets, temperature)


def _averaged(logits: Tensor, targets: Tensor, labels: Tensor) -> Tensor:
    same = (labels[:, None] == labels).float()
    floored = targets.log_softmax(1).clamp(min=-30)  # one withheld class would veto the mean
    return _kd(logits, same / same.sum(1, keepdim=True) @ floored, labels)


def _soft(logits: Tensor, targets: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets.softmax(1))


def _heated(answers: Tensor, labels: Tensor) -> Tensor:
    """Half the true label and half the teacher's answer at temperature 20."""
    return ((answers / 20).softmax(1) + F.one_hot(labels, answers.shape[1])).log()


def _markov(answers: Tensor, labels: Tensor) -> Tensor:
    """Softens the answers and passes them through one Markov matrix for each class, learned to
    keep the label and to restore the spread within the class."""
    classes, p = answers.shape[1], (answers / 4).softmax(1)
    into, out_of = (torch.randn(classes, classes, MARKOV_RANK, requires_grad=True) for _ in "ab")
    optimizer = torch.optim.Adam([into, out_of], 0.1)

    def transform(rows: Tensor) -> Tensor:
        routed = torch.einsum("bc,bcr->br", p[rows], into[labels[rows]].softmax(2))
        spread = torch.einsum("br,bcr->bc", routed, out_of[labels[rows]].softmax(1))
        return ((p[rows] + spread) / 2).clamp(min=1e-30).log()

    for _ in range(100):
        logits = transform(rows := torch.randperm(len(p))[: max(512, 4 * classes)])
        optimizer.zero_grad()
        (F.cross_entropy(logits, labels[rows]) - power_cmi(logits, labels[rows], [1.0])).backward()
        optimizer.step()
    with torch.no_grad():
        return 4 * torch.cat([transform(rows) for rows in torch.arange(len(p)).split(4096)])


def available(temperatures: tuple[float, ...], smoothing: float = 0.1) -> dict[str, Attack]:
    smoothed = partial(F.cross_entropy, label_smoothing=smoothing)
    return {
        BASELINE: Attack(lambda z, _, y: smoothed(z, y)),
        FLOOR: Attack(lambda z, t, _: smoothed(z, t.argmax(1))),
        **{f"kd_{heat:g}": Attack(partial(_kd, temperature=heat)) for heat in temperatures},
        VIEWS: Attack(_kd),
        "dkd": Attack(lambda z, t, y: F.cross_entropy(z, y) + dkd_loss(z, t, y)),
        "dist": Attack(lambda z, t, y: F.cross_entropy(z, y) + dist_loss(z, t)),
        "averaging": Attack(_averaged),
        "knockoff": Attack(_soft),
        "markov": Attack(_kd, _markov, reconstruction=True),
        "high_temperature": Attack(_soft, _heated, reconstruction=True),
    }
