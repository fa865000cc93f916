"""CKA and its gradient for all layers at once. triton_grams.py makes the centred Gram matrices."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .._checks import compute_dtype
from .._gpu.triton_launch import TYPES, add_product, ceil_div, launch, rounded, span
from . import matrices, triton_grams
from .gradient import Comparison
from .triton_grams import COLUMN, INDEX, RECORD, TILES, WIDTH, Layers, median_of_three, standardised

LAYERS, ENTRIES = tl.constexpr(16), tl.constexpr(128)
SPANS = 256  # the most programs that share an inner product


@triton.jit(do_not_specialize=["count"])
def _product_tiles(grams: tl.tensor, partial: tl.tensor, count: tl.tensor, size: tl.tensor) -> None:
    """partial[span, a, b] = a span's part of the inner product of two centred Gram matrices."""
    a, b = span(tl.program_id(1), LAYERS)[:, None], span(tl.program_id(2), LAYERS)[None, :]
    total = tl.zeros((LAYERS, LAYERS), tl.float64)
    for step in range(tl.program_id(0), tl.cdiv(size, 64), tl.num_programs(0)):
        k = span(step, 64)
        left = tl.load(grams + a * size + k[None, :], (a < count) & (k[None, :] < size), 0)
        right = tl.load(grams + b * size + k[:, None], (b < count) & (k[:, None] < size), 0)
        total = add_product(total, left, right)
    own = partial + (tl.program_id(0).to(tl.int64) * count + a) * count + b
    tl.store(own, total, (a < count) & (b < count))


@triton.jit
def _inverse_norms(sq_norms: tl.tensor) -> tl.tensor:
    return tl.where(sq_norms == 0, 0, 1 / tl.sqrt(sq_norms))


@triton.jit(do_not_specialize=["spans", "count", "rows"])
def _similarities(
    partial: tl.tensor, products: tl.tensor, out: tl.tensor, spans: tl.tensor, count: tl.tensor,
    rows: tl.tensor,
) -> None:  # fmt: skip
    a, b = tl.program_id(0).to(tl.int64), span(tl.program_id(1), LAYERS)[None, :]
    cross = tl.zeros((64, LAYERS), tl.float64)
    theirs, own = cross, tl.zeros((64, 1), tl.float64)
    for step in range(tl.cdiv(spans, 64)):
        s = span(step, 64)[:, None]
        matrix = partial + s * count * count
        cross += tl.load(matrix + a * count + b, (s < spans) & (b < count), 0)
        theirs += tl.load(matrix + b * count + b, (s < spans) & (b < count), 0)
        own += tl.load(matrix + a * count + a, s < spans, 0)
    product, first = tl.sum(cross, 0, keep_dims=True), rows % count
    tl.store(products + a * count + b, product, b < count)
    cka = product * _inverse_norms(tl.sum(own)) * _inverse_norms(tl.sum(theirs, 0, keep_dims=True))
    inside = (a < rows) & (b >= first) & (b < count)
    tl.store(out + a * (count - first) + b - first, cka.to(out.dtype.element_ty), inside)


def compare(
    layers: list[Tensor], rows: int, bandwidth: float | None, unbiased: bool
) -> tuple[Tensor, Comparison]:
    described, dtype = Layers(layers), compute_dtype(*layers)
    if bandwidth is None:
        grams, scales, units = triton_grams.centred(described, dtype, unbiased)
    else:  # distances need the digits of float64, and their median a sort
        grams, units = triton_grams.in_float64(described, dtype)
        grams, scales = matrices.centred(grams, units, bandwidth, unbiased)
        grams = grams.to(dtype)
    count, size = len(layers), described.n**2
    side = ceil_div(count, LAYERS.value)
    spans = min(ceil_div(size, 1024), ceil_div(SPANS, side))
    partial, products = scales.new_empty((spans, count, count)), scales.new_empty((count, count))
    cka = grams.new_empty((rows, count - rows % count))
    # Left to choose, Triton 3.6's ptxas takes too few registers, and spills.
    launch(_product_tiles, (spans, side, side), grams, partial, count, size, maxnreg=128)
    launch(_similarities, (count, side), partial, products, cka, spans, count, rows)
    return cka, Comparison(products, grams, scales, units)


