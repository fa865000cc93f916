"""Undoes draws from the global generators of Python, NumPy and torch."""

import random
from collections.abc import Callable

import numpy as np
import torch


def rewinder() -> Callable[[], None]:
    """A function that puts the host's generators back to where they are now."""
    python_state, numpy_state, torch_state = (
        random.getstate(),
        np.random.get_state(),
        torch.get_rng_state(),
    )

    def rewind() -> None:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)

    return rewind
