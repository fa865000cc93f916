"""Refuses a factor in the loss that may count the batch's data, where no replay can vary it."""

import sys
from typing import Any

import torch
from torch import Tensor

from ...gradients import divisors
from ...trees import leaves
from .memory import holds_data
from .nodes import Node

PRODUCTS = {torch.mul, Tensor.mul, Tensor.mul_, Tensor.__mul__, Tensor.__rmul__, Tensor.__imul__}

# Inactive on most batches, so that a replay seldom meets them.
_KINKS = {"abs", "clamp", "clamp_min", "clamp_max", "clip", "relu", "nan_to_num", "where"}
_KINKS |= {"max", "min", "maximum", "minimum"}

_SCALED = (
    "the loss is scaled by a tensor, which may count the batch's data (if it is a constant, "
    "make it a Python number; GradScaler's factor must come last)"
)


def check(node: Node, args: Any, kwargs: Any, given: list[Tensor], result: Any) -> None:
    """For a differentiable result that follows from the private model's output."""
    func, name, scalar = node.func, node.name, result.ndim == 0
    assert node.loop is not None
    collector = node.loop.latest
    reduces = scalar and any(t.ndim for t in given)
    reduction = (name if name in ("mean", "sum") else kwargs.get("reduction")) if reduces else None
    if name == "unbind" or (name == "__getitem__" and type(next(leaves(args[1]), None)) is int):
        node.single |= node.anchored and len(args[0]) == collector.rows
    joined = name.strip("_") in ("add", "iadd") and sum(bool(p.loop) for p in node.parents) > 1
    node.single &= not joined and name not in ("stack", "cat")
    if name in _KINKS and not node.single and any(_is_reduced(t) for t in given):
        divisors.forbid(
            result,
            f"{name} of the batch's loss lets one example change the gradients of all the others",
        )
    if func in divisors.CLASS_LOSSES and scalar and not node.single:
        ref = getattr(args[0], "_ref", None)
        rows = len(ref.rows) if ref and ref.rows is not None else collector.rows
        if rows > node.tape.rows and args[1].numel() % rows:  # the model took them flattened
            rows = node.tape.rows
        divisors.check_targets(args[1], kwargs, result, collector, rows)
    if name in ("__getitem__", "masked_select"):
        node.ragged |= any(t.dtype == torch.bool and _unseen(node, t) for t in given)
    if node.ragged and reduction == "mean":
        divisors.forbid(result, "the loss is a mean over terms that a mask picked from the batch")
    if any(getattr(t, "_unscaled", None) is not None for t in given):
        divisors.forbid(result, _SCALED)
    elif func in PRODUCTS or func in divisors.DIVISIONS:
        factors = [t for t in given if not t.ndim and not t.requires_grad]
        if factors and scalar and _in_grad_scaler():
            result._unscaled = given[0]
        elif any(_unseen(node, factor) for factor in factors):
            divisors.forbid(result, _SCALED)
    if func in divisors.DIVISIONS and node.parents[0].total and node.loop.reduction == "mean":
        divisor, rows = args[-1], collector.rows
        sizes = [size for size in (rows, node.tape.rows) if size]
        if isinstance(divisor, int | float) and rows and all(divisor % size for size in sizes):
            divisors.forbid(result, f"a sum over {rows} examples is divided by {divisor}")
    node.total = reduction == "sum" and not (node.averaged or node.single)
    node.ragged &= not reduces
    node.averaged |= name == "mean" or func in divisors.DIVISIONS


def _is_reduced(tensor: Tensor) -> bool:
    return not tensor.ndim and tensor.requires_grad and not getattr(tensor, "_shared", None)


def _unseen(node: Node, tensor: Tensor) -> bool:
    """Whether it may come from the batch by a way that was not recorded."""
    if hasattr(tensor, "_ref") and not tensor._ref.node.spent:
        return not (node.anchored or tensor._ref.node.loop)
    return not node.anchored or bool(node.tape.sides) or holds_data(tensor)


def _in_grad_scaler() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("privkernels.", "torch.")):
        if frame.f_code.co_name == "scale":
            return isinstance(frame.f_locals.get("self"), torch.amp.GradScaler)
        frame = frame.f_back
    return False