@triton.jit(do_not_specialize=["n", "count", "rows", "grad_row", "grad_col"])
def _mixes(
    grams: tl.tensor, products: tl.tensor, grad: tl.tensor, out: tl.tensor, n: tl.tensor,
    pitch: tl.tensor, count: tl.tensor, rows: tl.tensor, grad_row: tl.tensor, grad_col: tl.tensor,
) -> None:  # fmt: skip
    """The gradient of each centred Gram matrix, which is a weighted sum of them all, as in
    gradient.py. Its rows are padded with zeros to `pitch`."""
    TYPE: tl.constexpr = grams.dtype.element_ty
    k, a = span(tl.program_id(0), ENTRIES)[None, :], span(tl.program_id(1), LAYERS)[:, None]
    size, first = n.to(tl.int64) * n, rows % count
    entries, inside = grams + k // pitch * n + k % pitch, (k // pitch < n) & (k % pitch < n)
    inverse = _inverse_norms(tl.load(products + a * count + a, a < count, 0))
    total, own = tl.zeros((LAYERS, ENTRIES), TYPE), tl.zeros((LAYERS, LAYERS), tl.float64)
    for step in range(tl.cdiv(count, LAYERS)):
        b = span(step, LAYERS)[None, :]
        pair = (a < count) & (b < count) & (a != b)
        as_row, as_col = pair & (a < rows) & (b >= first), pair & (b < rows) & (a >= first)
        weights = tl.load(grad + a * grad_row + (b - first) * grad_col, as_row, 0).to(tl.float64)
        weights += tl.load(grad + b * grad_row + (a - first) * grad_col, as_col, 0).to(tl.float64)
        weights *= inverse * _inverse_norms(tl.load(products + b * count + b, b < count, 0))
        own += weights * tl.load(products + a * count + b, pair, 0)
        others = span(step, LAYERS)[:, None]
        values = tl.load(entries + others * size, inside & (others < count), 0)
        total = add_product(total, weights.to(TYPE), values)
    through_norm = (tl.sum(own, 1, keep_dims=True) * inverse * inverse).to(TYPE)
    total -= through_norm * tl.load(entries + a * size, inside & (a < count), 0)
    tl.store(out + a * n * pitch + k, total, (a < count) & (k // pitch < n))


@triton.jit(do_not_specialize=["at", "n"])
def _layer_gradient_tiles(
    table: tl.tensor, at: tl.tensor, mixes: tl.tensor, scales: tl.tensor, units: tl.tensor,
    out: tl.tensor, n: tl.tensor, pitch: tl.tensor, SOURCE: tl.constexpr, SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """2 scale² mix @ layer. The mix's rows add up to zero, so the layer may be shifted at will."""
    TYPE: tl.constexpr = mixes.dtype.element_ty
    record = table + (at + tl.program_id(2)) * RECORD
    x, stride, padded = triton_grams.layer_of(record, SOURCE)
    index, width = tl.load(record + INDEX), tl.load(record + WIDTH)
    unit, scale, i = tl.load(units + index), tl.load(scales + index), span(tl.program_id(0), SIDE)
    mix = mixes + (index * n + i[:, None]) * pitch
    out += n * tl.load(record + COLUMN) + i[:, None] * width
    for tile in range(tl.program_id(1), tl.cdiv(width, SIDE), tl.num_programs(1)):
        k = span(tile, SIDE)[None, :]
        shift = median_of_three(x + k, stride, n, k < padded, TYPE)
        total = tl.zeros((SIDE, SIDE), TYPE)
        for step in range(tl.cdiv(n, DEPTH)):
            j = span(step, DEPTH)
            left = tl.load(mix + j[None, :], (i[:, None] < n) & (j[None, :] < pitch), 0)
            inside = (j[:, None] < n) & (k < padded)
            right = standardised(x + j[:, None] * stride + k, inside, shift, unit)
            total = add_product(total, left, right)
        values = total.to(tl.float64) * (2 * (scale / unit)) * scale
        if out.dtype.element_ty != tl.float64:
            values = rounded(values.to(tl.float32), out.dtype.element_ty)
        tl.store(out + k, values, (i[:, None] < n) & (k < width))


def gradients(
    layers: list[Tensor],
    wanted: list[int],
    grad: Tensor,
    found: Comparison,
    bandwidth: float | None,
    out: Tensor,
) -> None:
    (count, n, _), scales, units = found.grams.shape, found.scales, found.notes
    pitch = n + -n % 16
    mixes = found.grams.new_empty((count, n, pitch))
    grid = ceil_div(n * pitch, ENTRIES.value), ceil_div(count, LAYERS.value)
    sizes = n, pitch, count, len(grad), *grad.stride()
    launch(_mixes, grid, found.grams, found.products, grad, mixes, *sizes)
    if bandwidth is not None:
        grams, _ = triton_grams.in_float64(Layers(layers), found.grams.dtype)
        mixes = matrices.through_rbf(mixes[..., :n].double(), grams, bandwidth, scales)
        mixes, scales = F.pad(mixes, (0, pitch - n)).contiguous(), units
    described, tile = Layers([layers[i] for i in wanted], wanted), TILES[mixes.dtype]
    for source, at, members in described.kinds:
        tiles = ceil_div(n, tile.rows), min(ceil_div(described.widest, tile.rows), 1024), members
        arguments = described.table, at, mixes, scales, units, out, n, pitch, TYPES[source]
        launch(_layer_gradient_tiles, tiles, *arguments, tile.rows, tile.depth, **tile.options)
