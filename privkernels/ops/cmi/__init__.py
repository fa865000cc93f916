"""CMIM's regulariser: conditional mutual information, at its worst over a grid of powers."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...runtime import torch_internals
from .. import _checks as check
from .._checks import Number
from .._dispatch import define, kernels, pattern


def _check_shapes(logits: Tensor, labels: Tensor, powers: Tensor, log_q: Tensor | None) -> None:
    check.floats("logits", logits, logits.device, "[B, C]")
    check.floats("powers", powers, powers.device, "[N]")
    check.labels(labels, logits)
    if powers.shape[0] == 0 or logits.shape[1] == 0:
        raise ValueError("powers and the rows of logits must not be empty")
    if log_q is not None:
        check.floats("log_centroids", log_q, logits.device)
        expected = (logits.shape[1], powers.shape[0], logits.shape[1])
        if log_q.shape != expected:
            raise ValueError(
                f"log_centroids must have shape [C, N, C] = {list(expected)}, "
                f"not {list(log_q.shape)}"
            )


def _run(
    logits: Tensor,
    labels: Tensor,
    powers: Tensor,
    log_q: Tensor | None,
    omega: float,
    with_grad: bool,
) -> tuple[Tensor, Tensor]:
    _check_shapes(logits, labels, powers, log_q)
    check.positive("omega", omega)
    omega = max(omega, 1e-100)  # the limit, a plain mean, is reached long before
    backend = kernels(__name__, logits.device)
    return backend.evaluate(logits, labels, powers, log_q, omega, with_grad)


def _fake(
    logits: Tensor,
    labels: Tensor,
    powers: Tensor,
    log_q: Tensor | None,
    omega: Tensor,
    with_grad: bool,
) -> tuple[Tensor, Tensor]:
    _check_shapes(logits, labels, powers, log_q)
    out = logits.new_empty((), dtype=check.compute_dtype(logits))
    return out, out.new_empty(logits.shape if with_grad else 0)


def _scaled(logits: Tensor, gradient: Tensor, grad: Tensor) -> Tensor:
    return torch.mul(gradient, grad, out=logits.new_empty(logits.shape))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(inputs[0], output[1])


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if any(ctx.needs_input_grad[1:]):
        raise RuntimeError("power_cmi holds powers and log_centroids fixed: detach them")
    # As an op that takes the logits, it refuses a second derivative rather than call it zero.
    logits, gradient = ctx.saved_tensors
    return None if grad is None else _scaled_op(logits, gradient, grad), *[None] * 5


# The second result is the gradient in the logits, or empty.
_op = define(
    "power_cmi(Tensor logits, Tensor labels, Tensor powers, Tensor? log_centroids, Tensor omega,"
    " bool with_grad) -> (Tensor, Tensor)",
    _run,
    _fake,
    numbers=["omega"],
    backward=_backward,
    setup_context=_save,
)
_scaled_op = define(
    "power_cmi_backward(Tensor logits, Tensor gradient, Tensor grad) -> Tensor",
    _scaled,
    lambda logits, *_: logits.new_empty(logits.shape),
)


def power_cmi(
    logits: Tensor,
    labels: Tensor,
    powers: Tensor | Sequence[float],
    *,
    omega: Number = 25.0,
    log_centroids: Tensor | None = None,
) -> Tensor:
    """The class-weighted mean of ln(mean over powers of exp(omega · D)) / omega.

    D is a class's mean KL divergence from softmax(power · logits) to its centroid at that power.

    Args:
        logits: [B, C]. They get a gradient.
        labels: Class indices, [B].
        powers: Inverse temperatures, [N].
        omega: The sharpness of the maximum over the powers.
        log_centroids: [C, N, C], held fixed. By default the batch's own centroids.

    Returns:
        A scalar.

    Raises:
        ValueError: A shape or a value is wrong.
        TypeError: A dtype is wrong.
    """
    if not isinstance(powers, Tensor):
        try:
            powers = torch.tensor(powers, dtype=torch.float64, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise TypeError("powers must be a tensor or a sequence of numbers") from None
    return _op(
        check.tensor("logits", logits),
        check.tensor("labels", labels),
        check.tensor("powers", powers),
        None if log_centroids is None else check.tensor("log_centroids", log_centroids),
        check.operand("omega", omega),
        # Under vmap, a tensor does not tell whether it requires a gradient.
        torch.is_grad_enabled()
        and (logits.requires_grad or torch_internals.are_transforms_active()),
    )[0]


def exercise(backend: ModuleType, device: torch.device) -> list[Tensor]:
    logits = 3 * pattern(7, 19, device=device)
    labels = torch.arange(7, device=device) % 3
    powers = torch.linspace(0.4, 2, 5, dtype=torch.float64, device=device)
    faint = logits / 300  # whose value is redone in float64
    return [
        result
        for each in (logits, faint)
        for result in backend.evaluate(each, labels, powers, None, 5.0, True)
    ]
