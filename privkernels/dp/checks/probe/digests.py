"""Changes some rows of a batch and watches where the change goes, forwards and backwards."""

import math
from collections import defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....runtime import torch_internals
from ...gradients.interceptor import Interceptor, results, weights_of
from ...gradients.layout import Layout, Slot
from ...gradients.plan import CallPlan, Func, Key, Step, Unplanned, name_of
from ...trees import map_leaves, operands
from ..tolerances import OTHER_BATCH_SIZE, PROBE_DOUBLE, PROBE_HALF, PROBE_SINGLE, change

ROWS = 3
# Rows of the pool in three runs. The first change spares only the last row and the second only the
# first, so that no reordering goes unseen and even a maximum over the batch has to move once.
RUNS = ((0, 2, 5), (1, 3, 5), (1, 4, 6))
SPARED = (2, 0)


def tolerance(tensor: Tensor, plan: CallPlan) -> float:
    if tensor.dtype == torch.float64 or not tensor.is_floating_point():
        return PROBE_DOUBLE
    return PROBE_HALF if plan.half_precision or tensor.dtype != torch.float32 else PROBE_SINGLE


class Digest(NamedTuple):
    """A few random projections of each slice along the batch axis."""

    values: Tensor
    slack: Tensor
    calls: int | None = None  # that made a tensor in half precision, if they round repeatably

    @classmethod
    def of(
        cls, tensor: Tensor, slot: Slot | None, plan: CallPlan, calls: int | None = None
    ) -> "Digest":
        with torch.no_grad(), torch_internals.no_torch_function():
            slack, rows = tolerance(tensor, plan), tensor.to_dense()
            rows = rows.movedim(slot.layout.axis, 0) if slot and slot.layout else rows[None]
            rows = torch.view_as_real(rows.resolve_conj()) if rows.is_complex() else rows
            rows = (
                rows.to(torch.float64 if slack == PROBE_DOUBLE else torch.float32)
                .unsqueeze(-1)
                .flatten(1)
            )
            rows = rows.nan_to_num(0.5).clamp_(-1e9, 1e9)
            generator = torch.Generator(rows.device).manual_seed(0)
            directions = rows.new_empty(rows.shape[1], 3).normal_(generator=generator)
            with torch_internals.no_autocast():
                values, size = (rows @ directions).cpu(), rows.norm(dim=1).max().cpu()
            return cls(values, slack * size, calls if slack == PROBE_HALF else None)

    def changed(self, other: "Digest") -> Tensor:
        slack = self.slack.maximum(other.slack)
        if self.calls is not None and self.calls == other.calls:
            slack = slack * (PROBE_SINGLE / PROBE_HALF)
        return change(self.values, other.values, slack, math.inf) > 1

    def changed_with_size(self, other: "Digest") -> bool:
        """Against a batch of another size, which takes other kernels."""
        return bool(self.changed(other._replace(slack=OTHER_BATCH_SIZE * other.slack)).any())

    def first_row(self) -> "Digest":
        return Digest(self.values[:1], self.slack)


def possible_layouts(slot: Slot, digests: list[Digest]) -> set[Layout | None]:
    """Those under which no spared row changed in the three runs. Empty means mixing."""
    if len({digest.values.shape for digest in digests}) > 1:
        return set()
    changes = [before.changed(after) for before, after in pairwise(digests)]
    if slot.layout is None:
        return set() if any(rows.any() for rows in changes) else {None}
    axis, width = slot.layout.axis, slot.shape[slot.layout.axis]
    possible: set[Layout | None] = set()
    for layout in [Layout(axis, outer) for outer in range(1, width + 1) if width % outer == 0]:
        owners = layout.owners(width * ROWS, ROWS)
        pairs = zip(changes, SPARED, strict=True)
        if not any((rows & (owners == row)).any() for rows, row in pairs):
            possible.add(layout)
    return possible


class Observation(NamedTuple):
    key: Key
    step: Step
    position: int  # among the step's inputs, then its outputs
    digest: Digest


