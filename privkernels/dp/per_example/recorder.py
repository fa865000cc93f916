"""Runs a model so that its backward pass fills a ledger instead of the parameters' gradients."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..randomness import dropout
from . import divisors
from .call import Call
from .interceptor import Interceptor
from .ledger import Ledger
from .plan import Func, Key, Plan, Unplanned, name_of
from .precision import widened
from .rules import RULES, example_by_example
from .trees import map_leaves


class Recorder(Interceptor):
    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        super().__init__(ledger.parameters)
        self.plan, self.ledger = plan, ledger
        self.first_node = torch.autograd._get_sequence_nr()
        self.funcs: list[Func] = []
        self.own_dropout = True
        self.screen: Callable[[list[Tensor]], None] = lambda tensors: None
        self.hold: Callable[[Tensor], Callable[[], Tensor | None]] = weakref.ref
        self._made: list[tuple[Func, Callable[[], Tensor | None]]] = []

    def other(self, func: Func, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        self.screen(tensors)
        if func is F.dropout and self.own_dropout:
            return self._noted(func, dropout(*args, **kwargs))
        result = func(*widened(name_of(func), args, kwargs), **kwargs)
        divisors.check_in_model(func, args, kwargs, result, self.ledger)
        return self._noted(func, result)

    def consume(self, key: Key, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        func = key[0]
        self.screen(tensors)
        if not torch.is_grad_enabled():
            return func(*args, **kwargs)
        step = self.plan.find(key, tensors, self.ledger.rows)
        if step is None:
            result = func(*args, **kwargs)
            if self.new_gradient_routes(func, args, result):
                raise Unplanned(f"its call of {name_of(func)} changes from batch to batch")
            return result
        if not step.meets_batch:
            return self.derive(key, args, kwargs)
        call = Call(func, args, kwargs, tensors, step, self.sources, self.ledger)
        result = RULES[func](call, *args, **kwargs) if func in RULES else NotImplemented
        return self._noted(func, example_by_example(call) if result is NotImplemented else result)

    def _noted(self, func: Func, result: Any) -> Any:
        self.funcs.append(func)
        for tensor in result if isinstance(result, tuple) else (result,):
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                self._made.append((func, self.hold(tensor)))
        return result

    def activations(self) -> dict[tuple[Func, int], Tensor]:
        """Those still alive, which a hook or an attribute may have kept for the loss. Each is
        named by its operation and its place among that operation's results."""
        counts: Counter[Func] = Counter()
        found = {}
        for func, held in self._made:
            counts[func] += 1
            if (tensor := held()) is not None and id(tensor) not in self.sources:
                tensor._fix_weakref()  # type: ignore[attr-defined]
                found[func, counts[func]] = tensor
        self._made = []
        return found


class Idle(Interceptor):
    """For an empty batch: whatever the model computes leads to the ledger, and adds nothing."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger.parameters)
        self._ledger = ledger

    def consume(self, key: Key, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        def idle(leaf: Any) -> Any:
            if id(leaf) not in self.sources:
                return leaf
            return self._ledger.tap(leaf.detach(), lambda _: None)

        args, kwargs = map_leaves(idle, (args, kwargs))
        return key[0](*args, **kwargs)


class Recorders(TorchFunctionMode):
    """For the backward pass of several calls: a checkpointed block runs again under its own."""

    def __init__(self, recorders: Sequence[Recorder]) -> None:
        super().__init__()
        self._recorders = sorted(recorders, key=lambda recorder: -recorder.first_node)
        self._current, self._end = self._recorders[0], torch.autograd._get_sequence_nr()

    def __torch_function__(
        self, func: Func, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        node = torch._C._current_autograd_node()
        if node is not None and (number := node._sequence_nr()) < self._end:
            earlier = (each for each in self._recorders if each.first_node <= number)
            self._current = next(earlier, self._current)
        return self._current.__torch_function__(func, types, args, kwargs)
