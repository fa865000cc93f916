"""Dropout and augmentation from the secret key.

One more record shifts the others along the batch. Whoever knew the masks could see that.
"""

import functools
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ops._dispatch import host_kernels
from ..ops._gpu.capture import REMEDY, captured_elsewhere, capturing
from ..ops.noise import NoiseStream
from .errors import PrivacyError

TWISTER_WORDS = 624


@functools.cache
def _fresh_state() -> np.ndarray:
    return torch.Generator("cpu").manual_seed(0).get_state().numpy().view(np.uint64)


def _twister(stream: NoiseStream) -> Tensor:
    """A whole state for torch's CPU generator, since its seed keeps only 32 bits."""
    state = _fresh_state().copy()
    state[3 : 3 + TWISTER_WORDS] = stream._words(TWISTER_WORDS) >> np.uint64(32)
    return torch.from_numpy(state.view(np.uint8))


def secret_generator(stream: NoiseStream) -> torch.Generator:
    return torch.Generator("cpu").set_state(_twister(stream))


def refuse_capture() -> None:
    if captured_elsewhere():
        raise PrivacyError(
            "a private step cannot be part of this CUDA graph, whose replays would go unchecked "
            f"and uncharged. {REMEDY}",
            section="cuda-graphs",
        )


class SecretGenerators:
    """A context in which torch's generators are keyed by `stream`. Each entry goes on where the
    last one ended, and leaves the public ones as they were. `everywhere` adds Python's and NumPy's.
    """

    def __init__(self, stream: NoiseStream, *, everywhere: bool = False) -> None:
        self.stream, self._everywhere = stream, everywhere
        self._states: dict[torch.Generator, Tensor] = {}  # those that are not in use
        self._others: tuple[Any, Any] | None = None

    def __enter__(self) -> None:
        if capturing():  # a graph takes the generators' state as it is replayed
            return refuse_capture()
        gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        if not self._states:
            self._states[torch.default_generator] = _twister(self.stream)
        for gpu in gpus[len(self._states) - 1 :]:
            seed = int(self.stream._words(1)[0])
            self._states[gpu] = torch.Generator(gpu.device).manual_seed(seed).get_state()
        if self._everywhere and not self._others:
            words = self.stream._words(8)
            self._others = (
                random.Random(words[:4].tobytes()).getstate(),
                np.random.MT19937(words[4:]),
            )
        self._swap()

    def __exit__(self, *_: object) -> None:
        if not capturing():
            self._swap()

    def _swap(self) -> None:
        for generator, state in self._states.items():
            self._states[generator] = generator.get_state()
            generator.set_state(state)
        if self._others:
            legacy: Any = np.random
            python, numpy = self._others
            self._others = random.getstate(), legacy.get_bit_generator()
            random.setstate(python)
            legacy.set_bit_generator(numpy)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """F.dropout from ChaCha20. On the CPU, torch's own makes a whole mask from a 32-bit seed.

    The key comes from torch's generator, so that a checkpointed block draws its mask again.
    """
    if p == 0 or (not training and 0 < p <= 1):
        return input
    if not (training and 0 < p < 1 and input.is_cpu and input.numel()):
        return torch.nn.functional.dropout(input, p, training, inplace)
    key = torch.empty(5, dtype=torch.int64, device="cpu").random_(-(2**63), None)
    mask = host_kernels("privkernels.ops.layers").dropout_mask(key, p, input)
    return input.mul_(mask) if inplace else input * mask
