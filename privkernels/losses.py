"""Distillation losses on logits [B, C]. Each is without cross-entropy on the labels, and holds the
teacher fixed. A teacher's logit may be minus infinity."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .ops import _checks as check

__all__ = ["dist_loss", "dkd_loss", "kd_loss", "ofa_loss"]

_FLOOR = -1e30  # stands in for minus infinity, whose differences are NaN


def _softened(student: Tensor, teacher: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    check.positive("temperature", temperature)
    if student.ndim != 2 or student.shape != teacher.shape or student.shape[1] < 2:
        raise ValueError(
            "student and teacher must be logits of one shape [B, C] with C at least 2, not "
            f"{list(student.shape)} and {list(teacher.shape)}"
        )
    dtype = check.compute_dtype(student, teacher)
    pair = (logits.to(dtype) / temperature for logits in (student, teacher.detach()))
    student, teacher = (logits.clamp(min=_FLOOR) for logits in pair)
    return student, teacher


def _is_label(labels: Tensor, logits: Tensor) -> Tensor:
    if labels.shape != logits.shape[:1] or labels.is_floating_point():
        raise ValueError(
            f"labels must be {len(logits)} integers, not {labels.dtype} {labels.shape}"
        )
    return F.one_hot(labels.long(), logits.shape[1]).bool()


def _divergence(student: Tensor, teacher: Tensor) -> Tensor:
    log_q, log_p = student.log_softmax(1), teacher.log_softmax(1)
    return (log_p.exp() * (log_p - log_q)).sum(1)


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    check.one_of("reduction", reduction, ("mean", "none"))
    return losses.mean() if reduction == "mean" else losses


def kd_loss(
    student: Tensor,
    teacher: Tensor,
    temperature: float = 4.0,
    *,
    reduction: Literal["mean", "none"] = "mean",
) -> Tensor:
    """T² · KL(teacher ‖ student) at temperature T.

    Args:
        student: The student's logits, [B, C].
        teacher: The teacher's logits, [B, C], which get no gradient.
        temperature: Divides both sets of logits.
        reduction: "none" gives each row's loss, as a `PrivateStep` needs.

    Returns:
        The batch's mean, without cross-entropy on the labels.

    Raises:
        ValueError: The shapes differ, or there is only one class.
    """
    losses = _divergence(*_softened(student, teacher, temperature))
    return temperature**2 * _reduced(losses, reduction)


def dkd_loss(
    student: Tensor,
    teacher: Tensor,
    labels: Tensor,
    temperature: float = 4.0,
    *,
    target_weight: float = 1.0,
    others_weight: float = 8.0,
    reduction: Literal["mean", "none"] = "mean",
) -> Tensor:
    """Decoupled KD: one divergence on (true class, the rest), and one among the rest.

    Args:
        student: The student's logits, [B, C].
        teacher: The teacher's logits, [B, C], which get no gradient.
        labels: Class indices, [B].
        temperature: Divides both sets of logits.
        target_weight: The weight of the first divergence.
        others_weight: The weight of the second divergence.
        reduction: "none" gives each row's loss, as a `PrivateStep` needs.

    Returns:
        The batch's mean, without cross-entropy on the labels.

    Raises:
        ValueError: The shapes differ, or there is only one class.
    """
    pair = _softened(student, teacher, temperature)
    true = _is_label(labels, student)
    others = [logits.masked_fill(true, _FLOOR) for logits in pair]
    two_way = [
        torch.stack([logits.where(true, 0).sum(1), rest.logsumexp(1)], 1)
        for logits, rest in zip(pair, others, strict=True)
    ]
    parts = target_weight * _divergence(*two_way) + others_weight * _divergence(*others)
    return temperature**2 * _reduced(parts, reduction)


def _correlation(log_a: Tensor, log_b: Tensor, dim: int) -> Tensor:
    """Pearson's, of the exponentials. It ignores scale, so each is first brought to mean 1, where
    nothing underflows and one constant keeps a flat row's gradient finite."""
    a, b = (values.softmax(dim) * values.shape[dim] - 1 for values in (log_a, log_b))
    spreads = (a.square().mean(dim) + 1e-8) * (b.square().mean(dim) + 1e-8)
    return ((a * b).mean(dim) * spreads.rsqrt()).mean()


def dist_loss(student: Tensor, teacher: Tensor, temperature: float = 1.0) -> Tensor:
    """DIST: one minus the correlation of the probabilities, over rows and over columns.

    Args:
        student: The student's logits, [B, C].
        teacher: The teacher's logits, [B, C], which get no gradient.
        temperature: Divides both sets of logits.

    Returns:
        The batch's mean, without cross-entropy on the labels.

    Raises:
        ValueError: The shapes differ, or there is only one class.
    """
    log_q, log_p = (z.log_softmax(1) for z in _softened(student, teacher, temperature))
    return temperature**2 * (2 - _correlation(log_q, log_p, 1) - _correlation(log_q, log_p, 0))


def ofa_loss(
    student: Tensor,
    teacher: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    *,
    exponent: float = 1.0,
    reduction: Literal["mean", "none"] = "mean",
) -> Tensor:
    """OFA-KD: soft cross-entropy in which an exponent over 1 stresses the true class.

    Args:
        student: The student's logits, [B, C].
        teacher: The teacher's logits, [B, C], which get no gradient.
        labels: Class indices, [B].
        temperature: Divides both sets of logits.
        exponent: At 1 the loss is plain soft cross-entropy.
        reduction: "none" gives each row's loss, as a `PrivateStep` needs.

    Returns:
        The batch's mean, without cross-entropy on the labels.

    Raises:
        ValueError: The shapes differ, or there is only one class.
    """
    check.positive("exponent", exponent)
    student, teacher = _softened(student, teacher, temperature)
    true = _is_label(labels, student).to(student.dtype)
    weights = (teacher.softmax(1) + true) ** exponent - true
    return _reduced(-(weights * student.log_softmax(1)).sum(1), reduction)
