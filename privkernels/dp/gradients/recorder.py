"""Runs a model so that its backward pass fills a collector instead of the parameters' gradients."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from ...runtime import torch_internals
from ..randomness.dropout import dropout
from ..trees import map_leaves
from . import divisors
from .call import Call
from .collector import Collector
from .interceptor import METADATA, WATCHED, Interceptor, weights_of
from .plan import CallPlan, Func, Key, Unplanned, name_of
from .precision import HALVES, may_average, widened
from .rules import run_by_rule
from .shortcut import Shortcut

_METADATA, _PLAIN, _DROPOUT, _WATCHED = range(4)
_SCALARS = {int, float, bool, str, type(None), type(...), torch.Size, torch.dtype, torch.device}
PLAIN_KINDS: set[type] = {Tensor, Parameter}  # that need no screening
_INDICES = _SCALARS | {slice}


class _Routes(dict[Func, int]):
    """How much attention each function needs when it meets no trainable tensor."""

    def __missing__(self, func: Func) -> int:
        watched = func in WATCHED or func in divisors.DIVISIONS | divisors.CLASS_LOSSES
        route = _WATCHED if watched or may_average(name_of(func)) else _PLAIN
        self[func] = _METADATA if func in METADATA else route
        return self[func]


_routes = _Routes({F.dropout: _DROPOUT})


class Recorder(Interceptor):
    def __init__(self, plan: CallPlan, collector: Collector) -> None:
        plan.weights = plan.weights or weights_of(collector.parameters)
        super().__init__(plan.weights)
        self.plan, self.collector = plan, collector
        self.first_node = torch_internals.sequence_number()
        self.funcs: list[Func] = []
        self.own_dropout = True
        self.half_precision = False  # some gradient will be
        # Sees the tensors of each call that has any but plain tensors and parameters.
        self.screen: Callable[[list[Tensor]], None] = lambda tensors: None
        # Keeps track of each activation, unless it is known that the loss takes none.
        self.hold: Callable[[Tensor], Callable[[], Tensor | None]] | None = weakref.ref
        self.interventions = 0  # calls that were changed or checked, though they took no weight
        self.deviation = ""  # names the calls, if they were not all seen and are not the usual ones
        self._made: defaultdict[Func, list[Callable[[], Tensor | None]]] = defaultdict(list)
        # Routed tokens are followed through every call.
        self._routes = defaultdict(lambda: _WATCHED) if plan.gathers else _routes

    def run(self, forward: Any, call: Any, inputs: list[Tensor]) -> Any:
        with self:
            return forward(*call[0], **call[1])

    def __torch_function__(
        self, func: Func, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """This runs for every call in every step, so the usual ones end here."""
        route = self._routes[func]
        if route == _METADATA:
            return func(*args, **kwargs) if kwargs else func(*args)
        if route == _DROPOUT and type(args[0]) is Tensor and id(args[0]) not in self.sources:
            return self.other(func, args, kwargs, [])
        if route == _PLAIN and not (kwargs and "reduction" in kwargs):
            sources = self.sources
            for value in (*args, *kwargs.values()) if kwargs else args:
                kind = type(value)
                if kind in PLAIN_KINDS:
                    if id(value) in sources:
                        shortcut = self.plan.shortcuts.get(id(value))
                        data = shortcut and shortcut.data(func, args, kwargs or {})
                        result = shortcut and self.repeat(shortcut, data)
                        if result is None:
                            break
                        return result
                elif kind not in _SCALARS and not (
                    kind is tuple and _INDICES.issuperset(map(type, value))
                ):
                    break
            else:
                result = func(*args, **kwargs) if kwargs else func(*args)
                if type(result) is not Tensor:
                    return self._noted(func, result)
                self.funcs.append(func)
                if result.requires_grad:
                    if self.hold:
                        self._made[func].append(self.hold(result))
                    if result.dtype in HALVES:
                        self.half_precision = True
                return result
        return super().__torch_function__(func, types, args, kwargs)

    def repeat(self, shortcut: Shortcut, data: Any) -> Tensor | None:
        """None if the shortcut is not for such data."""
        collector = self.collector
        if type(data) not in PLAIN_KINDS or not shortcut.fits(data, collector.rows):
            return None
        if id(data) in self.sources or not torch.is_grad_enabled():
            return None
        if in_checkpoint():
            collector.recomputed += data.numel()
        result = shortcut.run(collector, data, data if shortcut.saves else None)
        if self.hold:
            self.funcs.append(shortcut.func)
            self._made[shortcut.func].append(self.hold(result))
            self.half_precision |= result.dtype in HALVES
        return result

    def other(self, func: Func, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        self.screen(tensors)
        if func is F.dropout and self.own_dropout:
            result = dropout(*args, **kwargs)
            self.interventions += result.is_cpu and (result is not args[0] or kwargs["inplace"])
            return self._noted(func, result)
        wide_args, wide_kwargs = widened(name_of(func), args, kwargs)
        result = func(*wide_args, **wide_kwargs)
        checked = divisors.check_in_model(func, args, kwargs, result, self.collector)
        self.interventions += checked or wide_args is not args
        return self._noted(func, result)

    def consume(self, key: Key, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        func = key[0]
        self.screen(tensors)
        if in_checkpoint():
            data = (
                t for t in tensors if not isinstance(t, Parameter) and id(t) not in self.sources
            )
            self.collector.recomputed += sum(map(Tensor.numel, data))
        if not torch.is_grad_enabled():
            return func(*args, **kwargs)
        step = self.plan.find(key, tensors, self.collector.rows)
        if step is None:
            result = func(*args, **kwargs)
            if self.new_gradient_routes(func, args, result):
                raise Unplanned(f"its call of {name_of(func)} changes from batch to batch")
            return result
        if not step.meets_batch:
            return self.derive(key, args, kwargs)
        call = Call(func, args, kwargs, tensors, step, self.sources, self.collector)
        result = run_by_rule(call)
        if call.shortcut and len(self.plan.steps[key]) == 1:  # or two might come to look alike
            self.plan.shortcuts[id(call.shortcut.first_weight)] = call.shortcut
        return self._noted(func, result)

    def _noted(self, func: Func, result: Any) -> Any:
        self.funcs.append(func)
        for tensor in result if isinstance(result, tuple) else (result,):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                if self.hold:
                    self._made[func].append(self.hold(tensor))
                self.half_precision |= tensor.dtype in HALVES
        return result

    def activations(self) -> dict[tuple[Func, int], Tensor]:
        """Those still alive, which a hook or an attribute may have kept for the loss. Each is
        named by its operation and its place among that operation's results."""
        found = {}
        for func, made in self._made.items():
            for place, held in enumerate(made):
                tensor = held()
                if tensor is not None and not tensor.is_leaf and id(tensor) not in self.sources:
                    tensor._fix_weakref()  # type: ignore[attr-defined]
                    found[func, place] = tensor
        self._made.clear()
        return found


