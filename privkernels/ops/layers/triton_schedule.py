"""One launch for many tensors. A table holds a record of each tensor's address and strides, and
after the records, for each launch, where each record's tiles begin."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._checks import new_result
from .._gpu import table as tables
from .._gpu.triton_launch import TYPES, ceil_div, launch, span, widened

ROWS, COLS = tl.constexpr(32), tl.constexpr(128)
RECORD = 7  # of a copy or a sum: the source's address, strides, tokens and width; the target
_BITS = {2: tl.int16, 4: tl.int32, 8: tl.int64}


class Launch(NamedTuple):
    kind: Any  # what its records have in common, and its kernel is compiled for
    at: int
    records: int
    tiles: int


class Schedule(NamedTuple):
    words: list[int]
    launches: list[Launch]

    def upload(self, records: Iterable[Iterable[int]], device: torch.device) -> Tensor:
        return tables.kept([*itertools.chain.from_iterable(records), *self.words], device)


def schedule(work: Iterable[tuple[Any, int]], record: int, after: Sequence[int] = ()) -> Schedule:
    """From each record's kind and number of tiles, and the words in a record. It may follow the
    words of another schedule for the same records."""
    work, groups = list(work), defaultdict(list)
    for index, (kind, tiles) in enumerate(work):
        groups[kind].append((tiles, index * record))
    words, launches = list(after), []
    for kind, members in groups.items():
        counts, places = zip(*members, strict=True)
        launches.append(Launch(kind, len(work) * record + len(words), len(members), sum(counts)))
        words += [*itertools.accumulate(counts, initial=0), *places]
    return Schedule(words, launches)


@triton.jit
def locate(
    table: tl.tensor, at: tl.tensor, records: tl.tensor, tile: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The record that a launch's tile belongs to, its first tile, and its number of tiles."""
    index = tl.zeros((), tl.int32)
    for step in range(tl.cdiv(records, 256)):  # one wait for memory, where bisection takes eight
        k = step * 256 + tl.arange(0, 256)
        ends = tl.load(table + at + 1 + k, k < records, 2**62)
        index += tl.sum((ends <= tile).to(tl.int32))
    first, end = tl.load(table + at + index), tl.load(table + at + index + 1)
    record = table + tl.load(table + at + records + 1 + index)
    return record, first.to(tl.int32), (end - first).to(tl.int32)


