import torch
from torch import Tensor

from .. import _checks as check

# Float32 leaves about 10⁻⁷ of error in a divergence. For a value below the first of these, or a
# power beyond the second or its inverse, the other back ends work in float64.
SMALLEST_VALUE, WIDEST_POWER = 1e-3, 2.0**20


def suits_float32(omega: float) -> bool:
    """A large omega multiplies that error in the gradient, and a tiny one underflows."""
    return 1e-20 <= omega <= 1e3


def checked(powers: Tensor) -> list[float]:
    grid = powers.tolist()
    if not (min(grid) >= 0 and sum(grid) < 1e30):
        raise ValueError("powers must be at least zero and under 1e30")
    return grid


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


def evaluate(
    logits: Tensor,
    labels: Tensor,
    powers: Tensor,
    log_q: Tensor | None,
    omega: float,
    with_grad: bool,
) -> tuple[Tensor, Tensor]:
    """The value, and its gradient in the logits or an empty tensor, in their compute dtype."""
    labels, batch = check.class_indices(labels, logits.shape[1]), max(len(logits), 1)
    powers = logits.new_tensor(checked(powers), dtype=torch.float64)
    p, log_ratio = _terms(logits, labels, powers, log_q)
    divergences = (p * log_ratio).sum(2)
    means = _class_means(divergences, labels)
    top = means.amax(1, keepdim=True)
    gaps = omega * (means - top)
    value = (top[:, 0] + gaps.expm1().mean(1).log1p() / omega).sum() / batch
    out = check.scalar("power_cmi", value, logits.new_empty((), dtype=check.compute_dtype(logits)))
    if not with_grad:
        return out, out.new_empty(0)
    slopes = p * (log_ratio - divergences[..., None])
    grad = ((gaps.softmax(1) * powers / batch)[..., None] * slopes).sum(1)
    return out, grad.to(out.dtype).contiguous()
