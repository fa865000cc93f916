"""Finds a data set that makes a record from others that it draws, as mixup and triplets do."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import ConcatDataset, Dataset, Subset

from ...ops.noise import NoiseStream
from ..errors import PrivacyError
from ..randomness.generators import SecretGenerators
from ..randomness.holders import Generator, is_users

TRIES = 16  # fetches of one record, since it may take a partner only now and then
LEAST_ROWS = 16  # in a smaller data set, any list might be as long by chance

Note = Callable[[Any, Any], None]  # takes a store, and the index at which it is read


class _TensorReads(TorchFunctionMode):
    def __init__(self, note: Note) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and args[0].ndim:
            self._note(args[0], args[1])
        return func(*args, **(kwargs or {}))


class _Reads:
    """Takes the place of a list, an array or a data set."""

    def __init__(self, store: Any, note: Note) -> None:
        self._store, self._note = store, note

    def __getitem__(self, index: Any) -> Any:
        self._note(self._store, index)
        return self._store[index]

    def __len__(self) -> int:
        return len(self._store)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._store, name)
        is_indexer = name in ("iloc", "loc")  # a DataFrame's
        return _Reads(found, lambda _, row: self._note(self._store, row)) if is_indexer else found


def refuse_partners(dataset: Any, generators: Sequence[Generator]) -> None:
    """Fetches a record several times, and looks at which rows of the stored data that reads."""
    if isinstance(dataset, Subset | ConcatDataset):
        for part in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            refuse_partners(part, generators)
        return
    if not (is_users(dataset) and hasattr(dataset, "__dict__")) or len(dataset) < LEAST_ROWS:
        return
    size, read = len(dataset), defaultdict[int, set[int]](set)

    def note(store: Any, index: Any) -> None:
        first = index[0] if isinstance(index, tuple) and index else index
        one = isinstance(first, Integral) or (isinstance(first, Tensor) and first.numel() == 1)
        if one and len(store) == size:
            read[id(store)].add(int(first))

    twin = copy.copy(dataset)
    for name, value in vars(dataset).items():
        stores = isinstance(value, list | tuple | np.ndarray | Dataset) or hasattr(value, "iloc")
        if (
            stores
            and getattr(value, "ndim", 1) != 0
            and hasattr(value, "__len__")
            and len(value) == size
        ):
            vars(twin)[name] = _Reads(value, note)
    at_first: dict[int, set[int]] = {}
    for seed in range(TRIES):
        with SecretGenerators(NoiseStream(seed), generators) as keyed, _TensorReads(note):
            try:
                twin[size // 2]
            except (TypeError, AttributeError, ValueError):  # it needs the stores themselves
                return
            if not keyed.drawn():
                return
        at_first = at_first or {store: {*rows} for store, rows in read.items()}
    if any(len(rows) > max(1, len(at_first.get(store, ()))) for store, rows in read.items()):
        raise PrivacyError(
            f"{type(dataset).__name__} makes a record from other records that it draws, as mixup, "
            "mosaics and triplets do, so one person can be in any number of a batch's rows. Make "
            "each record from its own row, or take the partners from public data."
        )
