"""The recorder for a model that routes tokens."""

from typing import Any

import torch
from torch import Tensor

from ..trees import operands
from .collector import Collector
from .interceptor import FIRST_ONLY, METADATA, Interceptor
from .plan import CallPlan, Func, Key
from .recorder import Recorder
from .routed import RoutedCall, record
from .routes import Routes


class Following(Interceptor):
    """Takes the calls in which routed tokens meet a weight, and leaves the rest to its base."""

    routes: Routes
    collector: Collector
    plan: CallPlan

    def __torch_function__(
        self, func: Func, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, result = kwargs or {}, NotImplemented
        if func in METADATA:
            return func(*args, **kwargs)
        tensors = operands(*(args[:1] if func in FIRST_ONLY else (*args, *kwargs.values())))
        roots = {
            root for t in tensors if id(t) in self.sources for root in self.sources[id(t)].roots
        }
        if roots:
            key, data = (
                (func, tuple(sorted(roots))),
                [t for t in tensors if id(t) not in self.sources],
            )
            if any(map(self.routes.of, data)):
                call = RoutedCall(func, args, kwargs, self.sources, self.routes, self.collector)
                result = self.routed(key, call, tensors)
            elif self.chooses_weights(key, data):
                result = self.derive(key, args, kwargs)
        if result is NotImplemented:
            result = super().__torch_function__(func, types, args, kwargs)
        self.routes.follow(func, args, kwargs, result)
        return result

    def routed(self, key: Key, call: RoutedCall, tensors: list[Tensor]) -> Any:
        return record(call)

    def chooses_weights(self, key: Key, data: list[Tensor]) -> bool:
        """Which experts run depends on the data, so calls on their weights alone need no plan."""
        if any(tensor.numel() != 1 or tensor.is_floating_point() for tensor in data):
            return False
        planned = self.plan.steps.get(key, ())
        return torch.is_grad_enabled() and not any(step.meets_batch for step in planned)


class RoutingRecorder(Following, Recorder):
    def __init__(self, plan: CallPlan, collector: Collector) -> None:
        super().__init__(plan, collector)
        self.routes = Routes(plan.gathers, collector.rows)

    def routed(self, key: Key, call: RoutedCall, tensors: list[Tensor]) -> Any:
        self.screen(tensors)
        result = record(call) if torch.is_grad_enabled() else NotImplemented
        return result if result is NotImplemented else self._noted(call.func, result)
