"""Keeps the batch's size out of half-precision rounding.

A mean gives each example 1/B of its gradient. Rounded to eight bits, that is off by up to 0.4%,
and by another amount at B + 1: at B = 256, enough for one record to move the sum by two clip norms.
So means are taken in float32, and backward() starts from B, which cancels 1/B before any rounding.
"""

from typing import Any

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
_DIVISIONS = {"div", "true_divide", "__truediv__"}


def may_average(name: str) -> bool:
    """Without being asked to by `reduction`."""
    return name == "mean" or name in _DIVISIONS


def widened(name: str, args: Any, kwargs: Any) -> Any:
    """The arguments, in float32 if the call is a mean over everything."""
    first = args[0] if args else None
    if not (isinstance(first, Tensor) and first.dtype in HALVES and first.requires_grad):
        return args
    if name == "cross_entropy" and first.is_cuda and torch.is_autocast_enabled("cuda"):
        return args  # which takes the softmax in half precision, and its mean in float32
    if name == "mean":
        averages = first.ndim == 1 or (len(args) == 1 and not kwargs)
    else:
        averages = kwargs.get("reduction") == "mean" or (not first.ndim and name in _DIVISIONS)
    if not averages or any(isinstance(value, Tensor) for value in kwargs.values()):
        return args
    return [a.float() if isinstance(a, Tensor) and a.dtype in HALVES else a for a in args]
