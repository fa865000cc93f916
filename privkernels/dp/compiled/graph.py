"""Runs a rewritten graph, and hands the calls that consumed a parameter to the recorder's rules."""

import contextlib
import functools
from collections.abc import Callable, Iterator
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
from ..loop.tape import Tracked
from ..per_example import divisors
from ..per_example.interceptor import results
from ..per_example.plan import Func, Unplanned, name_of
from ..per_example.recorder import Recorder, Recorders
from .frames import current_recorder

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
        recipe, anchor = self._recipe, recorder.ledger.anchor
        if [i for i, x in enumerate(inputs) if id(x) in recorder.sources] != [*recipe.sources]:
            raise Unplanned("one graph takes a parameter in one call and data in another")
        # The recorder screens the graph's data, and the check knows the graph by its name.
        data = [x for x in inputs if isinstance(x, Tensor) and id(x) not in recorder.sources]
        recorder.__torch_function__(self._signature, (), tuple(data))
        places = recipe.symbols.values()
        numbers = tuple(inputs[i] if axis is None else inputs[i].shape[axis] for i, axis in places)
        run = _Run(recorder, recipe, lambda size: self._sizes(size, numbers))
        for i, value in recipe.sources.items():  # no gradient can reach them through the graph
            run.values[value], inputs[i] = inputs[i], inputs[i].detach()
        inputs = [x.as_subclass(Tensor) if isinstance(x, Tracked) else x for x in inputs]
        with torch.enable_grad():
            ports = _Ports.apply(anchor, run) if recipe.ports else ()
        masks = [_mask(recorder, run.real(blank), rate) for blank, rate in recipe.masks]
        # A check's replay must see the random operations, to take their randomness out.
        graph = self._compiled if recorder.own_dropout else self._plain
        outputs = graph(*inputs, *ports, *masks)
        count = len(outputs) - len(recipe.exports)
        with torch.enable_grad():
            return run.finish(list(outputs[:count]), [t.detach() for t in outputs[count:]])


class _Run:
    """What is done outside the graph, for one call of it."""

    def __init__(self, recorder: Recorder, recipe: Recipe, size: Callable[[Size], int]) -> None:
        self._recorder, self._recipe, self._size = recorder, recipe, size
        self.values: dict[Value, Tensor] = {}
        self.blanks = [self.real(port) for port in recipe.ports]
        self._edges: dict[int, GradientEdge] = {}  # of the rules' results, by port
        self._saved: Any = None  # in a checkpoint, the node from which the exports come again

    def real(self, leaf: Any) -> Any:
        if type(leaf) is Blank:
            return _zero(leaf.dtype, leaf.device).expand([*map(self._size, leaf.shape)])
        if type(leaf) is Size:
            return self._size(leaf)
        return self.values[leaf] if type(leaf) is Value else leaf

    def finish(self, outputs: list[Any], exports: list[Tensor]) -> list[Any]:
        recorder, recipe = self._recorder, self._recipe
        if _saving_hooks() and recipe.ports:
            self._saved = _Save.apply(recorder.ledger.anchor, *exports).grad_fn
        with self._with(exports):
            edges = self._record(recipe.uses)
            # A compiled backward pass sends zeros through an unused loss, so outputs are watched.
            for func, arguments, places in recipe.divisions:
                args, kwargs = map_aggregate(arguments, self.real)
                for i in places:
                    outputs[i] = outputs[i].clone()
                    divisors.check_in_model(func, args, kwargs, outputs[i], recorder.ledger)
        self._edges = {} if self._saved else edges
        bases = {id(output._base) for output in outputs if isinstance(output, Tensor)}
        for i, output in enumerate(outputs):
            if i in recipe.derived:
                outputs[i] = self.values[recipe.derived[i]]
            elif isinstance(output, Tensor) and output.grad_fn is not None:
                viewed = output._base is not None or id(output) in bases
                outputs[i] = recorder.__torch_function__(_apart, (), (output, viewed))
        return outputs

    def edges(self) -> dict[int, GradientEdge]:
        if not self._saved:
            return self._edges
        exports = list(self._saved.saved_tensors)
        tapped = [use for use in self._recipe.uses if any(type(r) is int for r in use.results)]
        with without_modes((Recorder, Recorders)), torch.enable_grad(), self._with(exports):
            return self._record(tapped)

    @contextlib.contextmanager
    def _with(self, exports: list[Tensor]) -> Iterator[None]:
        ambient = autocast_state()
        self.values.update(zip(self._recipe.exports, exports, strict=True))
        try:
            with outside_checkpoints():
                yield
        finally:
            set_autocast(ambient)
            for value in self._recipe.exports:
                del self.values[value]

    def _record(self, uses: list[Use]) -> dict[int, GradientEdge]:
        recorder, edges, state = self._recorder, {}, None
        for func, arguments, autocast, places in uses:
            if autocast != state:
                set_autocast(state := autocast)
            args, kwargs = map_aggregate(arguments, self.real)
            mode: Any = contextlib.nullcontext()
            if len(places) == 1 and isinstance(places[0], int):
                given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
                data = {id(x) for x in given if id(x) not in recorder.sources}
                mode = _AlreadyRun(func, data, self.blanks[places[0]])
            with mode:
                result = recorder.__torch_function__(func, (), args, dict(kwargs))
            for place, output in zip(places, results(func, args, result), strict=True):
                if place is None:
                    continue
                if isinstance(place, Value) != (id(output) in recorder.sources):
                    raise Unplanned(f"its call of {name_of(func)} meets the batch only at times")
                if isinstance(place, Value):
                    self.values[place] = output
                else:
                    edges[place] = get_gradient_edge(output)
        return edges


