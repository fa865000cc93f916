"""A program takes one class, a block of the C outputs and up to 64 powers, and walks the class's
samples: once for the centroids, and once more for divergences or gradients."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._checks import compute_dtype
from .._gpu.triton_launch import compute_type, launch, span, widened
from .reference import smooth_max

POWERS, OUTPUTS = tl.constexpr(64), tl.constexpr(32)


@triton.jit
def _shifted(
    row: tl.tensor, c: tl.tensor, classes: tl.tensor, stride: tl.tensor, top: tl.tensor
) -> tl.tensor:
    """The floor is finite, since power 0 times a masked logit's -inf would be NaN."""
    gaps = widened(tl.load(row + c * stride, c < classes, 0), top.dtype) - top
    return tl.where(gaps < -1e30, -1e30, gaps)


@triton.jit
def _normalisers(
    logits: tl.tensor, powers: tl.tensor, tops: tl.tensor, log_sums: tl.tensor, classes: tl.tensor,
    count: tl.tensor, row_stride: tl.tensor, stride: tl.tensor, TYPE: tl.constexpr,
) -> None:  # fmt: skip
    b, i = tl.program_id(0).to(tl.int64), span(tl.program_id(1), POWERS)
    a, top = tl.load(powers + i, i < count, 0).to(TYPE), widened(tl.load(tops + b), TYPE)
    total = tl.zeros((POWERS,), TYPE)
    for step in range(tl.cdiv(classes, OUTPUTS)):
        c = span(step, OUTPUTS)
        z = _shifted(logits + b * row_stride, c, classes, stride, top)
        total += tl.sum(tl.where(c[None, :] < classes, tl.exp(a[:, None] * z[None, :]), 0), 1)
    tl.store(log_sums + b * count + i, tl.log(total), i < count)


@triton.jit
def _log_probabilities(
    logits: tl.tensor, tops: tl.tensor, log_sums: tl.tensor, b: tl.tensor, a: tl.tensor,
    i: tl.tensor, c: tl.tensor, classes: tl.tensor, count: tl.tensor, row_stride: tl.tensor,
    stride: tl.tensor,
) -> tl.tensor:  # fmt: skip
    z = _shifted(logits + b * row_stride, c, classes, stride, widened(tl.load(tops + b), a.dtype))
    log_p = a[:, None] * z[None, :] - tl.load(log_sums + b * count + i, i < count, 0)[:, None]
    return tl.where((i[:, None] < count) & (c[None, :] < classes), log_p, -1e30)


@triton.jit(do_not_specialize=["first_power"])
def _walk(
    logits: tl.tensor, powers: tl.tensor, tops: tl.tensor, log_sums: tl.tensor, order: tl.tensor,
    bounds: tl.tensor, given: tl.tensor, qy: tl.tensor, qi: tl.tensor, qc: tl.tensor,
    classes: tl.tensor, count: tl.tensor, row_stride: tl.tensor, stride: tl.tensor,
    first_power: tl.tensor, divergences: tl.tensor, weights: tl.tensor, out: tl.tensor,
    TYPE: tl.constexpr,
) -> None:  # fmt: skip
    """Without weights, out[b, block, i] = the block's part of KL. With them, out[b, c] gains the
    gradient."""
    y, c, i = (
        tl.program_id(0).to(tl.int64),
        span(tl.program_id(1), OUTPUTS),
        span(first_power, POWERS),
    )
    start, end = tl.load(bounds + y), tl.load(bounds + y + 1)
    a = tl.load(powers + i, i < count, 0).to(TYPE)
    if given is None:
        total = tl.zeros((POWERS, OUTPUTS), TYPE)
        for member in range(start, end):
            b = tl.load(order + member)
            total += tl.exp(
                _log_probabilities(
                    logits, tops, log_sums, b, a, i, c, classes, count, row_stride, stride
                )
            )
        log_q = tl.log(tl.maximum(total / tl.maximum(end - start, 1).to(TYPE), 1e-37))
        counted = end - start > 1  # a lone sample is its own centroid
    else:
        inside = (i[:, None] < count) & (c[None, :] < classes)
        log_q = widened(
            tl.load(given + y * qy + i[:, None] * qi + c[None, :] * qc, inside, 0), TYPE
        )
        counted = end > start
    if counted:
        for member in range(start, end):
            b = tl.load(order + member)
            log_p = _log_probabilities(
                logits, tops, log_sums, b, a, i, c, classes, count, row_stride, stride
            )
            p = tl.exp(log_p)
            terms = tl.where(p == 0, 0, p * (log_p - log_q))
            if weights is None:
                tl.store(
                    out + (b * tl.num_programs(1) + tl.program_id(1)) * count + i,
                    tl.sum(terms, 1),
                    i < count,
                )
            else:
                factors = a * tl.load(weights + b * count + i, i < count, 0).to(TYPE)
                means = tl.load(divergences + b * count + i, i < count, 0)
                slopes = tl.sum(factors[:, None] * (terms - p * means[:, None]), 0)
                target = out + b * classes + c
                tl.store(target, tl.load(target, c < classes, 0) + slopes, c < classes)


