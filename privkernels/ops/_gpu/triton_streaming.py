"""csrc/cuda/streaming.cuh and csrc/common in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from ..noise import reference as noise
from . import table as layout
from .streaming import Streaming
from .table import AddressTable, bits
from .triton_launch import INTERPRETED, TYPES, float64_sum, from_bits, launch, rounded, widened

HEADER, ENTRY, VIEW = (
    tl.constexpr(layout.HEADER),
    tl.constexpr(layout.ENTRY),
    tl.constexpr(layout.VIEW),
)
TAIL_BITS, LEVELS, LEVEL_SHIFT, GRID_BITS = map(
    tl.constexpr, (noise.TAIL_BITS, noise.LEVELS, noise.LEVEL_SHIFT, noise.GRID_BITS)
)
LN2 = tl.constexpr(0.69314718)
BLOCK = tl.constexpr(2048)  # 128 ChaCha20 blocks: one for each thread of four warps
# How a block reads a row: in runs of 16 bytes, value by value, or through its strides. The last
# has kernels of its own, since its divisions would take three times the registers from the others.
PACKED, ADJACENT, STRIDED = map(tl.constexpr, range(3))


@triton.jit
def _entry(table: tl.tensor) -> tl.tensor:
    low, high = tl.full((), 0, tl.int64), tl.load(table + HEADER - 1)
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(table + HEADER + middle * ENTRY) <= tl.program_id(0)
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    return table + HEADER + low * ENTRY


@triton.jit
def _strided(view: tl.tensor, cols: tl.tensor) -> tl.tensor:
    offsets, stride = tl.zeros_like(cols), tl.load(view + 5)
    for axis in range(3):
        size = tl.load(view + 2 + axis)
        if size != 0:
            offsets += cols % size * stride
            cols, stride = cols // size, tl.load(view + 6 + axis)
    return offsets + cols * stride


@triton.jit
def _is_packed(
    entry: tl.tensor, INDEX: tl.constexpr, first: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    """Whether each row of this block, if its values are adjacent, is aligned runs of 16 bytes."""
    RUN: tl.constexpr = 128 // TYPE.primitive_bitwidth
    view, end = entry + 3 + INDEX * VIEW, tl.minimum(tl.load(entry + 1), first + BLOCK)
    return (tl.load(view) % 16 == 0) & ((tl.load(view + 1) | first | end) % RUN == 0)


@triton.jit
def _slice(
    entry: tl.tensor, INDEX: tl.constexpr, first: tl.tensor, TYPE: tl.constexpr, WAY: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The block's pointers into row 0, their mask, and the step to the next row. The compiler
    knows nothing of a table's words, and is told by `//` and `*` what divides them."""
    RUN: tl.constexpr = 128 // TYPE.primitive_bitwidth if WAY == PACKED else 1
    view, places = entry + 3 + INDEX * VIEW, tl.arange(0, BLOCK)
    address = tl.load(view).to(tl.pointer_type(TYPE))
    if WAY == PACKED:
        address = tl.multiple_of(address, 16)
    if WAY == STRIDED:
        pointers = address + _strided(view, first + places)
    else:
        pointers = address + first // RUN * RUN + places
    start = tl.maximum(-first, 0).to(tl.int32) // RUN * RUN
    end = tl.minimum(tl.load(entry + 1) - first, BLOCK).to(tl.int32) // RUN * RUN
    return pointers, (places >= start) & (places < end), tl.load(view + 1) // RUN * RUN


