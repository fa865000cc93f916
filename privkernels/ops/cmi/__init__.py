"""CMIM's regulariser: conditional mutual information, at its worst over a grid of powers."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .. import _transforms
from .._checks import Number
from .._dispatch import define, kernels, pattern

# Float32 leaves about 10⁻⁷ of error in a divergence, and omega multiplies it in the gradient.
# Beyond these, the work is done in float64.
SMALLEST_VALUE, LARGEST_OMEGA = 1e-3, 1e3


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


def _evaluate(
    backend: ModuleType, logits: Tensor, *rest: Any, omega: float, with_grad: bool
) -> tuple[float, Tensor | None]:
    """The value and its gradient, which the CPU finds in one pass."""
    if hasattr(backend, "value_and_gradient"):
        return backend.value_and_gradient(logits, *rest, omega, with_grad)
    logits = logits.to(check.compute_dtype(logits))
    value, weights = backend.forward(logits, *rest, omega)
    return value.item(), backend.backward(logits, *rest, weights, 1.0) if with_grad else None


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
    grid, device, dtype = powers.tolist(), logits.device, check.compute_dtype(logits)
    if not (min(grid) >= 0 and sum(grid) < 1e30):
        raise ValueError("powers must be at least zero and under 1e30")
    usual = min(filter(None, grid), default=1) >= 2.0**-20 and max(grid) <= 2.0**20
    backend = kernels(__name__, device, None if usual else "reference")
    rest = (
        check.class_indices(labels, logits.shape[1]),
        powers.to(device, torch.float64).contiguous(),
        log_q,
    )
    omega = max(omega, 1e-100)  # the limit, a plain mean, is reached long before
    value, grad = 0.0, None
    if dtype == torch.float32 and usual and omega <= LARGEST_OMEGA:
        value, grad = _evaluate(backend, logits, *rest, omega=omega, with_grad=with_grad)
    if not SMALLEST_VALUE < abs(value) < math.inf:
        value, grad = _evaluate(backend, logits.double(), *rest, omega=omega, with_grad=with_grad)
        grad = None if grad is None else grad.to(dtype)
    out = check.scalar("power_cmi", value, logits.new_empty((), dtype=dtype))
    return out, out.new_empty(0) if grad is None else grad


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
    return (gradient * grad).to(logits.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(inputs[0], output[1])


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if any(ctx.needs_input_grad[1:]):
        raise RuntimeError("power_cmi holds powers and log_centroids fixed: detach them")
    # As an op that takes the logits, it refuses a second derivative rather than call it zero.
    scale = _scaled_op if torch.is_grad_enabled() else _scaled
    logits, gradient = ctx.saved_tensors
    return None if grad is None else scale(logits, gradient, grad), None, None, None, None, None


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
    "power_cmi_backward(Tensor logits, Tensor gradient, Tensor grad) -> Tensor", _scaled, _scaled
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
            powers = torch.tensor(powers, dtype=torch.float64)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError("powers must be a tensor or a sequence of numbers") from None
    return _op(
        check.tensor("logits", logits),
        check.tensor("labels", labels),
        check.tensor("powers", powers),
        None if log_centroids is None else check.tensor("log_centroids", log_centroids),
        check.operand("omega", omega),
        # Under vmap, a tensor does not tell whether it requires a gradient.
        torch.is_grad_enabled() and (logits.requires_grad or _transforms.active()),
    )[0]


def exercise(backend: ModuleType, device: torch.device) -> list[Tensor]:
    logits = 3 * pattern(7, 19, device=device)
    labels = torch.arange(7, device=device) % 3
    powers = torch.linspace(0.4, 2, 5, dtype=torch.float64, device=device)
    value, grad = _evaluate(backend, logits, labels, powers, None, omega=5.0, with_grad=True)
    assert grad is not None
    return [logits.new_full((), value), grad]
