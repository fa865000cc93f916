"""Evidence that a data set has the order that it had, on which its units and their bins depend."""

import zlib
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from ...ops.noise import NoiseStream
from ..errors import PrivacyError
from ..randomness.generators import SecretGenerators
from ..randomness.holders import held_by
from ..trees import leaves

SAMPLED = 32
FACTORS = (2, 3, 5, 7, 11, 13)  # one of these divides any usual number of repeats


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


def _sampled_rows(dataset: Any) -> list[int]:
    return np.unique(np.linspace(0, len(dataset) - 1, SAMPLED).astype(int)).tolist()


def marks(dataset: Any) -> dict[str, list[int]]:
    """Checksums of its subsets' indices, and of some records, unless those are random."""
    rows = _sampled_rows(dataset)
    with SecretGenerators(NoiseStream(), held_by(dataset)):
        first, *again = ([_checksum(dataset[row]) for row in rows] for _ in range(3))
    return {"indices": _indices(dataset), "records": first * all(own == first for own in again)}


def agree(before: dict[str, list[int]], now: dict[str, list[int]]) -> bool:
    same = [a == b for a, b in zip(before["records"], now["records"], strict=False)]
    return before["indices"] == now["indices"] and sum(same) >= 0.75 * len(same)


def _length(value: object) -> int:
    try:
        return len(value) if isinstance(value, Sized) else 0
    except TypeError:  # a scalar tensor
        return 0


def period(dataset: Any) -> int | None:
    """After how many rows the records come again, as those of `data[index % len(data)]` do. It
    tries the lengths of what the data set holds, and the simple fractions of its own."""
    if isinstance(dataset, TensorDataset | Tensor | np.ndarray | Sequence):
        return None

    def checksum(row: int) -> int:
        with SecretGenerators(NoiseStream(0), held_by(dataset)):  # so that augmentations agree
            return _checksum(dataset[row])

    count = len(dataset)
    held = {_length(own) for own in getattr(dataset, "__dict__", {}).values()}
    for shift in sorted(held | {count // factor for factor in FACTORS if count % factor == 0}):
        span = min(shift, count - shift)
        rows = [*range(7), span - 1]
        # Records that are all alike are a stand-in for data, or random whatever their index.
        if span >= 8 and all(checksum(row) == checksum(row + shift) for row in rows):
            return shift if len({*map(checksum, rows)}) == len(rows) else None
    return None


class RowOrder:
    """Refuses a data set that was shuffled in place, whose rows no longer match their ids.

    An augmentation may change some fields of the records, but moving them changes all.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        first, again = self._fields(), self._fields()
        steady = (place for place, own in first.items() if own == again.get(place))
        self._before = {place: first[place] for place in steady if len(set(first[place])) > 1}

    def _fields(self) -> dict[int, list[int]]:
        """Checksums of each field, in some rows."""
        fields: dict[int, list[int]] = {}
        with SecretGenerators(NoiseStream(), held_by(self._dataset)):
            for row in _sampled_rows(self._dataset):
                record = self._dataset[row]
                values = record.values() if isinstance(record, Mapping) else record
                whole = not isinstance(record, Mapping | tuple)
                for place, field in enumerate([record] if whole else values):
                    fields.setdefault(place, []).append(_checksum(field))
        return fields

    def check(self) -> None:
        now = self._fields() if self._before else {}
        if self._before and all(own != now.get(place) for place, own in self._before.items()):
            raise PrivacyError(
                "the data set's rows have moved or changed since make_private, so units no "
                "longer says whose they are. Keep its order: the private loader samples at "
                "random anyway."
            )
