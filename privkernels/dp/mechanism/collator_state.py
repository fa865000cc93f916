"""Lets a check collate as if the epoch's batches had not yet gone through the collator."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from ..python_state import PythonState


class CollatorState:
    """A collator that keeps the longest length so far, or grows a vocabulary, has taken in the
    step's batch before any check sees it. From then on no changed row would move another."""

    def __init__(self, collate: object) -> None:
        self._collate, self._is_back = collate, False
        self._start_here()

    def _start_here(self) -> None:
        self._start = self._latest = PythonState(self._collate)
        self._go_back = self._start.restorer()

    @contextlib.contextmanager
    def collating(self) -> Iterator[None]:
        """Around each of the collator's calls. A change between them is a setting that the loop
        has made, which the check must see."""
        if not self._latest.holds():
            self._start_here()
        try:
            yield
        finally:
            if not self._latest.holds():
                self._latest = PythonState(self._collate)

    @contextlib.contextmanager
    def afresh(self) -> Iterator[None]:
        """The collator forgets the earlier batches meanwhile, and afterwards those within."""
        if self._is_back:
            yield
            return
        with self.collating():
            return_to_now, self._is_back = self._start.restorer(), True
            self._go_back()
            try:
                yield
            finally:
                return_to_now()
                self._is_back = False

    def kept(self, batch: Any) -> Any:
        """A batch from within `afresh` may lie in a buffer of the collator, which is restored."""
        return copy.deepcopy(batch) if self._start.has_arrays() else batch

    def forget(self) -> None:
        with self.collating():
            self._go_back()
