import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import _checks as check
from .._gpu.triton_launch import ASSERTING, ceil_div, compute_type, launch, rounded, span, widened

ROWS, COLS = tl.constexpr(16), tl.constexpr(64)


@triton.jit
def _from_first_row(
    x: tl.tensor, i: tl.tensor, j: tl.tensor, batch: tl.tensor, width: tl.tensor, row: tl.tensor,
    col: tl.tensor,
) -> tl.tensor:  # fmt: skip
    inside = (i < batch) & (j < width)
    first = widened(tl.load(x + j * col, j < width, 0), tl.float64)
    return tl.where(
        inside, widened(tl.load(x + i * row + j * col, inside, 0), tl.float64) - first, 0
    )


@triton.jit(do_not_specialize=["batch"])
def _covariances(
    a: tl.tensor, b: tl.tensor, partial: tl.tensor, batch: tl.tensor, width: tl.tensor,
    a_row: tl.tensor, a_col: tl.tensor, b_row: tl.tensor, b_col: tl.tensor,
) -> None:  # fmt: skip
    j = span(tl.program_id(0), COLS)[None, :]
    a_sum = tl.zeros((ROWS, COLS), tl.float64)
    b_sum = tl.zeros((ROWS, COLS), tl.float64)
    products = tl.zeros((ROWS, COLS), tl.float64)
    for step in range(tl.cdiv(batch, ROWS)):
        i = span(step, ROWS)[:, None]
        u = _from_first_row(a, i, j, batch, width, a_row, a_col)
        v = _from_first_row(b, i, j, batch, width, b_row, b_col)
        a_sum += u
        b_sum += v
        products += u * v
    columns = tl.sum(products, 0) - tl.sum(a_sum, 0) * tl.sum(b_sum, 0) / batch
    tl.store(partial + tl.program_id(0), tl.sum(columns) / batch)


@triton.jit(do_not_specialize=["batch"])
def _centre(
    x: tl.tensor, grad: tl.tensor, out: tl.tensor, batch: tl.tensor, width: tl.tensor,
    row: tl.tensor, col: tl.tensor, TYPE: tl.constexpr,
) -> None:  # fmt: skip
    j = span(tl.program_id(0), COLS)[None, :]
    total = tl.zeros((ROWS, COLS), tl.float64)
    for step in range(tl.cdiv(batch, ROWS)):
        total += _from_first_row(x, span(step, ROWS)[:, None], j, batch, width, row, col)
    mean, factor = tl.sum(total, 0)[None, :] / batch, widened(tl.load(grad), tl.float64) / batch
    for step in range(tl.cdiv(batch, ROWS)):
        i = span(step, ROWS)[:, None]
        values = ((_from_first_row(x, i, j, batch, width, row, col) - mean) * factor).to(TYPE)
        tl.store(
            out + i * width + j, rounded(values, out.dtype.element_ty), (i < batch) & (j < width)
        )


@triton.jit(do_not_specialize=["batch"])
def _label_gaps(
    logits: tl.tensor, labels: tl.tensor, partial: tl.tensor, batch: tl.tensor, classes: tl.tensor,
    row: tl.tensor, col: tl.tensor,
) -> None:  # fmt: skip
    """A program takes a block of classes, and every so many blocks of rows."""
    j = span(tl.program_id(0), COLS)[None, :]
    counts = tl.zeros((ROWS, COLS), tl.int32)
    for step in range(tl.cdiv(batch, ROWS)):
        i = span(step, ROWS)[:, None]
        counts += (tl.load(labels + i, i < batch, -1) == j).to(tl.int32)
    sizes = tl.sum(counts, 0)[None, :]
    total = tl.zeros((ROWS, COLS), tl.float64)
    for step in range(tl.program_id(1), tl.cdiv(batch, ROWS), tl.num_programs(1)):
        i = span(step, ROWS)[:, None]
        label = tl.load(labels + i, i < batch, 0)
        known = (label >= 0) & (label < classes)
        tl.device_assert(known, "club_categorical's labels must lie in [0, classes)")
        own = widened(tl.load(logits + i * row + label * col, (i < batch) & known, 0), tl.float64)
        present = (i < batch) & (j < classes) & (sizes > 0)
        other = widened(tl.load(logits + i * row + j * col, present, 0), tl.float64)
        total += tl.where(present, sizes.to(tl.float64) * (own - other), 0)
    place = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tl.store(partial + place, tl.sum(total) / batch / batch)


def covariance(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
    partial = a.new_empty(ceil_div(a.shape[1], COLS.value), dtype=torch.float64)
    launch(_covariances, partial.shape, a, b, partial, *a.shape, *a.stride(), *b.stride())
    return partial.sum()


def centred(x: Tensor, grad: Tensor, out: Tensor) -> None:
    x = x.reshape(len(x), -1)
    grid = (ceil_div(x.shape[1], COLS.value),)
    launch(_centre, grid, x, grad, out, *x.shape, *x.stride(), TYPE=compute_type(out))


def label_covariance(logits: Tensor, labels: Tensor) -> Tensor:
    (batch, classes), labels = logits.shape, check.kernel_indices(labels, logits.shape[1])
    grid = ceil_div(classes, COLS.value), min(ceil_div(batch, ROWS.value), 64)
    partial = logits.new_empty(grid, dtype=torch.float64)
    launch(_label_gaps, grid, logits, labels, partial, *logits.shape, *logits.stride(), **ASSERTING)
    return partial.sum()
