"""The table through which one launch covers many tensors. csrc/cuda/table.cuh has its structs."""

import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .capture import Recorder, capturing, pinned

HEADER, ENTRY, VIEW = 99, 30, 9
MOST_AXES = 4

Kind = tuple[tuple[torch.dtype, ...], bool]  # a table's `dtypes` and `strided`


def _axes(tensor: Tensor, first: int) -> list[tuple[int, int]]:
    """(size, stride) of the dimensions from `first` on, fastest first, merged where they can be."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(tensor.shape[first:][::-1], tensor.stride()[first:][::-1], strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        elif size != 1:
            axes.append((size, stride))
    return axes or [(1, 1)]


def describable(tensors: Iterable[Tensor], *, batched: bool) -> list[Tensor]:
    return [
        t if t.is_contiguous() or len(_axes(t, batched)) <= MOST_AXES else t.contiguous()
        for t in tensors
    ]


def _strided_view(tensor: Tensor, batched: bool) -> list[int]:
    sizes, strides = zip(*_axes(tensor, batched), strict=True)
    padding, row_stride = [0] * (MOST_AXES - len(sizes)), tensor.stride(0) if batched else 0
    return [tensor.data_ptr(), row_stride, *sizes[:-1], *padding, *strides, *padding]


class Table(NamedTuple):
    words: Tensor
    blocks: int
    dtypes: tuple[torch.dtype, ...]  # of each view
    strided: bool  # some row's values are not adjacent
    noised: bool


def _bits(value: float) -> int:
    return struct.unpack("q", struct.pack("d", value))[0]


def settings(
    key: Tensor | None = None,
    std: float = 0.0,
    scale: float = 1.0,
    earlier: Sequence[tuple[Tensor, float]] = (),
) -> list[int]:
    """The header, all but its last word."""
    words = [*([0] * 5 if key is None else key.tolist()), _bits(std), _bits(scale), len(earlier)]
    for band, weight in earlier:
        words += *band.tolist(), _bits(weight)
    if len(words) >= HEADER:
        raise ValueError(f"a table has no room for {len(earlier)} earlier draws")
    return words + [0] * (HEADER - 1 - len(words))


def tables(
    views: Sequence[Sequence[Tensor]],
    rows: int | None,
    header: list[int],
    block: int,
    align: int = 1,
    position: int | None = None,
) -> Iterator[Table]:
    """One table for each kind, from up to three lists of tensors. With `rows`, those of
    the first list have that many, each of the size of its partners in the others.

    `position` is the first tensor's in the noise stream, if there is noise. A tensor's blocks then
    start at a multiple of `align` in it, before column 0.
    """
    entries: dict[Kind, list[int]] = {}
    blocks: dict[Kind, int] = {}
    unused, place = [0] * VIEW * (3 - len(views)), position or 0
    mixes = zip(*[[tensor.dtype for tensor in tensors] for tensors in views], strict=True)
    for group, dtypes in zip(zip(*views, strict=True), mixes, strict=True):
        if not (width := group[0].numel() // (rows or 1) if rows != 0 else group[1].numel()):
            continue
        words: list[int] = []
        batched, strided = rows is not None, False
        for tensor in group:
            if tensor.is_contiguous():
                words += tensor.data_ptr(), width * batched, 0, 0, 0, 1, 0, 0, 0
            else:
                words += (view := _strided_view(tensor, batched))
                strided |= view[2:6] != [0, 0, 0, 1]
            batched = False
        first = blocks.get(kind := (dtypes, strided), 0)
        entries.setdefault(kind, []).extend((first, width, place, *words, *unused))
        blocks[kind] = first - (width + place % align) // -block
        place += 0 if position is None else width
    for kind, words in entries.items():
        uploaded = upload([*header, len(words) // ENTRY, *words], views[0][0].device)
        yield Table(uploaded, blocks[kind], *kind, noised=position is not None)


def upload(words: list[int], device: torch.device) -> Tensor:
    """The words as int64 on the device, without waiting for it. No kernel may write to them."""
    if Recorder.tables and (placed := Recorder.tables.place(words)) is not None and capturing():
        return placed
    # torch.tensor would look at each word's type.
    staged = torch.frombuffer(array("q", words or [0]), dtype=torch.int64)
    staged = pinned(staged) if device.type == "cuda" else staged
    return (staged if words else staged[:0]).to(device, non_blocking=True)
