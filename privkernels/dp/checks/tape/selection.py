"""Follows which of a batch's rows a tensor holds, through cutting, picking and joining."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from ...trees import leaves
from .nodes import Node, Ref, recorded

_DIM_FIRST = {"narrow", "index_select"}
_CUTS = {"split", "split_with_sizes", "chunk", "tensor_split", "flip", *_DIM_FIRST}
_FOLDS = {"flatten", "view", "reshape", "repeat_interleave"}
_JOINS = {"cat", "concat", "concatenate"}


def rows(
    node: Node, args: Any, kwargs: Any, given: list[Tensor], outputs: list[Tensor]
) -> list[Tensor | None]:
    """For each output; None stands for all rows in their order, or for not knowing.

    This is a guess, which the check puts to the test.
    """
    found: Any = None
    if node.name == "__getitem__":
        found = _indexed(
            node, args[0], args[1][0] if type(args[1]) is tuple and args[1] else args[1]
        )
    elif node.name in _CUTS and args and (own := _own(node, args[0])) is not None:
        last = args[0].ndim > 1 and -1 in _dimensions(node.name, args, kwargs)
        if node.func and not last and all(t.shape[1:] == args[0].shape[1:] for t in outputs):
            with contextlib.suppress(IndexError, RuntimeError):  # it names a later dimension
                found = node.func(own.to(args[0].device), *args[1:], **kwargs)
    elif node.name in _JOINS and args and outputs[0].shape[1:] == given[0].shape[1:]:
        parts = [_own(node, part) for part in given]
        if len(set(map(id, given))) == len(given) and all(part is not None for part in parts):
            found = torch.cat([part.to(given[0].device) for part in parts])  # type: ignore[union-attr]
    if found is not None:
        return list(found) if isinstance(found, tuple | list) else [found]
    picked = [t._ref.rows for t in given if hasattr(t, "_ref") and t._ref.rows is not None]
    if not picked:
        return [None] * len(outputs)
    return [next((p for p in picked if t.shape[:1] == p.shape), None) for t in outputs]


def _dimensions(name: str, args: Any, kwargs: Any) -> list[Any]:
    """Those that one of the cuts goes along."""
    given = args[1:] if name == "flip" else args[1:2] if name in _DIM_FIRST else args[2:3]
    return [*leaves((given, kwargs.get("dim"), kwargs.get("dims")))]


def _own(node: Node, tensor: Tensor) -> Tensor | None:
    ref = getattr(tensor, "_ref", None)
    if ref is not None and ref.rows is not None:
        return ref.rows
    count = node.tape.rows
    return torch.arange(count, device="cpu") if tensor.shape[:1] == (count,) else None


def _indexed(node: Node, tensor: Tensor, index: Any) -> Tensor | None:
    picks = isinstance(index, list) or getattr(index, "ndim", 0) == 1
    cuts = isinstance(index, slice) and any(
        end is not None for end in (index.start, index.stop, index.step)
    )
    if not (picks or cuts) or not hasattr(tensor, "_ref") or (own := _own(node, tensor)) is None:
        return None
    if isinstance(index, Tensor):
        node.filtered |= hasattr(index, "_ref") and index._ref.node.data
        own = own.to(index.device)
    return own[index]


def folded(ref: Ref, rows: int) -> Tensor | None:
    """For an input with several rows for each of the batch's, as choices or tokens flattened."""
    node, count = ref.node, ref.node.tape.rows
    if not count or rows <= count or rows % count:
        return None
    while node.func and not node.call:  # back to the call that made the rows
        sources = [o.ref for o in recorded(node) if o.ref.shape[:1] in ((rows,), (count,))]
        if not sources:
            return None
        if all(source.shape[:1] == (count,) for source in sources):
            own = (
                sources[0].rows
                if sources[0].rows is not None
                else torch.arange(count, device="cpu")
            )
            if node.name in ("repeat", "tile"):
                return own.repeat(rows // count)
            return own.repeat_interleave(rows // count) if node.name in _FOLDS else None
        node = next(source.node for source in sources if source.shape[:1] == (rows,))
    return None
