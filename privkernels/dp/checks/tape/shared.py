"""Per-example gradients of a parameter that the loop uses, such as a learnt variance."""

from typing import Any

import torch
from torch import Tensor

from ...errors import PrivacyError
from ...gradients.call import Call
from ...gradients.collector import Collector, Weight
from ...gradients.interceptor import mutates
from ...gradients.layout import Layout, Slot
from ...gradients.passes import LoopPass
from ...gradients.plan import Func, Step, Unplanned, name_of
from ...gradients.rules import run_by_rule
from ...trees import map_leaves, operands
from .nodes import Node, ancestors


def share(tensor: Any, collector: Collector, roots: tuple[int, ...]) -> None:
    tensor._shared = collector, roots


def graph_leaves(losses: list[Tensor]) -> list[Tensor]:
    seen, pending = set(), [loss.grad_fn for loss in operands(losses)]
    while pending:
        if (function := pending.pop()) is not None and function not in seen:
            seen.add(function)
            pending += [following for following, _ in function.next_functions]
    return [function.variable for function in seen if hasattr(function, "variable")]


def _own_roots(tensor: Tensor, parameters: list[Tensor]) -> tuple[int, ...]:
    """Which of `parameters` it is computed from, if from nothing else that is trained."""
    if not tensor.requires_grad or hasattr(tensor, "_ref"):
        return ()
    places = {id(p): i for i, p in enumerate(parameters)}
    roots = [places.get(id(leaf), -1) for leaf in graph_leaves([tensor]) or [tensor]]
    return () if -1 in roots else tuple(sorted(roots))


def taken(node: Node, given: list[Tensor]) -> dict[int, Any]:
    """The operands that are such tensors: returned by the model, or meeting its rows."""
    found = {id(t): t._shared for t in given if getattr(t, "_shared", None)}  # type: ignore[attr-defined]
    if node.takes_trainable:
        last = next((each for each in reversed(ancestors([node])) if each.call), None)
        call = last and last.call
        collector = call.collector if call and not isinstance(call, LoopPass) else None
        rows = collector and any(
            hasattr(t, "_ref") and t.shape[:1] == (collector.rows,) for t in given
        )
        # Where the batch is tracked, a term that is not can hold none of its data.
        if collector and (rows or node.anchored):
            pairs = ((id(t), _own_roots(t, collector.parameters)) for t in given)
            found |= {key: (collector, roots) for key, roots in pairs if roots}
            node.weights = frozenset(found)
    return found


def meet(func: Func, args: Any, kwargs: Any, given: list[Tensor], shared: dict[int, Any]) -> Any:
    """Runs a call of the loop that takes such a tensor, giving each row a copy of its own."""
    collector = next(iter(shared.values()))[0]
    sources = {id(t): Weight(t, shared[id(t)][1]) for t in given if id(t) in shared}
    others = [t for t in given if id(t) not in shared]
    batched = [t for t in others if t.shape[:1] == (collector.rows,)]
    if not (torch.is_grad_enabled() and (batched or any(t.requires_grad for t in others))):
        result = func(*args, **kwargs)
        roots = tuple(sorted({root for source in sources.values() for root in source.roots}))
        for output in operands(result):
            if output.requires_grad:
                share(output, collector, roots)
        return result

    def run(replace: Any) -> Any:
        swapped = map_leaves(lambda t: replace(t) if id(t) in sources else t, (args, kwargs))
        return func(*swapped[0], **swapped[1])

    def copies(tensor: Tensor) -> Tensor:
        return collector.copies(sources[id(tensor)], "used by the loop")

    if not batched or not collector.rows:  # it joins the batch's mean, as a term of every example
        return run(lambda tensor: copies(tensor).mean(0) if collector.rows else tensor.detach())
    if mutates(func):
        raise _unsupported(func)
    with torch.no_grad():
        plain = operands(func(*args, **kwargs))
    if all(output.shape[:1] == (collector.rows,) for output in plain):

        def slot(tensor: Tensor) -> Slot:
            if id(tensor) in sources or tensor.shape[:1] != (collector.rows,):
                return Slot(tuple(tensor.shape), None)
            return Slot((1, *tensor.shape[1:]), Layout(0))

        step = Step(tuple(map(slot, given)), tuple(map(slot, plain)))
        try:
            return run_by_rule(Call(func, args, kwargs, given, step, sources, collector))
        except Unplanned:
            raise _unsupported(func) from None
    like = batched[0]  # a loss function, which broadcasts its arguments and then reduces

    def spread(tensor: Tensor) -> Tensor:
        shape = [1] * (like.ndim - tensor.ndim) + list(tensor.shape)
        if len(shape) > like.ndim or shape[0] != 1:
            raise _unsupported(func)
        return copies(tensor).view(collector.rows, *shape[1:]).expand_as(like)

    return run(spread)


def _unsupported(func: Func) -> PrivacyError:
    return PrivacyError(
        f"the loop's call of {name_of(func)} takes a parameter of the model, and the "
        "examples cannot be told apart in it: move that call into forward()"
    )


def outside(parameter: Tensor) -> PrivacyError:
    return PrivacyError(
        f"the loss trains a parameter of shape {list(parameter.shape)} outside the private module, "
        "without clipping or noise. Make one module of all that is trained (an nn.ModuleDict will "
        "do), and freeze or detach the rest. After a generator's own step, call zero_grad() on "
        "the private optimizer."
    )
