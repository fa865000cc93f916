"""A disk cache of a frozen model's features, keyed by a hash of the model and the data."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime import storage


def digest(tensors: Iterable[Tensor], x: Any = (), facts: Any = ()) -> str:
    """A hash of a model's tensors, the examples `x`, and any other `facts` that the result depends
    on."""
    found = hashlib.sha256(repr(facts).encode())
    for tensor in tensors:
        found.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    for start in range(0, len(x), 1024):
        found.update(np.asarray(x[start : start + 1024]).tobytes())
    return found.hexdigest()[:32]


def read(path: Path, rows: int) -> Tensor:
    try:
        return torch.from_numpy(np.load(path, mmap_mode="c").reshape(rows, -1))  # type: ignore[call-overload]
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is damaged: delete it") from error


def write(path: Path, values: np.ndarray) -> None:
    """Only the owner may read the file, since features are as confidential as the records."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with storage.replacing(path, 0o600) as file:
        np.save(file, values)
