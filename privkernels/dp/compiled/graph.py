"""Runs a rewritten graph, and hands the calls that consumed a parameter to the recorder's rules."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.fx.node import map_aggregate
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    _pop_mode,
    _push_mode,
)

from ..errors import PrivacyError
from ..loop.state import mark_data
from ..loop.tape import Tracked
from ..per_example import divisors
from ..per_example.interceptor import results
from ..per_example.plan import Func, Unplanned, name_of
from ..per_example.recorder import Recorder, Recorders
from .compiler import current_recorder

Autocast = tuple[tuple[bool, torch.dtype], ...]
DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class Value:
    """A tensor that exists outside the graph."""

    name: str


@dataclass(frozen=True)
class Size:
    expression: Any  # of sympy's


@dataclass(frozen=True)
class Blank:
    """A tensor whose values do not matter."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device


class Use(NamedTuple):
    """A call that consumes a source. Each result has a port, or is a source itself, or neither."""

    func: Func
    arguments: Any  # args and kwargs
    autocast: Autocast
    results: list[int | Value | None]


class Division(NamedTuple):
    """A mean that divisors.py must see, and the graph's outputs that depend on it."""

    func: Func
    arguments: Any
    outputs: list[int]


@dataclass
class Recipe:
    """The graph takes dynamo's inputs, ports and masks. It returns dynamo's outputs and exports."""

    name: str = ""  # the same for the same operations
    sources: dict[int, Value] = field(default_factory=dict)  # among the inputs
    symbols: dict[Any, tuple[int, int | None]] = field(default_factory=dict)  # an input and axis
    ports: list[Blank] = field(default_factory=list)
    masks: list[tuple[Blank, float]] = field(default_factory=list)
    exports: list[Value] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    divisions: list[Division] = field(default_factory=list)
    derived: dict[int, Value] = field(default_factory=dict)  # outputs that are sources


def autocast_state() -> Autocast:
    return tuple((torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in DEVICES)


def set_autocast(state: Autocast) -> None:
    for device, (enabled, dtype) in zip(DEVICES, state, strict=True):
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)


@contextlib.contextmanager
def without_modes(kinds: tuple[type, ...]) -> Iterator[None]:
    def replace(modes: list[TorchFunctionMode]) -> None:
        for _ in _get_current_function_mode_stack():
            _pop_mode()
        for mode in modes:
            _push_mode(mode)

    before = _get_current_function_mode_stack()
    replace([mode for mode in before if not isinstance(mode, kinds)])
    try:
        yield
    finally:
        replace(before)


class Graph:
    def __init__(self, compiled: Func, plain: Func, recipe: Recipe) -> None:
        self._compiled, self._plain, self._recipe = compiled, plain, recipe
        self._sizes = functools.lru_cache(4096)(self._size)
        self._signature = lambda *tensors: None
        self._signature.__name__ = recipe.name

    def _size(self, size: Size, numbers: tuple[int, ...]) -> int:
        return int(size.expression.subs(zip(self._recipe.symbols, numbers, strict=True)))

    def __call__(self, *inputs: Any) -> list[Any]:
        recorder = current_recorder()
        assert recorder is not None
        with without_modes((Recorder, Recorders)):
            return self._run(recorder, list(inputs))

    def _run(self, recorder: Recorder, inputs: list[Any]) -> list[Any]:
        recipe, ledger = self._recipe, recorder.ledger
        if [i for i, x in enumerate(inputs) if id(x) in recorder.sources] != [*recipe.sources]:
            raise Unplanned("one graph takes a parameter in one call and data in another")
        # The recorder screens the graph's data, and the check knows the graph by its name.
        data = [x for x in inputs if isinstance(x, Tensor) and id(x) not in recorder.sources]
        recorder.__torch_function__(self._signature, (), tuple(data))
        places = recipe.symbols.values()
        numbers = tuple(inputs[i] if axis is None else inputs[i].shape[axis] for i, axis in places)
        values = {value: inputs[i] for i, value in recipe.sources.items()}

        def real(leaf: Any) -> Any:
            if type(leaf) is Blank:
                return _zero(leaf.dtype, leaf.device).expand([real(size) for size in leaf.shape])
            if type(leaf) is Size:
                return self._sizes(leaf, numbers)
            return values[leaf] if type(leaf) is Value else leaf

        for i in recipe.sources:  # no gradient can reach a parameter through the graph
            inputs[i] = inputs[i].detach()
        inputs = [x.as_subclass(Tensor) if type(x) is Tracked else x for x in inputs]
        blanks = [real(port) for port in recipe.ports]
        edges: list[GradientEdge | None] = [None] * len(blanks)
        with torch.enable_grad():
            ports = _Ports.apply(ledger.anchor, blanks, edges) if blanks else ()
        masks = [_mask(recorder, real(blank), rate) for blank, rate in recipe.masks]
        # A check's replay must see the random operations, to take their randomness out.
        run = self._compiled if recorder.own_dropout else self._plain
        outputs = list(run(*inputs, *ports, *masks))
        for value in reversed(recipe.exports):
            values[value] = outputs.pop().detach()

        ambient = autocast_state()
        try:
            with torch.enable_grad(), outside_checkpoints():
                for use in recipe.uses:
                    set_autocast(use.autocast)
                    _record(
                        recorder, use, map_aggregate(use.arguments, real), values, blanks, edges
                    )
                set_autocast(ambient)
                for division in recipe.divisions:
                    _watch(recorder, division, map_aggregate(division.arguments, real), outputs)
                for i, output in enumerate(outputs):
                    if i in recipe.derived:
                        outputs[i] = values[recipe.derived[i]]
                    elif isinstance(output, Tensor) and output.grad_fn is not None:
                        outputs[i] = recorder.__torch_function__(_apart, (), (output,))
        finally:
            set_autocast(ambient)
        return outputs


