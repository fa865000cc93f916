"""Gaussian noise from ChaCha20, rounded to a public grid. docs/noise.md has the mathematics."""

import hashlib
import math
import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...runtime import torch_internals
from .. import _checks as check
from .. import _transforms, _trees
from .._checks import Number
from .._dispatch import define, host_kernels, kernels, pattern
from .._gpu.capture import refuse_noise
from .reference import LEVELS, TAIL_BITS, Bands, grid_step

Tensors = TypeVar("Tensors", bound=Tensor | Iterable[Any])
CPU = torch.device("cpu")

TAIL_MASS = 2.0 ** -(
    TAIL_BITS * LEVELS
)  # a Gaussian pair's chance to lie beyond the sampler, 26.6σ
SMALLEST_DELTA = 1e-30  # `tail_delta` is under 10⁻¹³ of it, up to ε = 200 and 10²⁴ values
EXAMPLE_STD = 0.1

_lock = threading.Lock()
_secret_streams: "weakref.WeakSet[NoiseStream]" = weakref.WeakSet()


class NoiseStream:
    """A 256-bit ChaCha20 key and a count of draws. Each draw has its own nonce.

    The key comes from the operating system unless `seed` is given; a seeded stream is for tests and
    protects nothing. A copy of an unseeded stream, pickled or forked, takes a new key: only
    `load_state_dict` repeats noise.
    """

    # In a step with correlated noise, the streams of the steps before it, and their weights.
    _earlier: Sequence[tuple["NoiseStream", float]] = ()

    def __init__(self, seed: int | None = None) -> None:
        if seed is not None and not isinstance(seed, Integral):
            raise TypeError(f"seed must be an integer or None, not {type(seed).__name__}")
        with torch.inference_mode(False), torch_internals.no_transforms():
            self._state = torch.zeros(5, dtype=torch.int64, device=CPU)  # the key, then the nonce
        key = os.urandom(32) if seed is None else hashlib.sha256(f"seed {seed}".encode()).digest()
        self._restart(key, seeded=seed is not None)

    def _restart(self, key: bytes, *, seeded: bool, draws: int = 0) -> None:
        with torch_internals.no_transforms():
            self._state.numpy()[:] = [*np.frombuffer(key, "<i8"), draws]
        self.seeded = seeded
        if seeded:
            _secret_streams.discard(self)
        else:
            _secret_streams.add(self)

    def state_dict(self) -> dict[str, Any]:
        """Holds the secret key: whoever reads it can remove the noise."""
        words = self._state.numpy()
        return {"key": words[:4].tobytes().hex(), "draws": int(words[4]), "seeded": self.seeded}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes the key and the count of `state`, and so repeats that stream's coming draws."""
        try:
            key, draws, seeded = bytes.fromhex(state["key"]), int(state["draws"]), state["seeded"]
        except (KeyError, TypeError, ValueError):
            raise ValueError("state must come from NoiseStream.state_dict()") from None
        if len(key) != 32 or not 0 <= draws < 2**63:
            raise ValueError("state must hold a 256-bit key and a count of draws")
        self._restart(key, seeded=bool(seeded), draws=draws)

    def _child(self, purpose: str) -> "NoiseStream":
        """An independent stream, fixed by this one's key and the purpose."""
        key = self._state.numpy()[:4].tobytes()
        child = NoiseStream()
        derived = hashlib.blake2b(purpose.encode(), key=key, digest_size=32).digest()
        child._restart(derived, seeded=self.seeded)
        return child

    def _draw(self) -> Tensor:
        """The key and an unused nonce, as int64 [5]."""
        if torch.compiler.is_compiling() or torch_internals.are_transforms_active():
            return _advance_op(self._state)  # an op keeps the count out of the compiled constants
        return _advance(self._state)

    def _bands(self) -> Bands:
        """What goes with one draw."""
        return [(stream._draw(), weight) for stream, weight in self._earlier]

    def _words(self, count: int) -> np.ndarray:
        """One draw of `count` random uint64 values."""
        words = host_kernels(__name__).keystream(self._draw(), 0, -(-count // 8))
        return words.numpy().view(np.uint64)[:count]

    def _noised(self, value: float, std: float) -> float:
        """One draw that releases a number: value + N(0, std²), on the grid."""
        total = torch.tensor(value, dtype=torch.float64, device=CPU)
        backend = (
            host_kernels(__name__) if _fits_kernels(std) else kernels(__name__, CPU, "reference")
        )
        backend.add_noise([total], std, 1.0, self._draw())
        return total.item()

    def __reduce__(self) -> tuple[Any, ...]:
        return NoiseStream, (), self.state_dict() if self.seeded else None

    __setstate__ = load_state_dict

    def __repr__(self) -> str:
        return f"NoiseStream({'seeded' if self.seeded else 'secret'})"


def tail_delta(epsilon: float, values: float) -> float:
    """What the end of the sampler's tail adds to δ, at this ε, over this many noised values."""
    return min(1.0, (1 + math.exp(min(epsilon, 700))) * values * TAIL_MASS)


def _fits_kernels(std: float) -> bool:
    """They form the noise and the grid in float32."""
    return std == 0 or 2.0**-100 <= std <= 2.0**100


def noise_kernels(
    family: str, device: torch.device, std: float, dtype: torch.dtype = torch.float32
) -> ModuleType:
    refuse_noise()
    return kernels(family, device, None if _fits_kernels(std) else "reference", dtype)


def _rekey_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    for stream in list(_secret_streams):
        stream._restart(os.urandom(32), seeded=False)


def _advance(state: Tensor) -> Tensor:
    refuse_noise()
    with _lock:
        words = state.numpy()
        key = words.copy()
        words[4] += 1
    return torch.from_numpy(key)


def _advance_under_transform(state: Tensor) -> Tensor:
    if _transforms.vmapped():
        raise RuntimeError("noise cannot be drawn under vmap, since every slice would repeat it")
    with torch_internals.no_transforms():
        return torch.ops.privkernels.advance_(state)


def draw_key(stream: NoiseStream | None) -> Tensor:
    if stream is not None and not isinstance(stream, NoiseStream):
        raise TypeError(f"stream must be a NoiseStream or None, not {type(stream).__name__}")
    return (stream or _default_stream)._draw()


def check_key(key: Tensor) -> None:
    if key.dtype != torch.int64 or key.shape != (5,) or not key.is_cpu or not key.is_contiguous():
        raise ValueError("key must be a contiguous int64 tensor of shape [5] on the CPU")
    check.has_memory("key", key)


def _overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def _check_targets(tensors: list[Tensor], std: Number, key: Tensor) -> None:
    check_key(key)
    for i, tensor in enumerate(tensors):
        check.floats(f"tensors[{i}]", tensor, tensors[0].device)
        if not tensor.is_contiguous() and _overlaps_itself(tensor):
            raise ValueError(f"tensors[{i}] has elements that share memory: clone it first")


def _add_noise(tensors: list[Tensor], std: float, key: Tensor) -> None:
    check.non_negative("std", std)
    _check_targets(tensors, std, key)
    addresses = [tensor.data_ptr() for tensor in tensors if tensor.numel()]
    if len(set(addresses)) < len(addresses):
        raise ValueError("tensors holds the same memory twice")
    if addresses:
        backend = noise_kernels(__name__, tensors[0].device, std, tensors[0].dtype)
        backend.add_noise(tensors, std, 1.0, key)
        torch.autograd.graph.increment_version(tensors)


_advance_op = define(
    "advance_(Tensor(a!) state) -> Tensor",
    _advance,
    torch.empty_like,
    transformed=_advance_under_transform,
)
_add_noise_op = define(
    "add_noise_(Tensor(a!)[] tensors, Tensor std, Tensor key) -> ()",
    _add_noise,
    _check_targets,
    numbers=["std"],
)
_default_stream = NoiseStream()
if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_rekey_after_fork)


def add_noise_(tensors: Tensors, std: Number, *, stream: NoiseStream | None = None) -> Tensors:
    """Adds N(0, std²) to every element of a tensor or a pytree of them, in place, and returns it.

    Unless `std` is zero, each sum is rounded to a multiple of the greatest power of two within
    std / 1024, which hides the low bits of the input and the sampler. The noise depends on the
    stream and on each element's row-major position in the list, not on strides or threads. Back
    ends differ by one such step in rare elements.

    Args:
        tensors: Floating-point, of any shapes and strides.
        std: The noise's standard deviation. It protects only values whose sensitivity you have
            bounded.
        stream: The source of noise. By default the process's secret one.

    Raises:
        ValueError: A shape or a value is wrong.
        TypeError: A dtype is wrong.
    """
    targets = _trees.tensors("tensors", tensors)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in targets):
        raise RuntimeError("tensors require grad: call add_noise_ under torch.no_grad()")
    _add_noise_op(targets, check.operand("std", std), draw_key(stream))
    return tensors


