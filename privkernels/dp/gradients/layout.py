"""Where the examples lie in a tensor."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """Dimension `axis` is [outer, examples, inner] flattened; usually outer = inner = 1."""

    axis: int
    outer: int = 1

    def split(self, tensor: Tensor, examples: int) -> Tensor:
        """[examples, ...], where each slice is the tensor that a batch of one would have had."""
        if self.axis == 0 and self.outer == 1:
            return tensor.unflatten(0, (examples, -1))
        parts = tensor.unflatten(self.axis, (self.outer, examples, -1))
        return parts.movedim(self.axis + 1, 0).flatten(self.axis + 1, self.axis + 2)

    def tokens(self, tensor: Tensor, examples: int) -> Tensor:
        """[examples, tokens, the last dimension]."""
        if self.axis or self.outer != 1:
            return self.split(tensor, examples).flatten(1, -2)
        shape = tensor.shape
        if len(shape) == 3 and shape[0] == examples:
            return tensor
        return tensor.reshape(examples, -1, shape[-1])

    def join(self, stacked: Tensor) -> Tensor:
        """The inverse of `split`."""
        parts = stacked.unflatten(self.axis + 1, (self.outer, -1))
        return parts.movedim(0, self.axis + 1).flatten(self.axis, self.axis + 2)

    def owners(self, size: int, examples: int) -> Tensor:
        """The example at each position along the axis."""
        return torch.arange(size, device="cpu") // (size // (self.outer * examples)) % examples


class Slot(NamedTuple):
    """A tensor's shape for a batch of one, and its layout if it grows with the batch."""

    shape: tuple[int, ...]
    layout: Layout | None

    def shape_at(self, examples: int) -> tuple[int, ...]:
        if self.layout is None:
            return self.shape
        axis = self.layout.axis
        return (*self.shape[:axis], self.shape[axis] * examples, *self.shape[axis + 1 :])


def fits(slots: Sequence[Slot], tensors: Sequence[Tensor], examples: int) -> bool:
    return len(slots) == len(tensors) and all(
        tensor.shape == slot.shape_at(examples) for slot, tensor in zip(slots, tensors, strict=True)
    )


def slot_from_growth(two: Sequence[int], three: Sequence[int]) -> Slot | None:
    """From a tensor's shapes at batches of two and three; None unless it grows in proportion."""
    if len(two) != len(three):
        return None
    grown = [axis for axis in range(len(two)) if two[axis] != three[axis]]
    if not grown:
        return Slot(tuple(two), None)
    axis = grown[0]
    if len(grown) > 1 or 3 * two[axis] != 2 * three[axis]:
        return None
    return Slot((*two[:axis], two[axis] // 2, *two[axis + 1 :]), Layout(axis))
