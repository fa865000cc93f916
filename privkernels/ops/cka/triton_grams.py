"""The centred Gram matrices of many layers, in four launches and without a look from the host.

The first finds each column's mean and each layer's spread. The second multiplies the standardised
layers on the tensor cores, one triangle only, and adds up each tile's rows in its epilogue. The
third centres. The fourth redoes in float64 any matrix that was left with too few digits."""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._gpu.table import kept
from .._gpu.triton_launch import (
    TYPES,
    add_product,
    ceil_div,
    float64_sum,
    launch,
    span,
    untraced,
    widened,
)
from ..layers.triton_outer import DOUBLE, SINGLE
from ..layers.triton_schedule import aligned
from . import matrices

# A layer's record: its address, row stride and padded width; its true width, and its first column
# among all the layers'; and its place in the results.
WIDTH, COLUMN, INDEX, RECORD = map(tl.constexpr, range(3, 7))
RESOLVED, VANISHED = tl.constexpr(matrices.RESOLVED), tl.constexpr(matrices.VANISHED)
TILES = {torch.float32: SINGLE, torch.float64: DOUBLE}
SCANNERS = tl.constexpr(256)  # the most programs that share a layer's columns
BAND, RUN = tl.constexpr(16), tl.constexpr(64)  # the rows and columns that are centred at a time


