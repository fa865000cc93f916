"""Lets a check collate as if the epoch's batches had not yet gone through the collator."""

import contextlib
from collections.abc import Callable, Iterator

from ..python_state import PythonState

FIRST_BATCHES = 16  # of an epoch, among which its first check falls


class CollatorState:
    """A collator that keeps the longest length so far, or grows a vocabulary, has taken in the
    step's batch before any check sees it. From then on no changed row would move another."""

    def __init__(self, collate: object) -> None:
        self._collate, self._left = collate, FIRST_BATCHES
        self._start = self._latest = PythonState(collate)
        self._go_back: Callable[[], None] | None = self._start.restorer()
        self._is_back = False

    def _may_go_back(self) -> bool:
        """Not once the loop has changed a setting, which the check must see."""
        if self._go_back and not (self._left >= 0 and self._latest.holds()):
            self._go_back = None
        return self._go_back is not None

    @contextlib.contextmanager
    def collating(self) -> Iterator[None]:
        """Around each of the loader's own batches."""
        self._left -= 1
        follows = self._may_go_back()
        yield
        if follows and not self._latest.holds():
            self._latest = PythonState(self._collate)

    @contextlib.contextmanager
    def afresh(self) -> Iterator[None]:
        if self._is_back or not self._may_go_back():
            yield
            return
        assert self._go_back is not None
        return_to_now, self._is_back = self._start.restorer(), True
        self._go_back()
        try:
            yield
        finally:
            return_to_now()
            self._is_back = False