@triton.jit
def _header_float(table: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return tl.load(table + INDEX).to(tl.float64, bitcast=True)


@triton.jit
def _sum_rows(
    table: tl.tensor,
    entry: tl.tensor,
    first: tl.tensor,
    partial: tl.tensor,
    rows: tl.tensor,
    TYPE: tl.constexpr,
    SEED: tl.constexpr,
    NOISY: tl.constexpr,
    WAY: tl.constexpr,
) -> None:
    source, inside, row_stride = _slice(entry, 0, first, TYPE, WAY)
    if SEED is not None:
        pointers, mask, _ = _slice(entry, 1, first, SEED, WAY)
        seed = widened(tl.load(pointers, mask, 0), tl.float64)
        pointers, mask, _ = _slice(entry, 2, first, NOISY, WAY)
        twice_noise = 2 * (widened(tl.load(pointers, mask, 0), tl.float64) - seed)
    scale = _header_float(table, 6)
    for step in range(tl.program_id(1), rows, tl.num_programs(1)):
        row = tl.cast(step, tl.int64)
        x = widened(tl.load(source + row * row_stride, inside, 0), tl.float64)
        if SEED is not None:
            terms = (seed - x) * ((seed - x) + twice_noise)
        else:
            terms = (x * scale) * (x * scale)
        tl.store(partial + row * tl.num_programs(0) + tl.program_id(0), tl.sum(terms))


@triton.jit(do_not_specialize=["rows"])
def _row_sums(
    table: tl.tensor,
    partial: tl.tensor,
    rows: tl.int64,
    WAY: tl.constexpr,
    TYPE: tl.constexpr,
    SEED: tl.constexpr,
    NOISY: tl.constexpr,
) -> None:
    entry = _entry(table)
    first = (tl.program_id(0) - tl.load(entry)) * BLOCK
    packed = _is_packed(entry, 0, first, TYPE)
    if SEED is not None:
        packed = packed & _is_packed(entry, 1, first, SEED) & _is_packed(entry, 2, first, NOISY)
    if WAY != STRIDED and packed:
        _sum_rows(table, entry, first, partial, rows, TYPE, SEED, NOISY, PACKED)
    else:
        _sum_rows(table, entry, first, partial, rows, TYPE, SEED, NOISY, WAY)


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
def _joined(w0: tl.tensor, w1: tl.tensor, w2: tl.tensor, w3: tl.tensor) -> tl.tensor:
    return tl.join(tl.join(w0, w1), tl.join(w2, w3))


@triton.jit
def _chacha20(key: tl.tensor, blocks: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each pair's first and second word, as [block, the pair's three bits from the lowest]."""
    zero, none = tl.zeros(blocks.shape, tl.uint32), tl.zeros_like(blocks)
    s0, s1, s2, s3 = zero + 0x61707865, zero + 0x3320646E, zero + 0x79622D32, zero + 0x6B206574
    s4, s5 = _halves(none + tl.load(key))
    s6, s7 = _halves(none + tl.load(key + 1))
    s8, s9 = _halves(none + tl.load(key + 2))
    s10, s11 = _halves(none + tl.load(key + 3))
    s12, s13 = _halves(blocks)
    s14, s15 = _halves(none + tl.load(key + 4))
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
    return (
        tl.join(
            _joined(x0 + s0, x2 + s2, x4 + s4, x6 + s6),
            _joined(x8 + s8, x10 + s10, x12 + s12, x14 + s14),
        ),
        tl.join(
            _joined(x1 + s1, x3 + s3, x5 + s5, x7 + s7),
            _joined(x9 + s9, x11 + s11, x13 + s13, x15 + s15),
        ),
    )


@triton.jit
def _exponent(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Spelled out as on the CPU, like the sine: the hardware's own are too coarse to match it."""
    high = (a >> 8).to(tl.float32)
    low = (((a & 0xFF) << 8) | (b & 0xFF)).to(tl.float32) * 2.0**-16 + 2.0**-17
    biased = ((high + low).to(tl.int32, bitcast=True) + (0x3F800000 - 0x3F3504F3)) >> 23
    unit = ((254 - biased) << 23).to(tl.float32, bitcast=True)
    excess = (high * unit - 1) + low * unit
    s = tl.div_rn(excess, -2 - excess)
    q = s * s
    series = 2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9))))
    return (127 + 24 - biased).to(tl.float32) * LN2 + s * series