class Layers:
    """A table of the layers' records, in runs of one dtype."""

    def __init__(self, layers: list[Tensor], places: Sequence[int] = ()) -> None:
        flat = [matrices.features(layer)[None] for layer in layers]
        self._aligned = aligned(flat)  # which must outlive the launches
        widths = [x.shape[2] for x in flat]
        *columns, self.columns = itertools.accumulate(widths, initial=0)
        self.n, self.count, self.widest = len(layers[0]), len(layers), max(widths)
        records: dict[torch.dtype, list[int]] = {}
        for i, x in enumerate(self._aligned):
            place = places[i] if places else i
            words = x.data_ptr(), x.stride(1), x.shape[2], widths[i], columns[i], place
            records.setdefault(x.dtype, []).extend(words)
        sizes = [len(words) // RECORD.value for words in records.values()]
        starts = itertools.accumulate(sizes, initial=0)
        self.kinds = list(zip(records, starts, sizes, strict=False))
        self.table = kept([*itertools.chain(*records.values())], layers[0].device)

    def new(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return self.table.new_empty(shape, dtype=dtype)

    def splits(self) -> int:
        """The programs that share a tile's features, where the tiles would not fill the chip."""
        tiles = _triangle(self.n, torch.float32)
        wanted = 512 * self.widest // (tiles * max(self.columns, 1))
        return max(1, min(wanted, self.widest // 512, 64, 4096 // (tiles * self.count)))


def _triangle(n: int, dtype: torch.dtype) -> int:
    side = ceil_div(n, TILES[dtype].rows)
    return side * (side + 1) // 2


@triton.jit
def layer_of(record: tl.tensor, SOURCE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Its address, row stride and padded width, with the alignment that a table does not carry."""
    VECTOR: tl.constexpr = 128 // SOURCE.primitive_bitwidth
    return (
        tl.multiple_of(tl.load(record).to(tl.pointer_type(SOURCE)), 16),
        tl.load(record + 1) // VECTOR * VECTOR,
        tl.load(record + 2) // VECTOR * VECTOR,
    )


@triton.jit
def median_of_three(
    columns: tl.tensor, stride: tl.tensor, n: tl.tensor, inside: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    """A centre for each column that no one sample can move."""
    a = widened(tl.load(columns, inside, 0), TYPE)
    b = widened(tl.load(columns + n // 2 * stride, inside, 0), TYPE)
    c = widened(tl.load(columns + (n - 1) * stride, inside, 0), TYPE)
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@triton.jit
def standardised(
    pointers: tl.tensor, inside: tl.tensor, shift: tl.tensor, unit: tl.tensor
) -> tl.tensor:
    """(x - shift) · unit. A unit below one comes first, or the difference could overflow."""
    down, up = tl.minimum(unit, 1).to(shift.dtype), tl.maximum(unit, 1).to(shift.dtype)
    x = widened(tl.load(pointers, inside, 0), shift.dtype)
    return untraced(tl.where(inside, (x * down - shift * down) * up, 0), pointers.dtype.element_ty)


@triton.jit
def _exponent(value: tl.tensor) -> tl.tensor:
    """Of a positive float64, and otherwise zero."""
    return tl.where(value > 0, (value.to(tl.int64, bitcast=True) >> 52) - 1023, 0)


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 1023) << 52).to(tl.float64, bitcast=True)


@triton.jit(do_not_specialize=["at", "n"])
def _scan_columns(
    table: tl.tensor, at: tl.tensor, means: tl.tensor, spreads: tl.tensor, n: tl.tensor,
    SOURCE: tl.constexpr,
) -> None:  # fmt: skip
    """Each column's mean, and half of the greatest range among a program's columns."""
    TYPE: tl.constexpr = means.dtype.element_ty
    record = table + (at + tl.program_id(1)) * RECORD
    x, stride, width = layer_of(record, SOURCE)
    spread = tl.zeros((64,), tl.float64)
    for block in range(tl.program_id(0), tl.cdiv(width, 64), tl.num_programs(0)):
        k = span(block, 64)
        first = widened(tl.load(x + k, k < width, 0), TYPE)[None, :]
        total = tl.zeros((32, 64), tl.float64)
        low = tl.broadcast_to(first, (32, 64))
        high = low
        for step in range(tl.cdiv(n, 32)):
            i = span(step, 32)[:, None]
            inside = (i < n) & (k[None, :] < width)
            values = widened(tl.load(x + i * stride + k[None, :], inside, 0), TYPE)
            total += values.to(tl.float64)
            values = tl.where(inside, values, first)
            low, high = tl.minimum(low, values), tl.maximum(high, values)
        mean = (tl.sum(total, 0) / n).to(TYPE)
        tl.store(means + tl.load(record + COLUMN) + k, mean, k < tl.load(record + WIDTH))
        half_range = tl.max(high, 0).to(tl.float64) / 2 - tl.min(low, 0).to(tl.float64) / 2
        spread = tl.maximum(spread, half_range)
    own = spreads + tl.load(record + INDEX) * tl.num_programs(0) + tl.program_id(0)
    tl.store(own, tl.max(spread))


@triton.jit
def _spread(spreads: tl.tensor, index: tl.tensor, scanners: tl.tensor) -> tl.tensor:
    k = tl.arange(0, SCANNERS)
    return tl.max(tl.load(spreads + index * scanners + k, k < scanners, 0))


@triton.jit
def _summed(pointers: tl.tensor, inside: tl.tensor, parts: tl.tensor, step: tl.tensor) -> tl.tensor:
    total = tl.load(pointers, inside, 0)
    for part in range(1, parts):
        total += tl.load(pointers + part * step, inside, 0)
    return total


@triton.jit
def _row_totals(row_sums: tl.tensor, i: tl.tensor, n: tl.tensor, parts: tl.tensor) -> tl.tensor:
    total = tl.zeros((8, i.shape[0]), tl.float64)
    for step in range(tl.cdiv(parts, 8)):
        part = span(step, 8)[:, None]
        total += tl.load(row_sums + part * n + i[None, :], (part < parts) & (i[None, :] < n), 0)
    return tl.sum(total, 0)


@triton.jit
def _grand_totals(row_sums: tl.tensor, n: tl.tensor, parts: tl.tensor) -> tuple[tl.tensor, ...]:
    """The sum of a matrix, and roughly the norm of what centring takes from it."""
    total, squares = tl.zeros((RUN,), tl.float64), tl.zeros((RUN,), tl.float64)
    for step in range(tl.cdiv(n, RUN)):
        sums = _row_totals(row_sums, span(step, RUN), n, parts)
        total, squares = total + sums, squares + sums * sums
    return tl.sum(total), tl.sqrt(tl.sum(squares) / n)


@triton.jit
def _centre_band(
    partial: tl.tensor, row_sums: tl.tensor, out: tl.tensor, band: tl.tensor, total: tl.tensor,
    root: tl.tensor, n: tl.tensor, splits: tl.tensor, parts: tl.tensor, unbiased: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Writes some rows of the centred matrix times root², and returns their sum of squares."""
    rows, offset = span(band, BAND), total / (2 * (n - unbiased))
    i, squares = rows[:, None], tl.zeros((BAND, RUN), tl.float64)
    own = (_row_totals(row_sums, rows, n, parts) - offset) / (n - 2 * unbiased)
    for step in range(tl.cdiv(n, RUN)):
        cols = span(step, RUN)
        j, theirs = cols[None, :], (_row_totals(row_sums, cols, n, parts) - offset)
        inside = (i < n) & (j < n)
        values = _summed(partial + i * n + j, inside, splits, n.to(tl.int64) * n).to(tl.float64)
        values = (values - own[:, None] - (theirs / (n - 2 * unbiased))[None, :]) * root * root
        values = tl.where(inside & ((i != j) | (unbiased == 0)), values, 0)
        tl.store(out + i * n + j, values.to(out.dtype.element_ty), inside)
        squares += values * values
    return tl.sum(squares)


@triton.jit(do_not_specialize=["n", "splits", "parts", "unbiased"])
def _centre_bands(
    partial: tl.tensor, row_sums: tl.tensor, grams: tl.tensor, squares: tl.tensor,
    removed: tl.tensor, n: tl.tensor, splits: tl.tensor, parts: tl.tensor, unbiased: tl.tensor,
) -> None:  # fmt: skip
    band, index = tl.program_id(0), tl.program_id(1).to(tl.int64)
    partial, row_sums = partial + index * splits * n * n, row_sums + index * parts * n
    total, lost = _grand_totals(row_sums, n, parts)
    out = grams + index * n * n
    own = _centre_band(partial, row_sums, out, band, total, 1.0, n, splits, parts, unbiased)
    tl.store(squares + index * tl.num_programs(0) + band, own)
    tl.store(removed + index, lost, band == 0)


@triton.jit
def _centre_in_float64(
    partial: tl.tensor, row_sums: tl.tensor, out: tl.tensor, unit: tl.tensor, n: tl.tensor,
    splits: tl.tensor, parts: tl.tensor, unbiased: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """As `matrices.centred`, in one program. Returns the scale."""
    size, largest = n.to(tl.int64) * n, tl.zeros((1024,), tl.float64)
    for step in range(tl.cdiv(size, 1024)):
        k = span(step, 1024)
        largest = tl.maximum(largest, tl.abs(_summed(partial + k, k < size, splits, size)))
    root = _power_of_two(tl.minimum(-(_exponent(tl.max(largest)) >> 1), 1022 - _exponent(unit)))
    total, lost = _grand_totals(row_sums, n, parts)
    squares = tl.zeros((), tl.float64)
    for band in range(tl.cdiv(n, BAND)):
        squares += _centre_band(
            partial, row_sums, out, band, total, root, n, splits, parts, unbiased
        )
    if tl.sqrt(squares) < lost * root * root * VANISHED:
        tl.debug_barrier()
        for step in range(tl.cdiv(size, 1024)):
            k = span(step, 1024)
            tl.store(out + k, 0, k < size)
    return unit * root


@triton.jit(do_not_specialize=["at", "n", "scanners", "unbiased"])
def _gram_tiles(
    table: tl.tensor, at: tl.tensor, means: tl.tensor, spreads: tl.tensor, partial: tl.tensor,
    row_sums: tl.tensor, units: tl.tensor, scales: tl.tensor, arrivals: tl.tensor,
    grams: tl.tensor, squares: tl.tensor, removed: tl.tensor, n: tl.tensor, scanners: tl.tensor,
    unbiased: tl.tensor, SOURCE: tl.constexpr, SIDE: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of one split's Gram matrix and its mirror image, in the type of `partial`.

    With `squares`, it skips a layer whose float32 result stands. With `grams`, the last of a
    layer's programs to arrive centres the matrix, which saves the usual case an idle launch."""
    TYPE: tl.constexpr = partial.dtype.element_ty
    MOST: tl.constexpr = 1022 if means.dtype.element_ty == tl.float64 else 126
    record, splits = table + (at + tl.program_id(2)) * RECORD, tl.num_programs(1)
    index, side = tl.load(record + INDEX), tl.cdiv(n, SIDE)
    spread, due = _spread(spreads, index, scanners), True
    if squares is not None:
        bands = tl.cdiv(n, BAND)
        norm = tl.sqrt(float64_sum(squares + index * bands, bands))
        trusted = norm > tl.load(removed + index) * RESOLVED + 1e-12
        due = tl.where(trusted, False, spread != 0)
    if due:
        unit = _power_of_two(tl.minimum(tl.maximum(-_exponent(spread), -MOST), MOST))
        x, stride, width = layer_of(record, SOURCE)
        row = tl.program_id(0) % side
        col = (row + tl.program_id(0) // side) % side  # each unordered pair once
        rows, cols = span(row, SIDE), span(col, SIDE)
        i, j = rows[:, None], cols[None, :]
        own_means, features = means + tl.load(record + COLUMN), tl.load(record + WIDTH)
        total = tl.zeros((SIDE, SIDE), TYPE)
        for step in range(tl.program_id(1), tl.cdiv(width, DEPTH), splits):
            k = span(step, DEPTH)
            if tl.float64 == TYPE:  # one sample that stands out would move the mean
                shift = median_of_three(x + k, stride, n, k < width, TYPE)
            else:
                shift = tl.load(own_means + k, k < features, 0)
            across, down = k[None, :], k[:, None]
            left = standardised(
                x + i * stride + across, (i < n) & (across < width), shift[None, :], unit
            )
            right = standardised(
                x + j * stride + down, (j < n) & (down < width), shift[:, None], unit
            )
            total = add_product(total, left, right)
        total = tl.where((i == j) & (unbiased != 0), 0, total)
        partial, row_sums = partial + index * splits * n * n, row_sums + index * splits * side * n
        split, inside = tl.program_id(1).to(tl.int64), (i < n) & (j < n)
        tl.store(partial + (split * n + i) * n + j, total, inside & ((row != col) | (i <= j)))
        tl.store(partial + (split * n + j) * n + i, total, inside & ((row != col) | (i < j)))
        wide = total.to(tl.float64)
        tl.store(row_sums + (split * side + col) * n + rows, tl.sum(wide, 1), rows < n)
        if row != col:
            tl.store(row_sums + (split * side + row) * n + cols, tl.sum(wide, 0), cols < n)
        tl.store(units + index, unit)
        if grams is None:
            tl.store(scales + index, unit)
            tl.store(arrivals + index, 0)
        else:
            tl.debug_barrier()  # all the program's stores come before its arrival
            if tl.atomic_add(arrivals + index, 1, sem="acq_rel") == tl.num_programs(0) * splits - 1:
                out, parts = grams + index * n * n, splits * side
                scale = _centre_in_float64(partial, row_sums, out, unit, n, splits, parts, unbiased)
                tl.store(scales + index, scale)


class _Grams:
    def __init__(self, layers: Layers, dtype: torch.dtype) -> None:
        self.layers, self.splits, n, count = layers, layers.splits(), layers.n, layers.count
        self.partial = layers.new(count, self.splits, n, n)
        self.row_sums = layers.new(count, self.parts(torch.float64), n)
        self.units, self.scales = layers.new(count), layers.new(count)
        self.arrivals = layers.new(count, dtype=torch.int32)
        scanners = max(1, min(ceil_div(layers.widest, 64), SCANNERS.value))
        self._columns = layers.new(layers.columns, dtype=dtype), layers.new(count, scanners)
        for source, at, members in layers.kinds:
            arguments = layers.table, at, *self._columns, n, TYPES[source]
            launch(_scan_columns, (scanners, members), *arguments, num_warps=8)

    def parts(self, dtype: torch.dtype) -> int:
        """Of each row's sum."""
        return self.splits * ceil_div(self.layers.n, TILES[dtype].rows)

    def multiply(
        self,
        dtype: torch.dtype,
        unbiased: bool,
        grams: Tensor | None = None,
        first_try: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    ) -> None:
        layers, tile = self.layers, TILES[dtype]
        results = self.partial.view(dtype), self.row_sums, self.units, self.scales, self.arrivals
        sizes = layers.n, self._columns[1].shape[1], int(unbiased)
        for source, at, members in layers.kinds:
            arguments = layers.table, at, *self._columns, *results, grams, *first_try, *sizes
            grid = _triangle(layers.n, dtype), self.splits, members
            constants = TYPES[source], tile.rows, tile.depth
            launch(_gram_tiles, grid, *arguments, *constants, **tile.options)


def centred(layers: Layers, dtype: torch.dtype, unbiased: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The matrices, their scales, and the units in which the features were measured."""
    work, n, count = _Grams(layers, dtype), layers.n, layers.count
    grams = layers.new(count, n, n, dtype=dtype)
    if dtype == torch.float64:
        work.arrivals.zero_()
        work.multiply(dtype, unbiased, grams)
        return grams, work.scales, work.units
    work.multiply(dtype, unbiased)
    bands = ceil_div(n, BAND.value)
    first_try = layers.new(count, bands), layers.new(count)
    arguments = work.partial.view(dtype), work.row_sums, grams, *first_try, n, work.splits
    launch(_centre_bands, (bands, count), *arguments, work.parts(dtype), int(unbiased), maxnreg=255)
    work.multiply(torch.float64, unbiased, grams, first_try)
    return grams, work.scales, work.units


def in_float64(layers: Layers, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The whole Gram matrices of the shifted features in their units, and those units."""
    work = _Grams(layers, dtype)
    work.multiply(torch.float64, False)
    return work.partial.sum(1), work.units
