import torch
from torch import Tensor

from .._checks import compute_dtype
from .._native import run


def forward(
    logits: Tensor, labels: Tensor, powers: Tensor, log_q: Tensor | None, omega: float
) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty((logits.shape[0], powers.shape[0]), dtype=torch.float64)
    value = run("cmi_forward", (logits, labels, powers, log_q), omega, weights)
    return logits.new_full((), value, dtype=compute_dtype(logits)), weights


def backward(
    logits: Tensor,
    labels: Tensor,
    powers: Tensor,
    log_q: Tensor | None,
    weights: Tensor,
    grad: Tensor,
) -> Tensor:
    out = logits.new_zeros(logits.shape)
    run("cmi_backward", (logits, labels, powers, log_q), weights, grad.item(), out)
    return out