def example_key() -> Tensor:
    """Its first group has a pair in the tail."""
    return torch.tensor([-3, 1 << 40, 5, -7 << 50, 976], device=CPU)


def noise_findings(sums: list[Tensor]) -> list[Tensor]:
    """For the first-use check, of sums with EXAMPLE_STD. Right kernels may differ by a step, which
    the offset keeps within the check's tolerance. The remainders must be zero."""
    flat = torch.cat([total.flatten() for total in sums])
    return [flat + 1, flat % grid_step(EXAMPLE_STD)]


def exercise(backend: ModuleType, device: torch.device) -> list[Tensor]:
    values = [pattern(301, device=device), pattern(3, 90, device=device)]
    backend.add_noise(values, EXAMPLE_STD, 0.5, example_key())
    values.append(banded := pattern(70, device=device))
    backend.add_noise([banded], EXAMPLE_STD, 0.5, example_key() + 1, 3, [(example_key(), -0.5)])
    return noise_findings([2 * value for value in values])


def noise_and_scale_(sums: list[Tensor], std: float, scale: float, stream: NoiseStream) -> None:
    """sum = (sum + noise, on the grid) · scale in one pass, for tensors of the caller's own."""
    for device in dict.fromkeys(tensor.device for tensor in sums):
        here = [tensor for tensor in sums if tensor.device == device]
        backend = noise_kernels(__name__, device, std)
        backend.add_noise(here, std, scale, stream._draw(), 0, stream._bands())


def noise_and_scale_parts_(
    parts: list[Tensor], starts: list[int], std: float, scale: float, stream: NoiseStream
) -> None:
    """The same for pieces of the sums, which get the noise from their own positions on."""
    key, earlier = stream._draw(), stream._bands()
    for part, start in zip(parts, starts, strict=True):
        if part.numel():
            backend = noise_kernels(__name__, part.device, std)
            backend.add_noise([part], std, scale, key, start, earlier)
