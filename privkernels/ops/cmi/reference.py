import torch
from torch import Tensor

from .._checks import compute_dtype


def _class_means(values: Tensor, labels: Tensor) -> Tensor:
    """Each sample's class's mean of `values`."""
    same = (labels[:, None] == labels).double()
    return torch.tensordot(same / same.sum(1, keepdim=True), values, 1)


def _terms(
    logits: Tensor, labels: Tensor, powers: Tensor, log_q: Tensor | None
) -> tuple[Tensor, Tensor]:
    """p and ln(p / Q), each [B, N, C]."""
    gaps = (logits.double() - logits.amax(1, keepdim=True)).clamp(min=-1e250)
    log_p = (powers[:, None] * gaps[:, None]).log_softmax(2)
    p = log_p.exp()
    log_q = _class_means(p, labels).clamp(min=1e-308).log() if log_q is None else log_q[labels]
    return p, (log_p - log_q).where(p != 0, 0)


def smooth_max(divergences: Tensor, omega: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """From each sample's class's mean divergences [B, N] to the result and its weights."""
    top = divergences.amax(1, keepdim=True)
    gaps = omega * (divergences - top)
    per_sample = top[:, 0] + gaps.expm1().mean(1).log1p() / omega
    batch = max(len(divergences), 1)
    return (per_sample.sum() / batch).to(dtype), gaps.softmax(1) / batch


def forward(
    logits: Tensor, labels: Tensor, powers: Tensor, log_q: Tensor | None, omega: float
) -> tuple[Tensor, Tensor]:
    p, log_ratio = _terms(logits, labels, powers, log_q)
    return smooth_max(_class_means((p * log_ratio).sum(2), labels), omega, compute_dtype(logits))


def backward(
    logits: Tensor,
    labels: Tensor,
    powers: Tensor,
    log_q: Tensor | None,
    weights: Tensor,
    grad: float,
) -> Tensor:
    p, log_ratio = _terms(logits, labels, powers, log_q)
    slopes = p * (log_ratio - (p * log_ratio).sum(2, keepdim=True))
    return (grad * ((weights * powers)[..., None] * slopes).sum(1)).to(logits.dtype).contiguous()