@triton.jit
def _class_means(
    divergences: tl.tensor, order: tl.tensor, bounds: tl.tensor, out: tl.tensor, count: tl.tensor
) -> None:
    y, i = tl.program_id(0).to(tl.int64), span(tl.program_id(1), POWERS)
    start, end = tl.load(bounds + y), tl.load(bounds + y + 1)
    total = tl.zeros((POWERS,), tl.float64)
    for member in range(start, end):
        total += tl.load(divergences + tl.load(order + member) * count + i, i < count, 0).to(
            tl.float64
        )
    for member in range(start, end):
        tl.store(
            out + tl.load(order + member) * count + i,
            total / (end - start).to(tl.float64),
            i < count,
        )


class _Batch:
    def __init__(
        self, logits: Tensor, labels: Tensor, powers: Tensor, log_q: Tensor | None
    ) -> None:
        (self.size, self.classes), self.count = logits.shape, len(powers)
        self.kind, self.power_tiles = compute_type(logits), triton.cdiv(self.count, POWERS.value)
        self.grid = (self.classes, triton.cdiv(self.classes, OUTPUTS.value))
        ordered, self.order = labels.sort(stable=True)
        self.bounds = torch.searchsorted(
            ordered, torch.arange(self.classes + 1, device=labels.device)
        )
        tops, sizes = logits.amax(1), (self.classes, self.count, *logits.stride())
        log_sums = logits.new_empty((self.size, self.count), dtype=compute_dtype(logits))
        launch(
            _normalisers,
            (self.size, self.power_tiles),
            logits,
            powers,
            tops,
            log_sums,
            *sizes,
            self.kind,
            num_warps=8,
        )
        centroids = (None, 0, 0, 0) if log_q is None else (log_q, *log_q.stride())
        self._arguments = (
            logits,
            powers,
            tops,
            log_sums,
            self.order,
            self.bounds,
            *centroids,
            *sizes,
        )
        parts = log_sums.new_zeros(self.size, self.grid[1], self.count)
        self.walk(None, None, parts)
        self.divergences = parts.sum(1)

    def walk(self, *tensors: Any) -> None:
        for tile in range(self.power_tiles if self.size else 0):
            launch(_walk, self.grid, *self._arguments, tile, *tensors, self.kind, num_warps=8)


def forward(
    logits: Tensor, labels: Tensor, powers: Tensor, log_q: Tensor | None, omega: float
) -> tuple[Tensor, Tensor]:
    batch = _Batch(logits, labels, powers, log_q)
    means = torch.empty_like(batch.divergences, dtype=torch.float64)
    grid = (batch.classes if batch.size else 0, batch.power_tiles)
    launch(
        _class_means,
        grid,
        batch.divergences,
        batch.order,
        batch.bounds,
        means,
        batch.count,
        num_warps=2,
    )
    return smooth_max(means, omega, compute_dtype(logits))


def backward(
    logits: Tensor,
    labels: Tensor,
    powers: Tensor,
    log_q: Tensor | None,
    weights: Tensor,
    grad: Tensor,
) -> Tensor:
    batch = _Batch(logits, labels, powers, log_q)
    out = batch.divergences.new_zeros(logits.shape)
    batch.walk(batch.divergences, weights, out)
    return out.mul_(grad).to(logits.dtype)
