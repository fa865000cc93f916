"""Digests by which trained tensors are known again, whatever their names.

Noise moves every trained weight, so a few values stand for a tensor, and the cost does not grow
with its size. They are its first and last values, which one rank of a sharded model holds whole.
"""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..fsdp.sharding import local

LENGTH = 64
# So many new values do not come out equal by chance, or by an initialisation with constants.
ENOUGH_IN_FLOAT32, ENOUGH_IN_HALF = 2, 12


class Sample(NamedTuple):
    shape: tuple[int, ...]
    values: np.ndarray  # [as it is, in bfloat16, in float16] by [first, last] by place

    def moved_from(self, start: "Sample") -> np.ndarray:
        """Where the values are neither those of `start` nor a cast of them."""
        if self.shape != start.shape:  # resized or sharded since, so the places do not compare
            return np.zeros(self.values.shape, bool)
        return (self.values[:, None] != start.values).all(1)


def sample(tensor: object) -> Sample | None:
    """None for what cannot be trained, or has no values yet."""
    if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
        return None
    own = local(tensor.detach())
    if not own.is_floating_point() or own.is_meta or own.layout != torch.strided:
        return None
    if own.numel() and type(own) is Tensor and not own.untyped_storage().size():  # freed by FSDP
        return None
    flat = own.reshape(-1)
    ends = torch.stack([flat[:LENGTH].float(), flat[-LENGTH:].float()]).cpu()
    casts = torch.stack([ends, ends.bfloat16().float(), ends.half().float()])
    return Sample(tuple(own.shape), casts.numpy())


def checksum(tensor: Tensor) -> int | None:
    """Of all its bits, and the same on any device. None where they cannot be read."""
    own = None if nn.parameter.is_lazy(tensor) else local(tensor.detach())
    if own is None or type(own) is not Tensor or own.is_meta or own.layout != torch.strided:
        return None
    bits = own.contiguous().view(-1).view(torch.uint8 if own.element_size() == 1 else torch.int16)
    return int(sum(piece.sum() for piece in bits.split(2**24)))


def _digest(values: np.ndarray) -> bytes:
    return hashlib.blake2b(values.tobytes(), digest_size=12).digest()


def to_find(found: Sample) -> set[bytes]:
    return set(map(_digest, found.values[0]))


def to_keep(trained: Sample, start: Sample) -> set[bytes]:
    """Also of its casts. None are of values that public weights could have too."""
    values, moved = trained.values, trained.moved_from(start)
    precise = (values != values[1]) & (values != values[2])
    return {
        _digest(values[place])
        for place in np.ndindex(values.shape[:2])
        if _distinct(values[place][moved[place] & precise[place]]) >= ENOUGH_IN_FLOAT32
        or _distinct(values[place][moved[place]]) >= ENOUGH_IN_HALF
    }


def _distinct(values: np.ndarray) -> int:
    """Without the sign, which is all that differs after Adam's first step from zero."""
    return len(set(np.abs(values[np.isfinite(values)]).tolist()))
