"""The table through which one launch covers many tensors. csrc/cuda/table.cuh has its structs."""

import functools
import math
import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .capture import GraphRecorder, capturing, pinned

HEADER, ENTRY, VIEW = 99, 30, 9
MOST_AXES = 4

Kind = tuple[tuple[torch.dtype, ...], bool]  # a table's `dtypes` and `strided`
Layout = tuple[torch.dtype, Sequence[int], Sequence[int]]  # with the shape and the strides
Words = Sequence[int] | np.ndarray


def _axes(shape: Sequence[int], strides: Sequence[int], first: int) -> list[tuple[int, int]]:
    """(size, stride) of the dimensions from `first` on, fastest first, merged where they can be."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape[first:][::-1], strides[first:][::-1], strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        elif size != 1:
            axes.append((size, stride))
    return axes or [(1, 1)]


def describable(tensors: Iterable[Tensor], *, batched: bool) -> list[Tensor]:
    return [
        t
        if t.is_contiguous() or len(_axes(t.shape, t.stride(), batched)) <= MOST_AXES
        else t.contiguous()
        for t in tensors
    ]


def _view(shape: Sequence[int], strides: Sequence[int], batched: bool) -> list[int]:
    """With no address yet."""
    sizes, steps = zip(*_axes(shape, strides, batched), strict=True)
    padding, row_stride = [0] * (MOST_AXES - len(sizes)), strides[0] if batched else 0
    return [0, row_stride, *sizes[:-1], *padding, *steps, *padding]


class AddressTable(NamedTuple):
    words: Tensor
    blocks: int
    dtypes: tuple[torch.dtype, ...]  # of each view
    strided: bool  # some row's values are not adjacent
    noised: bool


def bits(value: float) -> int:
    return struct.unpack("q", struct.pack("d", value))[0]


def settings(
    key: Tensor | None = None,
    std: float = 0.0,
    scale: float = 1.0,
    earlier: Sequence[tuple[Tensor, float]] = (),
) -> list[int]:
    """The header, all but its last word."""
    words = [*([0] * 5 if key is None else key.tolist()), bits(std), bits(scale), len(earlier)]
    for band, weight in earlier:
        words += *band.tolist(), bits(weight)
    if len(words) >= HEADER:
        raise ValueError(f"a table has no room for {len(earlier)} earlier draws")
    return words + [0] * (HEADER - 1 - len(words))


class _Form(NamedTuple):
    """A table without its settings and its addresses."""

    words: np.ndarray
    members: list[int]
    blocks: int
    kind: Kind


@functools.lru_cache(maxsize=256)
def _forms(
    layouts: tuple[tuple[Layout, ...], ...],
    batched: bool,
    block: int,
    align: int,
    position: int | None,
) -> list[_Form]:
    entries: dict[Kind, dict[int, list[int]]] = {}
    blocks: dict[Kind, int] = {}
    unused, place = [0] * VIEW * (3 - len(layouts)), position or 0
    for index, group in enumerate(zip(*layouts, strict=True)):
        dtypes, shapes, strides = zip(*group, strict=True)
        if not (width := math.prod(shapes[0][batched:])):
            continue
        views = [_view(shapes[i], strides[i], batched and i == 0) for i in range(len(group))]
        kind = dtypes, any(view[2:6] != [0, 0, 0, 1] for view in views)
        first, words = blocks.get(kind, 0), [word for view in views for word in view]
        entries.setdefault(kind, {})[index] = [first, width, place, *words, *unused]
        blocks[kind] = first - (width + place % align) // -block
        place += 0 if position is None else width
    forms = []
    for kind, own in entries.items():
        words = [*settings(), len(own), *(word for entry in own.values() for word in entry)]
        forms.append(_Form(np.array(words, np.int64), list(own), blocks[kind], kind))
    return forms


def tables(
    views: Sequence[Sequence[Tensor]],
    batched: bool,
    header: list[int],
    block: int,
    align: int = 1,
    position: int | None = None,
) -> Iterator[AddressTable]:
    """One table for each kind, from up to three lists of tensors. If `batched`, those of
    the first list are rows, each of the size of its partners in the others.

    `position` is the first tensor's in the noise stream, if there is noise. A tensor's blocks then
    start at a multiple of `align` in it, before column 0.
    """
    layouts = tuple(tuple([(t.dtype, t.shape, t.stride()) for t in tensors]) for tensors in views)
    addresses = np.array([[t.data_ptr() for t in tensors] for tensors in views], np.int64).T
    send = kept if position is None else upload  # no two draws have the same header
    for form in _forms(layouts, batched, block, align, position):
        words = form.words.copy()
        words[: HEADER - 1] = header
        entries = words[HEADER:].reshape(-1, ENTRY)
        entries[:, 3 : 3 + VIEW * len(views) : VIEW] = addresses[form.members]
        yield AddressTable(
            send(words, views[0][0].device), form.blocks, *form.kind, position is not None
        )


def _packed(words: Words) -> bytes:
    return (words if isinstance(words, np.ndarray) else array("q", words)).tobytes()


def _sent(packed: bytes, device: torch.device) -> Tensor:
    staged = torch.frombuffer(bytearray(packed or bytes(8)), dtype=torch.int64)
    staged = pinned(staged) if device.type == "cuda" else staged
    return (staged if packed else staged[:0]).to(device, non_blocking=True)


_sent_once = functools.lru_cache(maxsize=128)(_sent)


def upload(words: Words, device: torch.device) -> Tensor:
    """The words as int64 on the device, without waiting for it."""
    if GraphRecorder.tables:
        placed = GraphRecorder.tables.place([int(word) for word in words])
        if placed is not None and capturing():
            return placed
    return _sent(_packed(words), device)


def kept(words: Words, device: torch.device) -> Tensor:
    """`upload` for words that are likely to come again, as addresses do in a loop. Nothing may
    write to the result.

    Only the default stream keeps them. Another might read them before they arrive or after they
    are dropped, and torch.compile rehearses its CUDA graphs on one where nothing may stay behind.
    """
    elsewhere = device.type == "cuda" and torch.cuda.current_stream(device).cuda_stream != 0
    if elsewhere or GraphRecorder.tables or capturing():
        return upload(words, device)
    return _sent_once(_packed(words), device)
