"""Ghost norms of examples that lie end to end. Their lengths are read on the device, so the
launches are the same for any offsets, and a CUDA graph can replay them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._gpu.table import upload
from .._gpu.triton_launch import ceil_div, launch
from . import triton_bounds as bounds
from .triton_bounds import gram_sums, is_doubtful, store_sums
from .triton_outer import DOUBLE, MEDIUM, SINGLE, WORKERS, Tile, gram_tile
from .triton_schedule import aligned
from .weights import cast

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
