from torch import Tensor

from .._checks import compute_dtype
from .._native import run


def value_and_gradient(
    logits: Tensor,
    labels: Tensor,
    powers: Tensor,
    log_q: Tensor | None,
    omega: float,
    with_grad: bool,
) -> tuple[float, Tensor | None]:
    grad = logits.new_empty(logits.shape, dtype=compute_dtype(logits)) if with_grad else None
    return run("power_cmi", (logits, labels, powers, log_q), omega, grad), grad
