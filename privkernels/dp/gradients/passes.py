"""One call of a private model: the whole batch at once, or one row at a time."""

import functools
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ...ops.layers.weights import wide
from ...runtime import torch_internals
from ..errors import PrivacyError
from ..trees import leaves, map_leaves, tensors, with_tensors
from .collector import Collector, Use
from .layout import Slot
from .plan import CallPlan, Func, name_of
from .ragged import unboxed
from .recorder import Recorder
from .terms import Dense

Forward = Callable[..., Any]
LOOP_PATH = "whole model, example by example"


class Pass:
    """Used as it is for an empty batch, which has no gradients. `call` is boxed."""

    recorder: Recorder | None = None
    half_precision = False

    def __init__(self, collector: Collector, call: Any, slots: list[Slot]) -> None:
        self.collector, self.call, self.slots = collector, call, slots

    def operations(self) -> frozenset[tuple[str, str]]:
        """Which operation followed which. Unlike their sequence, this ignores a loop's length."""
        return frozenset()

    def uses(self) -> list[Use]:
        return self.collector.uses()

    def taking(self, rows: list[int]) -> Any:
        """The call with these rows of its inputs."""
        inputs = tensors(self.call)
        for i, (tensor, slot) in enumerate(zip(inputs, self.slots, strict=True)):
            if slot.layout:
                index = torch.tensor(rows, device=tensor.device)
                picked = tensor.detach().index_select(slot.layout.axis, index)
                inputs[i] = picked.requires_grad_(tensor.requires_grad)
        return unboxed(with_tensors(self.call, inputs))


class BatchedPass(Pass):
    recorder: Recorder

    def __init__(self, recorder: Recorder, call: Any) -> None:
        super().__init__(recorder.collector, call, recorder.plan.inputs)
        self.recorder, self.half_precision = recorder, recorder.plan.half_precision

    def forward(self, forward: Forward, call: Any) -> Any:
        return self.recorder.run(forward, call, tensors(call))

    def operations(self) -> frozenset[tuple[str, str]]:
        pairs = _pairs(tuple(self.recorder.funcs))
        deviation = self.recorder.deviation
        return pairs | {("unseen", deviation)} if deviation else pairs


@functools.lru_cache(maxsize=64)
def _pairs(funcs: tuple[Func, ...]) -> frozenset[tuple[str, str]]:
    return frozenset((name_of(a), name_of(b)) for a, b in set(itertools.pairwise(funcs)))


def row_calls(call: Any, slots: list[Slot], rows: int) -> list[Any]:
    """The boxed call for each row by itself."""
    columns = [
        slot.layout.split(tensor, rows).unbind() if slot.layout else [tensor] * rows
        for tensor, slot in zip(tensors(call), slots, strict=True)
    ]
    return [with_tensors(call, list(row)) for row in zip(*columns, strict=True)]


def assemble(parts: list[Tensor], slot: Slot | None, reduction: str) -> Tensor:
    """The batch's output from each row's: joined, or reduced if it has no batch axis."""
    if slot is None or any(part.shape != parts[0].shape for part in parts):
        raise PrivacyError(
            "the model must run one example at a time, but the shape of its output depends on the "
            "data: keep the input's length, as pad_packed_sequence does with total_length"
        )
    stacked = torch.stack(parts)
    if slot.layout:
        # A model that squeezes its output loses the batch axis at one example.
        return slot.layout.join(stacked.reshape(len(parts), *slot.shape))
    return getattr(wide(stacked), reduction)(0) if stacked.is_floating_point() else parts[0]


class RowCollector(Collector):
    """Takes whole gradients, row by row."""

    def __init__(
        self, parameters: list[Tensor], rows: int, ordinary: Callable[[], AbstractContextManager]
    ) -> None:
        super().__init__(parameters, rows)
        self.ordinary = ordinary
        self.twice = False  # a gradient penalty will come through each row a second time
        self.on_row: Callable[[int, list[Tensor | None]], None] = self._keep
        self._stacks: dict[int, Tensor] = {}

    def _keep(self, row: int, grads: list[Tensor | None]) -> None:
        for root, grad in enumerate(grads):
            if grad is not None:
                if root not in self._stacks:
                    self._stacks[root] = grad.new_zeros(self.rows, *grad.shape)
                self._stacks[root][row] += grad

    def uses(self) -> list[Use]:
        stacks, self._stacks = self._stacks, {}
        return [(root, None, Dense(stack, LOOP_PATH)) for root, stack in stacks.items()]


