"""Marks on a tensor's memory, which every view of it shares."""

from typing import Any

from torch import Tensor

from ....runtime import torch_internals


def _storage(tensor: Tensor) -> Any:
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return tensor.untyped_storage() if plain and torch_internals.has_storage(tensor) else None


def mark_data(tensor: Tensor) -> None:
    if (storage := _storage(tensor)) is not None:
        storage._privkernels_data = True


def holds_data(tensor: Tensor) -> bool:
    """Whether values from a private loader's batch were ever written here."""
    return hasattr(_storage(tensor), "_privkernels_data")


def mark_write(tensor: Tensor, node: Any) -> None:
    if (storage := _storage(tensor)) is not None:
        storage._privkernels_write = node


def last_write(tensor: Tensor) -> Any:
    """The node that last changed this memory, perhaps through another view."""
    return getattr(_storage(tensor), "_privkernels_write", None)
