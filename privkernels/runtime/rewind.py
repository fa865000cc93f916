"""Notices and undoes draws from the global generators of Python, NumPy and torch."""

import random
from collections.abc import Callable

import numpy as np
import torch


def rewinder() -> Callable[[], None]:
    """A function that puts the host's generators back to where they are now."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()

    def rewind() -> None:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)

    return rewind


def host_states(*, with_torch: bool) -> object:
    """A value that differs after any draw from those generators."""
    _, words, *positions = np.random.get_state()
    torch_state = torch.get_rng_state().tolist() if with_torch else None
    return random.getstate(), np.asarray(words).tolist(), positions, torch_state
