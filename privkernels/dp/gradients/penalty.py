"""Gradients that every example shares, as those of a penalty on the weights alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...ops.layers.weights import Weights, wide
from .terms import Dense, Term, combine, with_cross_term


@dataclass
class Penalised(Term):
    """Example i's gradient is `own`'s plus the sum over k of shares[i, k] · directions[k].

    That takes one copy of the parameter for each penalty, and not one for each example.
    """

    shares: Tensor
    directions: Tensor
    own: Term | None = None
    path: str = "pulled back"

    def sq_norms(self) -> Tensor:
        shares = self.shares.double()
        flat = self.directions.reshape(len(self.directions), -1).double()
        total = (shares @ (flat @ flat.T) * shares).sum(1)
        if self.own is None:
            return total
        products = torch.stack([self.own.inner(each) for each in self.directions], 1)
        own = total + self.own.sq_norms()
        return with_cross_term(own, (shares * products).sum(1), products.dtype)

    def weighted_sum(self, weights: Weights) -> Tensor:
        shares = weights.scale(self.shares).sum(0).to(self.directions.dtype)
        total = torch.tensordot(shares, self.directions.nan_to_num(0, 0, 0), 1)
        return total if self.own is None else total + self.own.weighted_sum(weights).view_as(total)

    def dense(self) -> Tensor:
        total = torch.tensordot(self.shares.to(self.directions.dtype), self.directions, 1)
        return total if self.own is None else total + self.own.dense().view_as(total)

    def grouped(self, views: int) -> Term:
        shares = self.shares.unflatten(0, (-1, views)).sum(1)
        return replace(self, shares=shares, own=self.own and self.own.grouped(views))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Term:
        own = self.own and self.own.mapped(function)
        return replace(self, shares=function(self.shares), own=own)

    def sketch(self, left: Tensor, right: Tensor) -> Tensor:
        total = self.shares.to(left.dtype) @ Dense(self.directions).sketch(left, right)
        return total if self.own is None else total + self.own.sketch(left, right)


def penalty(shares: Tensor, direction: Tensor) -> Penalised:
    return Penalised(wide(shares).reshape(-1, 1), wide(direction.to_dense())[None])


def with_penalties(terms: list[Term]) -> Term:
    """`combine`, for terms among which some may be penalties."""
    penalties = [term for term in terms if isinstance(term, Penalised)]
    if not penalties or len(terms) == 1:
        return combine(terms)
    found = (term.own if isinstance(term, Penalised) else term for term in terms)
    others = [term for term in found if term is not None]
    return Penalised(
        torch.cat([term.shares for term in penalties], 1),
        torch.cat([term.directions for term in penalties]),
        combine(others) if others else None,
    )
