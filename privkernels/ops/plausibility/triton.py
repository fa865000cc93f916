import torch
import triton
import triton.language as tl
from torch import Tensor

from .._gpu.table import bits
from .._gpu.triton_launch import float64_sum, from_bits, launch, span, widened
from .._gpu.triton_streaming import streaming
from . import reference

TILE, DEPTH = tl.constexpr(8), tl.constexpr(64)


@triton.jit(do_not_specialize=["blocks", "sigma"])
def _ratios(partial: tl.tensor, out: tl.tensor, blocks: tl.int64, sigma: tl.int64) -> None:
    row = tl.program_id(0).to(tl.int64)
    total = float64_sum(partial + row * blocks, blocks)
    tl.store(out + row, total / from_bits(sigma) / from_bits(sigma) / 2)


def ratios_from(partial: Tensor, sigma: float, out: Tensor) -> None:
    launch(_ratios, out.shape, partial, out, partial.shape[1], bits(sigma))


def log_ratios(
    noisy: list[Tensor], seed: list[Tensor], others: list[Tensor], sigma: float, out: Tensor
) -> None:
    ratios_from(streaming.ratio_sums(noisy, seed, others), sigma, out)


@triton.jit(do_not_specialize=["m", "gamma", "offset"])
def _count(
    out: tl.tensor, ratios: tl.tensor, m: tl.int64, gamma: tl.int64, offset: tl.int64,
    BINS: tl.constexpr,
) -> None:  # fmt: skip
    counts = tl.zeros((1024,), tl.int64)
    for step in range(tl.cdiv(m, 1024)):
        k = span(step, 1024)
        ratio = tl.load(ratios + k, k < m, float("nan"))
        if BINS:
            similar = tl.floor(ratio / from_bits(gamma) + from_bits(offset)) == 0
        else:
            similar = tl.abs(ratio) <= from_bits(gamma)
        counts += similar.to(tl.int64)
    tl.store(out, tl.sum(counts) + 1)


def count_similar(ratios: Tensor, gamma: float, counting: str, offset: float) -> Tensor:
    if counting == "clique":  # which sorts
        return reference.count_similar(ratios, gamma, counting, offset)
    out = ratios.new_empty((), dtype=torch.int64)
    launch(_count, (1,), out, ratios, len(ratios), bits(gamma), bits(offset), counting == "bins")
    return out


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
