"""CMI in two kernels: one finds each class's divergences, and the other the value and the gradient.

Both run in float32, and then again in float64, where their programs return at once unless the
first result was doubtful. So the host need not look. A tile is [samples, powers, outputs]."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import _checks as check
from .._gpu.table import bits, kept
from .._gpu.triton_launch import ASSERTING, TYPES, ceil_div, from_bits, launch, span, widened
from . import reference

TILE = 1024  # values
SCAN = tl.constexpr(512)  # labels
SMALLEST_VALUE, WIDEST_POWER = map(tl.constexpr, (reference.SMALLEST_VALUE, reference.WIDEST_POWER))


@triton.jit
def _is_due(doubt: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    due = True
    if doubt is not None and tl.float64 == TYPE:
        due = tl.load(doubt) != 0
    return due


@triton.jit
def _class_span(
    labels: tl.tensor, y: tl.tensor, batch: tl.tensor, classes: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Where class y would start among the sorted labels, and its size."""
    before, same = tl.zeros((SCAN,), tl.int32), tl.zeros((SCAN,), tl.int32)
    for step in range(tl.cdiv(batch, SCAN)):
        b = span(step, SCAN)
        label = tl.load(labels + b, b < batch, 0)
        known = (label >= 0) & (label < classes)
        tl.device_assert(known | (y > 0), "power_cmi's labels must lie in [0, classes)")
        before += ((b < batch) & (label < y)).to(tl.int32)
        same += ((b < batch) & (label == y)).to(tl.int32)
    return tl.sum(before), tl.sum(same)


@triton.jit
def _list_members(members: tl.tensor, labels: tl.tensor, y: tl.tensor, batch: tl.tensor) -> None:
    """All the programs of a class write the same list."""
    for step in range(tl.cdiv(batch, SCAN)):
        b = span(step, SCAN)
        same = (tl.load(labels + b, b < batch, -1) == y).to(tl.int32)
        tl.store(members + tl.cumsum(same, 0) - 1, b, same != 0)
        members += tl.sum(same)


@triton.jit
def _scaled_gaps(
    logits: tl.tensor, inside: tl.tensor, top: tl.tensor, a: tl.tensor
) -> tl.tensor:  # fmt: skip
    """The floor is finite, since power 0 times a masked logit's -inf would be NaN."""
    floor = tl.full((), -1e250 if a.dtype == tl.float64 else -1e30, a.dtype)
    gaps = widened(tl.load(logits, inside, 0), a.dtype) - top
    return tl.where(inside, a * tl.where(gaps < floor, floor, gaps), floor)


@triton.jit
def _log_probabilities(
    logits: tl.tensor, tops: tl.tensor, log_sums: tl.tensor, b: tl.tensor, live: tl.tensor,
    a: tl.tensor, i: tl.tensor, c: tl.tensor, count: tl.tensor, classes: tl.tensor,
    row: tl.tensor, col: tl.tensor,
) -> tl.tensor:  # fmt: skip
    top = tl.load(tops + b, live, 0).to(a.dtype)
    log_sum = tl.load(log_sums + b * count + i, live & (i < count), 0).to(a.dtype)
    return _scaled_gaps(logits + b * row + c * col, live & (c < classes), top, a) - log_sum


