"""The user's data set and collator: fetching, collating, and records that stand twice."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate

from ...ops.noise import NoiseStream
from ..checks.partners import refuse_partners
from ..errors import PrivacyError
from ..python_state import PythonState
from ..randomness.generators import SecretGenerators
from ..randomness.holders import Generator, held_by, is_users
from ..trees import leaves, map_leaves, tensors
from .collator_state import CollatorState
from .order import period
from .sampling import Units


class LoaderRecords:
    """The user's data set and collator, for the loader and for the check's replays."""

    def __init__(self, loader: DataLoader) -> None:
        self.dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        base = self.dataset
        while isinstance(base, Subset):
            base = base.dataset
        # A data set that fetches a whole batch may pad or mix, so that is part of collating.
        self._batched = hasattr(base, "__getitems__")
        self.fetches_by_row = not self._batched or _is_untransformed_arrow(base)
        self.collates_by_row = loader.collate_fn is default_collate and not self._batched
        self.stored = self.collates_by_row and type(base) in (list, TensorDataset)  # runs no code
        self.generators: list[Generator] = []
        self.revision = 0
        self._settings: PythonState | None = None
        self._state: CollatorState | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_settings": None, "_state": None}  # a worker needs none

    def begin_epoch(self, *, here: bool) -> None:
        """A data set may make new generators for an epoch, and a collator may begin to mix. Some
        generators are made on first use, so a record is fetched if batches will be `here`, in this
        process."""
        if self.stored:
            return
        state, before = CollatorState(self._collate), held_by(self.dataset, self._collate)
        self._state = None  # so that `state` alone decides what stays of the trial
        if here:
            with SecretGenerators(NoiseStream(), before), state.collating():
                self.collate(self.fetch(np.zeros(2, np.int64)))
        self.generators = held_by(self.dataset, self._collate)
        if len(before) == len(self.generators):  # a new generator must stay, to be keyed
            state.forget()
        self._state = CollatorState(self._collate)
        if self._settings is None or not self._settings.holds():
            if here or self._settings is None:
                refuse_partners(self.dataset, self.generators)
            self._settings = PythonState((self.dataset, self._collate))
            self.revision += 1

    def __call__(self, records: Any) -> Any:
        if len(records):
            with self._state.collating() if self._state else nullcontext():
                return self._collate(records)
        # Two sizes show which dimension of each tensor, and which list, runs over the batch.
        with self.afresh():
            return _emptied(*(self._collate(self._fetch([0] * count)) for count in (2, 3)))

    def afresh(self) -> AbstractContextManager[None]:
        return self._state.afresh() if self._state else nullcontext()

    def _fetch(self, rows: list[int]) -> Any:
        together = getattr(self.dataset, "__getitems__", None)
        return together(rows) if together else [self.dataset[row] for row in rows]

    def fetch(self, rows: np.ndarray) -> Any:
        return rows.tolist() if self._batched else self._fetch(rows.tolist())

    def collate(self, records: Sequence[Any]) -> Any:
        """On copies, since a collator may change its records."""
        if self._batched:
            copies = self._fetch([*records])
        elif self.collates_by_row:
            copies = [*records]
        else:  # a deep copy of a tensor would copy all the data set that it is a view of
            copies = [copy.deepcopy(r, {id(t): t.clone() for t in tensors(r)}) for r in records]
        with self.afresh():
            batch = self._collate(copies)
            return self._state.kept(batch) if self._state else batch


class SkipsEmptyBatches:
    """Stands for a data set that transforms whole batches. A tokenizer fails on an empty one."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitems__(self, rows: list[int]) -> Any:
        return self._dataset.__getitems__(rows) if rows else []


def _emptied(two: Any, three: Any) -> Any:
    if isinstance(two, Tensor) and two.is_nested:
        return torch.nested.to_padded_tensor(two, 0)[:0]
    if isinstance(two, Tensor) and two.layout != torch.strided:
        return _emptied(two.to_dense(), three.to_dense()).to_sparse(layout=two.layout)
    if isinstance(two, Tensor | np.ndarray):
        return two[
            tuple(slice(None if a == b else 0) for a, b in zip(two.shape, three.shape, strict=True))
        ]
    if isinstance(two, list | tuple):
        if len(two) != len(three):
            return two[:0]
        return getattr(type(two), "_make", type(two))(list(map(_emptied, two, three)))
    if hasattr(two, "keys"):
        for key in list(two.keys()):
            two[key] = _emptied(two[key], three[key])
        return two
    if hasattr(two, "__dict__") and tensors(vars(two)):  # a collator's own class
        _emptied(vars(two), vars(three))
        return two
    others = iter(list(leaves(three)))
    return (
        two
        if next(leaves(two), two) is two
        else map_leaves(lambda leaf: _emptied(leaf, next(others)), two)
    )


def is_arrow(dataset: Any) -> bool:
    """Hugging Face's."""
    return hasattr(dataset, "_indices") and hasattr(getattr(dataset, "data", None), "column")


def _is_untransformed_arrow(dataset: Any) -> bool:
    return is_arrow(dataset) and not is_users(dataset) and dataset.format["type"] != "custom"


def chunk_memory(chunk: Any) -> Hashable:
    addresses = tuple(buffer.address for buffer in chunk.buffers() if buffer and buffer.size)
    return addresses or object()


def _holds_objects(records: list[Any]) -> bool:
    """Python may share equal numbers, texts and tuples of them by itself."""
    first = records[0] if records else None
    own = isinstance(first, Mapping | list) or (isinstance(first, tuple) and tensors(first))
    return bool(own) and any(record is not first for record in records)


def refuse_repeats(dataset: Any, units: Units | None) -> None:
    """A record that stands twice in the data set is sampled, and counts, twice."""
    composed = isinstance(dataset, Subset | ConcatDataset | list) or is_arrow(dataset)
    if not (composed or period(dataset)):
        return
    stores: dict[Hashable, int] = {}

    def numbers(store: Hashable, first: int, count: int) -> np.ndarray:
        return (stores.setdefault(store, len(stores)) << 40) + np.arange(first, first + count)

    def records(part: Any) -> np.ndarray:
        if isinstance(part, Subset):
            return records(part.dataset)[torch.as_tensor(part.indices).long().cpu().numpy()]
        if isinstance(part, ConcatDataset):
            return np.concatenate([records(each) for each in part.datasets])
        # As after rows + rare * 10. One record throughout is only a stand-in for data.
        if isinstance(part, list) and _holds_objects(part):
            return -np.array([*map(id, part)])
        if not is_arrow(part):
            return np.resize(numbers(id(part), 0, period(part) or len(part)), len(part))
        # Selecting, joining and interleaving data sets share the chunks' memory.
        chunks = part.data.column(0).chunks
        rows = np.concatenate([numbers(chunk_memory(own), own.offset, len(own)) for own in chunks])
        return rows if part._indices is None else rows[part._indices.column(0).to_numpy()]

    found = records(dataset)
    order = found.argsort(kind="stable")
    repeated = np.diff(found[order]) == 0
    if units:
        repeated &= np.diff(units.codes[order]) != 0
    if repeated.any():
        first, second = order[repeated.argmax() :][:2]
        raise PrivacyError(
            f"rows {first} and {second} of the data set are the same record, which would count "
            "twice. List each index once, and to oversample weight its loss, as class_weights "
            "does in our trainers. Or give all copies of a record one id in units."
        )
