"""Fits the sizes that Python wrote into a recorded call to a replay of another shape."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ...gradients.divisors import DIVISIONS
from ...trees import map_leaves
from ..tape.nodes import Node
from ..tape.scaling import PRODUCTS

# Calls whose integers are sizes, and not dimensions or coefficients.
_SHAPING = {"view", "reshape", "expand", "repeat", "broadcast_to", "unflatten", "narrow", "split"}
_SHAPING |= {"__getitem__", "__setitem__", "new_zeros", "new_ones", "new_full", "new_empty"}
MOST_DIMENSIONS = 4  # a smaller integer is as likely to name a dimension


class Resizer:
    """A size is known by its value alone, so a fit is a guess where that value has other uses."""

    def __init__(self, measured: bool, rows: int = 0, rows_now: int = 0) -> None:
        self._measured = measured  # otherwise every number is the user's own
        self.changed: dict[int, int] = {}
        self._products: dict[int, int] = {}
        self._kept: set[int] = set()
        self._fitted: set[int] = set()
        self._rows, self._same_rows = rows, rows if rows == rows_now else None
        self.see([rows], [rows_now])

    @property
    def guessed(self) -> bool:
        return any(size in self._kept or size <= MOST_DIMENSIONS for size in self._fitted)

    def see(self, before: Sequence[int], now: Sequence[int]) -> None:
        for old, new in zip(before, now, strict=False):
            if old == new or self.changed.setdefault(old, new) != new:
                self._kept.add(old)
        if self.changed:
            self._products |= _products(before, now)

    def crop(self, tensor: Tensor, but: int = 0) -> Tensor:
        """A constant such as arange(length), cut to the shorter length."""
        if not self._measured:
            return tensor
        for axis, size in enumerate(tensor.shape):
            if (
                size > 1
                and not (but and abs(size - but) <= 1)
                and (new := self._size(size, {})) < size
            ):
                tensor = tensor.narrow(axis, 0, new)
                self._fitted.add(size)
        return tensor

    def attempts(self, node: Node, call: Any, first: tuple[Any, Any] | None) -> Iterator[Any]:
        """The call's arguments, likeliest first. `first` is its first tensor's two shapes."""
        if not (self._measured and self.changed):
            yield call
            return
        products = self._products | (_products(*first) if first else {})
        sizes = node.name in _SHAPING or node.func in DIVISIONS or node.call is not None
        found: list[Any] = []

        def fit(value: Any, chosen: set[int] | None, places: Iterator[int]) -> Any:
            if isinstance(value, slice):
                return slice(
                    *(fit(v, chosen, places) for v in (value.start, value.stop, value.step))
                )
            new = value
            if type(value) is int and value > 1:
                new = self._size(value, products, divisor=node.func in DIVISIONS)
            elif type(value) is float and value and node.func in PRODUCTS | DIVISIONS:
                new = self._fraction(value, inverse=node.func in PRODUCTS)
            if new is value or new == value:
                return value
            if chosen is None:
                found.append(value)
            elif next(places) in chosen:
                self._fitted.add(round(value if value > 1 else 1 / value))
                return new
            return value

        def fitted(chosen: set[int] | None) -> Any:
            places = itertools.count()
            return map_leaves(lambda value: fit(value, chosen, places), call)

        fitted(None)
        places = range(min(len(found), 4))
        subsets = [
            set(c) for n in range(len(places) + 1) for c in itertools.combinations(places, n)
        ]
        likely = sizes or any(
            type(value) is float or (value == self._rows and node.func in PRODUCTS)
            for value in found
        )
        for chosen in sorted(subsets, key=len, reverse=likely):  # leading sizes change first
            yield fitted(chosen)

    def _size(self, size: int, products: dict[int, int], *, divisor: bool = False) -> int:
        known = self.changed | products
        if divisor and size == self._same_rows:
            return size
        if size in known:
            return known[size]
        for old, new in self.changed.items():
            shifted = abs(size - old) == 1 and old > MOST_DIMENSIONS  # as next-token labels are
            if shifted and not divisor and size not in self._kept:
                self._kept |= {size} if old in self._kept else set()
                return size - old + new
        for old, new in self.changed.items():
            if divisor and old > 1 and size % old == 0:  # the number of terms in a mean
                self._kept.add(size)
                return size // old * new
        return size

    def _fraction(self, value: float, *, inverse: bool) -> float:
        for old, new in self.changed.items():
            if old and new and value == (1 / old if inverse else old):
                return 1 / new if inverse else float(new)
        return value


def _products(before: Sequence[int], now: Sequence[int]) -> dict[int, int]:
    spans = itertools.combinations(range(len(before) + 1), 2) if len(before) == len(now) else ()
    pairs = ((math.prod(before[i:j]), math.prod(now[i:j])) for i, j in spans)
    return {old: new for old, new in pairs if old != new}
