"""Adds up the rows of each unit, over all the calls of the model in one loss."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ...ops.layers.weights import Weights
from ...runtime.transfer import sent
from .collector import Entry, Use, merged
from .terms import Dense, Term


class Rest(Protocol):
    """Entries that were measured and dropped, and can be made once more."""

    def sq_norms(self) -> Tensor: ...

    def weigh(self, weights: Weights, add: Callable[[list[Entry], Weights], None]) -> None:
        """Has `add` called with them, before the backward pass ends."""


@dataclass
class Gradients:
    """Some units' gradients: each is its part of the entries, times `scale`."""

    entries: list[Entry]
    units: np.ndarray  # which ones, by their place in the batch
    scale: float | Tensor = 1.0
    doubts: list[tuple[Tensor, str]] = field(default_factory=list)
    rest: Rest | None = None  # only for a consumer that takes two passes


class Bucket(NamedTuple):
    """The units that have `size` rows, and those rows, unit by unit."""

    size: int
    units: slice | Tensor
    rows: slice | Tensor


class Groups:
    """`owners` gives each row's unit, and leaves none of 0 to its maximum out."""

    def __init__(self, owners: np.ndarray, device: torch.device) -> None:
        def index(places: np.ndarray) -> slice | Tensor:
            if (np.diff(places) == 1).all():  # as the sampler orders them, which saves a copy
                return slice(int(places[0]), int(places[-1]) + 1)
            return sent(torch.from_numpy(places), device)

        sizes, order = np.bincount(owners), owners.argsort(kind="stable")
        self._owners, self._device, self.count = owners, device, len(sizes)
        self.buckets = [
            Bucket(
                int(k), index(np.flatnonzero(sizes == k)), index(order[sizes[owners[order]] == k])
            )
            for k in np.unique(sizes)
        ]

    @functools.cached_property
    def owners(self) -> Tensor:
        return sent(torch.from_numpy(self._owners), self._device)

    def summed(self, rows: Tensor) -> Tensor:
        total = rows.new_empty(self.count, *rows.shape[1:])
        for size, units, own in self.buckets:
            total[units] = rows[own].unflatten(0, (-1, size)).sum(1)
        return total

    def of(self, term: Term) -> Term:
        if len(self.buckets) == 1:
            size, _, rows = self.buckets[0]
            return term.mapped(lambda tensor: tensor[rows]).grouped(size)
        if isinstance(term, Dense):
            return Dense(self.summed(term.dense()), term.path)
        return Grouped(term, self, term.path)


@dataclass
class Grouped(Term):
    """Units of several sizes, at no cost for padding: the norms go bucket by bucket."""

    term: Term
    groups: Groups
    path: str

    @functools.cached_property
    def _buckets(self) -> list[tuple[slice | Tensor, Term]]:
        found = []
        for size, units, rows in self.groups.buckets:
            bucket = self.term.mapped(lambda tensor: tensor[rows])  # noqa: B023
            found.append((units, bucket if size == 1 else bucket.grouped(size)))
        return found

    def sq_norms(self) -> Tensor:
        norms = self.groups.owners.new_empty(self.groups.count, dtype=torch.float64)
        for units, bucket in self._buckets:
            norms[units] = bucket.sq_norms()
        return norms

    def weighted_sum(self, weights: Weights) -> Tensor:
        if not any(isinstance(bucket, Dense) for _, bucket in self._buckets):
            return self.term.weighted_sum(weights.of(self.groups.owners))
        # The norms needed these gradients themselves, so their product is not formed again.
        parts = (bucket.weighted_sum(weights.of(units)) for units, bucket in self._buckets)
        return functools.reduce(Tensor.add_, parts)

    def dense(self) -> Tensor:
        return self.groups.summed(self.term.dense())

    def sketch(self, left: Tensor, right: Tensor) -> Tensor:
        return self.groups.summed(self.term.sketch(left, right))


def by_unit(
    parameters: list[Tensor], calls: list[tuple[np.ndarray, list[Use]]], count: int
) -> list[Entry]:
    """From each call's uses, with the unit of each of its rows. Empties the lists of uses."""
    owners, uses = calls[0][0], []
    aligned = all(np.array_equal(own, owners) for own, _ in calls)
    for own, found in calls:
        uses += found if aligned else _padded(found, own, count, parameters[0].device)
        found.clear()
    entries = merged(parameters, uses)
    if not aligned or np.array_equal(owners, np.arange(count)):
        return entries
    groups = Groups(owners, parameters[0].device)
    for i, entry in enumerate(entries):
        entries[i] = entry._replace(term=groups.of(entry.term))
    return entries


def _padded(uses: list[Use], owners: np.ndarray, count: int, device: torch.device) -> list[Use]:
    """One row for every unit, where the calls saw different rows."""
    sizes, order = np.bincount(owners, minlength=count), owners.argsort(kind="stable")
    widest = int(sizes.max())
    present = (np.arange(widest) < sizes[:, None]).ravel()
    places = sent(torch.from_numpy(np.flatnonzero(present)[order.argsort()]), device)

    def spread(tensor: Tensor) -> Tensor:
        return tensor.new_zeros(len(present), *tensor.shape[1:]).index_copy_(0, places, tensor)

    return [(root, rows, term.mapped(spread).grouped(widest)) for root, rows, term in uses]
