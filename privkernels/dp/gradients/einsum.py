"""Any product of the batch with one weight, as the linear map that it is for each group."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.layers.weights import cast, wide
from ..trees import with_tensors
from .blocks import Blocks
from .call import Call
from .rules import named, rule
from .terms import Dense, Outer, Term
from .vectorised import on_copies, vectorised

Labels = Sequence[Hashable]  # one for each axis, as in an einsum equation


def _factor(tensor: Tensor, labels: Labels, *parts: Labels) -> Tensor:
    """[B, ...] as [B, one axis for each part]. Axes of no part are added up."""
    axes = [[1 + labels.index(label) for label in part] for part in parts]
    kept = [axis for part in axes for axis in part]
    rest = [axis for axis in range(1, tensor.ndim) if axis not in kept]
    if any(tensor.shape[axis] > 1 for axis in rest):
        tensor = tensor.sum(rest, keepdim=True)
    sizes = [math.prod(tensor.shape[axis] for axis in part) for part in axes]
    return tensor.permute(0, *kept, *rest).reshape(len(tensor), *sizes)


def _contract(
    call: Call, operands: Sequence[tuple[Tensor, Labels]], out: Labels, bias: Tensor | None = None
) -> Any:
    (weight, of_weight), (x, of_x) = operands if call.source(operands[0][0]) else operands[::-1]
    source, layout, output = call.source(weight), call.layout(x), call.output_layout
    if not source or not layout or call.layout(bias) or call.kwargs.get("out") is not None:
        return vectorised(call)
    # An axis of one entry may be broadcast, so it shares its label with no other.
    of_weight = [label if n > 1 else object() for label, n in zip(of_weight, weight.shape)]  # noqa: B905
    of_x = [
        label if x.shape[axis] > 1 or axis == layout.axis else object()
        for axis, label in enumerate(of_x)
    ]
    groups = [label for label in of_weight if label in of_x and label in out]
    made = [label for label in of_weight if label not in of_x and label in out]
    summed = [label for label in of_weight if label not in groups + made]
    tokens = [label for label in of_x if label in out and label not in of_weight]
    shape = dict(zip(of_weight, weight.shape, strict=True))
    if (
        len(shape) < weight.ndim  # a diagonal
        or len(set(of_x)) < x.ndim
        or any(shape[label] > 1 and label not in of_x for label in summed)
        or of_x[layout.axis] not in tokens
        or (of_x[layout.axis], layout.outer) != (out[output.axis], output.outer)
    ):
        return vectorised(call)
    collector, bias_source, labels = call.collector, call.source(bias), groups + made + summed
    sizes, order = tuple(map(shape.__getitem__, labels)), tuple(map(labels.index, of_weight))
    taken = [label for label in summed if label in of_x]

    def on_grad(grad: Tensor, x: Tensor) -> None:
        grad, x = (
            output.split(grad, collector.rows),
            layout.split(cast(x, grad.dtype), collector.rows),
        )
        left = _factor(grad, out, groups, tokens, made)
        right = _factor(x, of_x, groups, tokens, taken)
        term: Term
        if len(made) == len(summed) == 1 and not groups:  # a matrix, which may be tied to others
            pair = left[:, 0], right[:, 0]
            term = Outer(*(pair if order == (0, 1) else pair[::-1])).cheapest()
        else:
            term = Blocks(left, right, sizes, order, tuple(shape.values())).cheapest()
        collector.add(source, term)
        if bias_source:
            own = bias_source.tensor.shape
            sums = wide(grad).sum_to_size(len(grad), *[1] * (len(out) - len(own)), *own)
            collector.add(bias_source, Dense(sums.reshape(-1, *own)))

    others = [None if tensor is x else tensor for tensor in call.tensors]
    penalised = on_copies(call, "gradient penalty")

    def again(x: Tensor) -> Tensor:
        return penalised([cast(x, weight.dtype) if t is None else t for t in others])

    detached = [tensor.detach() if call.source(tensor) else tensor for tensor in call.tensors]
    args, kwargs = with_tensors((call.args, call.kwargs), detached)
    return collector.tap(call.func(*args, **kwargs), on_grad, x, again=(x, again))


def _labels(subscripts: str, ndim: int) -> list[Hashable]:
    """The axes under an ellipsis are numbered from its end, as they are broadcast."""
    before, _, after = subscripts.partition("...")
    return [*before, *range(len(before) + len(after) - ndim, 0), *after]


@rule(torch.einsum)
def einsum(call: Call, equation: Any, *operands: Any) -> Any:
    if not isinstance(equation, str) or len(call.tensors) != 2:
        return vectorised(call)
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    pairs = zip(call.tensors, given.split(","), strict=True)
    labelled = [(tensor, _labels(subscripts, tensor.ndim)) for tensor, subscripts in pairs]
    return _contract(call, labelled, _labels(result, len(call.output_shape)))


def _matrices(call: Call, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Any:
    rows, columns = "i" * (a.ndim > 1), "k" * (b.ndim > 1)
    operands = (a, _labels(f"...{rows}j", a.ndim)), (b, _labels(f"...j{columns}", b.ndim))
    return _contract(call, operands, _labels(f"...{rows}{columns}", len(call.output_shape)), bias)


@rule(*named("matmul", "__matmul__", "mm", "bmm", "mv"))
def matmul(call: Call, *args: Tensor, **kwargs: Any) -> Any:
    return vectorised(call) if kwargs else _matrices(call, *args)


@rule(*named("addmm", "baddbmm"))
def matmul_with_bias(call: Call, *args: Tensor, **kwargs: Any) -> Any:
    return vectorised(call) if kwargs else _matrices(call, args[1], args[2], args[0])


@rule(torch.tensordot)
def tensordot(call: Call, a: Tensor, b: Tensor, dims: Any = 2, out: None = None) -> Any:
    if isinstance(dims, Tensor) or out is not None:
        return NotImplemented
    first, second = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    of_a, of_b = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for i, j in zip(first, second, strict=True):
        of_b[j] = of_a[i]
    both = of_a + of_b
    return _contract(call, ((a, of_a), (b, of_b)), [i for i in both if both.count(i) == 1])


rule(F.linear)(vectorised)


@rule(F.bilinear)
def bilinear(
    call: Call, input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Any:
    """A linear map of the inputs' outer product. Stored, since that is the larger of the two."""
    if not all(call.has_form(x, weight, bias, axes=x.ndim - 1) for x in (input1, input2)):
        return NotImplemented
    collector, layout = call.collector, call.output_layout

    def own(tensor: Tensor) -> Tensor:
        source = call.source(tensor)
        return (
            collector.copies(source, "vectorised")
            if source
            else tensor.expand(collector.rows, *tensor.shape)
        )

    first, second = (layout.split(x, collector.rows) for x in (input1, input2))
    halfway = torch.einsum("b...i,bpij->b...pj", first, own(weight))
    result = (halfway * second[..., None, :]).sum(-1)
    if bias is not None:
        result = result + own(bias).view(collector.rows, *[1] * (result.ndim - 2), -1)
    return layout.join(result).contiguous()
