"""Gives a loader's batch its identity."""

import copy
from collections.abc import Callable
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from ....runtime import torch_internals
from ...gradients.ragged import is_row_list
from ...mechanism.sampling import Piece
from ...randomness.generators import Lease
from ...trees import map_leaves, tensors
from .memory import mark_data
from .nodes import Node, Ref, Tape
from .reads import Marked, WatchedArray, mark
from .tracked import Tracked, track, tracked_kind


def batch_leaves(function: Callable[[Any], Any], batch: Any, rows: int) -> Any:
    """`batch` with `function` applied to its tensors, arrays, numbers and lists of rows."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor | np.ndarray | Number) or is_row_list(leaf, rows):
            return function(leaf)
        if callable(leaf) or not tensors(getattr(leaf, "__dict__", None)):
            return leaf
        twin = copy.copy(leaf)  # a collator's own class
        vars(twin).update(map_leaves(visit, vars(leaf), is_leaf))
        return twin

    def is_leaf(value: Any) -> bool:
        return is_row_list(value, rows)

    return map_leaves(visit, batch, is_leaf)


def leaves_of(batch: Any, rows: int) -> list[Any]:
    """Those that `batch_leaves` visits, in its order."""
    found: list[Any] = []
    batch_leaves(lambda leaf: found.append(leaf) or leaf, batch, rows)  # type: ignore[func-returns-value]
    return found


def identified(batch: Any, piece: Piece, lease: Lease | None = None) -> Any:
    """The batch, with tensors that know their piece."""
    tape = Tape(piece, len(piece.rows), lease)
    node = Node(tape, "batch")
    node.data, node.shapes, tagged = True, [], []

    def tag(leaf: Any) -> Any:
        ref = Ref(node, len(node.shapes))
        node.shapes.append(leaf.shape if isinstance(leaf, Tensor) and not leaf.is_nested else ())
        if not isinstance(leaf, Tensor):
            return _item(leaf, ref)
        if not tracked_kind(type(leaf)):
            return leaf
        # An alias, since the data set may own the tensor.
        alias = leaf.view_as(leaf) if leaf.requires_grad else leaf.detach()
        if type(leaf) is not Tensor and type(leaf) is not Tracked:
            alias.__class__ = type(leaf)
            vars(alias).update(vars(leaf))
        track(alias, ref)
        mark_data(alias)
        tagged.append(ref)
        return alias

    with torch_internals.no_subclass_dispatch():
        batch = batch_leaves(tag, batch, tape.rows)
    if not tagged:
        piece.draw.plain.append((batch, tape))
    return batch


def _item(value: Any, ref: Ref) -> Any:
    """A number, a list or an array that the collator put in the batch."""
    tape = ref.node.tape
    if is_row_list(value, tape.rows):
        tape.numbers[tuple(value)] = ref
    if isinstance(value, np.ndarray | list | tuple) and _holds_numbers(value):
        tape.sides.append(value)
    tape.has_texts |= isinstance(value, list | tuple) and not _holds_numbers(value)
    if isinstance(value, np.ndarray):
        value = WatchedArray.of(value, tape) if tape.checked and _holds_numbers(value) else value
    elif isinstance(value := mark(value, tape, unread=True), Marked):
        value.ref = ref
    return value


def _holds_numbers(values: Any) -> bool:
    if isinstance(values, np.ndarray):
        return values.dtype.kind in "biuf"
    return not any(isinstance(value, str) for value in values)
