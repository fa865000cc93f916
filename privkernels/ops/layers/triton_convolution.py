"""A convolution's per-example gradients and norms on tensor cores, with no im2col stored.

The output gradient g is [example, group, token, filter]. The input is read through two tables,
for tokens and for features, each [2, count]: offsets that add up to a cell's address, and bits
that meet where the cell is padding."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .._checks import compute_dtype
from .._gpu.capture import GraphRecorder, capturing
from .._gpu.table import upload
from .._gpu.triton_launch import add_product, ceil_div, compute_type, launch, span
from . import triton_bounds as bounds
from .reference import ConvGeometry
from .triton_bounds import ROUNDING, gradient_sums, gram_sums, is_doubtful, store_sums

BITS = 31  # one for each position along each padded axis of the filter


@triton.jit
def _patches(
    x: tl.tensor, token_table: tl.tensor, t: tl.tensor, tokens: tl.tensor, feature_table: tl.tensor,
    f: tl.tensor, d: tl.tensor,
) -> tl.tensor:  # fmt: skip
    offsets = tl.load(token_table + t, t < tokens, 0) + tl.load(feature_table + f, f < d, 0)
    outside = tl.load(token_table + tokens + t, t < tokens, 0).to(tl.int32)
    position = tl.load(feature_table + d + f, f < d, 0).to(tl.int32)
    return tl.load(x + offsets, (t < tokens) & (f < d) & (outside & position == 0), 0)


@triton.jit
def _margin(
    size: tl.tensor, terms: tl.tensor, TYPE: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    return size * terms * (ROUNDING / DEPTH if tl.float32 == TYPE else 0)


@triton.jit(do_not_specialize=["groups", "d", "xb", "xg"])
def _ghost_tiles(
    x: tl.tensor, g: tl.tensor, token_table: tl.tensor, feature_table: tl.tensor, groups: tl.tensor,
    tokens: tl.tensor, p: tl.tensor, d: tl.tensor, xb: tl.tensor, xg: tl.tensor, gb: tl.tensor,
    gg: tl.tensor, gt: tl.tensor, gf: tl.tensor, norms: tl.tensor, sums: tl.tensor,
    TYPE: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """The sums of (x x^T) * (g g^T) over a tile; given norms, of the doubtful examples only."""
    side, program = tl.cdiv(tokens, TILE), tl.program_id(0).to(tl.int64)
    triangle = side * (side + 1) // 2
    task, row = program // triangle, program % triangle % side
    col = (row + program % triangle // side) % side  # each unordered pair once
    example, group = task // groups, task % groups
    if norms is None or is_doubtful(norms + example):
        i, j = span(row, TILE)[:, None], span(col, TILE)[None, :]
        x, g = x + example * xb + group * xg, g + example * gb + group * gg
        first, second = tl.zeros((TILE, TILE), TYPE), tl.zeros((TILE, TILE), TYPE)
        for step in range(tl.cdiv(p, DEPTH)):
            k = span(step, DEPTH)
            a = tl.load(g + i * gt + k[None, :] * gf, (i < tokens) & (k[None, :] < p), 0)
            b = tl.load(g + j * gt + k[:, None] * gf, (j < tokens) & (k[:, None] < p), 0)
            first = add_product(first, a, b)
        for step in range(tl.cdiv(d, DEPTH)):
            k = span(step, DEPTH)
            u = _patches(x, token_table, i, tokens, feature_table, k[None, :], d)
            v = _patches(x, token_table, j, tokens, feature_table, k[:, None], d)
            second = add_product(second, u, v)
        value, size = gram_sums(first, second, row == col)
        store_sums(sums + 3 * program, value, size, _margin(size, p + d, TYPE, DEPTH))


@triton.jit(do_not_specialize=["groups", "d", "xb", "xg"])
def _gradient_tiles(
    x: tl.tensor, g: tl.tensor, token_table: tl.tensor, feature_table: tl.tensor, groups: tl.tensor,
    tokens: tl.tensor, p: tl.tensor, d: tl.tensor, xb: tl.tensor, xg: tl.tensor, gb: tl.tensor,
    gg: tl.tensor, gt: tl.tensor, gf: tl.tensor, norms: tl.tensor, out: tl.tensor,
    TYPE: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr, STORE: tl.constexpr = False,
) -> None:  # fmt: skip
    """A tile of one task's g^T x: stored in out[task, p, d], or squared and summed as above."""
    down, across, program = tl.cdiv(p, TILE), tl.cdiv(d, TILE), tl.program_id(0).to(tl.int64)
    i, j = span(program // across % down, TILE)[:, None], span(program % across, TILE)[None, :]
    task = program // (down * across)
    example, group = task // groups, task % groups
    if norms is None or is_doubtful(norms + example):
        x, g = x + example * xb + group * xg, g + example * gb + group * gg
        tile = tl.zeros((TILE, TILE), TYPE)
        for step in range(tl.cdiv(tokens, DEPTH)):
            t = span(step, DEPTH)
            a = tl.load(g + i * gf + t[None, :] * gt, (i < p) & (t[None, :] < tokens), 0)
            b = _patches(x, token_table, t[:, None], tokens, feature_table, j, d)
            tile = add_product(tile, a, b)
        if STORE:
            tl.store(out + (task * p + i) * d + j, tile, (i < p) & (j < d))
        else:
            value, size = gradient_sums(tile)
            store_sums(out + 3 * program, value, size, _margin(size, 2 * tokens, TYPE, DEPTH))


def _table(axes: list[tuple[Tensor, Tensor]], device: torch.device) -> Tensor:
    """[2, cells], from each axis's offsets and bits."""
    table = torch.zeros(2, 1, dtype=torch.int64, device="cpu")
    for axis in axes:
        table = (table[:, :, None] + torch.stack(axis)[:, None]).flatten(1)
    return upload(table.flatten().tolist(), device).view(2, -1)


def _tables(
    geometry: ConvGeometry, image: torch.Size, strides: tuple[int, ...], output: torch.Size,
    device: torch.device, any_order: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`image` and `strides` are those of one group of an example, with its channels first. With
    `any_order`, which a norm allows, neighbouring features are neighbours in memory."""
    channels, bit = torch.arange(image[0], device="cpu"), 0
    tokens, features = [], [(channels * strides[0], channels * 0)]
    axes = zip(*geometry[:4], image[1:], strides[1:], output, strict=True)
    for kernel, step, padding, dilation, size, stride, count in axes:
        corners = torch.arange(count, device="cpu") * step - padding
        positions = torch.arange(kernel, device="cpu")
        bits = 1 << (bit + positions) if padding else positions * 0
        cells = corners[:, None] + positions * dilation
        tokens.append((corners * stride, (bits * ((cells < 0) | (cells >= size))).sum(1)))
        features.append((positions * dilation * stride, bits))
        bit += kernel if padding else 0
    if any_order and strides[0] == 1:  # channels last
        features.append(features.pop(0))
    return _table(tokens, device), _table(features, device)


_cached_tables = functools.lru_cache(maxsize=256)(_tables)


def _arguments(x: Tensor, g: Tensor, geometry: ConvGeometry, *, any_order: bool) -> tuple[Any, ...]:
    if sum(k for k, cells in zip(geometry.kernel, geometry.padding, strict=True) if cells) > BITS:
        x = F.pad(x, [cells for cells in reversed(geometry.padding) for _ in range(2)])
        geometry = geometry._replace(padding=(0,) * len(geometry.padding))
    x = x.unflatten(1, (geometry.groups, -1))
    # A CUDA graph needs tables of its own, which the cache cannot evict.
    make = _tables if GraphRecorder.tables or capturing() else _cached_tables
    tables = make(geometry, x.shape[2:], x.stride()[2:], g.shape[2:], x.device, any_order)
    g = g.flatten(2).unflatten(1, (geometry.groups, -1)).mT
    return x, g, *tables, *g.shape[1:], tables[1].shape[1], *x.stride()[:2], *g.stride()


def _launch(
    kernel: Any, programs: int, arguments: tuple[Any, ...], kind: Any, tile: int, **more: bool
) -> None:
    # Three TF32 passes hold each operand twice: any deeper, and sm_80 spills registers. Left to
    # itself, ptxas also spills to stay at 128.
    halves = arguments[0].dtype == arguments[1].dtype and arguments[0].element_size() == 2
    options = {"num_warps": {16: 2, 32: 4, 64: 8}[tile], "num_stages": 2, "maxnreg": 255}
    launch(kernel, (programs,), *arguments, kind, tile, 32 if halves else 16, **more, **options)


def _tile_size(kind: Any, extent: int) -> int:
    return 32 if kind == tl.float64 else 16 if extent <= 16 else 64


def conv_sq_norm(x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    arguments = _arguments(x, g, geometry, any_order=True)
    groups, tokens, p, d = arguments[4:8]
    ghost = tokens * (d + p) < 2 * d * p

    def measure(kind: Any, norms: Tensor | None) -> Tensor:
        tile = _tile_size(kind, tokens if ghost else max(p, d))
        side = ceil_div(tokens, tile)
        tiles = side * (side + 1) // 2 if ghost else ceil_div(p, tile) * ceil_div(d, tile)
        sums, kernel = (
            bounds.new_sums(g, groups * tiles),
            _ghost_tiles if ghost else _gradient_tiles,
        )
        _launch(kernel, len(g) * groups * tiles, (*arguments, norms, sums), kind, tile)
        return sums

    if compute_type(x, g) == tl.float64:
        norms = bounds.all_doubtful(g)
    else:
        norms = bounds.settle(measure(tl.float32, None))
    return bounds.amend(norms, measure(tl.float64, norms))


def conv_grads(x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    arguments, kind = _arguments(x, g, geometry, any_order=False), compute_type(x, g)
    groups, _, p, d = arguments[4:8]
    shape = (*g.shape[:2], x.shape[1] // groups, *geometry.kernel)
    out, tile = g.new_empty(shape, dtype=compute_dtype(x, g)), _tile_size(kind, max(p, d))
    programs = len(g) * groups * ceil_div(p, tile) * ceil_div(d, tile)
    _launch(_gradient_tiles, programs, (*arguments, None, out), kind, tile, STORE=True)
    return out
