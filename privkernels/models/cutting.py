"""Cuts a model's computation at two layers, with torch.fx."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from .blocks import evaluating

Call = Callable[[nn.Module, Tensor], Tensor]


class _Whole(nn.Module):
    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model, self._call = model, call

    def forward(self, x: Tensor) -> Tensor:
        return self._call(self.model, x)


class _Undecided(Exception):
    pass


class _Tracer(fx.Tracer):
    """Opens only the modules that hold a cut. The others may run any code."""

    def __init__(self, cuts: list[str], decisions: list[bool]) -> None:
        super().__init__()
        self._cuts, self._decisions = cuts, iter(decisions)

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return not any(cut.startswith(f"{name}.") for cut in self._cuts)

    def to_bool(self, obj: fx.Proxy) -> bool:
        if (decision := next(self._decisions, None)) is None:
            self.graph.output(obj.node)
            raise _Undecided
        return decision


def _trace(whole: _Whole, cuts: list[str], example: Tensor) -> list[fx.Node]:
    """A branch on a shape is settled by running the example up to it."""
    decisions: list[bool] = []
    while True:
        try:
            return list((tracer := _Tracer(cuts, decisions)).trace(whole).nodes)
        except _Undecided:
            with evaluating(whole), torch.no_grad():
                condition = fx.GraphModule(whole, tracer.graph)(example)
            if isinstance(condition, Tensor):
                raise ValueError("it branches on a tensor's values") from None
            decisions.append(bool(condition))


def _part(whole: nn.Module, start: fx.Node, end: fx.Node) -> fx.GraphModule:
    """What leads from `start` to `end`, on the model's own layers and parameters."""
    needed, waiting = set(), [end]
    while waiting:
        if (node := waiting.pop()) is not start and node not in needed:
            needed.add(node)
            waiting += node.all_input_nodes
    if any(node.op == "placeholder" for node in needed):
        name = str(start.target).removeprefix("model.")
        raise ValueError(
            f"the model cannot be cut after {name}: a later layer uses values from before it, or "
            "the cuts are in the wrong order"
        )
    graph = fx.Graph()
    copies = {start: graph.placeholder("x")}
    for node in start.graph.nodes:
        if node in needed:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[end])
    return fx.GraphModule(whole, graph)


def _parts(whole: _Whole, names: tuple[str, str], example: Tensor) -> list[fx.GraphModule]:
    cuts = [f"model.{name}" for name in names]
    try:
        nodes = _trace(whole, cuts, example)
    except Exception as error:  # a model's own code may raise anything at a traced value
        raise ValueError(f"torch.fx cannot follow the model to {names}: {error}") from error
    points = [nodes[0]]
    for name, target in zip(names, cuts, strict=True):
        calls = [node for node in nodes if node.op == "call_module" and node.target == target]
        if len(calls) != 1:
            raise ValueError(
                f"a cut needs a layer that runs once and holds no other cut, not {name}: choose "
                "another layer"
            )
        points.append(calls[0])
    points.append(nodes[-1].all_input_nodes[0])
    return [_part(whole, start, end) for start, end in itertools.pairwise(points)]


class _ByMode(nn.Module):
    """Tracing fixes `self.training`, as in a call of F.dropout, so such code needs two graphs."""

    def __init__(self, in_training: nn.Module, otherwise: nn.Module) -> None:
        super().__init__()
        self.in_training, self.otherwise = in_training, otherwise

    def forward(self, x: Tensor) -> Any:
        return self.in_training(x) if self.training else self.otherwise(x)


def cut(model: nn.Module, call: Call, names: tuple[str, str], example: Tensor) -> list[nn.Module]:
    whole = _Whole(model, call)
    with evaluating(whole):
        otherwise = _parts(whole, names, example)
        in_training = _parts(whole.train(), names, example)
    parts: list[nn.Module] = [
        a if a.code == b.code else _ByMode(a, b)
        for a, b in zip(in_training, otherwise, strict=True)
    ]
    for part in parts:
        part.training = model.training
    return parts
