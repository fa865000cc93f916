"""The one place where Triton kernels start, so that tests can list every configuration.

A kernel's integer arguments are annotated `tl.tensor`. Triton reads `int` as "always 32 bits, and
never a constant", which loses the unit strides that 16-byte loads depend on."""

import functools
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

TYPES = {
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
}
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
# Options for a kernel with `tl.device_assert`, which stops the card as torch's own losses do.
ASSERTING = {"debug": True, "sanitize_overflow": False}


def start(
    kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]
) -> None:
    device = args[0].device
    with torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore"):
        kernel[grid](*args, **options)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """The first argument is a tensor on the device to run on."""
    if all(grid):
        start(kernel, grid, args, {**options, "enable_fp_fusion": True})


@functools.cache
def shared_bytes(device: torch.device) -> int:
    """The most shared memory that a program may have."""
    if device.type != "cuda":
        return 0
    card: Any = torch.cuda.get_device_properties(device)
    return card.shared_memory_per_block_optin


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)  # on the host, triton.cdiv takes fifty times as long


def compute_type(*tensors: torch.Tensor) -> Any:
    return tl.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else tl.float32


@triton.jit
def widened(values: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED and values.dtype == tl.bfloat16:  # the interpreter gets this conversion wrong
        values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(
            tl.float32, bitcast=True
        )
    return values.to(TYPE)


@triton.jit
def rounded(values: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED and tl.bfloat16 == TYPE:  # the interpreter would truncate
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = values.to(TYPE)
    return result


@triton.jit
def span(tile: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """A tile's 64-bit indices."""
    return tl.cast(tile, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def from_bits(word: tl.tensor) -> tl.tensor:
    """A float64 that was passed as `table.bits`. Triton would round a Python float to float32."""
    return tl.cast(word, tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def float64_sum(values: tl.tensor, count: tl.tensor) -> tl.tensor:
    total = tl.zeros((512,), tl.float64)
    for step in range(tl.cdiv(count, 512)):
        k = span(step, 512)
        total += tl.load(values + k, k < count, 0)
    return tl.sum(total)


@triton.jit
def untraced(wide: tl.tensor, SOURCE: tl.constexpr) -> tl.tensor:
    """Triton cannot compile a float64 product that it can trace back to a 16-bit load."""
    if wide.dtype == tl.float64 and SOURCE.primitive_bitwidth == 16:
        wide = tl.sum(tl.join(wide, tl.zeros_like(wide)), 2)
    return wide


@triton.jit
def _float64_operand(values: tl.tensor) -> tl.tensor:
    return untraced(widened(values, tl.float64), values.dtype)


@triton.jit
def add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """total + a @ b on tensor cores, as accurate as total's type."""
    if total.dtype == tl.float64:
        product = tl.dot(_float64_operand(a), _float64_operand(b), out_dtype=tl.float64)
    elif a.dtype == b.dtype and a.dtype != tl.float32 and not INTERPRETED:
        product = tl.dot(a, b)
    else:  # plain TF32 would truncate the operands, and so understate a norm
        product = tl.dot(widened(a, tl.float32), widened(b, tl.float32), input_precision="tf32x3")
    # Tensor cores truncate as they accumulate. An fma stops the compiler from leaving the whole
    # sum to them, as it would with a plus.
    return tl.fma(product, tl.full(total.shape, 1, total.dtype), total)
