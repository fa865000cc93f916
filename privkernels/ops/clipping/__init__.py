"""Per-example clipping of stored gradients."""

import math
from collections.abc import Iterable
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from ...runtime import torch_internals
from .. import _checks as check
from .. import _trees, noise
from .._checks import Number
from .._dispatch import define, kernels, pattern
from .._trees import Tree
from ..noise import (
    EXAMPLE_STD,
    NoiseStream,
    check_key,
    draw_key,
    example_key,
    noise_findings,
    noise_kernels,
)

Bounds = float | list[float]  # on all tensors jointly, or on each


def _groups(grads: list[Tensor], max_norm: Bounds) -> list[tuple[slice, float]]:
    """The tensors that are clipped together, and their bound."""
    if not isinstance(max_norm, list):
        check.positive("max_norm", max_norm)
        return [(slice(None), max_norm)]
    if len(max_norm) != len(grads):
        raise ValueError(f"max_norm has {len(max_norm)} bounds, but grads {len(grads)} tensors")
    for i, bound in enumerate(max_norm):
        check.positive(f"max_norm[{i}]", bound)
    return [(slice(i, i + 1), bound) for i, bound in enumerate(max_norm)]


def _fits_kernels(max_norm: float, rows: int) -> bool:
    """They hold the gain, and with it the sums and the noise, in float32."""
    return 2.0**-90 <= max_norm <= 2.0**126 / (rows + 1)


def _noised_sums(grads: list[Tensor], _: object, __: object, key: Tensor) -> list[Tensor]:
    check.batch("grads", grads, "[B, ...]")
    check_key(key)
    return [grad.new_empty(grad.shape[1:]) for grad in grads]


def _run_noised(
    grads: list[Tensor], max_norm: Bounds, multiplier: float, key: Tensor
) -> list[Tensor]:
    sums, groups = _noised_sums(grads, max_norm, multiplier, key), _groups(grads, max_norm)
    check.non_negative("noise_multiplier", multiplier)
    std = multiplier * math.hypot(*[bound for _, bound in groups])
    if multiplier:  # a product that underflowed would add no noise
        check.positive("noise_multiplier · max_norm", std)
    rows, device = grads[0].shape[0], grads[0].device
    fits = multiplier <= 2.0**60 and all(_fits_kernels(bound, rows) for _, bound in groups)
    backend = noise_kernels(__name__, device, std if fits else math.inf)
    if len(groups) == 1:
        backend.clip_and_noise(grads, groups[0][1], std, key, sums)
        return sums
    # Rounding a sum to its dtype before the noise would let an example move it past its bound.
    wide = [
        torch.empty_like(total, dtype=check.compute_dtype(total) if fits else torch.float64)
        for total in sums
    ]
    for part, bound in groups:
        backend.clip_and_noise(grads[part], bound, 0.0, key, wide[part])
    noise_kernels(noise.__name__, device, std).add_noise(wide, std, 1.0, key)
    torch_internals.foreach_copy_(sums, wide)
    return sums


def _sums_and_norms(grads: list[Tensor], per_tensor: bool) -> list[Tensor]:
    """The sums, and then the norms of each group."""
    rows = check.batch("grads", grads, "[B, ...]")
    groups = [[grad] for grad in grads] if per_tensor else [grads]
    return [
        *(check.new_result(grad.shape[1:], grad) for grad in grads),
        *(check.new_result([rows], *group) for group in groups),
    ]


def _run_sums(grads: list[Tensor], max_norm: Bounds) -> list[Tensor]:
    results = _sums_and_norms(grads, isinstance(max_norm, list))
    sums, norms = results[: len(grads)], results[len(grads) :]
    for (part, bound), own in zip(_groups(grads, max_norm), norms, strict=True):
        fits = _fits_kernels(bound, len(own))
        backend = kernels(__name__, own.device, None if fits else "reference")
        own.copy_(backend.clip_and_sum(grads[part], bound, sums[part]))
    return results


_noised_op = define(
    "clip_and_noise(Tensor[] grads, Tensor max_norm, Tensor noise_multiplier, Tensor key)"
    " -> Tensor[]",
    _run_noised,
    _noised_sums,
    numbers=["max_norm", "noise_multiplier"],
)
_sums_op = define(
    "clip_and_sum(Tensor[] grads, Tensor max_norm) -> Tensor[]",
    _run_sums,
    lambda grads, max_norm: _sums_and_norms(grads, max_norm.ndim > 0),
    numbers=["max_norm"],
)


