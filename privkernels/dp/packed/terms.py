"""A parameter's gradient for each unit, where each unit is a run of tokens."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models.packing import Head
from ...ops import layers
from ...ops.layers.weights import Weights, cast, wide
from ...ops.tokens import IGNORED
from ...runtime.transfer import sent
from ..gradients.terms import Dense, Rows, Term, with_cross_term

TILE = {"cpu": 2**21, "cuda": 2**26}  # logits of a trained head that are formed at a time
ONE_BY_ONE = "the norms of a trained embedding take the units one by one"


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Never rounded to half precision."""
    return a @ b if a.itemsize > 2 else torch.mm(a, b, out_dtype=torch.float32)


@dataclass(frozen=True)
class Segments:
    """Where each unit's tokens are."""

    offsets: Tensor
    owners: Tensor  # each token's unit
    ends: list[int] | None  # the offsets on the host, unless they are a CUDA graph's

    @classmethod
    def of(cls, lengths: np.ndarray, device: torch.device) -> "Segments":
        ends = np.r_[0, lengths.cumsum()]
        both = np.r_[ends, np.arange(len(lengths)).repeat(lengths)]
        offsets, owners = sent(torch.from_numpy(both), device).tensor_split([len(ends)])
        return cls(offsets, owners, ends.tolist())

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def slices(self) -> list[slice]:
        if self.ends is None:
            raise RuntimeError(ONE_BY_ONE)
        return [slice(*pair) for pair in itertools.pairwise(self.ends)]

    def sums(self, values: Tensor) -> Tensor:
        """[units, d] from [tokens, d]."""
        values = wide(values)
        return values.new_zeros(len(self), values.shape[1]).index_add_(0, self.owners, values)


@dataclass
class _OverTokens(Term):
    segments: Segments

    def dense(self) -> Tensor:
        picks = torch.eye(len(self.segments), device=self.segments.owners.device)
        return torch.stack([self.weighted_sum(Weights(pick, pick > 0)) for pick in picks])


@dataclass
class Products(_OverTokens):
    """left^T right over each unit's tokens, from [tokens, p] and [tokens, d]."""

    left: Tensor
    right: Tensor
    path: str = "ghost"

    def cheapest(self) -> Term:
        """The gradients themselves once they are no larger than their factors, as LoRA's are."""
        (tokens, p), d = self.left.shape, self.right.shape[1]
        return Dense(self.dense()) if len(self.segments) * p * d <= tokens * (p + d) else self

    def sq_norms(self) -> Tensor:
        backend = layers.backend(self.left)
        return backend.segment_sq_norms(self.right, self.left, self.segments.offsets)

    def weighted_sum(self, weights: Weights) -> Tensor:
        backend = layers.backend(self.left)
        return backend.segment_sum(self.left, self.right, self.segments.offsets, weights)

    def dense(self) -> Tensor:
        return layers.backend(self.left).segment_grads(self.left, self.right, self.segments.offsets)


@dataclass
class Lookups(_OverTokens):
    """`values` [tokens, d] added to rows `ids` of a table. A negative id is skipped."""

    ids: Tensor
    values: Tensor
    table_rows: int
    path: str = "lookup"

    def of(self, tokens: slice) -> Rows:
        return Rows(self.ids[None, tokens], self.values[None, tokens], self.table_rows)

    def sq_norms(self) -> Tensor:
        return torch.cat([self.of(tokens).sq_norms() for tokens in self.segments.slices])

    def weighted_sum(self, weights: Weights) -> Tensor:
        tokens = Rows(self.ids[:, None], self.values[:, None], self.table_rows)
        return tokens.weighted_sum(weights.of(self.segments.owners))


