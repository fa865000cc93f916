"""Lets a check collate as if the latest batches had not yet gone through the collator."""

import contextlib
import copy
import types
from collections import deque
from collections.abc import Iterator
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...runtime.snapshot import refill
from ..python_state import PythonState, identical, slots_of

# Enough for a loader that fetches ahead. A collator that counts its calls may start to mix, so
# going back further would hide that.
LATEST_BATCHES = 8
_MISSING = object()
_WHOLE = list | set | deque | np.ndarray | Tensor  # stores that are one place, under the key None


def _read(store: Any) -> dict[Any, Any]:
    """The places in a container, an array, a class, a closure's cell or an object with slots."""
    if isinstance(store, dict | type):
        return dict(store if isinstance(store, dict) else vars(store))
    if isinstance(store, np.ndarray | Tensor):
        return {None: store.copy() if isinstance(store, np.ndarray) else store.detach().clone()}
    if isinstance(store, _WHOLE):
        return {None: [*store]}
    with contextlib.suppress(ValueError):  # an empty cell
        names = ["cell_contents"] if isinstance(store, types.CellType) else slots_of(store)
        return {name: getattr(store, name, _MISSING) for name in names}
    return {}


def _write(store: Any, key: Any, value: Any) -> None:
    if isinstance(store, dict) and value is _MISSING:
        del store[key]
    elif isinstance(store, dict):
        store[key] = value
    elif isinstance(store, np.ndarray):
        store[...] = value
    elif isinstance(store, Tensor):
        store.data.resize_as_(value).copy_(value)
    elif isinstance(store, list | set | deque):
        refill(store, value)
    elif value is _MISSING:
        delattr(store, key)
    else:
        setattr(store, key, value)


def _same(store: Any, a: Any, b: Any) -> bool:
    if isinstance(store, np.ndarray):
        return bool(a.tobytes() == b.tobytes())
    if isinstance(store, Tensor):
        return torch.equal(a.nan_to_num(), b.nan_to_num())
    if isinstance(store, set):
        return set(a) == set(b)
    return identical(a, b) if isinstance(store, _WHOLE) else a is b


class _Change(NamedTuple):
    store: Any
    key: Any
    before: Any
    after: Any


def _changes(store: Any, before: dict[Any, Any]) -> Iterator[_Change]:
    after = _read(store)
    if before.keys() == after.keys() and all(map(is_, before.values(), after.values())):
        return
    for key in before | after:
        values = before.get(key, _MISSING), after.get(key, _MISSING)
        if not _same(store, *values):
            yield _Change(store, key, *values)


def _undo(changes: list[_Change]) -> list[_Change]:
    """Returns its own changes. It leaves the places that the loop has set since, which the check
    must see."""
    now: dict[int, dict[Any, Any]] = {}
    made = []
    for store, key, before, after in changes:
        if id(store) not in now:
            now[id(store)] = _read(store)
        if _same(store, now[id(store)].get(key, _MISSING), after):
            _write(store, key, before)
            made.append(_Change(store, key, after, before))
    return made


class CollatorState:
    """A collator that keeps the longest length so far, or grows a vocabulary, has taken in the
    step's batch before any check sees it. From then on no changed row would move another."""

    def __init__(self, collate: object) -> None:
        self._collate, self._is_back = collate, False
        self._state = PythonState(collate)
        self._latest = deque[list[_Change]](maxlen=LATEST_BATCHES)

    @contextlib.contextmanager
    def _noting(self, changes: list[_Change]) -> Iterator[None]:
        if not self._state.holds():
            self._state = PythonState(self._collate)
        before = [(store, _read(store)) for store in self._state.stores()]
        try:
            yield
        finally:
            changes += (change for pair in before for change in _changes(*pair))

    def collating(self) -> contextlib.AbstractContextManager[None]:
        """Around each of the loader's own batches."""
        self._latest.append([])
        return self._noting(self._latest[-1])

    def forget(self) -> None:
        """Undoes the latest batches' changes for good."""
        while self._latest:
            _undo(self._latest.pop())

    @contextlib.contextmanager
    def afresh(self) -> Iterator[None]:
        """The collator forgets the latest batches meanwhile, and afterwards those within."""
        if self._is_back:
            yield
            return
        self._is_back, within = True, list[_Change]()
        undone = [*map(_undo, reversed(self._latest))]
        try:
            with self._noting(within):
                yield
        finally:
            for changes in (within, *reversed(undone)):
                _undo(changes)
            self._is_back = False

    def kept(self, batch: Any) -> Any:
        """A batch from within `afresh` may lie in a buffer of the collator, which is restored."""
        has_arrays = any(isinstance(own, np.ndarray | Tensor) for own in self._state.stores())
        return copy.deepcopy(batch) if has_arrays else batch