@triton.jit(do_not_specialize=["batch"])
def _divergences(
    logits: tl.tensor, labels: tl.tensor, powers: tl.tensor, log_q: tl.tensor, slots: tl.tensor,
    sizes: tl.tensor, tops: tl.tensor, log_sums: tl.tensor, divergences: tl.tensor,
    means: tl.tensor, doubt: tl.tensor, batch: tl.tensor, classes: tl.tensor, count: tl.tensor,
    row: tl.tensor, col: tl.tensor, q_slot: tl.tensor, q_power: tl.tensor, q_col: tl.tensor,
    order: tl.tensor, TYPE: tl.constexpr, SAMPLES: tl.constexpr, POWERS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """For a class and a few powers: each sample's divergence, and their mean.

    With `slots`, it also writes the batch's own centroids to `log_q`. A lone sample is its own
    centroid, so its class needs no slot, and counts as empty."""
    if _is_due(doubt, TYPE):
        y, i = tl.program_id(0).to(tl.int64), span(tl.program_id(1), POWERS)[None, :, None]
        a = widened(tl.load(powers + i, i < count, 0), TYPE)
        if tl.float64 == TYPE:
            valid = (a >= 0) & (a < 1e30)
            tl.device_assert(valid | (y > 0), "powers must be at least zero and under 1e30")
        start, size = _class_span(labels, y, batch, classes)
        slot = y
        if slots is not None:
            size, slot = tl.where(size > 1, size, 0), tl.where(classes > batch // 2, start // 2, y)
            tl.store(slots + y, slot)
        tl.store(sizes + y, size)
        if size > 0:
            members = order + start
            _list_members(members, labels, y, batch)
            tl.debug_barrier()
            for group in range(tl.cdiv(size, SAMPLES)):
                k = span(group, SAMPLES)[:, None, None]
                b, live = tl.load(members + k, k < size, 0), k < size
                top = tl.full((SAMPLES, 1, 1), float("-inf"), TYPE)
                for step in range(tl.cdiv(classes, OUTPUTS)):
                    c = span(step, OUTPUTS)[None, None, :]
                    z = widened(tl.load(logits + b * row + c * col, live & (c < classes), 0), TYPE)
                    top = tl.maximum(top, tl.max(tl.where(c < classes, z, top), 2, keep_dims=True))
                total = tl.zeros((SAMPLES, POWERS, OUTPUTS), TYPE)
                for step in range(tl.cdiv(classes, OUTPUTS)):
                    c = span(step, OUTPUTS)[None, None, :]
                    inside = live & (c < classes)
                    total += tl.exp(_scaled_gaps(logits + b * row + c * col, inside, top, a))
                log_sum = tl.log(tl.sum(total, 2, keep_dims=True))
                tl.store(tops + b, top, live)
                tl.store(log_sums + b * count + i, log_sum, live & (i < count))
            added = tl.zeros((SAMPLES, POWERS, 1), tl.float64)
            for step in range(tl.cdiv(classes, OUTPUTS)):
                tl.debug_barrier()  # each thread reads what others have written
                c = span(step, OUTPUTS)[None, None, :]
                place = log_q + slot * q_slot + i * q_power + c * q_col
                if slots is None:
                    centroid = widened(tl.load(place, (i < count) & (c < classes), 0), TYPE)
                else:
                    total = tl.zeros((SAMPLES, POWERS, OUTPUTS), TYPE)
                    for group in range(tl.cdiv(size, SAMPLES)):
                        k = span(group, SAMPLES)[:, None, None]
                        b, live = tl.load(members + k, k < size, 0), k < size
                        log_p = _log_probabilities(
                            logits, tops, log_sums, b, live, a, i, c, count, classes, row, col
                        )
                        total += tl.exp(log_p)
                    least = tl.full((), 1e-307 if tl.float64 == TYPE else 1e-37, TYPE)
                    mean = tl.sum(total, 0, keep_dims=True) / size.to(TYPE)
                    centroid = tl.log(tl.maximum(mean, least))
                    tl.store(place, centroid, (i < count) & (c < classes))
                for group in range(tl.cdiv(size, SAMPLES)):
                    k = span(group, SAMPLES)[:, None, None]
                    b, live = tl.load(members + k, k < size, 0), k < size
                    log_p = _log_probabilities(
                        logits, tops, log_sums, b, live, a, i, c, count, classes, row, col
                    )
                    p = tl.exp(log_p)
                    terms = tl.where(p == 0, 0, p * (log_p - centroid))
                    part = tl.sum(terms, 2, keep_dims=True).to(tl.float64)
                    own, wanted = divergences + b * count + i, live & (i < count)
                    tl.store(own, tl.load(own, wanted & (step > 0), 0) + part, wanted)
                    added += part
            tl.store(means + y * count + i, tl.sum(added, 0, keep_dims=True) / size, i < count)


@triton.jit
def _expm1(x: tl.tensor) -> tl.tensor:
    """In float64, by Kahan's quotient, in which the error of exp cancels."""
    u = tl.exp(x)
    near = tl.where(u == 1, x, (u - 1) * (x / tl.log(u)))
    return tl.where(x > -0.5, near.to(tl.float64), u.to(tl.float64) - 1)


@triton.jit
def _smooth_max_terms(
    means: tl.tensor, live: tl.tensor, count: tl.tensor, omega: tl.tensor, TYPE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Of each row D of `means`: its maximum, and the mean of expm1(omega (D - maximum))."""
    tops = tl.full((means.shape[0], WIDTH), float("-inf"), tl.float64)
    for step in range(tl.cdiv(count, WIDTH)):
        i = span(step, WIDTH)[None, :]
        mean = tl.load(means[:, None] + i, live[:, None] & (i < count), float("-inf"))
        tops = tl.maximum(tops, mean)
    top, total = tl.max(tops, 1), tl.zeros(tops.shape, tl.float64)
    for step in range(tl.cdiv(count, WIDTH)):
        i = span(step, WIDTH)[None, :]
        inside = live[:, None] & (i < count)
        gaps = tl.load(means[:, None] + i, inside, 0) - top[:, None]
        total += tl.where(inside, _expm1((omega * gaps).to(TYPE)), 0)
    return top, tl.sum(total, 1) / count


@triton.jit
def _value(
    means: tl.tensor, sizes: tl.tensor, batch: tl.tensor, classes: tl.tensor, count: tl.tensor,
    omega: tl.tensor, TYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros((64,), tl.float64)
    for step in range(tl.cdiv(classes, 64)):
        y = span(step, 64)
        size = tl.load(sizes + y, y < classes, 0)
        top, excess = _smooth_max_terms(means + y * count, size > 0, count, omega, TYPE, 16)
        u = 1 + excess
        log1p = tl.where(u == 1, excess, tl.log(u) * (excess / (u - 1)))
        total += tl.where(size > 0, size.to(tl.float64) * (top + log1p / omega), 0)
    return tl.sum(total) / tl.maximum(batch, 1)


@triton.jit
def _has_extreme_power(powers: tl.tensor, count: tl.tensor) -> tl.tensor:
    extreme = tl.zeros((64,), tl.int32)
    for step in range(tl.cdiv(count, 64)):
        i = span(step, 64)
        a = widened(tl.load(powers + i, i < count, 0), tl.float64)
        usual = (a == 0) | ((a >= 1 / WIDEST_POWER) & (a <= WIDEST_POWER))
        extreme |= tl.where(usual, 0, 1)
    return tl.max(extreme) != 0


@triton.jit(do_not_specialize=["batch", "omega_bits"])
def _value_and_gradient(
    logits: tl.tensor, labels: tl.tensor, powers: tl.tensor, log_q: tl.tensor, slots: tl.tensor,
    sizes: tl.tensor, tops: tl.tensor, log_sums: tl.tensor, divergences: tl.tensor,
    means: tl.tensor, doubt: tl.tensor, batch: tl.tensor, classes: tl.tensor, count: tl.tensor,
    row: tl.tensor, col: tl.tensor, q_slot: tl.tensor, q_power: tl.tensor, q_col: tl.tensor,
    omega_bits: tl.int64, out: tl.tensor, grad: tl.tensor, TYPE: tl.constexpr,
    SAMPLES: tl.constexpr, POWERS: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """The first program finds the value, and each of the others a block of the gradient."""
    if _is_due(doubt, TYPE):
        omega, block = from_bits(omega_bits), tl.program_id(0) - 1
        if block < 0:
            value = _value(means, sizes, batch, classes, count, omega, TYPE)
            tl.store(out, value.to(out.dtype.element_ty))
            if tl.float32 == TYPE:
                trusted = (tl.abs(value) > SMALLEST_VALUE) & (tl.abs(value) < 1e38)
                tl.store(doubt, tl.where(trusted, _has_extreme_power(powers, count), True))
        else:
            across = tl.cdiv(classes, OUTPUTS)
            samples, outputs = span(block // across, SAMPLES), span(block % across, OUTPUTS)
            label = tl.load(labels + samples, samples < batch, -1)
            counted = tl.load(sizes + label, (label >= 0) & (label < classes), 0) > 0
            own_means = means + label * count
            top, excess = _smooth_max_terms(own_means, counted, count, omega, TYPE, POWERS)
            share = (1 / ((1 + excess) * count * batch)).to(TYPE)[:, None, None]
            slot = label if slots is None else tl.load(slots + label, counted, 0)
            b, live, c = samples[:, None, None], counted[:, None, None], outputs[None, None, :]
            total = tl.zeros((SAMPLES, POWERS, OUTPUTS), TYPE)
            for step in range(tl.cdiv(count, POWERS)):
                i = span(step, POWERS)[None, :, None]
                a, wanted = widened(tl.load(powers + i, i < count, 0), TYPE), live & (i < count)
                gaps = tl.load(own_means[:, None, None] + i, wanted, 0) - top[:, None, None]
                weight = tl.exp((omega * gaps).to(TYPE)) * share * a
                divergence = tl.load(divergences + b * count + i, wanted, 0).to(TYPE)
                place = log_q + slot[:, None, None] * q_slot + i * q_power + c * q_col
                centroid = widened(tl.load(place, wanted & (c < classes), 0), TYPE)
                log_p = _log_probabilities(
                    logits, tops, log_sums, b, live, a, i, c, count, classes, row, col
                )
                p = tl.exp(log_p)
                slopes = weight * (p * (log_p - centroid - divergence))
                total += tl.where(wanted & (p != 0), slopes, 0)
            slope = tl.sum(total, 1, keep_dims=True).to(grad.dtype.element_ty)
            tl.store(grad + b * classes + c, slope, (b < batch) & (c < classes))


def _on_device(powers: Tensor, device: torch.device) -> Tensor:
    if not powers.is_cpu:
        return powers.to(device).contiguous()
    return kept(np.array(reference.checked(powers)).view(np.int64), device).view(torch.float64)


def _tile(classes: int, count: int) -> tuple[int, int, int]:
    outputs, powers = min(128, max(4, 1 << (classes - 1).bit_length())), 1 if count == 1 else 8
    return min(128, TILE // (powers * outputs)), powers, outputs


def evaluate(
    logits: Tensor,
    labels: Tensor,
    powers: Tensor,
    log_q: Tensor | None,
    omega: float,
    with_grad: bool,
) -> tuple[Tensor, Tensor]:
    (batch, classes), count, new = logits.shape, len(powers), logits.new_empty
    inputs = logits, check.kernel_indices(labels, classes), _on_device(powers, logits.device)
    dtype, tile = check.compute_dtype(logits), _tile(classes, count)
    out, grad = new((), dtype=dtype), new(logits.shape if with_grad else 0, dtype=dtype)
    order, sizes = new(batch, dtype=torch.int64), new(classes, dtype=torch.int32)
    shapes = (batch,), (batch, count), (batch, count), (classes, count)
    found = [new(shape, dtype=torch.float64) for shape in shapes]
    slots = None
    if log_q is None:
        slots = new(classes, dtype=torch.int64)
        log_q = new((min(classes, batch // 2), count, classes), dtype=torch.float64)
    quick = dtype == torch.float32 and reference.suits_float32(omega)
    doubt = new((), dtype=torch.int32) if quick else None
    blocks = ceil_div(batch, tile[0]) * ceil_div(classes, tile[2]) if with_grad else 0
    numbers = batch, classes, count, *logits.stride(), *log_q.stride()
    for wide in (torch.float32, torch.float64) if quick else (torch.float64,):
        centroids = log_q if slots is None else log_q.view(wide)
        shared = *inputs, centroids, slots, sizes, *found, doubt, *numbers
        constants, options = (TYPES[wide], *tile), {"maxnreg": 255}
        grid = classes, ceil_div(count, tile[1])
        launch(_divergences, grid, *shared, order, *constants, **options, **ASSERTING)
        results = bits(omega), out, grad
        launch(_value_and_gradient, (1 + blocks,), *shared, *results, *constants, **options)
    return out, grad
