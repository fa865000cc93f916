"""Refuses evaluation data that is training data, since its scores have no noise."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sized
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from ..dp import PrivacyError
from ..dp.mechanism.records import chunk_memory, is_arrow
from .people import MOST_READ, MOST_SCANNED, share_people

# Honest splits of public data share a few equal records, so fewer than these say nothing.
FEWEST_COPIES, LEAST_SHARE = 8, 0.02
BESIDE_TOKENS = ("labels", "_mask", "token_type_ids", "position_ids")  # and padded with them
Reader = Callable[[int], Any]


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
            "training."
        )


def _has_rows(dataset: object) -> bool:
    return (
        isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) and len(dataset) > 0
    )


def _unwrapped(dataset: Any) -> Any:
    """The data set inside a user's wrapper of the same length, such as one that adds a
    transform."""
    if isinstance(dataset, Subset | ConcatDataset):
        return dataset
    held = getattr(dataset, "__dict__", {}).values()
    inner = [own for own in held if isinstance(own, Dataset) or is_arrow(own)]
    if len(inner) == 1 and _has_rows(inner[0]) and len(inner[0]) == len(dataset):  # type: ignore[arg-type]
        return _unwrapped(inner[0])
    return dataset


def _store(dataset: Any) -> Any:
    """The array, list or DataFrame that holds the data set's untransformed records, or None. Arrays
    of indices or labels do not count, since a proper split may share those."""
    own = getattr(dataset, "__dict__", {})
    arrays = [
        value
        for value in (dataset.tensors if isinstance(dataset, TensorDataset) else own.values())
        if isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 1
        if getattr(value, "layout", torch.strided) == torch.strided
    ]
    arrays.sort(key=lambda array: -math.prod(array.shape))
    for kept in (own.get("data"), own.get("samples"), *arrays):  # torchvision's names come first
        if isinstance(kept, torch.Tensor | np.ndarray | list) and len(kept) == len(dataset):
            some = [kept[row] for row in range(0, len(kept), len(kept) // 32 + 1)]
            is_number = isinstance(some[0], int) or getattr(some[0], "ndim", None) == 0
            if not is_number and len({*map(_content, some)}) > len(some) / 2:
                return kept
    # Without measurements its rows may be files' names, which another folder can have too.
    frame = _listing(dataset)
    measured = (
        any(kind.kind == "f" for kind in frame.dtypes) if hasattr(frame, "columns") else False
    )
    return frame if measured else None


def _listing(dataset: Any) -> Any:
    """A DataFrame, or texts such as paths, with an entry for each of its rows. Or else None."""
    for value in getattr(dataset, "__dict__", {}).values():
        listed = hasattr(value, "iloc") or isinstance(value, list | np.ndarray)
        if listed and getattr(value, "ndim", 1) > 0 and len(value) == len(dataset):
            some = [] if hasattr(value, "columns") else [*value[:32]]
            if all(isinstance(own, str | PurePath) for own in some) and len({*some}) == len(some):
                return value
    return None


def _places(dataset: Any) -> np.ndarray:
    """A number for where each record is stored, which views and selections of it share."""
    rows, dataset = np.arange(len(dataset)), _unwrapped(dataset)
    if isinstance(dataset, Subset):
        return _places(dataset.dataset)[torch.as_tensor(dataset.indices).long().cpu().numpy()]
    if isinstance(dataset, ConcatDataset):
        return np.concatenate([_places(part) for part in dataset.datasets])
    if is_arrow(dataset):
        # A column of nothing but None has no memory of its own.
        column = min(dataset.data.columns, key=lambda own: own.null_count == len(own))
        stored = np.concatenate(
            [_from(chunk_memory(own)) + own.offset + np.arange(len(own)) for own in column.chunks]
        )
        return stored[rows if dataset._indices is None else dataset._indices.column(0).to_numpy()]
    if (values := _store(dataset)) is None and (values := _listing(dataset)) is None:
        values = dataset.tensors[0] if isinstance(dataset, TensorDataset) else dataset
    if isinstance(values, torch.Tensor):
        return values.data_ptr() + rows * values.stride(0) * values.element_size()
    if isinstance(values, np.ndarray):
        return values.ctypes.data + rows * values.strides[0]
    if isinstance(values, list | tuple) and not isinstance(values[0], str | int | float):
        return np.array([*map(id, values)])
    return _from(id(values)) + rows


def _from(store: Hashable) -> int:
    """Where the numbers of its rows start, far from any other store's."""
    return hash((store,)) >> 2