@triton.jit
def _directions(b: tl.tensor) -> tuple[tl.tensor, ...]:
    t = (((b >> 8) & 0x3FFFFF).to(tl.float32) - (2.0**21 - 0.5)) * (1.57079633 / 2.0**22)
    q = t * t
    sin = t + t * q * (-1 / 6 + q * (1 / 120 + q * (-1 / 5040 + q * (1 / 362880))))
    cos = 1 + q * (-1 / 2 + q * (1 / 24 + q * (-1 / 720 + q * (1 / 40320))))
    first, second = cos - sin, cos + sin
    return tl.where(b >> 31 != 0, -first, first), tl.where((b >> 30) & 1 != 0, -second, second)


@triton.jit
def _in_stream_order(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    # [group, block, the pair's bits from the lowest, its half] -> [group, word, block]
    values = tl.reshape(tl.join(first, second), (BLOCK // 256, 16, 2, 2, 2, 2))
    return tl.reshape(tl.permute(values, (0, 4, 3, 2, 5, 1)), (BLOCK,))


@triton.jit
def _noise(key: tl.tensor, position: tl.tensor, std: tl.tensor) -> tuple[tl.tensor, ...]:
    """The two factors of BLOCK values' noise from `position`, a multiple of 256."""
    blocks = position // 16 + tl.arange(0, BLOCK // 16)
    exponent = tl.zeros((BLOCK // 16, 2, 2, 2), tl.float32)
    angle, pending = tl.zeros(exponent.shape, tl.uint32), tl.full(exponent.shape, 1, tl.int32)
    level = tl.full((), 0, tl.int64)
    while level < LEVELS:  # one program in 64 has a pair in the tail, and goes round again
        a, b = _chacha20(key, blocks | (level << LEVEL_SHIFT))
        deeper = (level * TAIL_BITS).to(tl.float32) * LN2 + _exponent(a, b)
        exponent, angle = tl.where(pending != 0, deeper, exponent), tl.where(level == 0, b, angle)
        pending = tl.where(a >> (32 - TAIL_BITS) == 0, pending, 0)
        level = tl.where(tl.max(pending) != 0, level + 1, LEVELS)
    radius = tl.sqrt_rn(exponent) * std.to(tl.float32)
    first, second = _directions(angle)
    return _in_stream_order(radius, radius), _in_stream_order(first, second)


@triton.jit
def _noised(total: tl.tensor, radius: tl.tensor, direction: tl.tensor, std: tl.tensor) -> tl.tensor:
    """csrc/common/gaussian.h's Grid."""
    if INTERPRETED or total.dtype == tl.float64:  # the interpreter's fma rounds its product
        exact = radius.to(tl.float64) * direction.to(tl.float64)
        total = (total.to(tl.float64) + exact).to(total.dtype)
    else:
        total = tl.fma(radius, direction, total)
    power = (std.to(tl.int64, bitcast=True) >> 52 << 52).to(tl.float64, bitcast=True)
    whole = (power * 2.0 ** (total.dtype.fp_mantissa_width - GRID_BITS)).to(total.dtype)
    shift = tl.where(tl.abs(total) < whole, tl.where(total < 0, -whole, whole), 0)
    return (total + shift) - shift


@triton.jit
def _weighted_rows(
    entry: tl.tensor,
    first: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    TYPE: tl.constexpr,
    WAY: tl.constexpr,
) -> tl.tensor:
    WIDE: tl.constexpr = tl.float64 if tl.float64 == TYPE else tl.float32
    source, inside, row_stride = _slice(entry, 0, first, TYPE, WAY)
    total = tl.zeros((BLOCK,), WIDE)
    for step in range(rows):
        row = tl.cast(step, tl.int64)
        factor = tl.full((), 1, WIDE)
        if factors is not None:
            factor = tl.load(factors + row).to(WIDE)
        # The load does not wait for the factor. 0 * NaN would poison the sum.
        x = widened(tl.load(source + row * row_stride, inside, 0), WIDE)
        total = tl.where(factor != 0, total + factor * x, total)
    return total


@triton.jit(do_not_specialize=["rows"])
def _noised_sums(
    table: tl.tensor,
    factors: tl.tensor,
    rows: tl.int64,
    NOISE: tl.constexpr,
    WAY: tl.constexpr,
    TYPE: tl.constexpr,
    OUT: tl.constexpr,
) -> None:
    entry = _entry(table)
    position = tl.load(entry + 2)
    first = (tl.program_id(0) - tl.load(entry)) * BLOCK - position % 256
    if WAY != STRIDED and _is_packed(entry, 0, first, TYPE):
        total = _weighted_rows(entry, first, factors, rows, TYPE, PACKED)
    else:
        total = _weighted_rows(entry, first, factors, rows, TYPE, WAY)
    std = _header_float(table, 5)
    if NOISE and std != 0:
        past = tl.zeros((BLOCK,), tl.float32)
        for band in range(tl.load(table + 7)):
            earlier = table + 8 + 6 * band
            radii, turns = _noise(earlier, position + first, std * _header_float(earlier, 5))
            past += radii * turns
        total += past
        radius, direction = _noise(table, position + first, std)
        total = _noised(total, radius, direction, std)
    result = rounded(total * _header_float(table, 6).to(total.dtype), OUT)
    if WAY != STRIDED and _is_packed(entry, 1, first, OUT):
        target, inside, _ = _slice(entry, 1, first, OUT, PACKED)
        tl.store(target, result, inside)
    else:
        target, inside, _ = _slice(entry, 1, first, OUT, WAY)
        tl.store(target, result, inside)


@triton.jit(do_not_specialize=["blocks", "limit", "unit"])
def _clip_factors(
    partial: tl.tensor, norms: tl.tensor, factors: tl.tensor, blocks: tl.int64, limit: tl.int64,
    unit: tl.int64,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    norm = tl.sqrt(float64_sum(partial + row * blocks, blocks)) * from_bits(unit)
    factor = tl.minimum(from_bits(limit) / norm, from_bits(unit))
    tl.store(norms + row, norm)
    tl.store(factors + row, tl.where(norm == norm, factor, 0))


def clip_factors(partial: Tensor, limit: float, unit: float) -> tuple[Tensor, Tensor]:
    rows, blocks = partial.shape
    norms, factors = partial.new_empty(rows), partial.new_empty(rows)
    launch(_clip_factors, (rows,), partial, norms, factors, blocks, bits(limit), bits(unit))
    return norms, factors


def _way(table: AddressTable) -> int:
    return (STRIDED if table.strided else ADJACENT).value


def row_sums(table: AddressTable, rows: int, partial: Tensor) -> None:
    # 32 rows share a block's reads of the seed, if that leaves enough blocks to fill the chip.
    bands = max(-(-rows // 32), min(rows, 2048 // table.blocks) if partial.is_cuda else 1)
    types = [*(TYPES[dtype] for dtype in table.dtypes), None, None]
    launch(
        _row_sums,
        (table.blocks, min(bands, 65535)),
        table.words,
        partial,
        rows,
        _way(table),
        *types[:3],
        num_warps=8 if table.strided else 4,  # fewer threads make fewer exchanges in each sum
    )


def noised_sums(table: AddressTable, rows: int, factors: Tensor | None) -> None:
    types = [TYPES[dtype] for dtype in table.dtypes]
    options = {"maxnreg": 255} if table.strided else {}  # by itself ptxas stops short, and spills
    arguments = table.words, factors, rows, table.noised, _way(table), *types
    launch(_noised_sums, (table.blocks,), *arguments, **options)


streaming = Streaming(row_sums, noised_sums, BLOCK.value, 256, clip_factors)