@triton.jit
def next_tile(
    table: tl.tensor, at: tl.tensor, records: tl.tensor, batch: tl.tensor
) -> tuple[tl.tensor, ...]:
    """This program's record, example and tile, and the record's first tile. An example's tiles
    run side by side, so that they find each other's loads in the cache."""
    record, first, tiles = locate(table, at, records, tl.program_id(0) // batch)
    own = tl.program_id(0) - first * batch
    return record, (own // tiles).to(tl.int64), own % tiles, first


def is_aligned(tensor: Tensor) -> bool:
    """Whether [B, T, width] can be read 16 bytes at a time."""
    example, token, feature = tensor.stride()
    sizes = (example | token | tensor.shape[2]) * tensor.element_size()
    return feature == 1 and not (sizes | tensor.data_ptr()) & 15


def _records(sources: Sequence[Tensor], outs: Sequence[Tensor]) -> Iterator[tuple[int, ...]]:
    for source, out in zip(sources, outs, strict=True):
        yield source.data_ptr(), *source.stride(), *source.shape[1:], out.data_ptr()


@triton.jit(do_not_specialize=["at", "records", "batch"])
def _copy_padded(
    table: tl.tensor, at: tl.tensor, records: tl.tensor, batch: tl.tensor, BITS: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """UNIT says that the features' stride is 1, so that neighbouring threads take neighbours."""
    VECTOR: tl.constexpr = 128 // BITS.primitive_bitwidth
    record, b, tile, _ = next_tile(table, at, records, batch)
    tokens, width = tl.load(record + 4), tl.load(record + 5)
    across, padded = tl.cdiv(width, COLS), tl.cdiv(width, VECTOR) * VECTOR
    t, f = span(tile // across, ROWS)[:, None], span(tile % across, COLS)[None, :]
    source = tl.load(record).to(tl.pointer_type(BITS)) + b * tl.load(record + 1)
    offsets = t * tl.load(record + 2) + (f if UNIT else f * tl.load(record + 3))
    values = tl.load(source + offsets, (t < tokens) & (f < width), 0)
    out = tl.multiple_of(tl.load(record + 6).to(tl.pointer_type(BITS)), 16)
    tl.store(out + (b * tokens + t) * padded + f, values, (t < tokens) & (f < padded))


def aligned(tensors: list[Tensor]) -> list[Tensor]:
    """Each [B, T, width] itself if it is aligned, or else a copy whose rows end in zeros.

    A product reads its operands many times, and cannot prefetch 2-byte loads: one pass over an
    odd one, such as the gradient of 50,257 logits, lets it share the others' kernel."""
    odd = [index for index, tensor in enumerate(tensors) if not is_aligned(tensor)]
    if not odd:
        return tensors
    sources, copies, work = [tensors[index] for index in odd], [], []
    for source in sources:
        (batch, tokens, width), size = source.shape, source.element_size()
        copies.append(source.new_empty((batch, tokens, width + -width % (16 // size))))
        tiles = ceil_div(tokens, ROWS.value) * ceil_div(width, COLS.value)
        work.append(((_BITS[size], source.stride(2) == 1), tiles))
    plan = schedule(work, RECORD)
    table = plan.upload(_records(sources, copies), sources[0].device)
    for kind, at, records, tiles in plan.launches:
        launch(_copy_padded, (batch * tiles,), table, at, records, batch, *kind, num_warps=8)
    replaced = dict(zip(odd, copies, strict=True))
    return [replaced.get(index, tensor) for index, tensor in enumerate(tensors)]


@triton.jit(do_not_specialize=["at", "records", "batch"])
def _token_sums(
    table: tl.tensor, at: tl.tensor, records: tl.tensor, batch: tl.tensor, SOURCE: tl.constexpr,
    TYPE: tl.constexpr, ALIGNED: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    record, b, tile, _ = next_tile(table, at, records, batch)
    source = tl.load(record).to(tl.pointer_type(SOURCE)) + b * tl.load(record + 1)
    stride, tokens, width = tl.load(record + 2), tl.load(record + 4), tl.load(record + 5)
    f = span(tile, COLS)
    if ALIGNED:
        VECTOR: tl.constexpr = 128 // SOURCE.primitive_bitwidth
        stride, width = tl.multiple_of(stride, VECTOR), tl.multiple_of(width, VECTOR)
        columns = tl.multiple_of(source, 16) + f[None, :]
    else:
        columns = source + (f if UNIT else f * tl.load(record + 3))[None, :]
    total = tl.zeros((ROWS, COLS), TYPE)
    for step in range(tl.cdiv(tokens, ROWS)):
        t = span(step, ROWS)[:, None]
        total += widened(
            tl.load(columns + t * stride, (t < tokens) & (f < width)[None, :], 0), TYPE
        )
    out = tl.load(record + 6).to(tl.pointer_type(TYPE))
    tl.store(out + b * width + f, tl.sum(total, 0), f < width)


@functools.lru_cache(maxsize=64)
def _sums_schedule(shapes: tuple[tuple[torch.dtype, bool, bool, int], ...]) -> Schedule:
    return schedule(((shape[:3], ceil_div(shape[3], COLS.value)) for shape in shapes), RECORD)


def token_sums(grads: Sequence[Tensor]) -> list[Tensor]:
    if not grads:
        return []
    batch = grads[0].shape[0]
    sums = [new_result(g.shape[::2], g) for g in grads]
    plan = _sums_schedule(
        tuple((g.dtype, is_aligned(g), g.stride(2) == 1, g.shape[2]) for g in grads)
    )
    table = plan.upload(_records(grads, sums), grads[0].device)
    for (dtype, *layout), at, records, tiles in plan.launches:
        kind = tl.float64 if dtype == torch.float64 else tl.float32
        arguments = table, at, records, batch, TYPES[dtype], kind, *layout
        launch(_token_sums, (batch * tiles,), *arguments, num_warps=8)
    return sums