@dataclass
class Softmax(_OverTokens):
    """A head's gradient D^T H, with D the gradient of the logits and H the final states. D is as
    large as the logits, so it is formed anew, a tile at a time, for the norms and for the sum."""

    head: Head
    weight: Tensor
    states: Tensor
    targets: Tensor
    totals: Tensor  # each token's log of the sum of exp(logits)
    seeded: Tensor  # the states, times the gradient of each one's loss
    measured: Tensor | None = None
    path: str = "ghost softmax"

    @classmethod
    def of(
        cls, segments: Segments, head: Head, weight: Tensor, states: Tensor, targets: Tensor,
        losses: Tensor, seeds: Tensor,
    ) -> tuple["Softmax", Tensor]:  # fmt: skip
        """And the gradient of the states, from the `seeds` of the `losses`."""
        labelled, grad = targets != IGNORED, torch.zeros_like(states)
        kept: Any = labelled if states.is_cpu else slice(None)
        if states.is_cpu:  # a GPU would have to tell the host how many tokens remain
            counts = segments.owners[labelled].bincount(minlength=len(segments))
            segments, weight = Segments.of(counts.numpy(), states.device), wide(weight)
            states, targets, losses, seeds = (t[labelled] for t in (states, targets, losses, seeds))
        else:
            states, targets = states.where(labelled[:, None], 0), targets.where(labelled, 0)
            seeds = seeds.where(labelled, 0)
            losses = losses.where(labelled, torch.inf)  # which makes its probabilities zero
        states, bias = cast(states, weight.dtype), head.layer.bias
        own = (wide(states) * weight[targets]).sum(1) + (0 if bias is None else bias[targets])
        seeded = cast(states * (seeds * head.scale)[:, None], weight.dtype)
        term = cls(segments, head, weight, states, targets, losses + head.squashed(own), seeded)
        grad[kept] = cast(term.measure() * (seeds * head.scale)[:, None], grad.dtype)
        return term, grad

    def _errors(self, tokens: slice, classes: slice | Tensor) -> tuple[Tensor, Tensor | None]:
        """The probabilities in a part of D, and the slopes of the cap there."""
        logits, head = _product(self.states[tokens], self.weight[classes].T), self.head
        if head.layer.bias is not None:
            logits += head.layer.bias[classes]
        if head.cap or head.scale != 1:
            logits = head.squashed(logits)
        slopes = 1 - (logits / head.cap).square_() if head.cap else None
        return logits.sub_(self.totals[tokens, None]).exp_(), slopes

    def _rounded(self, errors: Tensor, slopes: Tensor | None) -> Tensor:
        return cast(errors if slopes is None else errors.mul_(slopes), self.weight.dtype)

    def _tiles(self) -> Iterator[tuple[slice, Products]]:
        width = max(
            64, TILE["cpu" if self.states.is_cpu else "cuda"] // max(1, len(self.states)) // 64 * 64
        )
        for start in range(0, len(self.weight) if len(self.states) else 0, width):
            errors, slopes = self._errors(slice(None), classes := slice(start, start + width))
            places = self.targets[:, None] - start
            inside = places.clamp(0, errors.shape[1] - 1)
            errors.scatter_add_(1, inside, -(inside == places).to(errors.dtype))
            yield classes, Products(self.segments, self._rounded(errors, slopes), self.seeded)

    def measure(self) -> Tensor:
        """Takes the norms, and returns D W without the seeds, since both need the same tiles."""
        self.measured = self.totals.new_zeros(len(self.segments), dtype=torch.float64)
        pulled = torch.zeros_like(self.states, dtype=self.totals.dtype)
        for classes, tile in self._tiles():
            self.measured += tile.sq_norms()
            pulled += _product(tile.left, self.weight[classes])
        return pulled

    def sq_norms(self) -> Tensor:
        assert self.measured is not None
        return self.measured

    def weighted_sum(self, weights: Weights) -> Tensor:
        total = self.totals.new_zeros(self.weight.shape)
        for classes, tile in self._tiles():
            total[classes] = tile.weighted_sum(weights)
        return total

    def inner_with(self, lookups: Lookups) -> Tensor:
        """Each unit's Σ D[t, ids[s]] (H[t] · values[s]), over its own tokens t and s."""
        found = []
        for own, theirs in zip(self.segments.slices, lookups.segments.slices, strict=True):
            rows = lookups.of(theirs)
            errors, slopes = self._errors(own, ids := rows.ids[0].clamp(min=0))
            errors -= (self.targets[own, None] == ids).to(errors.dtype)
            overlaps = wide(self.seeded[own]) @ cast(rows.kept()[0], errors.dtype).T
            found.append((self._rounded(errors, slopes) * overlaps).sum(dtype=torch.float64))
        return torch.stack(found)


@dataclass
class TiedSoftmax(_OverTokens):
    """A table that is both the embedding and the head."""

    softmax: Softmax
    lookups: Lookups
    path: str = "ghost softmax + lookup"

    def sq_norms(self) -> Tensor:
        own = self.softmax.sq_norms() + self.lookups.sq_norms()
        cross = self.softmax.inner_with(self.lookups)
        return with_cross_term(own, cross, self.softmax.totals.dtype)

    def weighted_sum(self, weights: Weights) -> Tensor:
        total, lookups = self.softmax.weighted_sum(weights), self.lookups
        values = weights.of(self.segments.owners).scale(lookups.of(slice(None)).kept()[0])
        return total.index_put_((lookups.ids.clamp(min=0),), cast(values, total.dtype), True)
