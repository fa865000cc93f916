"""CLUB's upper bounds on mutual information over all pairs of a batch, in linear time."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .._dispatch import define, kernels, pattern


def _gaussian(means: Tensor, x: Tensor) -> Tensor:
    check.floats("means", means, means.device, "[B, ...]")
    check.floats("x", x, means.device)
    if x.shape != means.shape:
        raise ValueError(f"x has shape {list(x.shape)}, but means has {list(means.shape)}")
    return means.new_empty((), dtype=check.compute_dtype(means, x))


def _run_gaussian(means: Tensor, x: Tensor) -> Tensor:
    out = _gaussian(means, x)
    value = kernels(__name__, x.device).covariance(means, x) if x.numel() else 0
    return check.scalar("club_gaussian", value, out)


def _centred(x: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    check.floats("x", x, x.device, "[B, ...]")
    check.floats("grad", grad, x.device)
    if dtype not in check.FLOATS:
        raise TypeError(f"dtype must be float32, bfloat16, float16 or float64, not {dtype}")
    if grad.ndim:
        raise ValueError("grad must be a scalar")
    return x.new_empty(x.shape, dtype=dtype)


def _run_centred(x: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    if (out := _centred(x, grad, dtype)).numel():
        kernels(__name__, x.device).centred(x, grad, out)
    return out


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gaussian_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (means, x), needed = ctx.saved_tensors, ctx.needs_input_grad
    return (
        _centred_op(x, grad, means.dtype) if needed[0] else None,
        _centred_op(means, grad, x.dtype) if needed[1] else None,
    )


def _categorical(logits: Tensor, labels: Tensor) -> Tensor:
    check.floats("logits", logits, logits.device, "[B, C]")
    check.labels(labels, logits)
    return logits.new_empty((), dtype=check.compute_dtype(logits))


def _run_categorical(logits: Tensor, labels: Tensor) -> Tensor:
    out = _categorical(logits, labels)
    backend = kernels(__name__, logits.device)
    value = backend.label_covariance(logits, labels) if labels.numel() else 0
    return check.scalar("club_categorical", value, out)


def _categorical_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    logits, labels = ctx.saved_tensors
    one_hot = torch.zeros_like(logits).scatter(1, labels.long()[:, None], 1)
    return _centred_op(one_hot, grad, logits.dtype), None


_gaussian_op = define(
    "club_gaussian(Tensor means, Tensor x) -> Tensor",
    _run_gaussian,
    _gaussian,
    backward=_gaussian_backward,
    setup_context=_save,
)
_categorical_op = define(
    "club_categorical(Tensor logits, Tensor labels) -> Tensor",
    _run_categorical,
    _categorical,
    backward=_categorical_backward,
    setup_context=_save,
)
# (x - its mean over the batch) · grad / B
_centred_op = define(
    "club_backward(Tensor x, Tensor grad, ScalarType dtype) -> Tensor", _run_centred, _centred
)


def club_gaussian(means: Tensor, x: Tensor) -> Tensor:
    """The mean of ln q(x_b | b) - ln q(x_c | b) over all pairs b, c, with q(· | b) = N(means_b, I).

    Args:
        means: [B, ...].
        x: A tensor of the same shape.

    Returns:
        A scalar, summed over the other dimensions, with a gradient.

    Raises:
        ValueError: A shape or a value is wrong.
        TypeError: A dtype is wrong.
    """
    return _gaussian_op(check.tensor("means", means), check.tensor("x", x))


def club_categorical(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean of ln q(y_b | b) - ln q(y_c | b) over all pairs b, c, with q a softmax.

    Args:
        logits: The logits of q, [B, C]. They get a gradient.
        labels: Class indices, [B].

    Returns:
        A scalar.

    Raises:
        ValueError: A shape or a value is wrong.
        TypeError: A dtype is wrong.
    """
    return _categorical_op(check.tensor("logits", logits), check.tensor("labels", labels))


def exercise(backend: ModuleType, device: torch.device) -> list[Tensor]:
    x, labels = pattern(7, 70, device=device), torch.arange(7, device=device) % 3
    backend.centred(x, x.new_full((), 0.5, dtype=torch.float64), out := torch.empty_like(x))
    values = backend.covariance(x, x + x.square()), backend.label_covariance(x, labels)
    return [out, *(x.new_empty(()).fill_(value) for value in values)]
