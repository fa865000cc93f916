"""The table through which one launch covers many tensors. csrc/cuda/table.cuh has its structs."""

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

HEADER, ENTRY, VIEW = 8, 30, 9
MOST_AXES = 4


def column_axes(tensor: Tensor) -> list[tuple[int, int]]:
    """(size, stride) of the dimensions after the first, fastest first, merged where they can be."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(tensor.shape[:0:-1], tensor.stride()[:0:-1], strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        elif size != 1:
            axes.append((size, stride))
    return axes or [(1, 1)]


def describable(tensor: Tensor) -> Tensor:
    return (
        tensor
        if tensor.is_contiguous() or len(column_axes(tensor)) <= MOST_AXES
        else tensor.contiguous()
    )


def _view(tensor: Tensor) -> list[int]:
    if tensor.is_contiguous():
        return [tensor.data_ptr(), tensor.shape[1:].numel(), 0, 0, 0, 1, 0, 0, 0]
    sizes, strides = zip(*column_axes(tensor), strict=True)
    padding = [0] * (MOST_AXES - len(sizes))
    return [tensor.data_ptr(), tensor.stride(0), *sizes[:-1], *padding, *strides, *padding]


class Table(NamedTuple):
    words: Tensor
    blocks: int
    dtypes: tuple[torch.dtype, ...]  # of each view


def tables(
    groups: Sequence[Sequence[Tensor]],
    block: int,
    *,
    align: int = 1,
    key: Tensor | None = None,
    std: float = 0.0,
    scale: float = 1.0,
    position: int = 0,
) -> Iterator[Table]:
    """One table for each mix of dtypes. A group is up to three [rows, ...] tensors of one width.

    With `align`, a group's blocks start at a multiple of it in the noise stream, before column 0.
    """
    entries: defaultdict[tuple[torch.dtype, ...], list[int]] = defaultdict(list)
    blocks: defaultdict[tuple[torch.dtype, ...], int] = defaultdict(int)
    for group in groups:
        if width := group[0].shape[1:].numel():
            dtypes = tuple(tensor.dtype for tensor in group)
            views = [word for tensor in group for word in _view(tensor)]
            entries[dtypes] += [
                blocks[dtypes],
                width,
                position,
                *views,
                *[0] * (3 * VIEW - len(views)),
            ]
            blocks[dtypes] += -(-(width + position % align) // block)
            position += width
    header = [
        *([0] * 5 if key is None else key.tolist()),
        *struct.unpack("qq", struct.pack("dd", std, scale)),
    ]
    device = groups[0][0].device
    for dtypes, words in entries.items():
        yield Table(upload([*header, len(words) // ENTRY, *words], device), blocks[dtypes], dtypes)


def upload(words: list[int], device: torch.device) -> Tensor:
    """The words as int64 on the device, without waiting for it."""
    staged = torch.tensor(words, device="cpu")
    staged = staged.pin_memory() if device.type == "cuda" else staged
    return staged.to(device, non_blocking=True)
