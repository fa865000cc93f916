"""Dropout and augmentation from the secret key.

One more record shifts the others along the batch. Whoever knew the masks could see that.
"""

import contextlib
import functools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ops._dispatch import host_kernels
from ..ops.noise import NoiseStream

TWISTER_WORDS = 624


@functools.cache
def _fresh_state() -> np.ndarray:
    return torch.Generator("cpu").manual_seed(0).get_state().numpy().view(np.uint64)


@functools.cache
def _spare() -> np.random.BitGenerator:
    return np.random.MT19937()


def _twister(words: np.ndarray) -> Tensor:
    """The whole state of torch's CPU generator, since its seed keeps only 32 bits."""
    state = _fresh_state().copy()
    state[3 : 3 + TWISTER_WORDS] = words[:TWISTER_WORDS] >> np.uint64(32)
    return torch.from_numpy(state.view(np.uint8))


def secret_generator(stream: NoiseStream) -> torch.Generator:
    generator = torch.Generator("cpu")
    return generator.set_state(_twister(stream._words(TWISTER_WORDS)))


@contextlib.contextmanager
def secret_generators(stream: NoiseStream | None, *, everywhere: bool = False) -> Iterator[None]:
    """Keys torch's generators, and puts them back. `everywhere` adds Python's and NumPy's."""
    if stream is None:
        yield
        return
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    states = [(generator, generator.get_state()) for generator in (torch.default_generator, *gpus)]
    legacy: Any = np.random
    python, numpy = (random.getstate(), legacy.get_bit_generator()) if everywhere else (0, None)
    words = stream._words(TWISTER_WORDS + 8)
    try:
        torch.default_generator.set_state(_twister(words))
        for generator in gpus:
            generator.manual_seed(int(words[-1]))
        if numpy:
            random.seed(words[-8:-4].tobytes())
            legacy.set_bit_generator(_spare())  # a quarter of the cost of saving the state
            np.random.seed(words[-4:-1].view(np.uint32))
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
        if numpy:
            random.setstate(python)  # type: ignore[arg-type]
            legacy.set_bit_generator(numpy)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """F.dropout from ChaCha20. On the CPU, torch's own makes a whole mask from a 32-bit seed.

    The key comes from torch's generator, so that a checkpointed block draws its mask again.
    """
    if not (training and 0 < p < 1 and input.is_cpu and input.numel()):
        return torch.nn.functional.dropout(input, p, training, inplace)
    key = torch.empty(5, dtype=torch.int64, device="cpu").random_(-(2**63), None)
    words = host_kernels("privkernels.ops.noise").keystream(key, 0, -(-input.numel() // 16))
    kept = words.view(torch.int32)[: input.numel()].view(input.shape) >= int(p * 2**32) - 2**31
    mask = kept.to(input.dtype).div_(1 - p)
    return input.mul_(mask) if inplace else input * mask
