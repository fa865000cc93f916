"""Follows the trained weights through one pass over a pack.

Each is replaced in its module by a `TrainedWeight`, which has no gradient of its own and lets only
known calls use it. Such a call runs on the plain values, and its output's gradient becomes a term.
So no mode has to watch the model's other calls.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.packing import Head, Unpackable
from ...ops.layers.weights import cast, wide
from ..gradients.collector import Entry
from ..gradients.interceptor import METADATA
from ..gradients.terms import Dense, Term
from .terms import Lookups, Products, Segments, Softmax, TiedSoftmax

Axes = dict[
    tuple[Tensor, int], int
]  # where the tokens are, by parameter and the input's dimensions


@contextlib.contextmanager
def replaced(model: nn.Module, others: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """These parameters, under all their names."""
    places: list[tuple[Any, str, Tensor]] = [
        (module._parameters, name, own)
        for module in model.modules()
        for name, own in module._parameters.items()
        if own is not None and own in others
    ]
    try:
        for table, name, own in places:
            table[name] = others[own]
        yield
    finally:
        for table, name, own in places:
            table[name] = own


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, _: Tensor, take: Any, *saved: Tensor) -> Tensor:
        ctx.take = take
        ctx.save_for_backward(*saved)
        return output.detach()  # not a view in autograd's eyes, so in-place ops may follow

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = [own.detach() for own in ctx.saved_tensors]
        with torch.autocast(grad.device.type, enabled=False):
            first = ctx.take(grad, *saved)
        return grad, None, None, *[first, *[None] * len(saved)][: len(saved)]


class PackPass:
    """Collects the terms of one pack. Only the probe's pass may `learn` new `axes`: it has a number
    of tokens that no other size equals."""

    def __init__(self, segments: Segments, axes: Axes, *, learn: bool = False) -> None:
        self.segments, self._axes, self._learn = segments, axes, learn
        self._anchor = torch.empty(0, requires_grad=True)  # gives every tapped output a gradient
        self._terms: defaultdict[Tensor, list[Term]] = defaultdict(list)

    def weight(self, parameter: Tensor, values: Tensor) -> "TrainedWeight":
        weight: Any = values.detach().as_subclass(TrainedWeight)
        vars(weight).update(parameter=parameter, plain=values.detach(), owner=self)
        return weight

    def token_axis(self, weight: "TrainedWeight", shape: torch.Size) -> int:
        """Of a tensor whose last axis has the features."""
        key, tokens = (weight.parameter, len(shape)), len(self.segments.owners)
        if self._learn and tokens in shape[:-1]:
            self._axes.setdefault(key, shape.index(tokens))
        if key not in self._axes or shape[self._axes[key]] != tokens:
            raise Unpackable("a trained layer takes only some of the tokens")
        return self._axes[key]

    def check_one_per_token(self, weight: "TrainedWeight", shape: torch.Size) -> None:
        if math.prod(shape[:-1]) != shape[self.token_axis(weight, shape)]:
            raise Unpackable("a trained layer takes each token several times")

    def tap(self, output: Tensor, take: Callable[..., Tensor | None], *saved: Tensor) -> Tensor:
        """`output`, such that backward calls take(its gradient, *saved). That may return a gradient
        for the first of those."""
        return _Tap.apply(output, self._anchor, take, *saved)

    def add(self, weight: "TrainedWeight", term: Term) -> None:
        self._terms[weight.parameter].append(term)

    def add_sums(self, weight: "TrainedWeight", values: Tensor, axis: int) -> None:
        """Of a vector that was broadcast to the shape of `values`."""
        values = values.movedim(axis, 0).reshape(values.shape[axis], -1, values.shape[-1])
        values = values[:, 0] if values.shape[1] == 1 else wide(values).sum(1)
        self.add(weight, Dense(self.segments.sums(values)))

    def head_losses(self, head: Head, states: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        if not isinstance(weight, TrainedWeight):
            return head.losses(states, weight, targets)

        def take(seeds: Tensor, states: Tensor, losses: Tensor) -> Tensor:
            table = weight.plain if states.is_cpu else cast(weight.plain, dtype)
            term, grad = Softmax.of(self.segments, head, table, states, targets, losses, seeds)
            self.add(weight, term)
            return grad

        dtype, losses = head.dtype(states), head.losses(states.detach(), weight.plain, targets)
        return self.tap(losses, take, states, losses)

    def entries(self) -> list[Entry]:
        """One for each parameter, so that its norm has the cross terms of all its uses."""
        terms, self._terms = self._terms, defaultdict(list)
        return [Entry(parameter, None, self._joined(own)) for parameter, own in terms.items()]

    def _joined(self, terms: list[Term]) -> Term:
        match terms:
            case [term]:
                return term
            case [Softmax() as softmax, Lookups() as lookups]:
                return TiedSoftmax(self.segments, softmax, lookups)
        if any(isinstance(term, Softmax | Lookups) for term in terms):
            raise Unpackable("its trained embedding is used in several places")
        return Dense(sum((term.dense() for term in terms[1:]), terms[0].dense()))


class TrainedWeight(Tensor):
    """A trained parameter, or a tensor that has the same gradient, as its cast has."""

    parameter: Tensor
    plain: Tensor
    owner: PackPass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in METADATA:
            return func(args[0].plain, *args[1:], **kwargs)
        if func in _CASTS and isinstance(args[0], TrainedWeight):
            weight, *rest = args
            return weight.like(func(weight.plain, *map(_plain, rest), **kwargs))
        if func in _CASTS:  # which only asks for its dtype
            return func(*map(_plain, args), **kwargs)
        if func not in _RULES:
            raise Unpackable(f"it passes a trained weight to {getattr(func, '__name__', func)}")
        return _RULES[func](*args, **kwargs)

    def like(self, values: Tensor) -> "TrainedWeight":
        return self.owner.weight(self.parameter, values)


def _plain(value: Any) -> Any:
    return value.plain if isinstance(value, TrainedWeight) else value


def _product(
    output: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *, transposed: bool
) -> Tensor:
    if isinstance(x, TrainedWeight) or weight.ndim != 2:
        raise Unpackable("it multiplies two weights")
    trained = weight if isinstance(weight, TrainedWeight) else bias
    assert isinstance(trained, TrainedWeight)
    (owner := trained.owner).check_one_per_token(trained, x.shape)

    def take(grad: Tensor, x: Tensor | None = None) -> None:
        grad = grad.flatten(0, -2)
        if isinstance(bias, TrainedWeight):
            owner.add_sums(bias, grad, 0)
        if x is not None:
            x = cast(x.flatten(0, -2), grad.dtype)  # as autocast did
            pair = (x, grad) if transposed else (grad, x)
            owner.add(trained, Products(owner.segments, *pair).cheapest())

    return owner.tap(output, take, *[x] * (trained is weight))


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output = F.linear(*map(_plain, (input, weight, bias)))
    return _product(output, input, weight, bias, transposed=False)


def _addmm(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    output = torch.addmm(*map(_plain, (bias, x, weight)))
    return _product(output, x, weight, bias, transposed=True)


def _embedding(
    ids: Tensor, weight: TrainedWeight, padding_idx: int | None = None, **options: Any
) -> Tensor:
    if options["max_norm"] is not None or options["scale_grad_by_freq"]:
        raise Unpackable("its embedding has max_norm or scale_grad_by_freq")
    output, owner, rows = F.embedding(ids, weight.plain), weight.owner, len(weight)
    owner.check_one_per_token(weight, output.shape)

    def take(grad: Tensor, ids: Tensor) -> None:
        ids = ids if padding_idx is None else ids.where(ids != padding_idx % rows, -1)
        owner.add(weight, Lookups(owner.segments, ids.flatten(), grad.flatten(0, -2), rows))

    return owner.tap(output, take, ids)


def _vector_and_data(a: Any, b: Any) -> tuple[TrainedWeight, Tensor, int]:
    weight, x = (a, b) if isinstance(a, TrainedWeight) else (b, a)
    if not isinstance(x, Tensor) or isinstance(x, TrainedWeight) or weight.shape != x.shape[-1:]:
        raise Unpackable("it computes with a trained weight before that meets the tokens")
    return weight, x, weight.owner.token_axis(weight, x.shape)


def _multiply(a: Any, b: Any) -> Tensor:
    weight, x, axis = _vector_and_data(a, b)

    def take(grad: Tensor, x: Tensor) -> None:
        weight.owner.add_sums(weight, wide(grad) * x, axis)

    return weight.owner.tap(x * weight.plain, take, x)


def _add(a: Any, b: Any) -> Tensor:
    if isinstance(b, int | float):  # as in Gemma's 1 + weight
        return a.like(a.plain + b)
    weight, x, axis = _vector_and_data(a, b)
    return weight.owner.tap(
        x + weight.plain, lambda grad: weight.owner.add_sums(weight, grad, axis)
    )


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = x if weight is None else x * weight
    return cast(scaled if bias is None else scaled + bias, x.dtype)


def _layer_norm(
    x: Tensor, shape: Any, weight: Tensor | None = None, bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    return _affine(F.layer_norm(x, shape, eps=eps), weight, bias)


def _rms_norm(
    x: Tensor, shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    return _affine(F.rms_norm(x, shape, eps=eps), weight, None)


_CASTS = {Tensor.to, Tensor.type_as, Tensor.float, Tensor.double, Tensor.contiguous}
_RULES: dict[Any, Callable[..., Tensor]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    F.embedding: _embedding,
    F.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
    **dict.fromkeys((Tensor.mul, Tensor.__mul__, Tensor.__rmul__), _multiply),
    **dict.fromkeys((Tensor.add, Tensor.__add__, Tensor.__radd__), _add),
}
