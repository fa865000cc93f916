"""The norms and weighted sums of many linear layers' gradients left^T right, in a few launches.

A pair's record has, for left and then right, the address, two strides and the width; then the
number of tokens; then, for a sum, its address and strides. All operands are aligned."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._checks import compute_dtype
from .._gpu import triton_launch
from .._gpu.triton_launch import INTERPRETED, TYPES, add_product, ceil_div, launch, widened
from . import triton_bounds as bounds
from .reference import Pair
from .triton_bounds import ROUNDING, TRUNCATION, gradient_sums, gram_sums, settled, store_sums
from .triton_schedule import Schedule, aligned, locate, next_tile, schedule
from .weights import cast

LEFT, RIGHT, TOKENS, OUT = map(tl.constexpr, (0, 4, 8, 9))
NORM_RECORD, SUM_RECORD = 9, 12
# A Gram matrix over more features than this, or than four times the other operand's, is split
# between programs, each of which repeats the other's.
PART = tl.constexpr(4096)
# The deepest sum left to the tensor cores: its margin is 2^-8 of a squared norm's terms.
DEEPEST = 2**15
# Programs that share a doubtful example's tiles. A program for each tile would be slow to skip.
WORKERS = 128


class Tile(NamedTuple):
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        # Left to itself, ptxas spills to stay at 128 registers.
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": 255}


# For half precision. Only in this one do the tensor cores add up the whole sum, which keeps them
# busy; its three stages fill the 99 KB of shared memory that every GPU from sm_80 on has.
LARGE = Tile(128, 128, 64, 8, 3)
# LARGE's norms and sums where there is room for them. On an H100 each is about a tenth faster.
ROOMY_NORMS, ROOMY_SUMS = LARGE._replace(stages=4), LARGE._replace(depth=128)
MEDIUM = Tile(64, 64, 32, 4, 3)
THIN = Tile(64, 16, 32, 4, 4)  # for LoRA, bound by memory
SMALL = Tile(16, 16, 32, 2, 4)
SINGLE = Tile(64, 64, 16, 4, 3)  # three TF32 passes hold each operand twice
DOUBLE = Tile(32, 32, 32, 4, 2)


@triton.jit
def _operand(words: tl.tensor, SOURCE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Its address, strides and padded width, with the alignment that a table does not carry."""
    VECTOR: tl.constexpr = 128 // SOURCE.primitive_bitwidth
    return (
        tl.multiple_of(tl.load(words).to(tl.pointer_type(SOURCE)), 16),
        tl.multiple_of(tl.load(words + 1), VECTOR),
        tl.multiple_of(tl.load(words + 2), VECTOR),
        tl.cdiv(tl.load(words + 3).to(tl.int32), VECTOR) * VECTOR,
    )


