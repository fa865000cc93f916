"""Tensor-core kernels on a layer's inputs x and output gradients g, each [example, group, token,
feature]. For a convolution, x's last two indices go through tables of offsets into the image,
so that no im2col is stored."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._checks import compute_dtype
from .._gpu.triton_launch import add_product, compute_type, launch, span

# Covers the tensor cores' truncation within one 32-deep product.
SAFETY = 1 + 2.0**-19
DEPTH = tl.constexpr(32)


class Operands(NamedTuple):
    x: Tensor
    g: Tensor
    token_table: Tensor | None
    feature_table: Tensor | None

    @property
    def features(self) -> int:
        return self.x.shape[3] if self.feature_table is None else len(self.feature_table)

    def arguments(self) -> tuple[Any, ...]:
        return *self, *self.g.shape[1:], self.features, *self.x.stride(), *self.g.stride()


@triton.jit
def _offsets(table: tl.tensor, index: tl.tensor, stride: int, count: int) -> tl.tensor:
    if table is None:
        offsets = index * stride
    else:
        offsets = tl.load(table + index, index < count, 0)
    return offsets


@triton.jit
def _tile(
    base: tl.tensor, rows: tl.tensor, row_table: tl.tensor, row_stride: int, row_count: int,
    cols: tl.tensor, col_table: tl.tensor, col_stride: int, col_count: int,
) -> tl.tensor:  # fmt: skip
    down, across = (
        _offsets(row_table, rows, row_stride, row_count),
        _offsets(col_table, cols, col_stride, col_count),
    )
    inside = (rows < row_count)[:, None] & (cols < col_count)[None, :]
    return tl.load(base + down[:, None] + across[None, :], inside, 0)


@triton.jit
def _gram_tile(
    base: tl.tensor, i: tl.tensor, j: tl.tensor, token_table: tl.tensor, token_stride: int,
    tokens: int, table: tl.tensor, stride: int, features: int, TYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros((i.shape[0], j.shape[0]), TYPE)
    # Three TF32 passes hold each operand twice: any deeper, and sm_80 spills registers.
    STEP: tl.constexpr = DEPTH // 2 if base.dtype.element_ty == tl.float32 else DEPTH
    for step in range(tl.cdiv(features, STEP)):
        k = span(step, STEP)
        left = _tile(base, i, token_table, token_stride, tokens, k, table, stride, features)
        right = _tile(base, k, table, stride, features, j, token_table, token_stride, tokens)
        total = add_product(total, left, right)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _ghost_tiles(
    x: tl.tensor, g: tl.tensor, token_table: tl.tensor, feature_table: tl.tensor, groups: int,
    tokens: int, p: int, d: int, xb: int, xg: int, xt: int, xf: int, gb: int, gg: int, gt: int,
    gf: int, wanted: tl.tensor, sums: tl.tensor, TYPE: tl.constexpr, TILE: tl.constexpr,
    IDS: tl.constexpr,
) -> None:  # fmt: skip
    """sums[task, tile] = the sum of (x x^T) * (g g^T) over an upper tile, and of its terms' sizes.
    With IDS, x holds token ids and x x^T is their equality."""
    side, program = tl.cdiv(tokens, TILE), tl.program_id(0).to(tl.int64)
    task, row, col = program // (side * side), program // side % side, program % side
    example, group = task // groups, task % groups
    go = row <= col
    if wanted is not None:
        go &= tl.load(wanted + example) != 0
    if go:
        i, j, own = span(row, TILE), span(col, TILE), x + example * xb + group * xg
        terms = _gram_tile(g + example * gb + group * gg, i, j, None, gt, tokens, None, gf, p, TYPE)
        if IDS:
            left, right = (
                tl.load(own + i * xt, i < tokens, -1),
                tl.load(own + j * xt, j < tokens, -1),
            )
            terms = tl.where((left[:, None] == right[None, :]) & (left[:, None] >= 0), terms, 0)
        else:
            terms *= _gram_tile(own, i, j, token_table, xt, tokens, feature_table, xf, d, TYPE)
        times = tl.where(row == col, 1, 2)
        tl.store(sums + 2 * program, times * tl.sum(tl.sum(terms, 1).to(tl.float64)))
        tl.store(sums + 2 * program + 1, times * tl.sum(tl.sum(tl.abs(terms), 1).to(tl.float64)))


@triton.jit
def _gradient_tile(
    x: tl.tensor, g: tl.tensor, i: tl.tensor, j: tl.tensor, token_table: tl.tensor,
    feature_table: tl.tensor, tokens: int, p: int, d: int, xt: int, xf: int, gt: int, gf: int,
    TYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros((i.shape[0], j.shape[0]), TYPE)
    for step in range(tl.cdiv(tokens, DEPTH)):
        t = span(step, DEPTH)
        left = _tile(g, i, None, gf, p, t, None, gt, tokens)
        total = add_product(
            total, left, _tile(x, t, token_table, xt, tokens, j, feature_table, xf, d)
        )
    return total


@triton.jit(do_not_specialize=["tokens"])
def _gradient_tiles(
    x: tl.tensor, g: tl.tensor, token_table: tl.tensor, feature_table: tl.tensor, groups: int,
    tokens: int, p: int, d: int, xb: int, xg: int, xt: int, xf: int, gb: int, gg: int, gt: int,
    gf: int, wanted: tl.tensor, out: tl.tensor, TYPE: tl.constexpr, TILE: tl.constexpr,
    STORE: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of one task's g^T x: stored in out[task, p, d], or squared and summed as above."""
    down, across, program = tl.cdiv(p, TILE), tl.cdiv(d, TILE), tl.program_id(0).to(tl.int64)
    task, i, j = (
        program // (down * across),
        span(program // across % down, TILE),
        span(program % across, TILE),
    )
    example, group = task // groups, task % groups
    go = program >= 0
    if wanted is not None:
        go &= tl.load(wanted + example) != 0
    if go:
        own_x, own_g = x + example * xb + group * xg, g + example * gb + group * gg
        tile = _gradient_tile(
            own_x, own_g, i, j, token_table, feature_table, tokens, p, d, xt, xf, gt, gf, TYPE
        )
        if STORE:
            tl.store(
                out + (task * p + i[:, None]) * d + j[None, :],
                tile,
                (i[:, None] < p) & (j[None, :] < d),
            )
        else:
            tl.store(out + 2 * program, tl.sum(tl.sum(tile * tile, 1).to(tl.float64)))


@triton.jit(do_not_specialize=["batch", "tokens"])
def _weighted_tiles(
    x: tl.tensor, g: tl.tensor, factors: tl.tensor, out: tl.tensor, batch: int, tokens: int, p: int,
    d: int, xb: int, xt: int, xf: int, gb: int, gt: int, gf: int, TILE: tl.constexpr,
) -> None:  # fmt: skip
    i, j = span(tl.program_id(0), TILE), span(tl.program_id(1), TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(batch):
        b = tl.cast(step, tl.int64)
        factor = tl.load(factors + b).to(tl.float32)
        if factor != 0:
            total += factor * _gradient_tile(
                x + b * xb, g + b * gb, i, j, None, None, tokens, p, d, xt, xf, gt, gf, tl.float32
            )
    tl.store(out + i[:, None] * d + j[None, :], total, (i[:, None] < p) & (j[None, :] < d))


def _tile_size(kind: Any, extent: int) -> int:
    return 16 if extent <= 16 else 32 if kind == tl.float64 or extent <= 32 else 64


def sq_norms(operands: Operands, *, ids: bool = False) -> Tensor:
    batch, groups, tokens, p = operands.g.shape
    d = operands.features
    ghost = ids or tokens * (d + p) < 2 * d * p

    def measure(kind: Any, wanted: Tensor | None) -> tuple[Tensor, ...]:
        tile = _tile_size(kind, tokens if ghost else max(p, d))
        tiles = (
            triton.cdiv(tokens, tile) ** 2 if ghost else triton.cdiv(p, tile) * triton.cdiv(d, tile)
        )
        sums = operands.g.new_zeros((batch, groups * tiles, 2), dtype=torch.float64)
        kernel, grid = _ghost_tiles if ghost else _gradient_tiles, (batch * groups * tiles,)
        launch(
            kernel,
            grid,
            *operands.arguments(),
            wanted,
            sums,
            kind,
            tile,
            ids,
            num_warps=8 if tile == 64 else 4,
            num_stages=2,
            maxnreg=255,  # left to itself, ptxas spills to stay at 128
        )
        return sums.sum(1).unbind(1)

    if compute_type(operands.x, operands.g) == tl.float64:
        value, size = measure(tl.float64, None)
        return value.maximum(size * 2.0**-50)
    # As on the CPU, an example out of float32's range, or whose terms cancel, is done again in
    # float64. The others' programs return at once, so the host need not look.
    value, size = measure(tl.float32, None)
    trusted = (value > 1e-24) & (value < 1e38) & (64 * value >= size)
    again, size = measure(tl.float64, (~trusted).to(torch.int8))
    return (value * SAFETY).where(trusted, again.maximum(size * 2.0**-50))


def gradients(operands: Operands) -> Tensor:
    """[example, group, p, d]."""
    (batch, groups, _, p), d = operands.g.shape, operands.features
    kind = compute_type(operands.x, operands.g)
    out = operands.g.new_empty((batch, groups, p, d), dtype=compute_dtype(operands.x, operands.g))
    tile = _tile_size(kind, max(p, d))
    grid = (batch * groups * triton.cdiv(p, tile) * triton.cdiv(d, tile),)
    launch(
        _gradient_tiles,
        grid,
        *operands.arguments(),
        None,
        out,
        kind,
        tile,
        True,
        num_warps=8 if tile == 64 else 4,
        num_stages=2,
    )
    return out


def weighted_sum(x: Tensor, g: Tensor, factors: Tensor) -> Tensor:
    (batch, tokens, p), d = g.shape, x.shape[2]
    out = g.new_empty((p, d), dtype=torch.float32)
    grid = (triton.cdiv(p, 64), triton.cdiv(d, 64))
    launch(
        _weighted_tiles,
        grid,
        x,
        g,
        factors,
        out,
        batch,
        tokens,
        p,
        d,
        *x.stride(),
        *g.stride(),
        64,
        num_stages=2,
    )
    return out