class LoopPass(Pass):
    """One example at a time with ordinary autograd: slow, and exact for any model."""

    collector: RowCollector

    def __init__(self, collector: RowCollector, call: Any, plan: CallPlan, reduction: str) -> None:
        super().__init__(collector, call, plan.inputs)
        self._outputs, self._reduction = plan.outputs, reduction
        self.half_precision = plan.half_precision

    def forward(self, forward: Forward, _: Any) -> Any:
        results, columns = [], []
        for row, call in enumerate(row_calls(self.call, self.slots, self.collector.rows)):
            call = unboxed(call)
            inputs = tensors(call)
            cuts = [t.detach().requires_grad_() if t.requires_grad else t for t in inputs]
            # Copies, which the model may change in place.
            args, kwargs = with_tensors(call, [t.clone() if t.requires_grad else t for t in cuts])
            results.append(forward(*args, **kwargs))
            columns.append(_row(self.collector, row, inputs, cuts, tensors(results[-1])))
        pairs = zip(zip(*columns, strict=True), self._outputs, strict=True)
        joined = [assemble(list(parts), slot, self._reduction) for parts, slot in pairs]
        # Objects such as key-value caches cannot be joined, and one example's would mislead.
        plain = (Tensor, int, float, str, type(None))
        template = results[0]
        if not all(isinstance(leaf, plain) for leaf in leaves(template)):
            template = map_leaves(lambda leaf: leaf if isinstance(leaf, plain) else None, template)
        return with_tensors(template, joined)


def _row(
    collector: RowCollector, row: int, inputs: list[Any], cuts: list[Any], outputs: list[Any]
) -> list[Any]:
    """`outputs`, which were computed from `cuts`, as a function of `inputs`."""
    live = [t for t in outputs if t is not None and t.requires_grad]
    pairs = [pair for pair in zip(inputs, cuts, strict=True) if pair[1].requires_grad]
    graph = [cut for _, cut in pairs], live
    joined = iter(
        _Row.apply(collector, row, graph, collector.anchor, *(given for given, _ in pairs))
    )
    return [next(joined) if t is not None and t.requires_grad else t for t in outputs]


class _Row(torch.autograd.Function):
    """Holds one row's own graph, so that the parameters' gradients can be taken row by row."""

    @staticmethod
    def forward(
        ctx: Any, collector: RowCollector, row: int, graph: Any, _: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.collector, ctx.row, ctx.graph, ctx.inputs = collector, row, graph, inputs
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in graph[1])

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        collector, (cuts, outputs) = ctx.collector, ctx.graph
        seeded = [pair for pair in zip(outputs, seeds, strict=True) if pair[1] is not None]
        grads: Any = [None] * len(cuts)
        with torch_internals.no_torch_function():
            if collector.open:
                with collector.ordinary():
                    grads = parameter_gradients(
                        [*cuts, *collector.parameters], seeded, collector.twice
                    )
                collector.on_row(ctx.row, grads[len(cuts) :])
                if not collector.twice:
                    ctx.graph = ctx.inputs = None
            elif seeded and cuts:
                again = torch.is_grad_enabled()  # under create_graph
                collector.twice |= again
                roots, given = zip(*seeded, strict=True)
                own = [seed.detach().requires_grad_(again) for seed in given]
                grads = torch.autograd.grad(roots, cuts, own, True, again, allow_unused=True)
                if again:
                    grads = _row(collector, ctx.row, [*ctx.inputs, *given], [*cuts, *own], [*grads])
        return None, None, None, None, *grads[: len(cuts)]


def parameter_gradients(
    parameters: list[Tensor], seeded: list[Any], retain: bool = False
) -> list[Tensor | None]:
    """Like torch.autograd.grad, which reentrant checkpoints refuse, from (output, seed) pairs."""
    before = [p.grad for p in parameters]
    try:
        for p in parameters:
            p.grad = None
        if seeded:
            outputs, seeds = zip(*seeded, strict=True)
            torch.autograd.backward(outputs, seeds, retain)
        return [None if p.grad is None else p.grad.to_dense() for p in parameters]
    finally:
        for p, grad in zip(parameters, before, strict=True):
            p.grad = grad
