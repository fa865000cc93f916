"""Argument checks shared by the ops. The native code trusts whatever passes them."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from ..runtime import torch_internals

Number = float | Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_NUMBERS = (float, int, Real)
_FLOAT32_MAX = torch.finfo(torch.float32).max


def tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor")
    return value


def number(name: str, value: object) -> float:
    if isinstance(value, _NUMBERS) or (isinstance(value, Tensor) and value.numel() == 1):
        return float(value)
    raise TypeError(f"{name} must be a number, not {type(value).__name__}")


def operand(name: str, value: object) -> Number:
    """A number for an op. A tensor is not read yet, so that torch.compile can trace the call."""
    if isinstance(value, np.ndarray):  # as a NumPy scalar is under torch.compile
        value = torch.as_tensor(value, device="cpu")
    if isinstance(value, _NUMBERS):
        return float(value)
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return value.detach().reshape(()).to(torch.float64, copy=True)
    raise TypeError(f"{name} must be a number or a 0-d tensor, not {type(value).__name__}")


def positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")


def non_negative(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and at least zero, not {value}")


def one_of(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def has_memory(name: str, value: Tensor) -> None:
    """Sharding libraries free a tensor's storage and keep its shape."""
    span = value.numel()
    if span and not value.is_contiguous():
        span = 1 + sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True))
    if span and value.untyped_storage().nbytes() < (value.storage_offset() + span) * value.itemsize:
        raise ValueError(f"{name} has less storage than its shape needs")


def floats(name: str, value: Tensor, device: torch.device, shape: str | None = None) -> None:
    """`shape` names the dimensions, as in "[B, T, d]" or "[B, ...]"."""
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, not {value.dtype}")
    if value.device != device:
        raise ValueError(f"{name} is on device {value.device}, but the other arguments on {device}")
    if shape is not None:
        commas = shape.count(",")
        if value.ndim < commas if "..." in shape else value.ndim != commas + 1:
            raise ValueError(f"{name} must have shape {shape}, not {list(value.shape)}")
    has_memory(name, value)


def batch(name: str, values: Sequence[Tensor], shape: str) -> int:
    """Checks float tensors on one device with one leading dimension, and returns its size."""
    if not values:
        raise ValueError(f"{name} must hold at least one tensor")
    device, rows = values[0].device, 0
    for i, value in enumerate(values):
        floats(f"{name}[{i}]" if len(values) > 1 else name, value, device, shape)
        if i == 0:
            rows = value.shape[0]
        elif value.shape[0] != rows:
            raise ValueError(
                f"{name} must share their first dimension: {name}[0] has {rows} "
                f"rows and {name}[{i}] has {value.shape[0]}"
            )
    return rows


def labels(value: Tensor, logits: Tensor) -> None:
    if value.dtype not in INTEGERS:
        raise TypeError(f"labels must be integers, not {value.dtype}")
    if value.shape != logits.shape[:1]:
        raise ValueError(f"labels must have shape [{logits.shape[0]}], not {list(value.shape)}")
    if value.device != logits.device:
        raise ValueError(f"labels is on device {value.device}, but logits on {logits.device}")
    has_memory("labels", value)


def class_indices(value: Tensor, classes: int) -> Tensor:
    """Labels that are in range, as contiguous int64. It reads their values."""
    if value.numel():
        few = value.tolist() if value.numel() <= 64 else [int(end) for end in value.aminmax()]
        low, high = min(few), max(few)
        if low < 0 or high >= classes:
            raise ValueError(
                f"labels must lie in [0, {classes}), but one is {low if low < 0 else high}"
            )
    return value.long().contiguous()


def kernel_indices(value: Tensor, classes: int) -> Tensor:
    """The same for a GPU kernel, which asserts the range itself, so that the host need not wait."""
    if value.is_cpu or not classes:
        return class_indices(value, classes)
    return value.long().contiguous()


def holds(condition: Tensor, message: str) -> None:
    """On a GPU the device asserts it, as in torch's own losses, so that the host need not wait."""
    if not condition.is_cpu:
        torch_internals.assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def compute_dtype(*values: Tensor) -> torch.dtype:
    for value in values:
        if value.dtype == torch.float64:
            return torch.float64
    return torch.float32


def new_result(shape: Sequence[int], *operands: Tensor) -> Tensor:
    """Empty, in their compute dtype. Torch parses a shape in half the time if it is named."""
    return operands[0].new_empty(size=shape, dtype=compute_dtype(*operands))


def scalar(op: str, value: Tensor | float, out: Tensor) -> Tensor:
    """Stores a float64 result. On a GPU, one too large for float32 is left infinite, since reading
    it would stall the device."""
    if out.is_cpu:
        value = float(value)
        if _FLOAT32_MAX < abs(value) < math.inf and out.dtype == torch.float32:
            raise ValueError(f"{op} is {value:.3g}, too large for float32: pass float64 inputs")
    return out.fill_(value)
