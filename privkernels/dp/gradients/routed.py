"""Rules for routed tokens, as an expert or a packed recurrent layer gets them.

Their number depends on the data, so these calls are in no plan: the route says whose each token
is. A rule returns NotImplemented for a form that it does not cover.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.layers.weights import cast, wide
from . import recurrent
from .blocks import Blocks
from .collector import Collector, Weight
from .interceptor import mutates
from .plan import Func, name_of
from .routes import Route, Routes, ranks_within
from .rules import ARITHMETIC, add_product, named
from .terms import Dense
from .vectorised import is_index, lookup_term

# Experts that share a term, and so are padded to one width. More would pad more, fewer launch more.
NEIGHBOURS = 8


class RoutedCall(NamedTuple):
    func: Func
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    sources: dict[int, Weight]
    routes: Routes
    collector: Collector

    def source(self, value: Any) -> Weight | None:
        return self.sources.get(id(value))

    def run(self, replace: Callable[[Any], Tensor] = Tensor.detach) -> Any:
        def own(value: Any) -> Any:
            return replace(value) if id(value) in self.sources else value

        return self.func(*map(own, self.args), **{k: own(v) for k, v in self.kwargs.items()})


_RULES: dict[Func | str, Callable[..., Any]] = {}


def _rule(*funcs: Func | str) -> Callable[[Any], Any]:
    """A name stands for an operator that a library registers."""

    def register(function: Any) -> Any:
        _RULES.update(dict.fromkeys(funcs, function))
        return function

    return register


def record(call: RoutedCall) -> Any:
    rule = _RULES.get(call.func) or _RULES.get(name_of(call.func))
    return rule(call, *call.args, **call.kwargs) if rule else NotImplemented


def _for_each_token(collector: Collector, route: Route, source: Weight, ndim: int) -> Tensor:
    """The source with the route's axes, ready to broadcast against a tensor of `ndim` axes."""
    shape, leading = source.tensor.shape, route.owners.shape
    own = (
        *[1] * (ndim - len(leading) - len(shape)),
        *shape[max(0, len(shape) + len(leading) - ndim) :],
    )

    def on_grad(grad: Tensor) -> None:
        sums = wide(route.by_example(grad)).sum(1)
        collector.add(source, Dense(sums.reshape(-1, *shape), "broadcast"))

    return collector.tap(source.tensor.detach().reshape(own).expand(*leading, *own), on_grad)


def _product(call: RoutedCall, x: Tensor, weight: Tensor, bias: Any, transposed: bool) -> Any:
    route, collector = call.routes.of(x), call.collector
    weight_source, bias_source = call.source(weight), call.source(bias)
    if not route or route.owners.ndim == x.ndim or weight.ndim != 2 or call.routes.of(weight):
        return NotImplemented
    if bias is not None and bias.shape != (weight.shape[transposed],):
        return NotImplemented

    def on_grad(grad: Tensor, x: Tensor | None) -> None:
        if grad.numel():
            x = None if x is None else route.by_example(x).flatten(1, -2)
            grad = route.by_example(grad).flatten(1, -2)
            add_product(collector, weight_source, bias_source, grad, x, transposed)

    if not weight_source:
        return collector.tap(call.run(), on_grad, None)

    def again(x: Tensor) -> Tensor:  # the bias has no part in the input's gradient
        own = collector.copies(weight_source, "gradient penalty")[route.over(x, x.ndim - 1)]
        return (cast(x, own.dtype)[..., None, :] @ (own if transposed else own.mT))[..., 0, :]

    return collector.tap(call.run(), on_grad, x, again=(x, again))