@functools.cache
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


def _mask(recorder: Recorder, zeros: Tensor, rate: float) -> Tensor:
    options = {"p": rate, "training": True, "inplace": False}
    return recorder.__torch_function__(F.dropout, (), (zeros + 1,), options).contiguous()


def _saving_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def outside_checkpoints() -> Any:
    """What is saved here belongs to no checkpoint, which would run its block again for it."""
    hooks = torch.autograd.graph.saved_tensors_hooks
    return (
        hooks(Tensor.detach, lambda saved: saved) if _saving_hooks() else contextlib.nullcontext()
    )


class _AlreadyRun(TorchFunctionMode):
    """A rule that runs its call with detached weights only taps the result: a blank will do."""

    def __init__(self, func: Func, data: set[int], blank: Tensor) -> None:
        super().__init__()
        self._func, self._data, self._blank = func, data, blank

    def __torch_function__(self, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is self._func:
            given = [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, Tensor)]
            differentiable = torch.is_grad_enabled() and any(x.requires_grad for x in given)
            if not differentiable and self._data and self._data <= {*map(id, given)}:
                return self._blank.detach()
        return func(*args, **kwargs or {})


def _apart(output: Tensor, viewed: bool) -> Tensor:
    """With a node of its own, so that its hooks run only if a gradient comes this way."""
    output = output.view_as(output) if viewed else tie(output, None)
    output.register_hook(_refuse_second_derivative)
    return output


def _refuse_second_derivative(_: Tensor) -> None:
    if torch.is_grad_enabled():
        raise PrivacyError(
            "a gradient penalty cannot pass through a compiled model, which has no second "
            "derivative: remove torch.compile",
            section="unsupported-models",
        )


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, port: Tensor | None) -> Tensor:
        return result.detach()  # not a view in autograd's eyes, so in-place ops may follow

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        return grad, grad if ctx.needs_input_grad[1] else None


def tie(result: Tensor, port: Tensor | None) -> Tensor:
    """`result`, such that `port` gets its gradient too."""
    return _Tie.apply(result, port)


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.detach()


class _Ports(torch.autograd.Function):
    """Inputs of the graph. Their gradients are those of the calls' results, and go to the rules."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, run: _Run) -> tuple[Tensor, ...]:
        ctx.run = run
        ctx.set_materialize_grads(False)
        return tuple(blank.detach() for blank in run.blanks)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, None]:
        reached = [(edge, grads[i]) for i, edge in ctx.run.edges().items() if grads[i] is not None]
        again = torch._C._autograd._get_current_graph_task_keep_graph()
        if reached:
            with torch._C.DisableTorchFunction():
                edges, seeds = zip(*reached, strict=True)
                torch.autograd.backward(edges, seeds, again)
        if not again:
            ctx.run = None
        return None, None
