"""Rewrites dynamo's graph, so that its backward pass gives what the rules need.

The new graph takes its weights detached. Where one meets the batch, the call's data leaves it as
an export, and its result's gradient as that of a port: an input that the forward pass ignores.
"""

import operator
import zlib
from collections.abc import Sequence
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import SymFloat, SymInt, Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator
from torch.fx.node import map_aggregate, map_arg
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils.checkpoint import CheckpointPolicy

from ..per_example import divisors
from ..per_example.interceptor import FIRST_ONLY, mutates, results, undispatched
from ..per_example.plan import Func, Unplanned, name_of
from ..per_example.precision import may_average, widened
from ..per_example.recorder import Recorder
from ..per_example.trees import operands, tensors
from .graph import (
    Blank,
    Division,
    Recipe,
    Size,
    Use,
    Value,
    autocast_state,
    outside_checkpoints,
    set_autocast,
    tie,
)

_aten = torch.ops.aten
# Dynamo's names for the properties, which the probe knows by their own.
_GETTERS = {
    op: operator.attrgetter(name)
    for op, name in {
        _aten.numpy_T: "T",
        _aten.mT: "mT",
        _aten.matrix_H: "H",
        _aten.mH: "mH",
    }.items()
}


class Rewriter(TorchFunctionMode):
    """Runs the old graph on fake tensors. It copies most nodes. The others it sees as torch calls,
    just as the recorder would."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self._graph = recorder, fx.Graph()
        self.recipe = Recipe()
        self.lost: str | None = None  # why this graph cannot be compiled
        self.has_checkpoints = False
        self._attributes: dict[str, Any] = {}
        self._nodes: dict[int, tuple[Any, fx.Node]] = {}  # by the id of a value, which they keep
        self._sources: dict[int, tuple[Value, tuple[int, ...]]] = {}  # with their roots
        self._inputs: list[fx.Node] = []
        self._ports: list[fx.Node] = []
        self._masks: list[fx.Node] = []
        self._exports: dict[tuple[int, int], tuple[Tensor, fx.Node]] = {}  # by id and version
        self._divisions: list[Any] = []  # their autograd nodes
        self._names: set[str] = set()

    def rewrite(self, module: fx.GraphModule, inputs: list[Any]) -> tuple[fx.GraphModule, Any]:
        """The new graph, and examples of its inputs."""
        mode: Any = TracingContext.get().fake_mode
        examples, ambient = list(inputs), autocast_state()
        unbacked = mode.shape_env.ignore_fresh_unbacked_symbols()
        with mode, enable_python_dispatcher(), unbacked, outside_checkpoints():
            placeholders = module.graph.find_nodes(op="placeholder")
            fakes = [self._take(node, i, examples) for i, node in enumerate(placeholders)]
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                values, nodes = self._visit(module, fakes, self._inputs)
            set_autocast(ambient)
            self._finish(values, nodes)
        examples += [node.meta["example_value"] for node in (*self._ports, *self._masks)]
        rewritten = fx.GraphModule(self._attributes, self._graph)
        rewritten.meta.update(module.meta)
        rewritten._param_name_to_source = module._param_name_to_source
        return rewritten, examples

    def _take(self, placeholder: Any, place: int, examples: list[Any]) -> Any:
        """Copies an input, and returns a value for it that may be changed."""
        node: Any = self._graph.node_copy(placeholder)
        node._dynamo_source = placeholder._dynamo_source
        self._inputs.append(node)
        value, real = placeholder.meta["example_value"], examples[place]
        sizes = enumerate(value.shape) if isinstance(value, Tensor) else [(None, value)]
        for axis, size in sizes:
            if isinstance(size, SymInt) and size.node.expr.is_Symbol:
                self.recipe.symbols.setdefault(size.node.expr, (place, axis))
        if isinstance(value, Tensor):
            options: Any = {"dtype": value.dtype, "device": value.device}
            value = torch.empty_strided(value.shape, value.stride(), **options)
            if source := self._recorder.sources.get(id(real)):
                examples[place] = node.meta["example_value"] = value.detach()
            if real.requires_grad:
                with torch.enable_grad():
                    value = tie(value, torch.empty(0, requires_grad=True))
            if source:
                self.recipe.sources[place] = self._follow(value, source.roots)
        self._nodes[id(value)] = value, node
        return value

    def _follow(self, tensor: Tensor, roots: tuple[int, ...]) -> Value:
        self._sources[id(tensor)] = Value(f"source {len(self._sources)}"), roots
        return self._sources[id(tensor)][0]

    def _visit(self, module: Any, inputs: Sequence[Any], input_nodes: Sequence[Any]) -> Any:
        """The graph's outputs, as values and as new nodes."""
        placeholders = module.graph.find_nodes(op="placeholder")
        values = dict(zip(placeholders, inputs, strict=True))
        nodes = dict(zip(placeholders, input_nodes, strict=True))
        for old in module.graph.nodes:
            if old.op == "output":
                return map_arg(old.args[0], values.get), map_arg(old.args[0], nodes.get)
            if old.op == "get_attr":
                values[old] = operator.attrgetter(old.target)(module)
                self._attributes[name := f"attribute_{len(self._attributes)}"] = values[old]
                nodes[old] = self._graph.get_attr(name)
                if isinstance(values[old], Tensor):
                    values[old] = old.meta["example_value"].detach()
            elif old.op != "placeholder":
                values[old], nodes[old] = self._visit_call(old, values, nodes)

    def _visit_call(self, old: Any, values: Any, nodes: Any) -> tuple[Any, Any]:
        args, kwargs = map_arg((old.args, old.kwargs), values.get)
        if old.target is torch.ops.higher_order.tag_activation_checkpoint:
            return self._visit_checkpoint(args, map_arg(old.args[1:], nodes.get))
        method = old.op == "call_method"
        name = old.target if method else name_of(old.target)
        example = old.meta.get("example_value")
        if name == "item":  # as for a float that dynamo has made an input
            return example, self._graph.node_copy(old, nodes.get)
        takes_source = any(id(t) in self._sources for t in tensors((args, kwargs)))
        scalar = isinstance(example, Tensor) and not example.ndim
        seen = takes_source or scalar or name in ("mean", "dropout", "multi_head_attention_forward")
        if isinstance(old.target, HigherOrderOperator):
            seen = False
            if takes_source:
                self.lost = f"it passes a parameter to {name}"
        if isinstance(example, Tensor):
            self._names.add(name)
        run = getattr(args[0], name) if method else _GETTERS.get(old.target, old.target)
        last = self._graph._root.prev
        if seen:
            for given in old.all_input_nodes:
                self._register(values[given], nodes[given])
            with self:
                value = run(*args[method:], **kwargs)
        else:
            value = run(*args[method:], **kwargs)
        if self._graph._root.prev is last:
            return value, self._graph.node_copy(old, nodes.get)
        return value, map_aggregate(value, self._node)

    def _visit_checkpoint(self, args: Any, nodes: Any) -> tuple[Any, Any]:
        """Inlines the block, and marks it to be run again, as the compiler itself would."""
        before, ports = set(self._graph.nodes), len(self._ports)
        outputs = self._visit(args[0], args[1:], nodes)
        self.has_checkpoints |= len(self._ports) > ports
        marks = {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": len(before)}
        for node in set(self._graph.nodes) - before:
            if node.op in ("call_function", "call_method"):
                node.meta |= marks
        return outputs

    def _register(self, value: Any, node: Any) -> None:
        if isinstance(value, tuple | list):
            for i, item in enumerate(value):
                if isinstance(node, fx.Node):
                    self._register(item, self._graph.call_function(operator.getitem, (node, i)))
                else:
                    self._register(item, node[i])
        elif isinstance(value, Tensor | SymInt | SymFloat):
            self._nodes[id(value)] = value, node

    def _node(self, leaf: Any) -> Any:
        if id(leaf) in self._nodes:
            return self._nodes[id(leaf)][1]
        if not isinstance(leaf, SymInt | SymFloat):
            return leaf
        if not isinstance(leaf, SymInt) or leaf.node.expr.is_number:
            return int(leaf) if isinstance(leaf, SymInt) else float(leaf)
        tracer, sizes = fx.proxy.GraphAppendingTracer(self._graph), {}
        for symbol in self._size(leaf).expression.free_symbols:
            place, axis = self.recipe.symbols[symbol]
            given = fx.Proxy(self._inputs[place], tracer)
            sizes[symbol] = given if axis is None else given.size(axis)
        return sympy_interp(PythonReferenceAnalysis, sizes, leaf.node.expr).node

    def _emit(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = name_of(func)
        args, kwargs = map_aggregate((args, kwargs), self._node)
        if name == "__get__":
            node = self._graph.call_function(getattr, (args[0], func.__self__.__name__))
        elif func in (getattr(Tensor, name, None), getattr(torch._C.TensorBase, name, None)):
            node = self._graph.call_method(name, args, kwargs)
        else:
            node = self._graph.call_function(func, args, kwargs)
        node.meta["example_value"] = result
        self._register(result, node)

    def __torch_function__(self, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return undispatched(func)(*args, **kwargs)
        given = operands(*(args[:1] if func in FIRST_ONLY else (*args, *kwargs.values())))
        roots = {root for t in given if id(t) in self._sources for root in self._sources[id(t)][1]}
        if roots and torch.is_grad_enabled():
            return self._consume(func, tuple(sorted(roots)), args, kwargs, given)
        if func is F.dropout and args[0].is_cpu and kwargs["training"] and 0 < kwargs["p"] < 1:
            return self._dropout(args[0], float(kwargs["p"]), kwargs["inplace"])
        if may_average(name_of(func)) or "reduction" in kwargs:
            with self:
                args, kwargs = widened(name_of(func), args, kwargs)
        result = func(*args, **kwargs)
        watched = func in divisors.DIVISIONS or func in divisors.CLASS_LOSSES
        if watched and not result.ndim and result.requires_grad:
            self._watch(func, args, kwargs, result)
        if results(func, args, result):
            self._emit(func, args, kwargs, result)
        return result

    def _consume(self, func: Func, roots: Any, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
        name, in_place = name_of(func), mutates(func)
        shapes = [torch.empty([*map(_hint, t.shape)], device="meta") for t in given]
        try:
            step = self._recorder.plan.find((func, roots), shapes, self._recorder.ledger.rows)
        except Unplanned as reason:
            step, self.lost = None, str(reason)
        arguments = map_aggregate((args, kwargs), self._outside) if step else None
        with _Draws() as draws:
            result = func(*args, **kwargs)
        outputs = results(func, args, result)
        if outputs:
            self._emit(func, args, kwargs, result)
        if in_place and id(args[0]) in self._sources:
            self.lost = f"it changes a tensor computed from parameters in place, with {name}"
        elif step is None:
            if any(t.requires_grad and (in_place or id(t) not in self._sources) for t in outputs):
                self.lost = self.lost or f"its call of {name} is not the one that was probed"
        elif draws.seen:
            self.lost = f"its call of {name} takes a parameter and draws random numbers"
        else:
            places: list[int | Value | None] = [None] * len(outputs)
            for i, output in enumerate(outputs):
                if output.requires_grad and step.meets_batch:
                    places[i] = self._tap(output, in_place)
                elif output.requires_grad and id(output) not in self._sources:
                    places[i] = self._follow(output, roots)
            self.recipe.uses.append(Use(func, arguments, autocast_state(), places))
        return result

    def _tap(self, result: Tensor, in_place: bool) -> int:
        options: Any = {"dtype": result.dtype, "device": result.device, "requires_grad": True}
        zeros = torch.empty_strided(result.shape, [0] * result.ndim, **options)
        port = self._add_input(self._ports, "port", zeros)
        if in_place:  # the tensor's other names must lead to the port too
            self._graph.call_method("add_", (self._node(result), port))
        else:
            node = self._graph.call_function(tie, (self._node(result), port))
            node.meta["example_value"] = result
            self._register(result, node)
        self.recipe.ports.append(self._blank(result))
        return len(self._ports) - 1

    def _dropout(self, input: Tensor, rate: float, in_place: bool) -> Tensor:
        """The mask comes from outside, where randomness.py draws it."""
        mask = torch.empty(input.shape, dtype=input.dtype, device=input.device)
        self._register(mask, self._add_input(self._masks, "mask", mask))
        self.recipe.masks.append((self._blank(mask), rate))
        with self:
            return input.mul_(mask) if in_place else input * mask

    def _add_input(self, kind: list[fx.Node], name: str, example: Tensor) -> fx.Node:
        node: Any = self._graph.placeholder(f"{name}_{len(kind)}")
        node.meta["example_value"], node._dynamo_source = example, None
        kind.append(node)
        return node

    def _watch(self, func: Func, args: Any, kwargs: Any, result: Tensor) -> None:
        if func in divisors.DIVISIONS and getattr(args[-1], "requires_grad", True):
            return

        def outside(leaf: Any) -> Any:
            differentiable = isinstance(leaf, Tensor) and leaf.requires_grad
            return self._blank(leaf) if differentiable else self._outside(leaf)

        self.recipe.divisions.append(Division(func, map_aggregate((args, kwargs), outside), []))
        self._divisions.append(result.grad_fn)

    def _outside(self, leaf: Any) -> Any:
        """What stands for an argument in the recipe."""
        if not isinstance(leaf, Tensor):
            if isinstance(leaf, SymFloat):
                return float(leaf)
            return self._size(leaf) if isinstance(leaf, SymInt) else leaf
        if id(leaf) in self._sources:
            return self._sources[id(leaf)][0]
        key = id(leaf), leaf._version
        if key not in self._exports:
            self._exports[key] = leaf, self._graph.call_method("detach", (self._node(leaf),))
        return Value(self._exports[key][1].name)

    def _size(self, size: int | SymInt) -> Size:
        expression = size.node.expr if isinstance(size, SymInt) else sympy.Integer(size)
        if not expression.free_symbols <= self.recipe.symbols.keys():
            self.lost = "it uses a parameter or dropout on a tensor whose shape depends on the data"
        return Size(expression)

    def _blank(self, like: Tensor) -> Blank:
        return Blank(tuple(map(self._size, like.shape)), like.dtype, like.device)

    def _finish(self, values: Sequence[Any], nodes: Sequence[Any]) -> None:
        recipe, graph, outputs = self.recipe, self._graph, list(nodes)
        for i, value in enumerate(values):
            if id(value) in self._sources:
                recipe.derived[i] = self._sources[id(value)][0]
            elif self._divisions and isinstance(value, Tensor):
                upstream = _upstream(value)
                for division, node in zip(recipe.divisions, self._divisions, strict=True):
                    if node in upstream:
                        division.outputs.append(i)
                        if value.ndim:
                            self.lost = "a mean over the batch flows into an output with rows"
        for (_, version), (tensor, node) in self._exports.items():
            recipe.exports.append(Value(node.name))
            with graph.inserting_after(node):  # a copy only if the graph goes on to change it
                outputs.append(
                    node if tensor._version == version else graph.call_method("clone", (node,))
                )
        graph.output(tuple(outputs))
        for node in reversed([*self._inputs, *self._ports, *self._masks]):
            if node is not (first := next(iter(graph.nodes))):
                first.prepend(node)
        recipe.name = f"graph {zlib.crc32(str(sorted(self._names)).encode())}"


def _hint(size: Any) -> int:
    """The size in the call that is being traced. Reading it so adds no guard."""
    return size if isinstance(size, int) else size.node.hint or 0


def _upstream(tensor: Tensor) -> set[Any]:
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return seen


class _Draws(TorchDispatchMode):
    """Sees whether a call is random. A rule that ran it again would draw other numbers."""

    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            names = [argument.name for argument in func._schema.arguments]
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            self.seen |= "dropout_p" not in names or bool(given.get("dropout_p"))
        return func(*args, **kwargs or {})
