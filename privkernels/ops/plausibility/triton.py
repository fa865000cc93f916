import torch
import triton
import triton.language as tl
from torch import Tensor

from .._gpu.triton_launch import launch, span, widened
from .._gpu.triton_streaming import streaming
from . import reference

TILE, DEPTH = tl.constexpr(8), tl.constexpr(64)

log_ratios = streaming.log_ratios
count_similar = reference.count_similar


@triton.jit(do_not_specialize=["n", "m"])
def _sq_distances(
    x: tl.tensor, y: tl.tensor, partial: tl.tensor, n: tl.tensor, m: tl.tensor, width: tl.tensor,
    x_row: tl.tensor, x_col: tl.tensor, y_row: tl.tensor, y_col: tl.tensor,
) -> None:  # fmt: skip
    across = tl.cdiv(m, TILE)
    i, j = span(tl.program_id(0) // across, TILE), span(tl.program_id(0) % across, TILE)
    total = tl.zeros((TILE, TILE, DEPTH), tl.float64)
    for step in range(tl.program_id(1), tl.cdiv(width, DEPTH), tl.num_programs(1)):
        k = span(step, DEPTH)[None, :]
        a = widened(
            tl.load(x + i[:, None] * x_row + k * x_col, (i[:, None] < n) & (k < width), 0),
            tl.float64,
        )
        b = widened(
            tl.load(y + j[:, None] * y_row + k * y_col, (j[:, None] < m) & (k < width), 0),
            tl.float64,
        )
        gap = a[:, None, :] - b[None, :, :]
        total += gap * gap
    out = partial + (tl.program_id(1).to(tl.int64) * n + i[:, None]) * m + j[None, :]
    tl.store(out, tl.sum(total, 2), (i[:, None] < n) & (j[None, :] < m))


def pairwise_sqdist(x: Tensor, y: Tensor, out: Tensor) -> None:
    (n, width), m = x.shape, len(y)
    tiles = triton.cdiv(n, TILE.value) * triton.cdiv(m, TILE.value)
    spans = max(1, min(width // 4096, 2048 // tiles))  # long rows fill the chip by themselves
    partial = out.new_empty(spans, n, m)
    launch(
        _sq_distances,
        (tiles, spans),
        x,
        y,
        partial,
        n,
        m,
        width,
        *x.stride(),
        *y.stride(),
        num_warps=8,
    )
    torch.sum(partial, 0, out=out)