def in_checkpoint() -> bool:
    """Either kind: the reentrant one runs inside a Function's forward, and the other has hooks."""
    hooks = torch_internals.saved_tensors_hooks(True)
    return hooks is not None or not torch_internals.is_forward_grad_enabled()


class Idle(Interceptor):
    """For an empty batch: whatever the model computes leads to the collector, and adds nothing."""

    def __init__(self, collector: Collector) -> None:
        super().__init__(weights_of(collector.parameters))
        self._collector = collector

    def consume(self, key: Key, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        def idle(leaf: Any) -> Any:
            if id(leaf) not in self.sources:
                return leaf
            return self._collector.tap(leaf.detach(), lambda _: None)

        args, kwargs = map_leaves(idle, (args, kwargs))
        return key[0](*args, **kwargs)


class Recorders(TorchFunctionMode):
    """For the backward pass of several calls: a checkpointed block runs again under its own."""

    def __init__(self, recorders: Sequence[Recorder]) -> None:
        super().__init__()
        self._recorders = sorted(recorders, key=lambda recorder: -recorder.first_node)
        self._current, self._end = self._recorders[0], torch_internals.sequence_number()

    def __torch_function__(
        self, func: Func, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        node = torch_internals.current_autograd_node()
        if node is not None and (number := node._sequence_nr()) < self._end:
            earlier = (each for each in self._recorders if each.first_node <= number)
            self._current = next(earlier, self._current)
        return self._current.__torch_function__(func, types, args, kwargs)
