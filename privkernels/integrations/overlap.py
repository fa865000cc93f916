"""Refuses evaluation data that is training data, since its scores have no noise."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from ..dp import PrivacyError
from .people import share_people

MOST_READ = 4096  # of each data set's records, which may be slow to load
# Honest splits of public data share a few equal records, so fewer than these say nothing.
FEWEST_COPIES, LEAST_SHARE = 8, 0.02


def refuse_overlap(training: Iterable[Any], held: Any, unit: str | None) -> None:
    """`training` lists the forms of the training data, as before and after it was prepared."""
    for own in filter(_has_rows, training) if _has_rows(held) else ():
        if np.intersect1d(_places(own), _places(held)).size or _has_copies(own, held):
            shared = "rows"
        elif unit and share_people(own, held, unit):
            shared = f"people, by {unit!r},"
        else:
            continue
        raise PrivacyError(
            f"the evaluation data shares {shared} with the training data. Its scores would have no "
            "noise, and no ε would cover them: evaluate on other people, who are split off before "
            "training.",
            section="budget",
        )


def _has_rows(dataset: object) -> bool:
    return (
        isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) and len(dataset) > 0
    )


def _is_arrow(dataset: object) -> bool:
    return hasattr(dataset, "column_names") and hasattr(dataset, "_indices")


def _places(dataset: Any) -> np.ndarray:
    """A number for where each record is stored, which views and selections of it share."""
    rows = np.arange(len(dataset))
    if isinstance(dataset, Subset):
        return _places(dataset.dataset)[torch.as_tensor(dataset.indices).long().cpu().numpy()]
    if isinstance(dataset, ConcatDataset):
        return np.concatenate([_places(part) for part in dataset.datasets])
    if _is_arrow(dataset):
        stored = np.concatenate([_places_in(chunk) for chunk in dataset.data.column(0).chunks])
        return stored[rows if dataset._indices is None else dataset._indices.column(0).to_numpy()]
    values = dataset.tensors[0] if isinstance(dataset, TensorDataset) else dataset
    if isinstance(values, torch.Tensor):
        return values.data_ptr() + rows * values.stride(0) * values.element_size()
    if isinstance(values, np.ndarray):
        return values.ctypes.data + rows * values.strides[0]
    if isinstance(dataset, list | tuple) and not isinstance(dataset[0], str | int | float):
        return np.array([*map(id, dataset)])
    return _from(id(dataset)) + rows


def _places_in(chunk: Any) -> np.ndarray:
    memory = tuple(buffer.address for buffer in chunk.buffers() if buffer)
    return _from(memory) + chunk.offset + np.arange(len(chunk))


def _from(store: Hashable) -> int:
    """Where the numbers of its rows start, far from any other store's."""
    return hash((store,)) >> 2


def _has_copies(training: Any, held: Any) -> bool:
    """Whether more records are equal than a fresh sample of the same people would make so."""
    first = _record(training, 0), _record(held, 0)
    fields = None
    if all(isinstance(record, Mapping) for record in first):
        fields = sorted(first[0].keys() & first[1].keys(), key=str)
    if _digest(first[0], fields) != _digest(_record(training, 0), fields):
        return False  # they are augmented as they are read, so no two are equal
    own, other = (
        Counter(_digest(_record(dataset, row), fields) for row in _rows_to_read(dataset))
        for dataset in (training, held)
    )
    if len(training) == len(held) and own == other and len(own) > 1:
        return True
    copies = sum(own[digest] == 1 for digest in other)
    # Good and Turing's estimate of the chance that a fresh record equals one that was seen once.
    chance = 2 * sum(count == 2 for count in own.values()) / own.total()
    usual = other.total() * (2 * chance + LEAST_SHARE * own.total() / len(training))
    return copies >= FEWEST_COPIES + usual


def _rows_to_read(dataset: Sized) -> list[int]:
    """The first ones, which a quick evaluation often takes, and others from all over."""
    spread = np.linspace(0, len(dataset) - 1, MOST_READ // 2).astype(int)
    rows = np.arange(len(dataset))
    return (rows if len(rows) <= MOST_READ else np.union1d(rows[: len(spread)], spread)).tolist()


def _record(dataset: Any, row: int) -> Any:
    """As it is stored, without any format or transform, where that can be had."""
    if isinstance(dataset, Subset):
        return _record(dataset.dataset, int(dataset.indices[row]))
    if _is_arrow(dataset):
        stored = row if dataset._indices is None else dataset._indices.column(0)[row].as_py()
        return dataset.data.fast_slice(stored, 1).to_pylist()[0]
    for name in ("data", "samples"):  # torchvision's, among others
        kept = getattr(dataset, "__dict__", {}).get(name)
        if isinstance(kept, torch.Tensor | np.ndarray | list) and len(kept) == len(dataset):
            return kept[row]
    return dataset[row]


def _digest(record: Any, fields: list[Any] | None) -> bytes:
    values = record if fields is None else [record.get(name) for name in fields]
    return hashlib.blake2b(_content(values), digest_size=16).digest()


def _content(value: Any) -> bytes:
    """The same for equal numbers, whether they are in lists, arrays or tensors."""
    if isinstance(value, Mapping):
        return _content([value[name] for name in sorted(value, key=str)])
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().to_dense().real.float().numpy().tobytes()
    if isinstance(value, list | tuple) and not all(isinstance(v, int | float) for v in value):
        return b"".join(map(_content, value))
    if isinstance(value, list | tuple | int | float) or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array.astype(np.float32).tobytes()
        value = array.tolist()
    return ascii(value).encode()
