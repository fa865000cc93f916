"""CMIM's regulariser: conditional mutual information, at its worst over a grid of powers."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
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


def _prepare(
    logits: Tensor, labels: Tensor, powers: Tensor, log_q: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    _check_shapes(logits, labels, powers, log_q)
    if not all(0 <= power < 1e30 for power in powers.tolist()):
        raise ValueError("powers must be finite and at least zero")
    powers = powers.to(logits.device, torch.float64).contiguous()
    return logits, check.class_indices(labels, logits.shape[1]), powers, log_q


def _run(
    logits: Tensor, labels: Tensor, powers: Tensor, log_q: Tensor | None, omega: float
) -> tuple[Tensor, Tensor]:
    check.positive("omega", omega)
    inputs = _prepare(logits, labels, powers, log_q)
    return kernels(__name__, logits.device).forward(*inputs, omega)


def _fake(
    logits: Tensor, labels: Tensor, powers: Tensor, log_q: Tensor | None, omega: float
) -> tuple[Tensor, Tensor]:
    _check_shapes(logits, labels, powers, log_q)
    weights = logits.new_empty((logits.shape[0], powers.shape[0]), dtype=torch.float64)
    return logits.new_empty((), dtype=check.compute_dtype(logits)), weights


def _run_backward(
    logits: Tensor,
    labels: Tensor,
    powers: Tensor,
    log_q: Tensor | None,
    weights: Tensor,
    grad: Tensor,
) -> Tensor:
    inputs = _prepare(logits, labels, powers, log_q)
    check.floats("weights", weights, logits.device)
    if weights.shape != (logits.shape[0], powers.shape[0]):
        raise ValueError("weights must have shape [B, N]")
    return kernels(__name__, logits.device).backward(*inputs, weights.double().contiguous(), grad)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:4], output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    if any(ctx.needs_input_grad[1:]):
        raise RuntimeError("power_cmi holds powers and log_centroids fixed: detach them")
    return _backward_op(*ctx.saved_tensors, grad), None, None, None, None


_INPUTS = "Tensor logits, Tensor labels, Tensor powers, Tensor? log_centroids"
# The second result, [B, N], is the derivative in each sample's divergence at each power.
_op = define(
    f"power_cmi({_INPUTS}, float omega) -> (Tensor, Tensor)",
    _run,
    _fake,
    backward=_backward,
    setup_context=_save,
)
_backward_op = define(
    f"power_cmi_backward({_INPUTS}, Tensor weights, Tensor grad) -> Tensor",
    _run_backward,
    lambda logits, *_: logits.new_empty(logits.shape),
)


def power_cmi(
    logits: Tensor,
    labels: Tensor,
    powers: Tensor | Sequence[float],
    *,
    omega: float = 25.0,
    log_centroids: Tensor | None = None,
) -> Tensor:
    """The class-weighted mean of ln(mean over powers of exp(omega · D)) / omega, a scalar.

    D is a class's mean KL divergence from softmax(power · logits) to its centroid at that power.
    `logits` is [B, C], `labels` [B] and `powers` [N]. `log_centroids` is [C, N, C] and held fixed;
    without it the batch's own centroids are used. The gradient flows to `logits`.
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
        check.number("omega", omega),
    )[0]


def exercise(backend: ModuleType, device: torch.device) -> list[Tensor]:
    logits = 3 * pattern(7, 19, device=device)
    labels = torch.arange(7, device=device) % 3
    powers = torch.linspace(0.4, 2, 5, dtype=torch.float64, device=device)
    value, weights = backend.forward(logits, labels, powers, None, 5.0)
    return [value, backend.backward(logits, labels, powers, None, weights, value)]
