"""The probe's two interceptors, for a model that routes tokens."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ....runtime import torch_internals
from ...gradients.collector import Collector
from ...gradients.layout import Layout, Slot, slot_from_growth
from ...gradients.plan import CallPlan, Func, Key, Unplanned, name_of
from ...gradients.routed import RoutedCall, record
from ...gradients.routes import Routes, gather_of
from ...gradients.routing import Following
from ...trees import operands
from .digests import ROWS, RUNS, Digest, Watcher, possible_layouts
from .tracing import Tracer

# The first run's rows, one place earlier. They keep their order, since lengths may be sorted.
SHIFTED = (*RUNS[0][1:], RUNS[2][-1])


class RoutingTracer(Following, Tracer):
    """Finds the batch axis of each tensor that is gathered from, as if its examples came first."""

    def __init__(self, parameters: list[Tensor], first: Tracer) -> None:
        super().__init__(parameters, first.log)
        self.routes, self.collector = Routes({}, ROWS), Collector(parameters, ROWS)
        self.routes_to_weights = False
        self._earlier_gathers = iter(first.gathers)

    def gathering(self, func: Func, args: Any, kwargs: Any) -> None:
        if gather := gather_of(func, args, kwargs):
            earlier, shape = next(self._earlier_gathers, (None, ()))
            slot = slot_from_growth(shape, args[0].shape) if earlier == gather else None
            if slot and slot not in self.routes.gathers.setdefault(gather, []):
                self.routes.gathers[gather].append(slot)

    def routed(self, key: Key, call: RoutedCall, tensors: list[Tensor]) -> Any:
        shapes = [tensor.shape for tensor in tensors]
        if (result := record(call)) is not NotImplemented:
            self.routes_to_weights = True
            self.gathering(call.func, call.args, call.kwargs)
            self.note((call.func, ()), call.args, tensors, shapes, result)
        return result

    def chooses_weights(self, key: Key, data: list[Tensor]) -> bool:
        return False


class RoutingWatcher(Following, Watcher):
    """Adds up, for each example, the routed tokens that meet a weight, and their gradients."""

    def __init__(self, parameters: list[Tensor], plan: CallPlan) -> None:
        super().__init__(parameters, plan)
        self.routes, self.collector = Routes(plan.gathers, ROWS), Collector(parameters, ROWS)
        # By call, place (negative for a result's gradient) and width.
        self.totals: defaultdict[tuple[Key, int, int], Any] = defaultdict(int)

    def routed(self, key: Key, call: RoutedCall, tensors: list[Tensor]) -> Any:
        def observer(position: int, tensor: Tensor) -> Any:
            route = self.routes.of(tensor)

            def observe(values: Tensor | None) -> None:
                if route and values is not None:
                    with torch.no_grad(), torch_internals.no_torch_function():
                        values = values if values.is_floating_point() else values.double()
                        total = route.by_example(values).sum(1).reshape(ROWS, -1)
                        self.totals[key, position, total.shape[1]] += total

            return observe

        if not torch.is_grad_enabled() or (result := record(call)) is NotImplemented:
            return NotImplemented
        self.routes.follow(call.func, call.args, call.kwargs, result)
        for position, tensor in enumerate(tensors):
            observer(position, tensor)(tensor)
        for position, output in enumerate(operands(result)):
            if output.requires_grad:
                output.register_hook(observer(-1 - position, output))
        return result


def check_routes(watchers: list[RoutingWatcher], shifted: RoutingWatcher) -> None:
    """An example must bring the same tokens to a weight when the others change or it moves."""
    for place, like in {k: t for watcher in watchers for k, t in watcher.totals.items()}.items():
        slot, zeros = Slot((1, like.shape[1]), Layout(0)), torch.zeros_like(like)
        *digests, after = (
            Digest.of(w.totals.get(place, zeros), slot, w.plan) for w in (*watchers, shifted)
        )
        before = Digest(digests[0].values.roll(-1, 0), digests[0].slack)
        moved = place[1] >= 0 and before.changed(after)[:-1].any()  # gradients go by the place
        if moved or not possible_layouts(slot, digests):
            name = name_of(place[0][0])
            raise Unplanned(f"the tokens that it routes to {name} cannot be followed")
