"""What the probe found out about a model, for inputs of one shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .collector import Weight
from .layout import Slot, fits

Func = Callable[..., Any]
Key = tuple[Func, tuple[int, ...]]  # an operation, and the parameters behind its arguments


class Unplanned(Exception):
    """One backward pass cannot separate the examples, for the reason given."""


class Step(NamedTuple):
    """The tensors of a call that consumes a parameter."""

    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]

    @property
    def meets_batch(self) -> bool:
        return self.outputs[0].layout is not None


class Gather(NamedTuple):
    """A kind of call that picks entries of a tensor along `axes`, by the data."""

    name: str
    axes: tuple[int, ...]
    dtype: torch.dtype


@dataclass
class CallPlan:
    inputs: list[Slot]
    outputs: list[Slot | None] = field(default_factory=list)  # None: not in proportion to the batch
    steps: dict[Key, list[Step]] = field(default_factory=dict)
    coupled_totals: bool = False  # outputs without a batch axis must not be differentiated
    lost: str | None = None  # why the model must run one example at a time
    half_precision: bool = False  # somewhere inside, whatever the weights' and outputs' types
    is_random: bool = False
    draws_on_host: bool = False  # random numbers, by which Python may choose what to do
    extensions: int = 0  # further probes, for layers that are skipped at random
    edits_ids: bool = False  # in place, so that its integer inputs may not be valid a second time
    numbers: tuple[int, ...] = ()  # among the inputs, which may choose a branch
    gathers: dict[Gather, list[Slot]] = field(default_factory=dict)  # if it routes tokens
    weights: dict[int, Weight] = field(default_factory=dict)  # the trainable parameters, by id
    shortcuts: dict[int, Any] = field(default_factory=dict)  # by the id of a call's first weight
    # Of a watched call, which later ones may repeat. One row has its own, since it is contiguous in
    # more ways, and so makes other autograd nodes.
    scripts: dict[bool, Any] = field(default_factory=dict)

    def rows(self, tensors: Sequence[Tensor]) -> int | None:
        """The batch size, if the plan is for these model inputs."""
        pairs = zip(tensors, self.inputs, strict=True)
        rows = next(tensor.shape[slot.layout.axis] for tensor, slot in pairs if slot.layout)
        return rows if fits(self.inputs, tensors, rows) else None

    def find(self, key: Key, tensors: Sequence[Tensor], rows: int) -> Step | None:
        matches = [step for step in self.steps.get(key, ()) if fits(step.inputs, tensors, rows)]
        # Calls on weights alone, such as two slices of one table, need not be told apart.
        if len(matches) > 1 and any(step.meets_batch for step in matches):
            raise Unplanned(f"two calls of {name_of(key[0])} look alike at this batch size")
        return matches[0] if matches else None


def name_of(func: Func) -> str:
    return getattr(func, "__name__", None) or str(func)
