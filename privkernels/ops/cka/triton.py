import torch
import triton
import triton.language as tl
from torch import Tensor

from .._checks import compute_dtype
from .._gpu.triton_launch import add_product, compute_type, launch, span, widened
from . import reference

gram_products = reference.gram_products


@triton.jit(do_not_specialize=["n"])
def _column_statistics(
    x: tl.tensor, means: tl.tensor, spreads: tl.tensor, n: tl.tensor, width: tl.tensor,
    row_stride: tl.tensor, col_stride: tl.tensor, TYPE: tl.constexpr,
) -> None:  # fmt: skip
    """Each column's mean, and each block of columns' largest distance from the first row."""
    k = span(tl.program_id(0), 32)
    first = widened(tl.load(x + k * col_stride, k < width, 0), TYPE)
    total, spread = tl.zeros((64, 32), TYPE), tl.zeros((64, 32), TYPE)
    for step in range(tl.cdiv(n, 64)):
        r = span(step, 64)[:, None]
        inside = (r < n) & (k[None, :] < width)
        values = widened(tl.load(x + r * row_stride + k[None, :] * col_stride, inside, 0), TYPE)
        gaps = tl.where(inside, values - first[None, :], 0)
        total, spread = total + gaps / n, tl.maximum(spread, tl.abs(gaps))
    tl.store(means + k, first + tl.sum(total, 0), k < width)
    tl.store(spreads + tl.program_id(0), tl.max(tl.max(spread, 0)))


@triton.jit(do_not_specialize=["n"])
def _gram_tiles(
    x: tl.tensor, means: tl.tensor, scale: tl.tensor, partial: tl.tensor, n: tl.tensor,
    width: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor, TYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """An upper tile of one span's Gram matrix and its mirror image, standardising as it loads."""
    row, col = tl.program_id(0), tl.program_id(1)
    if row <= col:
        i, j, factor = span(row, TILE)[:, None], span(col, TILE)[None, :], tl.load(scale).to(TYPE)
        total = tl.zeros((TILE, TILE), TYPE)
        for step in range(tl.program_id(2), tl.cdiv(width, 32), tl.num_programs(2)):
            k = span(step, 32)
            mean, across, down = tl.load(means + k, k < width, 0), k[None, :], k[:, None]
            left = widened(
                tl.load(x + i * row_stride + across * col_stride, (i < n) & (across < width), 0),
                TYPE,
            )
            right = widened(
                tl.load(x + j * row_stride + down * col_stride, (j < n) & (down < width), 0), TYPE
            )
            total = add_product(
                total, (left - mean[None, :]) * factor, (right - mean[:, None]) * factor
            )
        partial += tl.program_id(2).to(tl.int64) * n * n
        tl.store(partial + i * n + j, total, (i <= j) & (j < n))
        tl.store(partial + j * n + i, total, (i < j) & (j < n))


def _linear_gram(x: Tensor, out: Tensor, scale: Tensor) -> None:
    (n, width), kind = x.shape, compute_type(out)
    means, spreads = out.new_empty(width), out.new_zeros(triton.cdiv(width, 32) + 1)
    launch(
        _column_statistics,
        (len(spreads) - 1,),
        x,
        means,
        spreads,
        n,
        width,
        *x.stride(),
        kind,
        num_warps=8,
    )
    scale.copy_(reference.power_of_two_against(spreads.max()))
    tile = 32 if kind == tl.float64 or n <= 32 else 64
    side = triton.cdiv(n, tile)
    spans = max(1, min(width // 1024, 256 // side**2))  # few tiles alone would not fill the chip
    partial = out[None] if spans == 1 else out.new_empty(spans, n, n)
    launch(
        _gram_tiles,
        (side, side, spans),
        x,
        means,
        scale,
        partial,
        n,
        width,
        *x.stride(),
        kind,
        tile,
        num_warps=8 if tile == 64 else 4,
        num_stages=2,
    )
    if spans > 1:
        torch.sum(partial, 0, out=out)


def centred_grams(
    layers: list[Tensor], bandwidth: float | None, unbiased: bool
) -> tuple[Tensor, Tensor]:
    n = layers[0].shape[0]
    grams = layers[0].new_empty((len(layers), n, n), dtype=compute_dtype(*layers))
    scales = grams.new_empty(len(layers), dtype=torch.float64)
    for layer, gram, scale in zip(layers, grams, scales, strict=True):
        _linear_gram(reference.features(layer), gram, scale)
        if bandwidth is not None:
            gram.copy_(reference.rbf_from_linear(gram, bandwidth))
    return reference.centre(grams, unbiased), scales
