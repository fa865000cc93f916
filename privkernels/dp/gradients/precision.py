"""Keeps the batch's size out of half-precision rounding.

A mean gives each example 1/B of its gradient. Rounded to eight bits, that is off by up to 0.4%,
and by another amount at B + 1: at B = 256, enough for one record to move the sum by two clip norms.
So means are taken in float32, and backward() starts from B, which cancels 1/B before any rounding.
"""

from typing import Any

import torch
from torch import Tensor

from ..trees import operands

HALVES = (torch.float16, torch.bfloat16)
_DIVISIONS = {"div", "true_divide", "__truediv__"}
_TOTALS = {"mean", "nanmean", "sum", "nansum"}


def may_average(name: str) -> bool:
    """Without being asked to by `reduction`."""
    return name in _TOTALS or name in _DIVISIONS


def widened(name: str, args: Any, kwargs: Any, rows: int | None = None) -> tuple[Any, Any]:
    """The arguments, in float32 if the call reduces everything, or a first axis of `rows`."""
    reduces = kwargs.get("reduction", "none") != "none"
    if not (reduces or may_average(name)):
        return args, kwargs
    given = operands(*args, *kwargs.values())
    if not any(tensor.dtype in HALVES and tensor.requires_grad for tensor in given):
        return args, kwargs
    first = given[0]
    if name in _TOTALS:
        dims = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
        dims = [dims] if isinstance(dims, int) else dims or range(first.ndim)
        axes = {dim % max(first.ndim, 1) for dim in dims}
        reduces = len(axes) >= first.ndim or (0 in axes and len(first) == rows)
    elif name in _DIVISIONS:
        reduces = not first.ndim
    elif name == "cross_entropy" and first.is_cuda and torch.is_autocast_enabled("cuda"):
        reduces = False  # it takes the softmax in half precision, and its mean in float32
    if not reduces:
        return args, kwargs
    return tuple(map(_wide, args)), {key: _wide(value) for key, value in kwargs.items()}


def _wide(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALVES else value
