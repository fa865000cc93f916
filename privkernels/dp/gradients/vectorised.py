"""Operations without a compact form: every example's gradient is stored, from one batched call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..trees import with_tensors
from .blocks import Reshaped
from .call import Call
from .rules import named, rule
from .terms import Dense, Rows, Term


def on_copies(call: Call, path: str) -> Callable[[Sequence[Tensor]], Tensor]:
    """The call as a function of its tensors, in which each example has its own weights."""
    func, collector, output = call.func, call.collector, call.output_layout
    kinds = [(call.source(tensor), call.layout(tensor)) for tensor in call.tensors]
    template = with_tensors((call.args, call.kwargs), [collector.anchor] * len(kinds))
    axes = tuple(0 if source or layout else None for source, layout in kinds)

    def one(*own: Tensor) -> Tensor:
        args, kwargs = with_tensors(template, list(own))
        return func(*args, **kwargs)

    def run(tensors: Sequence[Tensor]) -> Tensor:
        stacked = [
            collector.copies(source, path)
            if source
            else layout.split(t, collector.rows)
            if layout
            else t
            for t, (source, layout) in zip(tensors, kinds, strict=True)
        ]
        return output.join(torch.vmap(one, axes)(*stacked))

    return run


def vectorised(call: Call, *_: Any, **__: Any) -> Any:
    """For functions that have a batching rule, no randomness and no sizes among their arguments."""
    if len(call.step.outputs) > 1 or call.kwargs.get("out") is not None:
        return NotImplemented
    try:
        result = on_copies(call, "vectorised")(call.tensors)
    except RuntimeError:  # a form that vmap lacks, which `verify` reports as example by example
        return NotImplemented
    return result.contiguous() if result.shape == call.output_shape else NotImplemented


rule(
    *named("where", "lerp", "addcmul", "addcdiv", "maximum", "minimum", "clamp", "clip", "pow"),
    *named("cat", "concat", "concatenate", "stack", "prelu", "__pow__", "__rpow__", "masked_fill"),
    *named("gather", "index_select", "cdist", "cosine_similarity"),
)(vectorised)


def lookup_term(ids: Tensor, values: Tensor, shape: Sequence[int]) -> Term:
    """From [B, T] and [B, T, ...], for a table of any number of dimensions."""
    term = Rows(ids, values.reshape(*ids.shape, math.prod(shape[1:])), shape[0])
    if shape[0] <= ids.shape[1]:
        return Dense(term.dense().reshape(-1, *shape))
    return term if len(shape) == 2 else Reshaped(term, tuple(shape), term.path)


def is_index(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)


@rule(Tensor.__getitem__)
def lookup(call: Call, table: Tensor, ids: Any) -> Any:
    source = call.source(table)
    if not source or not all(map(is_index, call.tensors[1:])):
        return NotImplemented
    if not is_index(ids) or not call.has_form(ids, table, axes=ids.ndim):
        return vectorised(call)
    collector, split, shape = call.collector, call.splitter(), table.shape

    def on_grad(grad: Tensor, ids: Tensor) -> None:
        ids = split(ids.to(grad.device)).flatten(1).long() % shape[0]
        collector.add(source, lookup_term(ids, split(grad), shape))

    return collector.tap(call.run(), on_grad, ids)


@rule(Tensor.__setitem__)
def assign(call: Call, target: Tensor, index: Any, value: Any) -> Any:
    """A learnt token, written to some places of every example."""
    source = call.source(value)
    if not source or call.source(target):
        return NotImplemented
    if isinstance(index, Tensor) and index.dtype == torch.bool:
        if value.shape[: max(0, value.ndim - target.ndim + index.ndim)].numel() != 1:
            return NotImplemented
        if value.ndim > target.ndim or call.output_layout.axis >= index.ndim:
            return NotImplemented
        mask = index.view(*index.shape, *[1] * (target.ndim - index.ndim))
        return target.copy_(torch.where(mask, call.spread(source), target))
    layout, entries = call.output_layout, index if isinstance(index, tuple) else (index,)
    plain = all(type(entry) in (int, slice) for entry in entries)
    if not plain or any(entry != slice(None) for entry in entries[: layout.axis + 1]):
        return NotImplemented
    part = target[index]
    if (
        value.ndim > part.ndim
        or value.shape[: max(0, value.ndim - part.ndim + layout.axis + 1)].numel() != 1
    ):
        return NotImplemented
    own = layout.split(part, call.collector.rows).shape
    copies = call.collector.copies(source, "broadcast")
    copies = copies.view(len(copies), *[1] * (part.ndim - value.ndim), *value.shape)
    part.copy_(layout.join(copies.expand(own)))
    return target


@rule(Tensor.repeat, *named("tile"))
def repeat(call: Call, tensor: Tensor, *_: Any, **__: Any) -> Any:
    """A table once for each example, along an axis that has entries of its own, such as heads."""
    source, shape, layout = call.source(tensor), call.step.outputs[0].shape, call.output_layout
    own = (*[1] * (len(shape) - tensor.ndim), *tensor.shape)
    if not source or shape[layout.axis] // layout.outer % own[layout.axis]:
        return NotImplemented
    copies = call.collector.copies(source, "broadcast").view(-1, *own)
    counts = (whole // part for whole, part in zip(shape, own, strict=True))
    return layout.join(copies.repeat(1, *counts)).contiguous()


@rule(F.scaled_dot_product_attention)
def attention(call: Call, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Any:
    """With a learnt bias as its mask."""
    shared = any(call.layout(tensor) != call.output_layout for tensor in (query, key, value))
    if shared or call.output_layout.axis >= query.ndim - 2:
        return NotImplemented
    return call.run(call.spread)
