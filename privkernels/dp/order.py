"""Evidence that a data set has the order that it had, on which each unit's bin depends."""

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from ..ops.noise import NoiseStream
from .generators import SecretGenerators
from .holders import held_by
from .per_example.trees import leaves

SAMPLED = 32


def _checksum(record: Any) -> int:
    total = 0
    for leaf in leaves(record):
        if isinstance(leaf, Tensor):
            leaf = leaf.detach().cpu().to_dense().to(torch.complex128).numpy()
        if isinstance(leaf, str | bytes | int | float):
            total = zlib.crc32(ascii(leaf).encode(), total)
        elif hasattr(leaf, "tobytes") and getattr(leaf, "dtype", None) != np.dtype(object):
            total = zlib.crc32(leaf.tobytes(), total)
    return total


def _indices(dataset: Any) -> list[int]:
    if isinstance(dataset, Subset):
        return [_checksum(torch.as_tensor(dataset.indices)), *_indices(dataset.dataset)]
    parts = dataset.datasets if isinstance(dataset, ConcatDataset) else ()
    return [own for part in parts for own in _indices(part)]


def marks(dataset: Any) -> dict[str, list[int]]:
    """Checksums of its subsets' indices, and of some records, unless those are random."""
    rows = np.unique(np.linspace(0, len(dataset) - 1, SAMPLED).astype(int)).tolist()
    with SecretGenerators(NoiseStream(), held_by(dataset)):
        first, *again = ([_checksum(dataset[row]) for row in rows] for _ in range(3))
    return {"indices": _indices(dataset), "records": first * all(own == first for own in again)}


def agree(before: dict[str, list[int]], now: dict[str, list[int]]) -> bool:
    same = [a == b for a, b in zip(before["records"], now["records"], strict=False)]
    return before["indices"] == now["indices"] and sum(same) >= 0.75 * len(same)
