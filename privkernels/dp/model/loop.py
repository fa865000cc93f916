"""Joins a private model to the user's loop: records its calls, and runs the backward pass."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from ...ops._dispatch import full_precision
from ...ops.layers.weights import wide
from ..checks.replay.check import Check
from ..checks.tape import selection, shared
from ..checks.tape.escapes import escape
from ..checks.tape.memory import mark_data
from ..checks.tape.nodes import Node, Ref, Tape, ancestors, constants
from ..checks.tape.trace import Origin, Trace
from ..checks.tape.tracked import Tracked, new_node, track
from ..errors import PrivacyError
from ..gradients import two_pass
from ..gradients.collector import Collector, Entry, merged
from ..gradients.interceptor import undispatched
from ..gradients.passes import LOOP_PATH, LoopPass, Pass
from ..gradients.plan import Func, Unplanned
from ..gradients.precision import HALVES
from ..gradients.recorder import Recorders
from ..gradients.terms import Dense
from ..gradients.two_pass import Uses
from ..gradients.units import Gradients, by_unit
from ..randomness.generators import LOCK, reseeded
from ..trees import tensors

if TYPE_CHECKING:
    from .private_model import PrivateModel

# Stands in for GradScaler's scale. That one changes when a gradient overflows, which would leak.
FIXED_SCALE = 128.0


class Loop:
    def __init__(self, model: "PrivateModel") -> None:
        self.model, self.reduction = model, model.loss_reduction
        self.check = Check(self)
        self.latest = Collector([], 0)
        self.unknown: Tape | None = None  # for batches that carry no identity
        self.results: dict[Any, Tensor] | None = None  # of the latest call, during a replay
        self._shared: set[int] = set()  # parameters that a checkpointed model uses more than once

    def begin(self, func: Func, name: str, call: Any) -> Node:
        if self.unknown is None or not self.model.module.training:
            self.unknown = Tape()
        args, kwargs = call
        with torch._C.DisableTorchFunctionSubclass():
            return new_node(
                func, f"model {name}", args, kwargs, tensors(call), unknown=self.unknown
            )

    def end(self, node: Node, forward: Pass, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Tracks the outputs, and the activations that something has kept."""
        rows, self.latest = forward.collector.rows, forward.collector
        own = [t._ref for t in inputs if isinstance(t, Tracked)]
        if node.tape.piece is None and not any(ref.node.loop for ref in own):
            node.tape.rows = rows
        node.anchored |= any(ref.node.data and not ref.node.spent for ref in own)
        picked = (ref.rows for ref in own if ref.rows is not None and len(ref.rows) == rows)
        node.rows = next(picked, None) if self.model.batch_first or node.filtered else None
        if node.rows is None and own and self.model.batch_first:
            node.rows = selection.folded(own[0], rows)
        node.loop, node.modes = self, self.model.modes
        if not node.spent:
            node.call = forward
            node.tape.hold(node)
        recorder = forward.recorder
        results: dict[Any, Tensor] = {**recorder.activations()} if recorder else {}
        state = {*map(id, inputs), *map(id, self.model.state.values())}
        results |= {i: t for i, t in enumerate(outputs) if id(t) not in state}
        for place, tensor in results.items():
            fits = node.rows is not None and tensor.shape[:1] == (rows,)
            track(tensor, Ref(node, place, node.rows if fits else None))
            if isinstance(place, int):
                if recorder and (source := recorder.sources.get(id(tensor))):
                    shared.share(tensor, forward.collector, source.roots)
                elif node.data and tensor.grad_fn is not None and tensor._base is None:
                    mark_data(tensor)
        node.shapes = {i: t.shape for i, t in enumerate(outputs)}
        if self.results is not None:
            self.results = results

    def grad(self, node: Node, args: Any, kwargs: Any) -> Any:
        """torch.autograd.grad, which records nothing by itself."""
        with self._recording([each.call for each in ancestors([node]) if each.call]):
            return undispatched(torch.autograd.grad)(*args, **kwargs)

    def backward(self, losses: list[Tensor], *args: Any, **kwargs: Any) -> None:
        """Takes the arguments of Tensor.backward or torch.autograd.backward."""
        seeds = args[0] if args else kwargs.get("gradient", kwargs.get("grad_tensors"))
        if kwargs.get("create_graph") or kwargs.get("inputs"):
            raise PrivacyError(
                "backward() of a private loss takes neither create_graph nor inputs: for a "
                "gradient penalty use torch.autograd.grad",
                section="losses",
            )
        unscaled = getattr(losses[0], "_unscaled", None)
        scaled = None
        if unscaled is not None and len(losses) == 1 and seeds is None:
            scaled, losses = losses[0], [unscaled]
        self.model.grads.pause()
        self.unknown, trace, consumer = None, None, self.model.consumer
        try:
            trace = Trace(losses, seeds)
            with LOCK:
                self._backward(trace, scaled)
        except PrivacyError as refusal:
            consumer.refuse(refusal)  # catching it must not let the step through
            raise
        finally:
            if trace:
                trace.spend()

    def _backward(self, trace: Trace, scaled: Tensor | None) -> None:
        consumer, signature = self.model.consumer, trace.signature()
        if not self.check.knows(signature) or any(node.takes_trainable for node in trace.nodes):
            outside, reached = self._leaves(trace)
            if outside and trace.data:
                raise shared.outside(outside[0])
            if outside or not reached:  # as a generator's step, which takes no private data
                self.discard(
                    trace.passes, [scaled] if scaled is not None else trace.losses, trace.seeds
                )
                return consumer.distrust(shared.outside(outside[0])) if reached else None
        origin = trace.origin(consumer.sampler.identify, consumer.sampler.views)
        if trace.tape.lease and trace.tape.lease.reseeded():
            raise reseeded()
        consumer.admit(origin)
        if reason := escape(trace):
            consumer.unchecked("exported", reason)
        reduction = self.check.reduction(trace, origin, signature)
        self.gradients(
            trace, origin, reduction, consumer.add, 1.0 if scaled is None else FIXED_SCALE
        )
        self.check.independence(trace, origin, signature)
        consumer.finish(scaled is not None)

    def _leaves(self, trace: Trace) -> tuple[list[Tensor], bool]:
        """The trainable tensors that are not the model's, and whether the model is reached."""
        rows = {call.collector.rows for call in trace.passes}
        given = {id(t) for node in trace.nodes for t in constants(node)}
        found = {id(t): t for t in shared.graph_leaves(trace.losses)}
        own = [*self.model.parameters, *(call.collector.anchor for call in trace.passes)]
        alone = all(isinstance(call, LoopPass) for call in trace.passes)
        if alone and any(id(p) in found for p in self.model.parameters):
            raise PrivacyError(
                "the loss takes a parameter or an activation from outside the model's outputs, but "
                "this model runs one example at a time: return that term from forward(). For an L2 "
                "penalty use the optimizer's weight_decay.",
                section="losses",
            )
        reached = [found.pop(id(t)) for t in own if id(t) in found]
        outside = [
            t
            for key, t in found.items()  # an input that asks for its gradient has the batch's rows
            if isinstance(t, nn.Parameter) or (key in given and not rows & {*t.shape[:2]})
        ]
        return outside, bool(reached)

    def discard(self, passes: list[Pass], losses: list[Tensor], seeds: Any) -> None:
        """A backward pass from which the private parameters learn nothing."""
        for call in passes:
            if isinstance(call, LoopPass):
                call.collector.on_row = lambda row, grads: None
        self._run(passes, losses, seeds)
        for call in passes:
            call.collector.forget()

    def gradients(
        self,
        trace: Trace,
        origin: Origin,
        reduction: str,
        add: Callable[[Gradients], None],
        gain: float = 1.0,
    ) -> None:
        """Runs the backward pass, and gives `add` every unit's gradient."""
        model, passes, seeds = self.model, trace.passes, trace.seeds
        rows, mean = len(origin.rows), reduction == "mean"
        halves = trace.half_precision or any(p.dtype in HALVES for p in model.parameters)
        if all(loss.numel() == 1 for loss in trace.losses):
            gain *= rows if halves and mean and rows else 1  # see gradients/precision.py
            if gain != 1:
                given = (
                    [seeds] if isinstance(seeds, Tensor) else seeds or [None] * len(trace.losses)
                )
                seeds = [
                    torch.full_like(loss, gain) if seed is None else seed * gain
                    for loss, seed in zip(trace.losses, given, strict=True)
                ]
        in_order = len(passes) == 1 and trace.calls[0].rows is None
        rows_are_units = in_order and len(origin.counts) == rows
        passes[0].collector.eager = rows_are_units and not self.check.replaying
        collectors = [call.collector for call in passes]
        gather = partial(_by_unit, model.parameters, origin, rows_are_units, mean, gain)

        def run(take: Callable[[Uses], None] | None = None, retain: bool = False) -> None:
            with two_pass.handing_over(collectors, self._clipping, take):
                self._run(passes, trace.losses, seeds, retain)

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
        elif sparing and self.check.replaying:
            run(lambda uses: add(gather(uses)))  # its projections add up
        elif sparing and model.consumer.takes_two_passes:
            rest = two_pass.TwoPass(collectors, trace.losses, self._shared, run, gather)
            rest.measure(self._clipping)
        else:
            run()
        with self._clipping():
            gradients = rest.kept() if rest else gather([call.uses() for call in passes])
            gradients.doubts += [doubt for collector in collectors for doubt in collector.doubts]
            add(gradients)
        if rest and gradients.rest:
            add(Gradients([], np.zeros(0, np.int64), doubts=[rest.second_pass()]))

    @contextlib.contextmanager
    def _clipping(self) -> Iterator[None]:
        with self.model.ordinary_gradients(), torch.no_grad(), full_precision():
            yield

    def _run(
        self, passes: list[Pass], losses: list[Tensor], seeds: Any, retain: bool = False
    ) -> None:
        for call in passes:
            call.collector.open = True
        try:
            with self._recording(passes):
                undispatched(torch.autograd.backward)(losses, seeds, retain)
        finally:
            for call in passes:
                call.collector.open = False

    @contextlib.contextmanager
    def _recording(self, passes: list[Pass]) -> Iterator[None]:
        """Checkpointed blocks run again during a backward pass."""
        recorders = [call.recorder for call in passes if call.recorder]
        mode: Any = contextlib.nullcontext()
        if recorders:
            mode = recorders[0] if len(recorders) == 1 else Recorders(recorders)
        try:
            with self.model.inside(), mode:
                yield
        except Unplanned as reason:
            raise PrivacyError(
                f"a reentrant checkpoint cannot be recorded ({reason}): use_reentrant=False can",
                section="unsupported-models",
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