class _Drop(torch.autograd.Function):
    """A weight whose gradient is thrown away."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        return None


class Watcher(Interceptor):
    """Digests every tensor that the recorder would split by example."""

    def __init__(self, parameters: list[Tensor], plan: CallPlan) -> None:
        super().__init__(weights_of(parameters))
        self.plan = plan
        self.observations: list[Observation] = []
        self.calls: int | None = None if plan.gathers else 0  # a hash of them and their shapes

    def __torch_function__(
        self, func: Func, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self.calls is not None and self.plan.half_precision:
            given = operands(*args, *(kwargs or {}).values())
            shapes = [None if tensor.is_nested else tensor.shape for tensor in given]
            # Not on a GPU, where GPT-2 on 1,024 tokens was taken for a model that mixes.
            repeats = all(tensor.is_cpu for tensor in given) and "pack_padded" not in name_of(func)
            self.calls = hash((self.calls, name_of(func), *shapes)) if repeats else None
        return super().__torch_function__(func, types, args, kwargs)

    def consume(self, key: Key, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        func = key[0]
        if not torch.is_grad_enabled() or self.plan.lost:
            return func(*args, **kwargs)
        try:
            step = self.plan.find(key, tensors, ROWS)
        except Unplanned:
            step = None
        if step is None:
            result = func(*args, **kwargs)
            if self.new_gradient_routes(func, args, result):
                self.plan.lost = f"its call of {name_of(func)} depends on the data"
            return result
        slots, observations = step.inputs + step.outputs, self.observations

        def observe(position: int, tensor: Tensor | None) -> None:
            if tensor is not None:
                digest = Digest.of(tensor, slots[position], self.plan, self.calls)
                observations.append(Observation(key, step, position, digest))

        for position, tensor in enumerate(tensors):
            if id(tensor) not in self.sources:
                observe(position, tensor)
        if not step.meets_batch:
            return self.derive(key, args, kwargs)

        def dropped(leaf: Any) -> Any:
            return _Drop.apply(leaf.detach().requires_grad_()) if id(leaf) in self.sources else leaf

        args, kwargs = map_leaves(dropped, (args, kwargs))
        result = func(*args, **kwargs)
        for position, output in enumerate(results(func, args, result), len(tensors)):
            if output.shape != slots[position].shape_at(ROWS):
                self.plan.lost = (
                    f"the result of {name_of(func)} has a shape that depends on the data"
                )
                break
            observe(position, output)
            if output.requires_grad:
                output.register_hook(lambda grad, position=position: observe(position, grad))
        return result


def settle_steps(plan: CallPlan, runs: list[list[Observation]]) -> dict[Key, list[Step]]:
    """The plan's steps with the order inside merged dimensions filled in."""
    if any([seen[:3] for seen in run] != [seen[:3] for seen in runs[0]] for run in runs):
        raise Unplanned("the operations that it runs depend on the data")
    possible: defaultdict[tuple[Key, Step], dict[int, set[Layout | None]]] = defaultdict(dict)
    for same in zip(*runs, strict=True):
        key, step, position, _ = same[0]
        found = possible_layouts((step.inputs + step.outputs)[position], [o.digest for o in same])
        possible[key, step][position] = possible[key, step].get(position, found) & found
    return {
        key: [_settle(key, step, possible[key, step]) for step in steps]
        for key, steps in plan.steps.items()
    }


def _settle(key: Key, step: Step, possible: dict[int, set[Layout | None]]) -> Step:
    if not all(possible.values()):
        raise Unplanned(f"examples meet or change places around {name_of(key[0])}")
    slots = list(step.inputs + step.outputs)
    widths = {i: slot.shape[slot.layout.axis] for i, slot in enumerate(slots) if slot.layout}
    for position, width in widths.items() if possible else ():
        outers = {layout.outer for layout in possible.get(position, ()) if layout}
        if len(outers) != 1:  # a tensor that did not change follows its like in the same call
            alike = [found for i, found in possible.items() if widths.get(i) == width]
            outers = set.intersection(
                *[{la.outer for la in found if la} for found in alike] or [set()]
            )
        if len(outers) != 1:
            raise Unplanned(f"the order of the examples is unclear at {name_of(key[0])}")
        slots[position] = with_outer(slots[position], outers.pop())
    return Step(tuple(slots[: len(step.inputs)]), tuple(slots[len(step.inputs) :]))


def with_outer(slot: Slot, outer: int) -> Slot:
    return slot._replace(layout=slot.layout and slot.layout._replace(outer=outer))