@triton.jit
def _accumulate(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if total.shape[1] == 128 and not INTERPRETED:
        total = tl.dot(a, b, total)
    else:
        total = add_product(total, a, b)
    return total


@triton.jit
def gram_tile(
    base: tl.tensor, stride: tl.tensor, tokens: tl.tensor, row: tl.tensor, col: tl.tensor,
    start: tl.tensor, end: tl.tensor, TYPE: tl.constexpr, SIDE: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    i, j = row * SIDE + tl.arange(0, SIDE)[:, None], col * SIDE + tl.arange(0, SIDE)[None, :]
    total = tl.zeros((SIDE, SIDE), TYPE)
    for step in range(tl.cdiv(end - start, DEPTH)):
        k = start + step * DEPTH + tl.arange(0, DEPTH)
        a = tl.load(base + i * stride + k[None, :], (i < tokens) & (k[None, :] < end), 0)
        b = tl.load(base + j * stride + k[:, None], (j < tokens) & (k[:, None] < end), 0)
        total = _accumulate(total, a, b)
    return total


@triton.jit
def _ghost_sums(
    record: tl.tensor, b: tl.tensor, tile: tl.tensor, SOURCE: tl.constexpr, TYPE: tl.constexpr,
    SIDE: tl.constexpr, DEPTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Of (left left^T) * (right right^T), for a tile and a part of left's features."""
    left, left_example, left_token, p = _operand(record + LEFT, SOURCE)
    right, right_example, right_token, d = _operand(record + RIGHT, SOURCE)
    tokens = tl.load(record + TOKENS).to(tl.int32)
    side, features = tl.cdiv(tokens, SIDE), tl.maximum(PART, tl.cdiv(d, 16) * 64)
    triangle = side * (side + 1) // 2
    start, row = tile // triangle * features, tile % triangle % side
    col = (row + tile % triangle // side) % side  # each unordered pair once
    end = tl.minimum(start + features, p)
    first = gram_tile(
        left + b * left_example, left_token, tokens, row, col, start, end, TYPE, SIDE, DEPTH
    )
    second = gram_tile(
        right + b * right_example, right_token, tokens, row, col, 0, d, TYPE, SIDE, DEPTH
    )
    value, size = gram_sums(first, second, row == col)
    return value, size, end - start + d


@triton.jit
def _corner(
    record: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A gradient tile's indices. Tiles go down bands of eight, to share operands in the cache."""
    down = tl.cdiv(tl.load(record + LEFT + 3).to(tl.int32), ROWS)
    band = 8 * tl.cdiv(tl.load(record + RIGHT + 3).to(tl.int32), COLS)
    top = tile // band * 8
    height = tl.minimum(down - top, 8)
    row, col = top + tile % band % height, tile % band // height
    return row * ROWS + tl.arange(0, ROWS)[:, None], col * COLS + tl.arange(0, COLS)[None, :]


@triton.jit
def _gradient_sums(
    record: tl.tensor, b: tl.tensor, tile: tl.tensor, SOURCE: tl.constexpr, TYPE: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Of the squares of left^T right, for a tile."""
    left, left_example, left_token, p = _operand(record + LEFT, SOURCE)
    right, right_example, right_token, d = _operand(record + RIGHT, SOURCE)
    tokens = tl.load(record + TOKENS).to(tl.int32)
    i, j = _corner(record, tile, ROWS, COLS)
    t = tl.arange(0, DEPTH)
    left += b * left_example + i + t[None, :] * left_token
    right += b * right_example + j + t[:, None] * right_token
    total = tl.zeros((ROWS, COLS), TYPE)
    for start in range(0, tokens, DEPTH):
        x = tl.load(left + start * left_token, (i < p) & (t[None, :] < tokens - start), 0)
        y = tl.load(right + start * right_token, (j < d) & (t[:, None] < tokens - start), 0)
        total = _accumulate(total, x, y)
    value, size = gradient_sums(total)
    return value, size, 2 * tokens


@triton.jit(do_not_specialize=["at", "records", "batch", "before", "slots"])
def _norm_tiles(
    table: tl.tensor, at: tl.tensor, records: tl.tensor, batch: tl.tensor, sums: tl.tensor,
    before: tl.tensor, slots: tl.tensor, loss: tl.tensor, SOURCE: tl.constexpr, GHOST: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """`loss` is the share of a sum that each of its terms may cost it in rounding."""
    record, b, tile, first = next_tile(table, at, records, batch)
    if GHOST:
        value, size, depth = _ghost_sums(record, b, tile, SOURCE, tl.float32, ROWS, DEPTH)
    else:
        value, size, depth = _gradient_sums(record, b, tile, SOURCE, tl.float32, ROWS, COLS, DEPTH)
    slot = b * slots + before + first + tile
    store_sums(sums + 3 * slot, value, size, size * depth * loss)


@triton.jit(do_not_specialize=["at", "records", "tiles", "before", "slots", "first_slots"])
def _float64_norm_tiles(
    table: tl.tensor, at: tl.tensor, records: tl.tensor, tiles: tl.tensor, norms: tl.tensor,
    sums: tl.tensor, before: tl.tensor, slots: tl.tensor, first_sums: tl.tensor,
    first_slots: tl.tensor, SOURCE: tl.constexpr, GHOST: tl.constexpr, SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Given the float32 tiles' sums, each program settles the norm itself. For one layer that
    costs less than a launch."""
    b = tl.program_id(0).to(tl.int64)
    if first_sums is None:
        norm = tl.load(norms + b)
    else:
        norm = settled(first_sums, b, first_slots, 0.0)
        tl.store(norms + b, norm, tl.program_id(1) == 0)
    if norm != norm:
        values = tl.zeros((), tl.float64)
        sizes, margins = values, values
        for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
            record, first, _count = locate(table, at, records, tile)
            own = tile - first
            if GHOST:
                value, size, _depth = _ghost_sums(record, b, own, SOURCE, tl.float64, SIDE, DEPTH)
                if SOURCE.primitive_bitwidth == 16:  # the weighted sum may use LARGE tiles
                    share = tl.load(record + TOKENS).to(tl.float64) * TRUNCATION
                    margins += size * share * share
            else:
                value, size, _depth = _gradient_sums(
                    record, b, own, SOURCE, tl.float64, SIDE, SIDE, DEPTH
                )
            values, sizes = values + value, sizes + size
        store_sums(sums + 3 * (b * slots + before + tl.program_id(1)), values, sizes, margins)


@triton.jit(do_not_specialize=["at", "records", "outputs", "examples"])
def _sum_tiles(
    table: tl.tensor, at: tl.tensor, records: tl.tensor, outputs: tl.tensor, examples: tl.tensor,
    factors: tl.tensor, SOURCE: tl.constexpr, BY_EXAMPLE: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """out[n] = the weighted sum over the n-th run of `examples`.

    Scaling half-precision operands would round them, and widening them triples the work, so
    BY_EXAMPLE scales each example's product. Otherwise the examples' tokens run together."""
    TYPE: tl.constexpr = factors.dtype.element_ty
    record, n, tile, _ = next_tile(table, at, records, outputs)
    left, left_example, left_token, p = _operand(record + LEFT, SOURCE)
    right, right_example, right_token, d = _operand(record + RIGHT, SOURCE)
    tokens = tl.load(record + TOKENS).to(tl.int32)
    i, j = _corner(record, tile, ROWS, COLS)
    left += n * examples * left_example + i
    right += n * examples * right_example + j
    factors += n * examples
    total = tl.zeros((ROWS, COLS), TYPE)
    if BY_EXAMPLE:
        steps, product = tl.cdiv(tokens, DEPTH), tl.zeros((ROWS, COLS), TYPE)
        t = tl.arange(0, DEPTH)
        left, right = left + t[None, :] * left_token, right + t[:, None] * right_token
        # Counted, since the tensor cores would wait for a division. The loads have their own
        # counters, or Triton would not let them run ahead.
        b, start = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
        remaining, done, factor = steps, b, tl.load(factors, examples > 0, 0)
        for _step in range(examples * steps):  # one loop, so that loads run ahead of each example
            across, down = (
                b * left_example + start * left_token,
                b * right_example + start * right_token,
            )
            x = tl.load(left + across, (i < p) & (t[None, :] < tokens - start), 0)
            y = tl.load(right + down, (j < d) & (t[:, None] < tokens - start), 0)
            product = _accumulate(product, x, y)
            last = start + DEPTH >= tokens
            b, start = b + last.to(tl.int32), tl.where(last, 0, start + DEPTH)
            remaining -= 1
            if remaining == 0:  # cleared here, or sm_90 would wait at every step
                total = tl.where(factor != 0, total + factor * product, total)
                product = tl.zeros((ROWS, COLS), TYPE)
                remaining, done = steps, done + 1
                factor = tl.load(factors + done, done < examples, 0)
    else:
        for step in range(tl.cdiv(examples * tokens, DEPTH)):
            k = step * DEPTH + tl.arange(0, DEPTH)
            b, t = k // tl.maximum(tokens, 1), k % tl.maximum(tokens, 1)
            across, down = b * left_example + t * left_token, b * right_example + t * right_token
            x = widened(tl.load(left + across[None, :], (i < p) & (b[None, :] < examples), 0), TYPE)
            y = widened(tl.load(right + down[:, None], (j < d) & (b[:, None] < examples), 0), TYPE)
            factor = tl.load(factors + b, b < examples, 0)
            x = tl.where(factor[None, :] != 0, x, 0)
            y = tl.where(factor[:, None] != 0, y * factor[:, None], 0)
            total = add_product(total, x, y)
    p, d = tl.load(record + LEFT + 3), tl.load(record + RIGHT + 3)
    out = tl.load(record + OUT).to(tl.pointer_type(TYPE)) + n * p * d
    if COLS == 128:  # 16 bytes at a time, or the addresses alone would overflow the registers
        out, d = tl.multiple_of(out, 16), d // 4 * 4
        offsets = i * d + j
    else:
        offsets = i * tl.load(record + OUT + 1) + j * tl.load(record + OUT + 2)
    tl.store(out + offsets, total, (i < p) & (j < d))


Shape = tuple[torch.dtype, int, int, int]  # with the tokens, p and d


def _gradient_tile(dtype: torch.dtype, p: int, d: int, large: bool) -> Tile:
    if dtype == torch.float64:
        return DOUBLE
    if d <= THIN.cols:
        return THIN
    return SINGLE if dtype == torch.float32 else LARGE if large and min(p, d) > 64 else MEDIUM


def _gradient_tiles(tile: Tile, p: int, d: int) -> int:
    return ceil_div(p, tile.rows) * ceil_div(d, tile.cols)


def _features(d: int) -> int:
    return max(PART.value, ceil_div(d, 16) * 64)


def _norm_work(shape: Shape, ghost: bool, tile: Tile) -> tuple[Any, int]:
    dtype, tokens, p, d = shape
    side = ceil_div(tokens, tile.rows)
    grams = side * (side + 1) // 2 * ceil_div(p, _features(d))
    return (dtype, ghost, tile), grams if ghost else _gradient_tiles(tile, p, d)


def _cheaper(shape: Shape, large: bool) -> tuple[bool, Tile]:
    """Whether Gram matrices take fewer multiplications than the gradient, and the tile to use."""
    dtype, tokens, p, d = shape
    gradient = _gradient_tile(dtype, p, d, large and 2 * tokens <= DEEPEST)
    gram = _gradient_tile(dtype, tokens, tokens, large and min(p, _features(d)) + d <= DEEPEST)
    gram = SMALL if gram is THIN else gram
    side, depth = ceil_div(tokens, gram.rows), ceil_div(tokens, gradient.depth) * gradient.depth
    by_grams = side * (side + 1) // 2 * gram.rows**2 * (p + ceil_div(p, _features(d)) * d)
    by_gradient = _gradient_tiles(gradient, p, d) * gradient.rows * gradient.cols * depth
    return (True, gram) if by_grams < by_gradient else (False, gradient)


@functools.lru_cache(maxsize=64)
def _norm_schedules(shapes: tuple[Shape, ...], large: bool) -> tuple[Schedule, Schedule]:
    """In float32, unless an operand is wider, and in float64. The second has the words of both."""
    ways = [(shape, *_cheaper(shape, large)) for shape in shapes]
    wide = any(shape[0] == torch.float64 for shape in shapes)
    single = schedule([] if wide else [_norm_work(*way) for way in ways], NORM_RECORD)
    again = [_norm_work(shape, ghost, DOUBLE) for shape, ghost, _ in ways]
    return single, schedule(again, NORM_RECORD, single.words)


@functools.lru_cache(maxsize=64)
def _sum_schedule(shapes: tuple[Shape, ...]) -> Schedule:
    work = []
    for dtype, tokens, p, d in shapes:
        by_example = dtype.itemsize == 2 and tokens >= 16
        tile = _gradient_tile(dtype if by_example else _wide(dtype), p, d, d % 4 == 0)
        work.append(((dtype, by_example, tile), _gradient_tiles(tile, p, d)))
    return schedule(work, SUM_RECORD)


def _fitted(tile: Tile, roomy: Tile, device: torch.device) -> Tile:
    needs = roomy.stages * roomy.depth * (roomy.rows + roomy.cols) * 2
    return roomy if tile is LARGE and needs <= triton_launch.shared_bytes(device) else tile


def _wide(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


def _describe(pairs: Sequence[Pair]) -> tuple[tuple[Shape, ...], list[list[int]], list[Tensor]]:
    """Each pair's shape and record, and the tensors that must outlive the launches."""
    tensors: list[Tensor] = []
    shapes, records = [], []
    for left, right in pairs:
        dtype = left.dtype
        if dtype != right.dtype:
            dtype = torch.promote_types(dtype, right.dtype)
        tensors += cast(left, dtype), cast(right, dtype)
        _, tokens, p = left.shape
        shapes.append((dtype, tokens, p, right.shape[2]))
    tensors = aligned(tensors)
    for left, right, (_, tokens, p, d) in zip(tensors[::2], tensors[1::2], shapes, strict=True):
        words = left.data_ptr(), *left.stride()[:2], p, right.data_ptr(), *right.stride()[:2], d
        records.append([*words, tokens])
    return tuple(shapes), records, tensors


def sq_norms(pairs: Sequence[Pair], *, exact: bool = False) -> Tensor:
    """With `exact`, slower, raised by no more than SAFETY, and in the pairs' compute dtype."""
    shapes, described, tensors = _describe(
        [pair if pair[0].shape[2] >= pair[1].shape[2] else pair[::-1] for pair in pairs]
    )
    like, (single, double) = tensors[0], _norm_schedules(shapes, not exact)
    batch, table = like.shape[0], double.upload(described, like.device)
    unsettled: tuple[Tensor | None, int] = None, 0
    if single.launches:
        slots, before = sum(each.tiles for each in single.launches), 0
        sums = bounds.new_sums(like, slots)
        for (dtype, ghost, tile), at, records, tiles in single.launches:
            loss = TRUNCATION.value if tile is LARGE else ROUNDING.value / tile.depth * (not exact)
            arguments = table, at, records, batch, sums, before, slots, loss, TYPES[dtype], ghost
            fitted = _fitted(tile, ROOMY_NORMS, like.device)
            launch(_norm_tiles, (batch * tiles,), *arguments, *fitted[:3], **fitted.options)
            before += tiles
        if exact:
            norms, unsettled = sums.new_empty(batch), (sums, slots)
        else:
            norms = bounds.settle(sums, bounds.NEGLIGIBLE)
    else:
        norms = bounds.all_doubtful(like)
    slots, before = sum(min(each.tiles, WORKERS) for each in double.launches), 0
    sums = bounds.new_sums(like, slots)
    for (dtype, ghost, tile), at, records, tiles in double.launches:
        grid = batch, min(tiles, WORKERS)
        redo = (
            table,
            at,
            records,
            tiles,
            norms,
            sums,
            before,
            slots,
            *unsettled,
            TYPES[dtype],
            ghost,
        )
        launch(_float64_norm_tiles, grid, *redo, tile.rows, tile.depth, **tile.options)
        before += grid[1]
    return bounds.amend(norms, sums, compute_dtype(*tensors) if exact else torch.float64)


def weighted_sums(pairs: Sequence[Pair], factors: Tensor, *, each: bool = False) -> list[Tensor]:
    """[p, d] for each pair, or with `each` [B, p, d], which keeps the examples apart."""
    if not pairs:
        return []
    swapped = [left.shape[2] <= THIN.cols < right.shape[2] for left, right in pairs]
    shapes, described, tensors = _describe(
        [pair[::-1] if swap else pair for pair, swap in zip(pairs, swapped, strict=True)]
    )
    like, plan, sums = tensors[0], _sum_schedule(shapes), []
    leading = like.shape[:1] if each else ()
    for (dtype, _, p, d), record, swap in zip(shapes, described, swapped, strict=True):
        sums.append(like.new_empty((*leading, *((d, p) if swap else (p, d))), dtype=_wide(dtype)))
        record += sums[-1].data_ptr(), *((1, p) if swap else (d, 1))
    table = plan.upload(described, like.device)
    outputs, examples = (like.shape[0], 1) if each else (1, like.shape[0])
    for (dtype, by_example, tile), at, records, tiles in plan.launches:
        scales = cast(factors, _wide(dtype)).contiguous()
        arguments = table, at, records, outputs, examples, scales, TYPES[dtype], by_example
        fitted = _fitted(tile, ROOMY_SUMS, like.device)
        launch(_sum_tiles, (outputs * tiles,), *arguments, *fitted[:3], **fitted.options)
    return sums
