"""Inputs that have no batch axis: a list of lengths or of tensors, or an EmbeddingBag's offsets.

Each is boxed as a tensor of row numbers, which the probe can pick from like any other input.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..trees import map_leaves, tensors, with_tensors
from .plan import Func


@dataclass
class Boxed:
    rows: Tensor
    pick: Callable[[list[int]], Any]


class Bags(NamedTuple):
    """Places among the model's input tensors."""

    offsets: int
    flat: tuple[int, ...]  # the ids, and any weights
    closed: bool  # the offsets end with the total


def is_row_list(value: Any, rows: int) -> bool:
    return (
        type(value) in (list, tuple)
        and 0 < len(value) == rows
        and all(isinstance(item, Number | str) and type(item) is not bool for item in value)
    )


def is_row_array(value: Any, rows: int) -> bool:
    return isinstance(value, np.ndarray) and value.shape[:1] == (rows,)


class RowLists:
    """Boxes the arguments that are lists with a tensor for each row, as bags of instances are."""

    def __init__(self) -> None:
        # For each argument that has shown what it is: a blank row, or None for any other list.
        self._blanks: dict[int | str, Tensor | None] = {}

    def boxed(self, call: Any) -> Any:
        args, kwargs = call
        return (
            tuple(self._box(place, value) for place, value in enumerate(args)),
            {name: self._box(name, value) for name, value in kwargs.items()},
        )

    def _box(self, place: int | str, value: Any) -> Any:
        if type(value) not in (list, tuple):
            return value
        if place not in self._blanks and value and all(hasattr(item, "_ref") for item in value):
            rows = value[0]._ref.node.tape.rows
            alike = len({(item.ndim, item.dtype) for item in value}) == 1
            if len(value) != rows or not alike:
                self._blanks[place] = None
            elif any(item.shape[:1] != (rows,) for item in value):  # or each may hold all rows
                self._blanks[place] = torch.zeros_like(value[0])
        if (blank := self._blanks.get(place)) is None:
            return value
        return Boxed(torch.arange(len(value), device="cpu"), partial(picked, value or [blank]))


def boxed(call: Any, bags: Sequence[Bags], batch_first: bool) -> Any:
    inputs: list[Any] = tensors(call)
    for offsets, flat, closed in bags:
        ends = inputs[offsets].tolist() + ([] if closed else [len(inputs[flat[0]])])
        sizes = [end - start for start, end in itertools.pairwise(ends)]
        rows = torch.arange(len(sizes), device="cpu")
        inputs[offsets] = Boxed(rows, partial(_offsets, sizes, inputs[offsets], closed))
        for place in flat:
            inputs[place] = Boxed(rows, partial(_joined, inputs[place], ends))
    call = with_tensors(call, inputs) if bags else call
    count = batch_size(call, batch_first)
    if not count:
        return call

    def box(value: Any) -> Any:
        if not (is_row_list(value, count) or is_row_array(value, count)):
            return value
        return Boxed(torch.arange(count, device="cpu"), partial(picked, value))

    def is_leaf(value: Any) -> bool:
        return is_row_list(value, count)

    return map_leaves(box, call, is_leaf)


def batch_size(call: Any, batch_first: bool) -> int | None:
    """Going by the first input."""
    lead = next((t for t in tensors(call) if t.ndim), None)
    return None if lead is None else lead.shape[0 if batch_first or lead.ndim < 2 else 1]


def unboxed(call: Any) -> Any:
    def unbox(value: Any) -> Any:
        return value.pick(value.rows.tolist()) if isinstance(value, Boxed) else value

    return map_leaves(unbox, call, lambda value: isinstance(value, Boxed))


# The probe makes up rows where the batch has too few, so these wrap around.
def picked(values: Any, rows: list[int]) -> Any:
    rows = [row % len(values) for row in rows]
    return values[rows] if isinstance(values, np.ndarray) else type(values)(values[i] for i in rows)


def _joined(flat: Tensor, ends: list[int], rows: list[int]) -> Tensor:
    spans = picked(list(itertools.pairwise(ends)), rows) if rows else []
    return torch.cat([flat[:0], *(flat[start:end] for start, end in spans)])


def _offsets(sizes: list[int], like: Tensor, closed: bool, rows: list[int]) -> Tensor:
    ends = list(itertools.accumulate(picked(sizes or [0], rows), initial=0))
    return like.new_tensor(ends if closed else ends[:-1])


class BagFinder(TorchFunctionMode):
    """Sees which of the model's inputs it passes to embedding_bag."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self._inputs = inputs
        self.found: dict[int, Bags] = {}

    def _place(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        same = [i for i, t in enumerate(self._inputs) if t is tensor]
        alike = (i for i, t in enumerate(self._inputs) if t.shape == tensor.shape)
        return next(itertools.chain(same, (i for i in alike if self._equal(i, tensor))), None)

    def _equal(self, place: int, tensor: Tensor) -> bool:
        return torch.equal(self._inputs[place].to(tensor), tensor)

    def __torch_function__(
        self, func: Func, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.embedding_bag and (offsets := self._place(kwargs["offsets"])) is not None:
            places = {self._place(args[0]), self._place(kwargs["per_sample_weights"])}
            if offsets in self.found:
                places |= {*self.found[offsets].flat}
            if flat := tuple(sorted(place for place in places if place is not None)):
                self.found[offsets] = Bags(offsets, flat, kwargs["include_last_offset"])
        return func(*args, **(kwargs or {}))
