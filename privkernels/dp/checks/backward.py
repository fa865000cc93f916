"""Runs a loss's backward pass for every unit's gradient, in a step and in a check alike."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ops._dispatch import full_precision
from ...ops.layers.weights import wide
from ..errors import PrivacyError
from ..gradients import two_pass
from ..gradients.collector import Entry, merged
from ..gradients.interceptor import undispatched
from ..gradients.passes import LOOP_PATH, LoopPass, Pass
from ..gradients.plan import Unplanned
from ..gradients.precision import HALVES
from ..gradients.recorder import Recorders
from ..gradients.terms import Dense
from ..gradients.two_pass import Uses
from ..gradients.units import Gradients, by_unit
from ..mechanism.origin import Origin
from .model import CheckedModel
from .tape.trace import Trace


def discard(model: CheckedModel, passes: list[Pass], losses: list[Tensor], seeds: Any) -> None:
    """A backward pass from which the private parameters learn nothing."""
    for call in passes:
        if isinstance(call, LoopPass):
            call.collector.on_row = lambda row, grads: None
    _run(model, passes, losses, seeds)
    for call in passes:
        call.collector.forget()


def unit_gradients(
    model: CheckedModel,
    trace: Trace,
    origin: Origin,
    reduction: str,
    add: Callable[[Gradients], None],
    gain: float = 1.0,
) -> None:
    """Runs the backward pass, and gives `add` every unit's gradient."""
    passes, seeds = trace.passes, trace.seeds
    rows, mean = len(origin.rows), reduction == "mean"
    halves = trace.half_precision or any(p.dtype in HALVES for p in model.parameters)
    if all(loss.numel() == 1 for loss in trace.losses):
        gain *= rows if halves and mean and rows else 1  # see gradients/precision.py
        if gain != 1:
            given = [seeds] if isinstance(seeds, Tensor) else seeds or [None] * len(trace.losses)
            seeds = [
                torch.full_like(loss, gain) if seed is None else seed * gain
                for loss, seed in zip(trace.losses, given, strict=True)
            ]
    in_order = len(passes) == 1 and trace.calls[0].rows is None
    rows_are_units = in_order and len(origin.counts) == rows
    passes[0].collector.eager = rows_are_units and not model.replaying
    collectors = [call.collector for call in passes]
    gather = partial(_by_unit, model.parameters, origin, rows_are_units, mean, gain)

    def run(take: Callable[[Uses], None] | None = None, retain: bool = False) -> None:
        with two_pass.handing_over(collectors, partial(_clipping, model), take):
            _run(model, passes, trace.losses, seeds, retain)

    # A sharded model's ranks would have to agree on every group.
    sparing = model.may_run_alone and two_pass.saves_memory(collectors)
    if sparing and two_pass.gradients_fit(collectors):
        sparing = False
        for collector in collectors:
            collector.stores = True
    sparing = sparing and all(np.array_equal(own, origin.places[0]) for own in origin.places)
    rest = None
    if in_order and isinstance(passes[0], LoopPass) and not passes[0].collector.twice:
        stream = _UnitByUnit(model.parameters, origin, (rows if mean else 1) / gain, add)
        passes[0].collector.on_row = stream.add
        run()
        stream.flush()
    elif sparing and model.replaying:
        run(lambda uses: add(gather(uses)))  # its projections add up
    elif sparing and model.consumer.takes_two_passes:
        rest = two_pass.TwoPass(collectors, trace.losses, model.reused, run, gather)
        rest.measure(partial(_clipping, model))
    else:
        run()
    with _clipping(model):
        gradients = rest.kept() if rest else gather([call.uses() for call in passes])
        gradients.doubts += [doubt for collector in collectors for doubt in collector.doubts]
        add(gradients)
    if rest and gradients.rest:
        add(Gradients([], np.zeros(0, np.int64), doubts=[rest.second_pass()]))


@contextlib.contextmanager
def _clipping(model: CheckedModel) -> Iterator[None]:
    with model.ordinary_gradients(), torch.no_grad(), full_precision():
        yield


def _run(
    model: CheckedModel, passes: list[Pass], losses: list[Tensor], seeds: Any, retain: bool = False
) -> None:
    for call in passes:
        call.collector.open = True
    try:
        with recording(model, passes):
            undispatched(torch.autograd.backward)(losses, seeds, retain)
    finally:
        for call in passes:
            call.collector.open = False


@contextlib.contextmanager
def recording(model: CheckedModel, passes: list[Pass]) -> Iterator[None]:
    """Checkpointed blocks run again during a backward pass."""
    recorders = [call.recorder for call in passes if call.recorder]
    mode: Any = contextlib.nullcontext()
    if recorders:
        mode = recorders[0] if len(recorders) == 1 else Recorders(recorders)
    try:
        with model.inside(), mode:
            yield
    except Unplanned as reason:
        raise PrivacyError(
            f"a reentrant checkpoint cannot be recorded ({reason}): pass use_reentrant=False to "
            "checkpoint()"
        ) from None


def _by_unit(
    parameters: list[Tensor],
    origin: Origin,
    rows_are_units: bool,
    mean: bool,
    gain: float,
    uses: Uses,
) -> Gradients:
    pairs = zip(origin.places, uses, strict=True)
    calls = [(own, found) for own, found in pairs if found and len(own)]
    if not calls:
        return Gradients([], np.zeros(0, np.int64))
    if rows_are_units:
        scale: Any = (len(origin.rows) if mean else 1) / gain
        return Gradients(merged(parameters, calls[0][1]), origin.rows, scale)
    used = np.unique(np.concatenate([own for own, _ in calls]))
    units, counts = np.unique(origin.owners[used], return_counts=True)
    calls = [(units.searchsorted(origin.owners[own]), found) for own, found in calls]
    entries = by_unit(parameters, calls, len(units))
    scales = (len(used) if mean else 1) / gain / counts
    scale = float(scales[0])
    if (counts != counts[0]).any():
        scale = torch.from_numpy(scales).to(entries[0].parameter.device, non_blocking=True)
    return Gradients(entries, units, scale)


class _UnitByUnit:
    """Hands on each unit's gradient once its rows are in, so that only one is held at a time."""

    def __init__(
        self,
        parameters: list[Tensor],
        origin: Origin,
        scale: float,
        add: Callable[[Gradients], None],
    ) -> None:
        self._parameters, self._origin, self._scale, self._add = parameters, origin, scale, add
        self._missing = origin.counts.copy()
        self._sums: dict[int, dict[Tensor, Tensor]] = {}

    def add(self, row: int, grads: list[Tensor | None]) -> None:
        unit = self._origin.owners[row]
        sums = self._sums.setdefault(unit, {})
        for p, grad in zip(self._parameters, grads, strict=True):
            if grad is not None:
                sums[p] = wide(sums[p]) + grad if p in sums else grad
        self._missing[unit] -= 1
        if not self._missing[unit]:
            self._hand_on(unit)

    def flush(self) -> None:
        for unit in list(self._sums):
            self._hand_on(unit)

    def _hand_on(self, unit: int) -> None:
        sums = self._sums.pop(unit)
        entries = [Entry(p, None, Dense(grad[None], LOOP_PATH)) for p, grad in sums.items()]
        with torch.no_grad(), full_precision():
            self._add(Gradients(entries, np.array([unit]), self._scale / self._origin.counts[unit]))