@_rule(F.linear)
def linear(call: RoutedCall, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return _product(call, input, weight, bias, transposed=False)


@_rule(*named("matmul", "__matmul__", "mm"))
def matmul(call: RoutedCall, *args: Tensor, **kwargs: Any) -> Any:
    return NotImplemented if kwargs else _product(call, args[0], args[1], None, transposed=True)


@_rule(*named("addmm"))
def addmm(call: RoutedCall, *args: Tensor, **kwargs: Any) -> Any:
    return NotImplemented if kwargs else _product(call, args[1], args[2], args[0], transposed=True)


@_rule("_grouped_mm", "grouped_mm_fallback")
def grouped_product(
    call: RoutedCall, x: Tensor, weight: Tensor, offs: Tensor | None = None, bias: Any = None,
    **_: Any,
) -> Any:  # fmt: skip
    """Tokens [S, d] in the order of their experts [E, d, p], whose shares end at `offs`."""
    route, collector, source = call.routes.of(x), call.collector, call.source(weight)
    if not route or not source or offs is None or bias is not None:
        return NotImplemented
    if (route.owners.ndim, x.ndim, weight.ndim) != (1, 2, 3):
        return NotImplemented
    owners, rows = route.owners, collector.rows

    def experts() -> Tensor:
        tokens = torch.arange(len(owners), device=offs.device, dtype=offs.dtype)
        return torch.searchsorted(offs, tokens, right=True)  # E for those past the last share

    def on_grad(grad: Tensor, x: Tensor) -> None:
        chosen, x = experts(), cast(x, grad.dtype)
        ranks = ranks_within(chosen * rows + owners)
        widths = ranks.new_zeros(len(offs) + 1).scatter_reduce_(0, chosen, ranks + 1, "amax")
        widths, ends = torch.stack([widths[:-1], offs.long()]).tolist()
        for start in range(0, len(ends), NEIGHBOURS):
            run = range(start, min(start + NEIGHBOURS, len(ends)))
            if not (width := max(widths[start : run.stop])):
                continue
            own = slice(ends[start - 1] if start else 0, ends[run[-1]])
            places = (owners[own] * len(run) + chosen[own] - start) * width + ranks[own]
            left, right = (
                t.new_zeros(rows * len(run) * width, t.shape[1])
                .index_copy_(0, places, t[own])
                .view(rows, len(run), width, -1)
                for t in (x, grad)
            )
            with torch.enable_grad():
                part = weight[start : run.stop]
            collector.add(
                Weight(part, source.roots), Blocks.stacked(left, right, part.shape).cheapest()
            )

    def again(x: Tensor) -> Tensor:
        own = collector.copies(source, "gradient penalty")[owners, experts()]
        return (cast(x, own.dtype)[:, None] @ own)[:, 0]

    return collector.tap(call.run(), on_grad, x, again=(x, again))


@_rule(*ARITHMETIC)
def broadcast(call: RoutedCall, a: Any, b: Any = None, **_: Any) -> Any:
    x, weight = (b, a) if call.source(a) else (a, b)
    route, source = call.routes.of(x), call.source(weight)
    if not route or not source or (mutates(call.func) and weight is a) or weight.ndim > x.ndim:
        return NotImplemented
    if weight.shape[: max(0, weight.ndim + route.owners.ndim - x.ndim)].numel() != 1:
        return NotImplemented
    result = call.run(lambda _: _for_each_token(call.collector, route, source, x.ndim))
    return result if mutates(call.func) else result.to(torch.result_type(a, b))


def _affine(
    call: RoutedCall, x: Tensor, axes: int, normalised: Callable[[], Tensor], *weights: Any
) -> Any:
    route = call.routes.of(x)
    if not route or route.owners.ndim > x.ndim - axes:
        return NotImplemented
    result = normalised()
    dtype = result.dtype
    for apply, weight in zip((operator.mul, operator.add), weights, strict=False):
        if source := call.source(weight):
            weight = _for_each_token(call.collector, route, source, x.ndim)
        result = result if weight is None else apply(result, weight)
    return cast(result, dtype)


@_rule(F.layer_norm)
def layer_norm(
    call: RoutedCall, input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None,
    bias: Tensor | None = None, eps: float = 1e-5,
) -> Any:  # fmt: skip
    normalised = partial(F.layer_norm, input, normalized_shape, eps=eps)
    return _affine(call, input, len(normalized_shape), normalised, weight, bias)


@_rule(F.rms_norm)
def rms_norm(
    call: RoutedCall, input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None,
    eps: float | None = None,
) -> Any:  # fmt: skip
    normalised = partial(F.rms_norm, input, normalized_shape, eps=eps)
    return _affine(call, input, len(normalized_shape), normalised, weight)


@_rule(Tensor.__getitem__)
def lookup(call: RoutedCall, table: Tensor, ids: Any, skipped: int | None = None) -> Any:
    route, collector = call.routes.of(ids), call.collector
    source, shape = call.source(table), table.shape
    if not route or not source or not is_index(ids):
        return NotImplemented

    def on_grad(grad: Tensor, ids: Tensor) -> None:
        ids = ids.long() % shape[0]
        ids = ids if skipped is None else ids.masked_fill(ids == skipped % shape[0], -1)
        ids = route.by_example(ids + 1).flatten(1) - 1  # a negative id is skipped
        collector.add(source, lookup_term(ids, route.by_example(grad), shape))

    return collector.tap(call.run(), on_grad, ids)


@_rule(F.embedding)
def embedding(
    call: RoutedCall, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
) -> Any:
    if options.get("scale_grad_by_freq") or options.get("max_norm") is not None:
        return NotImplemented
    return lookup(call, weight, input, padding_idx)


@_rule(*recurrent.LAYERS)
def packed(call: RoutedCall, data: Tensor, *rest: Any, **kwargs: Any) -> Any:
    route = call.routes.of(data)
    if not route or kwargs or data.ndim != 2 or route.owners.ndim != 1:
        return NotImplemented
    sizes, hx, params, *settings = rest
    columns = Route(route.owners[: int(sizes[0])], call.collector.rows)
    batch = recurrent.Sequences(
        call.func,
        call.collector,
        {id(weight): source for weight in params if (source := call.source(weight))},
        lambda tensor: columns.by_example(tensor.transpose(0, 1)).flatten(1, 2),
        lambda: columns.owners,
        sizes,
    )
    output, *last = recurrent.network(batch, batch.padded(data), hx, params, *settings)
    return batch.packed(output), *last
