"""Per-example clipping of stored gradients."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import overload

import torch
from torch import Tensor

from .. import _checks as check
from .._dispatch import define, kernels, pattern
from ..noise import (
    EXAMPLE_STD,
    NoiseStream,
    check_key,
    draw_key,
    example_key,
    noise_findings,
    noise_kernels,
)


def _sums(grads: list[Tensor], max_norm: float, multiplier: float, key: Tensor) -> list[Tensor]:
    check.batch("grads", grads, "[B, ...]")
    check.positive("max_norm", max_norm)
    check.non_negative("noise_multiplier", multiplier)
    if multiplier:  # a product that underflowed would add no noise
        check.positive("noise_multiplier · max_norm", multiplier * max_norm)
    check_key(key)
    return [grad.new_empty(grad.shape[1:]) for grad in grads]


def _run(grads: list[Tensor], max_norm: float, multiplier: float, key: Tensor) -> list[Tensor]:
    sums = _sums(grads, max_norm, multiplier, key)
    std, device = multiplier * max_norm, grads[0].device
    # The kernels hold the gain, and with it the sums and the noise, in float32.
    fits = 2.0**-90 <= max_norm <= 2.0**126 / (grads[0].shape[0] + 1) and multiplier <= 2.0**60
    backend = noise_kernels(__name__, device, std if fits else math.inf)
    backend.clip_and_noise(grads, max_norm, std, key, sums)
    return sums


_op = define(
    "clip_and_noise(Tensor[] grads, float max_norm, float noise_multiplier, Tensor key)"
    " -> Tensor[]",
    _run,
    _sums,
)


@overload
def clip_and_noise(
    grads: Tensor, max_norm: float, noise_multiplier: float, *, stream: NoiseStream | None = None
) -> Tensor: ...
@overload
def clip_and_noise(
    grads: Sequence[Tensor],
    max_norm: float,
    noise_multiplier: float,
    *,
    stream: NoiseStream | None = None,
) -> list[Tensor]: ...
def clip_and_noise(
    grads: Tensor | Sequence[Tensor],
    max_norm: float,
    noise_multiplier: float,
    *,
    stream: NoiseStream | None = None,
) -> Tensor | list[Tensor]:
    """Clips each example to `max_norm`, sums, and adds N(0, (noise_multiplier · max_norm)²).

    `grads` is [B, ...], or a list of such tensors whose norm is taken jointly. An example with a
    NaN or an infinity contributes zero. Each noised sum is rounded to the grid of `add_noise_`, and
    then to its input's dtype.

    Args:
        grads: Each example's gradient. For privacy each must depend on its own example alone.
        max_norm: The bound on an example's L2 norm.
        noise_multiplier: The noise over that bound.
        stream: The source of noise. By default the process's secret one.

    Returns:
        The noised sum [...], or a list of them.

    Raises:
        ValueError: A shape or a value is wrong.
        TypeError: A dtype is wrong.
    """
    sums = _op(
        check.tensors("grads", grads),
        check.number("max_norm", max_norm),
        check.number("noise_multiplier", noise_multiplier),
        draw_key(stream),
    )
    return sums[0] if isinstance(grads, Tensor) else sums


def sq_norms(grads: list[Tensor]) -> Tensor:
    """[B, ...] each -> float64 [B]."""
    return kernels(__name__, grads[0].device).sq_norms(grads)


def weighted_sums(grads: list[Tensor], factors: Tensor) -> list[Tensor]:
    """[B, ...] each and [B] -> sums in float32 or wider. A row with factor zero may hold NaN."""
    sums = [grad.new_empty(grad.shape[1:], dtype=check.compute_dtype(grad)) for grad in grads]
    kernels(__name__, factors.device).weighted_sums(grads, factors.double().contiguous(), sums)
    return sums


def exercise(backend: ModuleType, device: torch.device) -> list[Tensor]:
    grads = [pattern(3, 1100, device=device), pattern(3, 5, device=device)]
    sums = [torch.empty_like(grad[0]) for grad in grads]
    backend.clip_and_noise(grads, 2.0, EXAMPLE_STD, example_key(), sums)
    weighted = [torch.empty_like(total) for total in sums]
    backend.weighted_sums(grads, grads[1][:, 0].double(), weighted)
    return [*noise_findings(sums), *weighted, backend.sq_norms(grads)]
