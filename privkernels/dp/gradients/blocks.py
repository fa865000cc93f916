"""Terms for weights that are not one matrix: a stack of experts or heads, or a part of one."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...ops.layers.weights import Weights, cast, wide
from .terms import Dense, Outer, Term


@dataclass
class Blocks(Term):
    """left^T right for each of G matrices, from [B, G, T, p] and [B, G, T, d].

    The weight is [G, p, d] split into axes of `sizes`, permuted by `order` and viewed as `shape`.
    """

    left: Tensor
    right: Tensor
    sizes: tuple[int, ...]
    order: tuple[int, ...]
    shape: tuple[int, ...]
    path: str = "ghost"

    @classmethod
    def stacked(cls, left: Tensor, right: Tensor, shape: tuple[int, ...]) -> "Blocks":
        return cls(left, right, shape, tuple(range(len(shape))), shape)

    def _arranged(self, blocks: Tensor) -> Tensor:
        axes = blocks.reshape(-1, *self.sizes).permute(0, *(1 + axis for axis in self.order))
        return axes.reshape(-1, *self.shape)

    def _flat(self) -> Outer:
        return Outer(self.left.flatten(0, 1), self.right.flatten(0, 1))

    def cheapest(self) -> Term:
        tokens, p, d = *self.left.shape[2:], self.right.shape[3]
        return Dense(self.dense()) if p * d <= tokens * (p + d) else self

    def sq_norms(self) -> Tensor:
        return self._flat().sq_norms().view(self.left.shape[:2]).sum(1)

    def weighted_sum(self, weights: Weights) -> Tensor:
        if self.left.shape[1] == 1:
            total = self._flat().weighted_sum(weights)
        else:
            pair = weights.scale_smaller(self.left, self.right)
            left, right = (factor.transpose(0, 1).flatten(1, 2) for factor in pair)
            total = left.mT @ right
        return self._arranged(total)[0].contiguous()

    def dense(self) -> Tensor:
        return self._arranged(self._flat().dense()).contiguous()

    def grouped(self, views: int) -> Term:
        left, right = (
            factor.unflatten(0, (-1, views)).transpose(1, 2).flatten(2, 3)
            for factor in (self.left, self.right)
        )
        return replace(self, left=left, right=right).cheapest()

    def joined(self, others: list[Term]) -> Term | None:
        def form(term: Blocks) -> tuple[object, ...]:
            return term.sizes, term.order, term.left.shape[1::2]

        alike = [self, *(t for t in others if isinstance(t, Blocks) and form(t) == form(self))]
        if len(alike) <= len(others):
            return None
        left, right = torch.cat([t.left for t in alike], 2), torch.cat([t.right for t in alike], 2)
        return replace(self, left=left, right=right).cheapest()

    def sketch(self, left: Tensor, right: Tensor) -> Tensor:
        directions = (left.T[:, :, None] * right.T[:, None]).reshape(
            -1, *(self.sizes[axis] for axis in self.order)
        )
        back = (1 + self.order.index(axis) for axis in range(len(self.order)))
        directions = directions.permute(0, *back).reshape(
            len(directions), *self.left.shape[1::2], -1
        )
        through = torch.einsum("bgtp,kgpd->bgtkd", cast(self.left, left.dtype), directions)
        return (through * cast(self.right, left.dtype)[:, :, :, None]).sum((1, 2, 4))


@dataclass
class Reshaped(Term):
    """A matrix's term, for a weight with the same first axis and any number of others."""

    term: Term
    shape: tuple[int, ...]
    path: str

    def sq_norms(self) -> Tensor:
        return self.term.sq_norms()

    def weighted_sum(self, weights: Weights) -> Tensor:
        return self.term.weighted_sum(weights).reshape(self.shape)

    def dense(self) -> Tensor:
        return self.term.dense().reshape(-1, *self.shape)

    def grouped(self, views: int) -> Term:
        return replace(self, term=self.term.grouped(views))

    def sketch(self, left: Tensor, right: Tensor) -> Tensor:
        return self.term.sketch(left, right)


def through_view(view: Tensor, base: Tensor, term: Term) -> tuple[range | None, Term] | None:
    """A term of `view` as one of the rows of `base`, if the view is those rows rearranged."""
    order = sorted(range(view.ndim), key=view.stride().__getitem__, reverse=True)
    strides = [view.stride(axis) for axis in order if view.shape[axis] > 1]
    sizes = [view.shape[axis] for axis in order if view.shape[axis] > 1]
    if strides != [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]:
        return None
    if not (base.ndim and view.numel() and base.is_contiguous() and view.dtype == base.dtype):
        return None
    width = base.numel() // len(base)
    start, before = divmod(int(view.storage_offset() - base.storage_offset()), width)
    count, after = divmod(view.numel(), width)
    if before or after:
        return None
    rows = range(start, start + count) if count < len(base) else None
    shape = (count, *base.shape[1:])
    if isinstance(term, Dense):
        grads = wide(term.grads).permute(0, *(1 + axis for axis in order))
        return rows, Dense(grads.reshape(-1, *shape).contiguous(), term.path)
    if type(term) is Outer:
        term = Blocks.stacked(term.left[:, None], term.right[:, None], tuple(view.shape))
    if not isinstance(term, Blocks):
        return None
    return rows, replace(term, order=tuple(term.order[axis] for axis in order), shape=shape)
