"""How each operation's per-example gradients are recorded.

A rule takes the Call and the operation's own arguments, and returns the operation's result. It
returns NotImplemented for a form that it does not cover. A form that no rule covers runs example
by example.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops import layers
from ...ops._checks import compute_dtype
from ...ops.layers import ConvGeometry
from ...ops.layers.weights import cast, wide
from ..errors import PrivacyError
from ..trees import map_leaves, with_tensors
from .call import Call
from .collector import Collector, Weight
from .interceptor import mutates, results
from .layout import fits
from .plan import Func, Unplanned, name_of
from .terms import Dense, Outer, Patches, Rows

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[Func, list[Callable[..., Any]]] = {}


def rule(*funcs: Func) -> Callable[[Rule], Rule]:
    """Decorator: a rule for the forms of these functions that their earlier rules do not cover."""

    def register(function: Rule) -> Rule:
        for func in funcs:
            RULES[func] = [*RULES.get(func, ()), function]
        return function

    return register


def named(*names: str) -> list[Func]:
    """The functions and the methods of these names."""
    return [getattr(at, name) for name in names for at in (torch, Tensor) if hasattr(at, name)]


def run_by_rule(call: Call) -> Any:
    """The call's result, by the first rule that covers it."""
    for candidate in RULES.get(call.func, ()):
        if (result := candidate(call, *call.args, **call.kwargs)) is not NotImplemented:
            return result
    return _example_by_example(call)


def _example_by_example(call: Call) -> Any:
    """Any operation: run once per example on that example's own view of the weights."""
    func, rows = call.func, call.collector.rows
    slices: dict[int, Sequence[Tensor]] = {}
    for tensor in call.tensors:
        if source := call.source(tensor):
            slices[id(tensor)] = call.collector.copies(source, "example by example").unbind()
        elif layout := call.layout(tensor):
            slices[id(tensor)] = layout.split(tensor, rows).unbind()
    outputs = []
    for row in range(rows):
        pick = lambda leaf: slices[id(leaf)][row] if id(leaf) in slices else leaf  # noqa: B023, E731
        args, kwargs = map_leaves(pick, (call.args, call.kwargs))
        if mutates(func):
            args = (args[0].clone(), *args[1:])
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            raise Unplanned(f"{name_of(func)} fails on one example ({error})") from error
        outputs.append(results(func, args, result))
        if not fits(call.step.outputs, outputs[-1], 1):
            raise Unplanned(f"the batch size is built into its call of {name_of(func)}")
    columns = zip(call.step.outputs, zip(*outputs, strict=True), strict=True)
    joined = [slot.layout.join(torch.stack(column)) for slot, column in columns if slot.layout]
    if mutates(func):
        return call.args[0].copy_(joined[0])
    return with_tensors(result, [tensor.contiguous() for tensor in joined])


def _no_second_derivative(_: Tensor) -> Tensor:
    raise PrivacyError(
        "a gradient penalty cannot pass through a registered rule, nor through embedding_bag's "
        "per_sample_weights: remove the rule, or use F.embedding and a weighted sum"
    )


def add_product(
    collector: Collector, weight: Weight | None, bias: Weight | None, grad: Tensor,
    x: Tensor | None, transposed: bool,
) -> None:  # fmt: skip
    """A linear layer's terms, from [B, T, features]. `x` is None if the weight is frozen."""
    term = None
    if x is not None:
        x = cast(x, grad.dtype)  # as autocast did
        term = (Outer(x, grad) if transposed else Outer(grad, x)).cheapest()
    if bias:
        collector.add_bias(bias, grad, held=type(term) is Outer)
    if term:
        collector.add(weight, term)


