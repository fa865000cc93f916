"""csrc/cuda/streaming.cuh and csrc/common in Triton, for machines without nvcc."""

import triton
import triton.language as tl
from torch import Tensor

from . import table as layout
from .streaming import Streaming
from .table import Table
from .triton_launch import TYPES, launch, rounded, widened

HEADER, ENTRY, VIEW = (
    tl.constexpr(layout.HEADER),
    tl.constexpr(layout.ENTRY),
    tl.constexpr(layout.VIEW),
)
BLOCK = tl.constexpr(2048)  # 128 ChaCha20 blocks: one for each thread of four warps


@triton.jit
def _entry(table: tl.tensor) -> tl.tensor:
    low, high = tl.full((), 0, tl.int64), tl.load(table + 7)
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(table + HEADER + middle * ENTRY) <= tl.program_id(0)
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    return table + HEADER + low * ENTRY


@triton.jit
def _pointers(
    entry: tl.tensor, INDEX: tl.constexpr, cols: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    view = entry + 3 + INDEX * VIEW
    offsets, stride = tl.zeros_like(cols), tl.load(view + 5)
    for axis in range(3):
        size = tl.load(view + 2 + axis)
        if size != 0:
            offsets += cols % size * stride
            cols, stride = cols // size, tl.load(view + 6 + axis)
    return tl.load(view).to(tl.pointer_type(TYPE)) + offsets + cols * stride


@triton.jit
def _header_float(table: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return tl.load(table + INDEX).to(tl.float64, bitcast=True)


@triton.jit(do_not_specialize=["rows"])
def _row_sums(
    table: tl.tensor,
    partial: tl.tensor,
    rows: tl.int64,
    TYPE: tl.constexpr,
    SEED: tl.constexpr,
    NOISY: tl.constexpr,
) -> None:
    entry = _entry(table)
    cols = (tl.program_id(0) - tl.load(entry)) * BLOCK + tl.arange(0, BLOCK)
    inside, source, row_stride = (
        cols < tl.load(entry + 1),
        _pointers(entry, 0, cols, TYPE),
        tl.load(entry + 4),
    )
    if SEED is not None:
        seed = widened(tl.load(_pointers(entry, 1, cols, SEED), inside, 0), tl.float64)
        twice_noise = 2 * (
            widened(tl.load(_pointers(entry, 2, cols, NOISY), inside, 0), tl.float64) - seed
        )
    for step in range(tl.program_id(1), rows, tl.num_programs(1)):
        row = tl.cast(step, tl.int64)
        x = widened(tl.load(source + row * row_stride, inside, 0), tl.float64)
        if SEED is not None:
            terms = (seed - x) * ((seed - x) + twice_noise)
        else:
            terms = (x * _header_float(table, 6)) * (x * _header_float(table, 6))
        tl.store(partial + row * tl.num_programs(0) + tl.program_id(0), tl.sum(terms))


@triton.jit
def _mix(
    total: tl.tensor, addend: tl.tensor, other: tl.tensor, BITS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    total += addend
    other ^= total
    return total, (other << BITS) | (other >> (32 - BITS))


@triton.jit
def _quarter_round(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple[tl.tensor, ...]:
    a, d = _mix(a, b, d, 16)
    c, b = _mix(c, d, b, 12)
    a, d = _mix(a, b, d, 8)
    c, b = _mix(c, d, b, 7)
    return a, b, c, d


@triton.jit
def _halves(words: tl.tensor) -> tuple[tl.tensor, ...]:
    return words.to(tl.uint32), (words >> 32).to(tl.uint32)


@triton.jit
def _gaussian_pair(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Spelled out as on the CPU: the hardware's own log and sine are too coarse to match it."""
    fine = (((a & 0xFF) << 8) | (b & 0xFF)).to(tl.float32) + 0.5
    uniform = (a >> 8).to(tl.float32) * 2.0**-24 + fine * 2.0**-40
    bits = uniform.to(tl.int32, bitcast=True) + (0x3F800000 - 0x3F3504F3)
    m = ((bits & 0x007FFFFF) + 0x3F3504F3).to(tl.float32, bitcast=True)
    s = tl.div_rn(m - 1, m + 1)
    q = s * s
    series = 2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9))))
    radius = tl.sqrt_rn(0 - (((bits >> 23) - 127).to(tl.float32) * 0.69314718 + s * series))
    t = (((b >> 8) & 0x3FFFFF).to(tl.float32) - (2.0**21 - 0.5)) * (1.5707963 / 2.0**22)
    q = t * t
    sin = t + t * q * (-1 / 6 + q * (1 / 120 + q * (-1 / 5040 + q * (1 / 362880))))
    cos = 1 + q * (-1 / 2 + q * (1 / 24 + q * (-1 / 720 + q * (1 / 40320))))
    first, second = radius * (cos - sin), radius * (cos + sin)
    return tl.join(
        tl.where(b >> 31 != 0, -first, first), tl.where((b >> 30) & 1 != 0, -second, second)
    )


@triton.jit
def _noise(table: tl.tensor, position: tl.tensor, layer: tl.tensor) -> tl.tensor:
    """BLOCK values from `position`, a multiple of 256."""
    blocks = (position // 16 + tl.arange(0, BLOCK // 16)) | (tl.cast(layer, tl.int64) << 62)
    zero, none = tl.zeros(blocks.shape, tl.uint32), tl.zeros_like(blocks)
    s0, s1, s2, s3 = zero + 0x61707865, zero + 0x3320646E, zero + 0x79622D32, zero + 0x6B206574
    s4, s5 = _halves(none + tl.load(table))
    s6, s7 = _halves(none + tl.load(table + 1))
    s8, s9 = _halves(none + tl.load(table + 2))
    s10, s11 = _halves(none + tl.load(table + 3))
    s12, s13 = _halves(blocks)
    s14, s15 = _halves(none + tl.load(table + 4))
    x0, x1, x2, x3, x4, x5, x6, x7 = s0, s1, s2, s3, s4, s5, s6, s7
    x8, x9, x10, x11, x12, x13, x14, x15 = s8, s9, s10, s11, s12, s13, s14, s15
    for _ in range(10):
        x0, x4, x8, x12 = _quarter_round(x0, x4, x8, x12)
        x1, x5, x9, x13 = _quarter_round(x1, x5, x9, x13)
        x2, x6, x10, x14 = _quarter_round(x2, x6, x10, x14)
        x3, x7, x11, x15 = _quarter_round(x3, x7, x11, x15)
        x0, x5, x10, x15 = _quarter_round(x0, x5, x10, x15)
        x1, x6, x11, x12 = _quarter_round(x1, x6, x11, x12)
        x2, x7, x8, x13 = _quarter_round(x2, x7, x8, x13)
        x3, x4, x9, x14 = _quarter_round(x3, x4, x9, x14)
    low = tl.join(
        tl.join(_gaussian_pair(x0 + s0, x1 + s1), _gaussian_pair(x2 + s2, x3 + s3)),
        tl.join(_gaussian_pair(x4 + s4, x5 + s5), _gaussian_pair(x6 + s6, x7 + s7)),
    )
    high = tl.join(
        tl.join(_gaussian_pair(x8 + s8, x9 + s9), _gaussian_pair(x10 + s10, x11 + s11)),
        tl.join(_gaussian_pair(x12 + s12, x13 + s13), _gaussian_pair(x14 + s14, x15 + s15)),
    )
    # [group, block, the word's bits from the lowest] -> [group, word, block]
    values = tl.reshape(tl.join(low, high), (BLOCK // 256, 16, 2, 2, 2, 2))
    return tl.reshape(tl.permute(values, (0, 5, 4, 3, 2, 1)), (BLOCK,))


@triton.jit(do_not_specialize=["rows"])
def _noised_sums(
    table: tl.tensor, factors: tl.tensor, rows: tl.int64, TYPE: tl.constexpr, OUT: tl.constexpr
) -> None:
    WIDE: tl.constexpr = tl.float64 if tl.float64 == TYPE else tl.float32
    entry = _entry(table)
    position = tl.load(entry + 2)
    first = (tl.program_id(0) - tl.load(entry)) * BLOCK - position % 256
    cols = first + tl.arange(0, BLOCK)
    inside = (cols >= 0) & (cols < tl.load(entry + 1))
    source, row_stride = _pointers(entry, 0, cols, TYPE), tl.load(entry + 4)
    total = tl.zeros((BLOCK,), WIDE)
    for step in range(rows):
        row = tl.cast(step, tl.int64)
        factor = tl.full((), 1, WIDE)
        if factors is not None:
            factor = tl.load(factors + row).to(WIDE)
        if factor != 0:  # 0 * NaN would poison the sum
            total += factor * widened(tl.load(source + row * row_stride, inside, 0), WIDE)
    std = _header_float(table, 5).to(WIDE)
    if std != 0:
        for layer in range(3 if tl.float64 == TYPE else 1):
            total += std * _noise(table, position + first, layer).to(WIDE)
            std *= 2.0**-22
    total *= _header_float(table, 6).to(WIDE)
    tl.store(_pointers(entry, 1, cols, OUT), rounded(total, OUT), inside)


def row_sums(table: Table, rows: int, partial: Tensor) -> None:
    # Sixteen rows share a block's reads of the seed, if that leaves enough blocks to fill the chip.
    bands = max(triton.cdiv(rows, 16), min(rows, 2048 // table.blocks) if partial.is_cuda else 1)
    types = [*(TYPES[dtype] for dtype in table.dtypes), None, None]
    launch(
        _row_sums,
        (table.blocks, min(bands, 65535)),
        table.words,
        partial,
        rows,
        *types[:3],
        num_warps=8,
    )


def noised_sums(table: Table, rows: int, factors: Tensor | None) -> None:
    types = [TYPES[dtype] for dtype in table.dtypes]
    launch(_noised_sums, (table.blocks,), table.words, factors, rows, *types)


streaming = Streaming(row_sums, noised_sums, block=BLOCK.value, align=256)