def _bounds(max_norm: Number | Tree, grads: Tree) -> Number | list[Number]:
    if isinstance(max_norm, np.ndarray):
        max_norm = torch.as_tensor(max_norm, device="cpu")
    if isinstance(max_norm, Tensor) and max_norm.ndim == 1 and len(max_norm) != 1:
        return max_norm.detach().double()
    if isinstance(max_norm, Tensor | str) or not isinstance(max_norm, Iterable):
        return check.operand("max_norm", max_norm)
    bounds = _trees.aligned("max_norm", max_norm, "grads", grads)
    return [check.operand(f"max_norm[{i}]", bound) for i, bound in enumerate(bounds)]


def clip_and_noise(
    grads: Tree,
    max_norm: Number | Tree,
    noise_multiplier: Number,
    *,
    stream: NoiseStream | None = None,
) -> Tree:
    """Clips each example to `max_norm`, sums, and adds N(0, (noise_multiplier · max_norm)²).

    With one bound for each tensor, all get the noise for the root of the bounds' summed squares,
    which is how far one example can move the sums. An example with a NaN or an infinity adds zero
    to the tensors under that bound. Each noised sum is rounded to the grid of `add_noise_`, and
    then to its input's dtype.

    Args:
        grads: Each example's gradient, as [B, ...] or a list, a dict or another pytree of those.
            For privacy each must depend on its own example alone.
        max_norm: The bound on an example's L2 norm over all the tensors. Or one bound for each
            tensor: in the structure of `grads`, or as a list or a vector in its order.
        noise_multiplier: The noise's standard deviation divided by the bound.
        stream: The source of noise. By default the process's secret one.

    Returns:
        The noised sums [...], in the structure of `grads`.

    Raises:
        ValueError: A shape or a value is wrong.
        TypeError: A dtype is wrong.
    """
    grads = _trees.listed(grads)
    tensors, restore = _trees.flatten("grads", grads)
    multiplier = check.operand("noise_multiplier", noise_multiplier)
    return restore(_noised_op(tensors, _bounds(max_norm, grads), multiplier, draw_key(stream)))


def clip_and_sum(grads: Tree, max_norm: Number | Tree) -> tuple[Tree, Tree]:
    """`clip_and_noise` without the noise, to add up micro-batches before one `add_noise_`.

    Neither result is private. Both are float32 unless their input is float64: rounding a sum to
    half precision before the noise would let an example move it by more than its bound.

    Args:
        grads: Each example's gradient, as [B, ...] or a pytree of those.
        max_norm: One bound on all the tensors, or one for each, as for `clip_and_noise`.

    Returns:
        The clipped sums in the structure of `grads`, and the examples' norms before clipping, [B].
        With a bound for each tensor, each has its own norms, in that structure too.

    Raises:
        ValueError: A shape or a value is wrong.
        TypeError: A dtype is wrong.
    """
    grads = _trees.listed(grads)
    tensors, restore = _trees.flatten("grads", grads)
    bounds = _bounds(max_norm, grads)
    results = _sums_op(tensors, bounds)
    sums, norms = results[: len(tensors)], results[len(tensors) :]
    per_tensor = isinstance(bounds, list) or (isinstance(bounds, Tensor) and bounds.ndim > 0)
    return restore(sums), restore(norms) if per_tensor else norms[0]


def sq_norms(grads: list[Tensor]) -> Tensor:
    """[B, ...] each -> float64 [B]."""
    return kernels(__name__, grads[0].device).sq_norms(grads)


def weighted_sums(grads: list[Tensor], factors: Tensor) -> list[Tensor]:
    """[B, ...] each and [B] -> sums in float32 or wider. A row with factor zero may hold NaN."""
    sums = [check.new_result(grad.shape[1:], grad) for grad in grads]
    kernels(__name__, factors.device).weighted_sums(grads, factors.double().contiguous(), sums)
    return sums


def exercise(backend: ModuleType, device: torch.device) -> list[Tensor]:
    grads = [pattern(3, 1100, device=device), pattern(3, 5, device=device)]
    sums = [torch.empty_like(grad[0]) for grad in grads]
    backend.clip_and_noise(grads, 2.0, EXAMPLE_STD, example_key(), sums)
    weighted = [torch.empty_like(total) for total in sums]
    backend.weighted_sums(grads, grads[1][:, 0].double(), weighted)
    return [*noise_findings(sums), *weighted, backend.sq_norms(grads)]