def _product(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Any:
    if not call.has_form(x, weight, bias, axes=x.ndim - 1) or weight.ndim != 2:
        return NotImplemented
    if bias is not None and bias.shape != call.output_shape[-1:]:
        return NotImplemented
    tokens, sources = call.output_layout.tokens, (call.source(weight), call.source(bias))

    def on_grad(collector: Collector, grad: Tensor, x: Tensor | None) -> None:
        x = None if x is None else tokens(x, collector.rows)
        add_product(collector, *sources, tokens(grad, collector.rows), x, transposed)

    return call.repeatable(on_grad, x, x if sources[0] else None)


@rule(F.linear)
def linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return _product(call, input, weight, bias, transposed=False)


@rule(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)
def matmul(call: Call, *args: Tensor, **kwargs: Any) -> Any:
    return NotImplemented if kwargs else _product(call, args[0], args[1], None, transposed=True)


@rule(torch.addmm, Tensor.addmm)
def addmm(call: Call, *args: Tensor, **kwargs: Any) -> Any:
    return NotImplemented if kwargs else _product(call, args[1], args[2], args[0], transposed=True)


def _convolve(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: ConvGeometry,
    transposed: bool,
) -> Any:
    split = call.output_layout.split
    weight_source, bias_source = call.source(weight), call.source(bias)
    frames = call.step.outputs[0].shape[0]  # several, if a video's were folded into the batch

    def on_grad(collector: Collector, grad: Tensor, x: Tensor | None) -> None:
        grad = split(grad, collector.rows)
        if x is not None:
            # A transposed convolution's weight has the gradient of a plain one run backwards.
            pair = split(x, collector.rows).flatten(0, 1).to(grad.dtype), grad.flatten(0, 1)
            term = Patches(*(pair[::-1] if transposed else pair), geometry)
            collector.add(weight_source, term.cheapest() if frames == 1 else term.grouped(frames))
        if bias_source:
            sums = grad.sum([1, *range(3, grad.ndim)], dtype=compute_dtype(grad))
            collector.add(bias_source, Dense(sums))

    data = next(tensor for tensor in call.tensors if call.layout(tensor))  # x, before any padding
    return call.repeatable(on_grad, data, x if weight_source else None)


def _geometry(weight: Tensor, groups: int, *sizes: Any) -> ConvGeometry:
    def each(size: Any) -> tuple[int, ...]:
        size = tuple(size) if isinstance(size, Sequence) else (size,)
        return size * (weight.ndim - 2) if len(size) == 1 else size

    stride, padding, dilation = map(each, sizes)
    return ConvGeometry(tuple(weight.shape[2:]), stride, padding, dilation, groups)


@rule(F.conv1d, F.conv2d, F.conv3d)
def convolution(
    call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
) -> Any:  # fmt: skip
    if not call.has_form(input, weight, bias) or input.ndim != weight.ndim:
        return NotImplemented
    geometry = _geometry(
        weight, groups, stride, 0 if isinstance(padding, str) else padding, dilation
    )
    if padding == "same":
        reach = [step * (k - 1) for k, step in zip(geometry.kernel, geometry.dilation, strict=True)]
        geometry = geometry._replace(padding=tuple(total // 2 for total in reach))
        if any(total % 2 for total in reach):  # the odd cell goes at the end
            input = F.pad(input, [side for total in reversed(reach) for side in (0, total % 2)])
    return _convolve(call, input, weight, bias, geometry, transposed=False)


@rule(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
def transposed_convolution(
    call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Any = 1,
    padding: Any = 0, output_padding: Any = 0, groups: int = 1, dilation: Any = 1,
) -> Any:  # fmt: skip
    if not call.has_form(input, weight, bias) or input.ndim != weight.ndim:
        return NotImplemented
    geometry = _geometry(weight, groups, stride, padding, dilation)
    extra = _geometry(weight, groups, stride, output_padding, dilation).padding
    if any(cells >= step for cells, step in zip(extra, geometry.stride, strict=True)):
        return NotImplemented
    return _convolve(call, input, weight, bias, geometry, transposed=True)


def _skipping(ids: Tensor, padding_idx: int | None, table_rows: int) -> Tensor:
    ids = ids.long()
    return ids if padding_idx is None else ids.masked_fill(ids == padding_idx % table_rows, -1)


@rule(F.embedding)
def embedding(
    call: Call, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
) -> Any:
    if not call.has_form(input, weight, axes=input.ndim) or options.get("scale_grad_by_freq"):
        return NotImplemented
    collector, split = call.collector, call.splitter()
    source, size = call.source(weight), len(weight)

    def on_grad(grad: Tensor, ids: Tensor) -> None:
        ids = _skipping(split(ids).flatten(1), padding_idx, size)
        collector.add(source, Rows(ids, split(grad).flatten(1, -2), size))

    return collector.tap(call.run(), on_grad, input)


@rule(F.embedding_bag)
def embedding_bag(call: Call, input: Tensor, weight: Tensor, **options: Any) -> Any:
    scales = options["per_sample_weights"]
    if options["offsets"] is not None:
        raise Unplanned("it calls embedding_bag with offsets")
    if not call.has_form(input, weight) or call.source(scales):
        return NotImplemented
    again = None if scales is None else (scales, _no_second_derivative)
    if options["mode"] == "max" or options["scale_grad_by_freq"]:
        return NotImplemented
    collector, split = call.collector, call.splitter()
    source, size = call.source(weight), len(weight)
    padding_idx, mean = options["padding_idx"], options["mode"] == "mean"

    def on_grad(grad: Tensor, ids: Tensor, scales: Tensor | None) -> None:
        ids = _skipping(ids, padding_idx, size)
        if mean:
            grad = grad / (ids >= 0).sum(1, keepdim=True).clamp(min=1)
        values = grad[:, None].expand(-1, ids.shape[1], -1)
        values = values if scales is None else values * scales[..., None]
        collector.add(source, Rows(split(ids).flatten(1), split(values).flatten(1, 2), size))

    return collector.tap(call.run(), on_grad, input, scales, again=again)


def _normalise(
    call: Call, x: Tensor, weight: Tensor | None, bias: Tensor | None, grads: Callable[..., Tensor]
) -> Tensor:
    """grads(rows, input, gradient) gives [2, B, features]."""
    sources = call.source(weight), call.source(bias)
    shapes = [source.tensor.shape if source else () for source in sources]

    def on_grad(collector: Collector, grad: Tensor, x: Tensor) -> None:
        both = grads(collector.rows, x, grad).unbind()
        for source, shape, rows in zip(sources, shapes, both, strict=True):
            if source:
                collector.add(source, Dense(rows if len(shape) == 1 else rows.view(-1, *shape)))

    return call.repeatable(on_grad, x, x)


@rule(F.layer_norm, torch.layer_norm)
def layer_norm(
    call: Call, input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None,
    bias: Tensor | None = None, eps: float = 1e-5, *_: Any, centre: bool = True, **__: Any,
) -> Any:  # fmt: skip
    if not call.has_form(input, weight, bias, axes=input.ndim - len(normalized_shape)):
        return NotImplemented
    tokens, axes = call.output_layout.tokens, len(normalized_shape)

    def grads(rows: int, x: Tensor, grad: Tensor) -> Tensor:
        if axes > 1:
            x, grad = x.flatten(-axes), grad.flatten(-axes)
        return layers.backend(x).layer_norm_grads(tokens(x, rows), tokens(grad, rows), eps, centre)

    return _normalise(call, input, weight, bias, grads)


@rule(F.rms_norm, torch.rms_norm)
def rms_norm(
    call: Call, input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None,
    eps: float | None = None,
) -> Any:  # fmt: skip
    if eps is None:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    return layer_norm(call, input, normalized_shape, weight, None, eps, centre=False)


@rule(F.group_norm)
def group_norm(
    call: Call, input: Tensor, num_groups: int, weight: Tensor | None = None,
    bias: Tensor | None = None, eps: float = 1e-5,
) -> Any:  # fmt: skip
    if not call.has_form(input, weight, bias):
        return NotImplemented
    split = call.output_layout.split

    def grads(rows: int, x: Tensor, grad: Tensor) -> Tensor:
        x, grad = split(x, rows), split(grad, rows)
        shape = (x.shape[0] * x.shape[1], x.shape[2], -1)
        both = layers.backend(x).group_norm_grads(
            x.reshape(shape), grad.reshape(shape), num_groups, eps
        )
        return both if x.shape[1] == 1 else both.unflatten(1, x.shape[:2]).sum(2)

    return _normalise(call, input, weight, bias, grads)


@rule(F.instance_norm)
def instance_norm(call: Call, input: Tensor, **options: Any) -> Any:
    if not options["use_input_stats"]:
        return batch_norm(call, input, **options)
    return group_norm(
        call, input, input.shape[1], options["weight"], options["bias"], options["eps"]
    )


@rule(F.batch_norm)
def batch_norm(
    call: Call, input: Tensor, running_mean: Tensor, running_var: Tensor, **options: Any
) -> Any:
    """With fixed statistics."""
    weight, bias, eps = options["weight"], options["bias"], options["eps"]
    if options.get("training") or not call.has_form(input, weight, bias):
        return NotImplemented
    split = call.output_layout.split

    def grads(rows: int, x: Tensor, grad: Tensor) -> Tensor:
        x, grad = split(x, rows), split(grad, rows)
        x, grad = (wide(t).reshape(*t.shape[:3], -1) for t in (x, grad))
        moments = ((x - running_mean[:, None]) * grad).sum((1, 3)) * (running_var + eps).rsqrt()
        return torch.stack([moments, grad.sum((1, 3)).to(moments.dtype)])

    return _normalise(call, input, weight, bias, grads)


ARITHMETIC = named(
    *(form.format(op) for op in ("add", "sub", "mul", "div") for form in ("{}", "{}_")),
    *(f"__{way}{op}__" for op in ("add", "sub", "mul", "truediv") for way in ("", "r", "i")),
)


@rule(*ARITHMETIC)
def broadcast(call: Call, *args: Any, **kwargs: Any) -> Any:
    if len(call.tensors) != 2 or (mutates(call.func) and call.source(args[0])):
        return NotImplemented
    result = call.run(call.spread)
    # A scalar parameter has gained dimensions, and with them a say in the result's dtype.
    return result if mutates(call.func) else result.to(torch.result_type(*call.tensors))


@rule(Tensor.expand, Tensor.expand_as, Tensor.broadcast_to, torch.broadcast_to, Tensor.repeat)
def replicate(call: Call, tensor: Tensor, *_: Any, **__: Any) -> Any:
    source = call.source(tensor)
    sizes = zip(reversed(tensor.shape), reversed(call.step.outputs[0].shape), strict=False)
    if source is None or any(own not in (1, full) for own, full in sizes):
        return NotImplemented
    axis = call.output_layout.axis - len(call.output_shape)
    if -axis <= tensor.ndim and tensor.shape[axis] != 1:
        return NotImplemented
    result = call.spread(source).expand(call.output_shape)
    return (
        result.clone(memory_format=torch.contiguous_format)
        if call.func is Tensor.repeat
        else result
    )


def _user_rule(
    gradients: Callable[..., Mapping[Tensor, Tensor]], call: Call, *_: Any, **__: Any
) -> Any:
    layouts = [call.layout(tensor) for tensor in call.tensors]
    if len(call.step.outputs) > 1 or mutates(call.func):
        return NotImplemented
    collector, split = call.collector, call.splitter()
    sources = [call.source(tensor) for tensor in call.tensors]
    template = with_tensors((call.args, call.kwargs), [collector.anchor] * len(call.tensors))

    def on_grad(grad: Tensor, *saved: Tensor) -> None:
        pairs = zip(saved, layouts, strict=True)
        tensors = [layout.split(t, collector.rows) if layout else t for t, layout in pairs]
        args, kwargs = with_tensors(template, tensors)
        found = gradients(split(grad), *args, **kwargs)
        for tensor, source in zip(tensors, sources, strict=True):
            if source:
                if tensor not in found or found[tensor].shape != (collector.rows, *tensor.shape):
                    raise PrivacyError(
                        f"the rule {name_of(gradients)} must return a gradient of shape "
                        f"{[collector.rows, *tensor.shape]} for each trainable argument"
                    )
                collector.add(source, Dense(found[tensor], name_of(gradients)))

    detached = [
        t.detach() if source else t for t, source in zip(call.tensors, sources, strict=True)
    ]
    args, kwargs = with_tensors(template, detached)
    data = next((t for t in detached if t.requires_grad), None)
    again = None if data is None else (data, _no_second_derivative)
    return collector.tap(call.func(*args, **kwargs), on_grad, *call.tensors, again=again)


def register_rule(func: Func) -> Callable[[Rule], Rule]:
    """Decorator: how to get per-example gradients of `func`, which returns one tensor.

    The rule is called as rule(grad_output, *args, **kwargs). Every tensor that holds examples
    arrives as [B, *its shape in a batch of one]. The rule returns {weight: [B, *weight.shape]} for
    the arguments that may be trained. It is trusted: check it with `verify`.

    Args:
        func: A torch function, or one that takes part in `__torch_function__`.

    Returns:
        The decorator.
    """
    if isinstance(func, type) or not callable(func):
        raise TypeError(f"register_rule takes the function that consumes the weights, not {func!r}")

    def register(gradients: Rule) -> Rule:
        RULES[func] = [partial(_user_rule, gradients)]
        return gradients

    return register
