"""One use of a parameter, as every example's gradient in a form that is cheap to keep.

A term gives squared norms (float64 [B]) and the weighted sum over examples, the latter in float32
or wider: a sum rounded to half precision would move by more than one example's share.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import grad as nn_grad

from ...ops import layers
from ...ops.clipping import sq_norms, weighted_sums
from ...ops.layers import ConvGeometry
from ...ops.layers.weights import Weights, cast, wide


def worth_a_call(tensor: Tensor) -> bool:
    """Whether to work on it at once, while it is in the cache. Small tensors, and all on a GPU,
    wait for the calls that cover every layer."""
    return tensor.is_cpu and tensor.numel() >= 2**13


def with_cross_term(own: Tensor, cross: Tensor, dtype: torch.dtype) -> Tensor:
    """The squared norm of a sum of two terms, from their own and their inner product, which was
    computed in `dtype`. If they cancel, what is left is rounding: never claim less than that."""
    return (own + 2 * cross).maximum(own * 64 * torch.finfo(dtype).eps)


class Term(ABC):
    path: str  # how `verify` names it

    @abstractmethod
    def sq_norms(self) -> Tensor: ...

    @abstractmethod
    def weighted_sum(self, weights: Weights) -> Tensor: ...

    @abstractmethod
    def dense(self) -> Tensor:
        """[B, *parameter shape]."""

    def grouped(self, views: int) -> "Term":
        """With each run of `views` rows added up as one example."""
        return Dense(self.dense().unflatten(0, (-1, views)).sum(1))

    def joined(self, others: "list[Term]") -> "Term | None":
        """The sum with other uses of the parameter, if this kind of term can hold it."""
        return None

    def sketch(self, left: Tensor, right: Tensor) -> Tensor:
        """[B, K]: left[:, k] G right[:, k], with each gradient G as a matrix. It is linear."""
        grads = self.dense().to(left.dtype)
        return (grads.reshape(len(grads), len(left), -1) @ right * left).sum(1)

    def inner(self, direction: Tensor) -> Tensor:
        """[B]: each gradient's inner product with a tensor of the parameter's shape."""
        return self.dense().reshape(-1, direction.numel()).to(direction.dtype) @ direction.flatten()

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Term":
        """With `function` applied to all its tensors, which have a row for each example."""
        parts: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Tensor | Term):
                parts[name] = (
                    function(value) if isinstance(value, Tensor) else value.mapped(function)
                )
        return replace(self, **parts)  # type: ignore[type-var]


@dataclass
class Dense(Term):
    grads: Tensor
    path: str = "stored"

    def sq_norms(self) -> Tensor:
        return sq_norms([self.grads])

    def weighted_sum(self, weights: Weights) -> Tensor:
        return weighted_sums([self.grads], weights.factors)[0]

    def dense(self) -> Tensor:
        return wide(self.grads)


def _merge_rows(tensor: Tensor, views: int) -> Tensor:
    return tensor.unflatten(0, (-1, views)).flatten(1, 2)


@dataclass
class Outer(Term):
    """left^T right, from [B, T, p] and [B, T, d]."""

    left: Tensor
    right: Tensor
    path: str = "ghost"
    measured: Tensor | None = None

    def cheapest(self) -> Term:
        """The gradient itself once it is no larger than its factors, as at long sequences."""
        return Dense(self.dense()) if worth_a_call(self.left) and self.shrinks else self

    @property
    def shrinks(self) -> bool:
        tokens, p, d = *self.left.shape[1:], self.right.shape[2]
        return p * d <= tokens * (p + d)

    def sq_norms(self) -> Tensor:
        if self.measured is None:
            self.measured = layers.backend(self.left).outer_sq_norms([(self.left, self.right)])
        return self.measured

    def weighted_sum(self, weights: Weights) -> Tensor:
        return layers.backend(self.left).outer_sums([(self.left, self.right)], weights)[0]

    def dense(self) -> Tensor:
        return layers.backend(self.left).outer_grads(self.left, self.right)

    def inner(self, direction: Tensor) -> Tensor:
        left, right = cast(self.left, direction.dtype), cast(self.right, direction.dtype)
        return (left @ direction.reshape(left.shape[2], -1) * right).sum((1, 2))

    def merged(self, views: int) -> "Outer":
        return Outer(_merge_rows(self.left, views), _merge_rows(self.right, views))

    def grouped(self, views: int) -> Term:
        return self.merged(views).cheapest()

    def sketch(self, left: Tensor, right: Tensor) -> Tensor:
        return (cast(self.left, left.dtype) @ left * (cast(self.right, left.dtype) @ right)).sum(1)


@dataclass
class Rows(Term):
    """`values` [B, T, d] added to rows `ids` [B, T] of a table; a negative id is skipped."""

    ids: Tensor
    values: Tensor
    table_rows: int
    path: str = "lookup"

    def kept(self) -> Tensor:
        return wide(self.values).where(self.ids[..., None] >= 0, 0)

    def sq_norms(self) -> Tensor:
        return layers.backend(self.values).embedding_sq_norm(self.ids, self.values)

    def weighted_sum(self, weights: Weights) -> Tensor:
        # Skipped tokens go to a spare row, which is cheaper than masking them.
        ids = self.ids % (self.table_rows + 1)
        table = torch.ops.aten.embedding_dense_backward(
            weights.scale(self.values), ids, self.table_rows + 1, self.table_rows, False
        )
        return table[:-1]

    def dense(self) -> Tensor:
        values = self.kept()
        tables = values.new_zeros(values.shape[0], self.table_rows, values.shape[2])
        return tables.scatter_add_(1, self.ids.clamp(min=0)[..., None].expand_as(values), values)

    def inner(self, direction: Tensor) -> Tensor:
        return (direction[self.ids.clamp(min=0)] * self.kept()).sum((1, 2))

    def grouped(self, views: int) -> "Rows":
        return replace(
            self, ids=_merge_rows(self.ids, views), values=_merge_rows(self.values, views)
        )

    def sketch(self, left: Tensor, right: Tensor) -> Tensor:
        return (left[self.ids.clamp(min=0)] * (cast(self.kept(), left.dtype) @ right)).sum(1)


@dataclass
class Tied(Term):
    """A table that is looked up and also multiplied, as in a tied language-model head."""

    outer: Outer
    rows: Rows
    path: str = "ghost + lookup"

    def sq_norms(self) -> Tensor:
        left, ids = self.outer.left, self.rows.ids.clamp(min=0)
        hits = left.gather(2, ids[:, None].expand(-1, left.shape[1], -1))
        overlaps = wide(self.outer.right) @ self.rows.kept().mT
        cross = (hits * overlaps).sum((1, 2), dtype=torch.float64)
        return with_cross_term(self.outer.sq_norms() + self.rows.sq_norms(), cross, overlaps.dtype)

    def weighted_sum(self, weights: Weights) -> Tensor:
        total = self.outer.weighted_sum(weights)
        values = weights.scale(self.rows.kept()).to(total.dtype)
        return total.index_put_((self.rows.ids.clamp(min=0),), values, accumulate=True)

    def dense(self) -> Tensor:
        return self.outer.dense() + self.rows.dense()

    def inner(self, direction: Tensor) -> Tensor:
        return self.outer.inner(direction) + self.rows.inner(direction)

    def grouped(self, views: int) -> Term:
        return Tied(self.outer.merged(views), self.rows.grouped(views))

    def sketch(self, left: Tensor, right: Tensor) -> Tensor:
        return self.outer.sketch(left, right) + self.rows.sketch(left, right)


@dataclass
class Patches(Term):
    """A convolution's weight, from inputs [B, C, ...] and output gradients [B, P, ...]."""

    inputs: Tensor
    grads: Tensor
    geometry: ConvGeometry
    path: str = "ghost convolution"

    @property
    def shape(self) -> tuple[int, ...]:
        channels = self.inputs.shape[1] // self.geometry.groups
        return self.grads.shape[1], channels, *self.geometry.kernel

    def cheapest(self) -> Term:
        (channels, *image), (filters, *output) = self.inputs.shape[1:], self.grads.shape[1:]
        pixels, outputs, size = math.prod(image), math.prod(output), math.prod(self.shape)
        shifts = 4 * self.geometry.groups * math.prod(self.geometry.kernel)
        ghost_flops = pixels**2 * channels + outputs**2 * (filters + shifts)
        # Writing a stored value and reading it twice takes as long as about 150 operations.
        return self if ghost_flops < 150 * size else Dense(self.dense())

    def sq_norms(self) -> Tensor:
        return layers.backend(self.inputs).conv_sq_norm(self.inputs, self.grads, self.geometry)

    def weighted_sum(self, weights: Weights) -> Tensor:
        inputs, grads = weights.scale_smaller(self.inputs, self.grads)
        weight_grad = getattr(nn_grad, f"conv{inputs.ndim - 2}d_weight")
        return weight_grad(inputs, self.shape, grads, *self.geometry[1:])

    def dense(self) -> Tensor:
        return layers.backend(self.inputs).conv_grads(self.inputs, self.grads, self.geometry)

    def inner(self, direction: Tensor) -> Tensor:
        convolve = getattr(torch, f"conv{self.inputs.ndim - 2}d")
        inputs, filters = cast(self.inputs, direction.dtype), direction.view(self.shape)
        return (convolve(inputs, filters, None, *self.geometry[1:]) * self.grads).flatten(1).sum(1)

    def sketch(self, left: Tensor, right: Tensor) -> Tensor:
        groups, convolve = self.geometry.groups, getattr(torch, f"conv{self.inputs.ndim - 2}d")
        filters = right.T.repeat(groups, 1).view(-1, *self.shape[1:])
        responses = convolve(cast(self.inputs, left.dtype), filters, None, *self.geometry[1:])
        grads = cast(self.grads, left.dtype).flatten(2).unflatten(1, (groups, -1))
        mixed = left.unflatten(0, (groups, -1)).mT @ grads
        return (mixed * responses.reshape(mixed.shape)).sum((1, 3))


def _cat(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def combine(terms: list[Term]) -> Term:
    """Several uses of one parameter as one term, so that its norm has their cross terms."""
    if len(terms) == 1:
        return terms[0]
    if (joined := terms[0].joined(terms[1:])) is not None:
        return joined
    outers = [term for term in terms if isinstance(term, Outer)]
    lookups = [term for term in terms if isinstance(term, Rows)]
    if len(outers) + len(lookups) < len(terms):
        paths = " + ".join(dict.fromkeys(term.path for term in terms))
        return Dense(sum((term.dense() for term in terms[1:]), terms[0].dense()), paths)
    if outers:
        outer = Outer(_cat([t.left for t in outers]), _cat([t.right for t in outers]))
        if not lookups:
            return outer.cheapest()
    rows = Rows(
        _cat([t.ids for t in lookups]), _cat([t.values for t in lookups]), lookups[0].table_rows
    )
    return Tied(outer, rows) if outers else rows
