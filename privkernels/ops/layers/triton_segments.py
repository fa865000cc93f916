"""Ghost norms and gradients of examples that lie end to end. Their lengths are read on the
device, so the launches are the same for any offsets, and a CUDA graph can replay them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._checks import compute_dtype
from .._gpu.table import upload
from .._gpu.triton_launch import add_product, ceil_div, launch
from . import triton_bounds as bounds
from .triton_bounds import gram_sums, is_doubtful, store_sums
from .triton_outer import DOUBLE, MEDIUM, SINGLE, THIN, WORKERS, Tile, gram_tile
from .triton_schedule import aligned
from .weights import Weights, cast

PROGRAMS = 8192  # enough to fill the chip


@triton.jit
def _whole(count: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Tells the compiler that an aligned tensor's stride or width is a multiple of 16 bytes."""
    VECTOR: tl.constexpr = 128 // like.dtype.element_ty.primitive_bitwidth
    return count // VECTOR * VECTOR


@triton.jit(do_not_specialize=["rows"])
def _segment_tiles(
    x: tl.tensor, g: tl.tensor, offsets: tl.tensor, norms: tl.tensor, sums: tl.tensor,
    rows: tl.tensor, x_row: tl.tensor, g_row: tl.tensor, d: tl.tensor, p: tl.tensor,
    SIDE: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A segment's programs share the tiles of its Gram matrices. With `norms`, they redo a
    doubtful one in float64."""
    TYPE: tl.constexpr = tl.float32 if norms is None else tl.float64
    b, due = tl.program_id(0).to(tl.int64), True
    if norms is not None:
        due = is_doubtful(norms + b)
    if due:
        start = tl.maximum(tl.load(offsets + b), 0)
        tokens = tl.maximum(tl.minimum(tl.load(offsets + b + 1), rows) - start, 0).to(tl.int32)
        x_step, g_step = _whole(x_row.to(tl.int64), x), _whole(g_row.to(tl.int64), g)
        own_x, own_g = x + start * x_step, g + start * g_step
        side = tl.cdiv(tokens, SIDE)
        values, sizes = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
        for tile in range(tl.program_id(1), side * (side + 1) // 2, tl.num_programs(1)):
            row = tile % side
            col = (row + tile // side) % side  # each unordered pair once
            first = gram_tile(own_x, x_step, tokens, row, col, 0, _whole(d, x), TYPE, SIDE, DEPTH)
            second = gram_tile(own_g, g_step, tokens, row, col, 0, _whole(p, g), TYPE, SIDE, DEPTH)
            value, size = gram_sums(first, second, row == col)
            values, sizes = values + value, sizes + size
        store_sums(sums + 3 * (b * tl.num_programs(1) + tl.program_id(1)), values, sizes, 0.0)


def sq_norms(x: Tensor, g: Tensor, offsets: Tensor) -> Tensor:
    dtype = torch.promote_types(x.dtype, g.dtype)
    x, g = (t[0] for t in aligned([cast(x, dtype)[None], cast(g, dtype)[None]]))
    if offsets.device != x.device:
        offsets = upload(offsets.tolist(), x.device)
    count, side = len(offsets) - 1, ceil_div(len(x), MEDIUM.rows)
    grid = count, min(WORKERS, side * (side + 1) // 2, ceil_div(PROGRAMS, count))
    sums = x.new_empty((*grid, 3), dtype=torch.float64)
    sizes = len(x), x.stride(0), g.stride(0), x.shape[1], g.shape[1]

    def add_up(norms: Tensor | None, tile: Tile) -> None:
        arguments = x, g, offsets, norms, sums, *sizes, tile.rows, tile.depth
        launch(_segment_tiles, grid, *arguments, **tile.options)

    if dtype == torch.float64:
        norms = bounds.all_doubtful(sums)
    else:
        add_up(None, SINGLE if dtype == torch.float32 else MEDIUM)
        norms = bounds.settle(sums)
    add_up(norms, DOUBLE)
    return bounds.amend(norms, sums)


@triton.jit(do_not_specialize=["run"])
def _segment_sum_tiles(
    left: tl.tensor, right: tl.tensor, offsets: tl.tensor, factors: tl.tensor, out: tl.tensor,
    run: tl.tensor, left_row: tl.tensor, right_row: tl.tensor, left_width: tl.tensor,
    right_width: tl.tensor, p: tl.tensor, d: tl.tensor, out_row: tl.tensor, out_col: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """out[n] = the weighted sum over the n-th `run` of segments. Each segment's product is scaled,
    since scaling half-precision operands would round them."""
    TYPE: tl.constexpr = out.dtype.element_ty
    n, across = tl.program_id(1).to(tl.int64), tl.cdiv(d, COLS)
    i = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    j = tl.program_id(0) % across * COLS + tl.arange(0, COLS)[None, :]
    left_step, right_step = (
        _whole(left_row.to(tl.int64), left),
        _whole(right_row.to(tl.int64), right),
    )
    in_left, in_right = i < _whole(left_width, left), j < _whole(right_width, right)
    total = tl.zeros((ROWS, COLS), TYPE)
    for segment in range(run):
        b = n * run + segment
        start, factor = tl.load(offsets + b), tl.load(factors + b)
        # A segment whose factor is zero may hold NaN.
        tokens = tl.where(factor != 0, tl.load(offsets + b + 1) - start, 0).to(tl.int32)
        product = tl.zeros((ROWS, COLS), TYPE)
        for step in range(tl.cdiv(tokens, DEPTH)):
            t = step * DEPTH + tl.arange(0, DEPTH)
            x = tl.load(
                left + (start + t[None, :]) * left_step + i, in_left & (t[None, :] < tokens), 0
            )
            y = tl.load(
                right + (start + t[:, None]) * right_step + j, in_right & (t[:, None] < tokens), 0
            )
            product = add_product(product, x, y)
        total += factor * product
    tl.store(out + n * p * d + i.to(tl.int64) * out_row + j * out_col, total, (i < p) & (j < d))


def _sums(left: Tensor, right: Tensor, offsets: Tensor, factors: Tensor, count: int) -> Tensor:
    """[count, p, d], over as many runs of segments."""
    dtype = torch.promote_types(left.dtype, right.dtype)
    out = into = left.new_empty(
        (count, left.shape[1], right.shape[1]), dtype=compute_dtype(left, right)
    )
    if left.shape[1] <= THIN.cols < right.shape[1]:
        left, right, into = right, left, out.mT
    _, p, d = into.shape
    left, right = (t[0] for t in aligned([cast(left, dtype)[None], cast(right, dtype)[None]]))
    usual = SINGLE if dtype == torch.float32 else MEDIUM
    tile = DOUBLE if dtype == torch.float64 else THIN if d <= THIN.cols else usual
    arguments = (
        left,
        right,
        offsets,
        cast(factors, out.dtype).contiguous(),
        out,
        len(factors) // count,
    )
    sizes = left.stride(0), right.stride(0), left.shape[1], right.shape[1], p, d, *into.stride()[1:]
    grid = ceil_div(p, tile.rows) * ceil_div(d, tile.cols), count
    launch(_segment_sum_tiles, grid, *arguments, *sizes, *tile[:3], **tile.options)
    return out


def grads(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    ones = left.new_ones(len(offsets) - 1, dtype=compute_dtype(left, right))
    return _sums(left, right, offsets, ones, len(ones))


def weighted_sum(left: Tensor, right: Tensor, offsets: Tensor, weights: Weights) -> Tensor:
    return _sums(left, right, offsets, weights.factors, 1)[0]
