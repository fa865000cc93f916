import math

import torch
from torch import Tensor

from .. import _checks as check
from .._native import run
from . import reference
from .reference import SMALLEST_VALUE, WIDEST_POWER


def evaluate(
    logits: Tensor,
    labels: Tensor,
    powers: Tensor,
    log_q: Tensor | None,
    omega: float,
    with_grad: bool,
) -> tuple[Tensor, Tensor]:
    grid, dtype = reference.checked(powers), check.compute_dtype(logits)
    if min(filter(None, grid), default=1) < 1 / WIDEST_POWER or max(grid) > WIDEST_POWER:
        return reference.evaluate(logits, labels, powers, log_q, omega, with_grad)
    labels = check.class_indices(labels, logits.shape[1])
    powers = powers.to(logits.device, torch.float64).contiguous()

    def attempt(z: Tensor) -> tuple[float, Tensor]:
        grad = z.new_empty(z.shape if with_grad else 0, dtype=check.compute_dtype(z))
        return run(
            "power_cmi", (z, labels, powers, log_q), omega, grad if with_grad else None
        ), grad

    quick = dtype == torch.float32 and reference.suits_float32(omega)
    value, grad = attempt(logits if quick else logits.double())
    if quick and not SMALLEST_VALUE < abs(value) < math.inf:
        value, grad = attempt(logits.double())
    return check.scalar("power_cmi", value, logits.new_empty((), dtype=dtype)), grad.to(dtype)