@functools.cache
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


def _mask(recorder: Recorder, zeros: Tensor, rate: float) -> Tensor:
    options = {"p": rate, "training": True, "inplace": False}
    return recorder.__torch_function__(F.dropout, (), (zeros + 1,), options).contiguous()


def outside_checkpoints() -> Any:
    """The rules' own backward pass would run a checkpointed block once more."""
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def _record(
    recorder: Recorder,
    use: Use,
    arguments: Any,
    values: dict[Value, Tensor],
    blanks: list[Tensor],
    edges: list[GradientEdge | None],
) -> None:
    args, kwargs = arguments
    first = use.results[0]
    mode: Any = contextlib.nullcontext()
    if len(use.results) == 1 and isinstance(first, int):
        given = (*args, *kwargs.values())
        data = [id(x) for x in given if isinstance(x, Tensor) and id(x) not in recorder.sources]
        mode = _AlreadyRun(use.func, data, blanks[first])
    with mode:
        result = recorder.__torch_function__(use.func, (), args, dict(kwargs))
    for place, output in zip(use.results, results(use.func, args, result), strict=True):
        if place is not None and isinstance(place, Value) != (id(output) in recorder.sources):
            raise Unplanned(f"its call of {name_of(use.func)} meets the batch only at times")
        if isinstance(place, Value):
            values[place] = output
        elif place is not None:
            edges[place] = get_gradient_edge(output)


class _AlreadyRun(TorchFunctionMode):
    """A rule that runs its call with detached weights only taps the result: a blank will do."""

    def __init__(self, func: Func, data: list[int], blank: Tensor) -> None:
        super().__init__()
        self._func, self._data, self._blank = func, set(data), blank

    def __torch_function__(self, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is self._func:
            given = [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, Tensor)]
            differentiable = torch.is_grad_enabled() and any(x.requires_grad for x in given)
            if not differentiable and self._data and self._data <= {*map(id, given)}:
                return self._blank.detach()
        return func(*args, **kwargs or {})


def _watch(recorder: Recorder, division: Division, arguments: Any, outputs: list[Any]) -> None:
    """A compiled backward pass sends zeros through an unused loss, so the outputs are watched."""
    for i in division.outputs:
        outputs[i] = outputs[i].clone()
        divisors.check_in_model(division.func, *arguments, outputs[i], recorder.ledger)


def _apart(output: Tensor) -> Tensor:
    """With a node of its own, so that its hooks run only if a gradient comes this way."""
    if output._base is None:
        mark_data(output)
    output = output.view_as(output)
    output.register_hook(_refuse_second_derivative)
    return output


def _refuse_second_derivative(_: Tensor) -> None:
    if torch.is_grad_enabled():
        raise PrivacyError(
            "a gradient penalty cannot pass through a compiled model, which has no second "
            "derivative: remove torch.compile"
        )


class _Ports(torch.autograd.Function):
    """Inputs of the graph, whose gradients are those of the calls' results. They go on to `edges`,
    the results of the rules."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, blanks: list[Tensor], edges: list[Any]) -> tuple[Tensor, ...]:
        ctx.edges = edges
        ctx.set_materialize_grads(False)
        return tuple(blank.detach() for blank in blanks)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        reached = [pair for pair in zip(ctx.edges, grads, strict=True) if pair[1] is not None]
        if reached:
            with torch._C.DisableTorchFunction():
                again = torch._C._autograd._get_current_graph_task_keep_graph()
                torch.autograd.backward(*zip(*reached, strict=True), retain_graph=again)
        return None, None, None