def _has_copies(training: Any, held: Any) -> bool:
    """As they are stored, or else as they are read, where the two store them in different forms."""
    most, base = MOST_READ, _base(training)
    if is_arrow(base) or isinstance(base, list | TensorDataset) or _store(base) is not None:
        # Enough to meet a small sample of it.
        most = min(MOST_SCANNED, max(most, 4 * FEWEST_COPIES * len(training) // len(held)))
    if _many_equal(training, held, most, stored=True):
        return True
    alike = type(base) is type(_base(held))
    return not alike and _many_equal(training, held, MOST_READ, stored=False)


def _many_equal(training: Any, held: Any, most: int, *, stored: bool) -> bool:
    """Whether more records are equal than a fresh sample of the same people would make so."""
    read_own, read_held = _reader(training, stored=stored), _reader(held, stored=stored)
    first = read_own(0), read_held(0)
    fields = None
    if all(isinstance(record, Mapping) for record in first):
        fields = sorted(first[0].keys() & first[1].keys(), key=str)
    if _digest(first[0], fields) != _digest(read_own(0), fields):
        return False  # they are augmented as they are read, so no two are equal
    own = Counter(_digest(read_own(row), fields) for row in _rows_to_read(training, most))
    other = Counter(_digest(read_held(row), fields) for row in _rows_to_read(held, MOST_READ))
    if len(training) == len(held) and own == other and len(own) > 1:
        return True
    copies = sum(own[digest] == 1 for digest in other)
    # Good and Turing's estimate of the chance that a fresh record equals one that was seen once.
    chance = 2 * sum(count == 2 for count in own.values()) / own.total()
    usual = other.total() * (2 * chance + LEAST_SHARE * own.total() / len(training))
    return copies >= FEWEST_COPIES + usual


def _rows_to_read(dataset: Sized, most: int) -> list[int]:
    """The first ones, which a quick evaluation often takes, and others from all over."""
    spread = np.linspace(0, len(dataset) - 1, most // 2).astype(int)
    rows = np.arange(len(dataset))
    return (rows if len(rows) <= most else np.union1d(rows[: len(spread)], spread)).tolist()


def _base(dataset: Any) -> Any:
    dataset = _unwrapped(dataset)
    return _base(dataset.dataset) if isinstance(dataset, Subset) else dataset


def _reader(dataset: Any, *, stored: bool) -> Reader:
    """If `stored`, it reads without any transform, where that can be had."""
    dataset = _unwrapped(dataset) if stored else dataset
    if isinstance(dataset, Subset):
        read = _reader(dataset.dataset, stored=stored)
        return lambda row: read(int(dataset.indices[row]))
    if is_arrow(dataset):
        places = range(len(dataset)) if dataset._indices is None else dataset._indices[0].to_numpy()
        return lambda row: dataset.data.fast_slice(int(places[row]), 1).to_pylist()[0]
    kept = _store(dataset) if stored else None
    if kept is None:
        return dataset.__getitem__
    return (kept.to_numpy() if hasattr(kept, "iloc") else kept).__getitem__


def _digest(record: Any, fields: list[Any] | None) -> bytes:
    values = record if fields is None else [*_unpadded(record, fields)]
    return hashlib.blake2b(_content(values), digest_size=16).digest()


def _unpadded(record: Mapping[Any, Any], fields: list[Any]) -> Iterator[Any]:
    for name in fields:
        value, mask = record.get(name), record.get("attention_mask")
        if name == "input_ids" and mask is not None and np.ndim(mask[0] if len(mask) else 0) == 0:
            yield np.asarray(value)[np.asarray(mask, bool)]
        elif "input_ids" not in fields or not str(name).endswith(BESIDE_TOKENS):
            yield value


def _content(value: Any) -> bytes:
    """The same for equal numbers, whether they are in lists, arrays or tensors."""
    if isinstance(value, Mapping):
        return _content([value[name] for name in sorted(value, key=str)])
    if isinstance(value, torch.Tensor):
        return _content(value.detach().cpu().to_dense().real.float().numpy())
    if isinstance(value, list | tuple) and not all(isinstance(v, int | float) for v in value):
        return b"".join(map(_content, value))
    if isinstance(value, list | tuple | int | float) or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            content = array.astype(np.float32).tobytes()
            return content.rstrip(b"\0") + b"," if array.ndim else content  # zeros may be padding
        value = array.tolist()
    return ascii(value).encode()
