"""Makes a plan for a model by running it on a few rows. See docs/guarantees.md for what it sees."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ....runtime.snapshot import Snapshot
from ...errors import PrivacyError
from ...gradients.interceptor import undispatched
from ...gradients.layout import Layout, Slot, slot_from_growth
from ...gradients.passes import Forward, assemble, row_calls
from ...gradients.plan import CallPlan, Step, Unplanned
from ...gradients.ragged import unboxed
from ...trees import reachable_tensors, tensors
from ..model import CheckedModel
from ..no_randomness import DisableRandomness
from ..sandbox import RowPool, Sandbox, arrays, input_layouts, same
from ..tape.memory import mark_data
from .digests import ROWS, RUNS, Digest, Watcher, possible_layouts, settle_steps, with_outer
from .routing import SHIFTED, RoutingTracer, RoutingWatcher, check_routes
from .tracing import Tracer


class StrayGradient(PrivacyError):
    """A gradient reached a parameter without being recorded."""


class Mixing(PrivacyError):
    """One example of a batch changes the output or the gradient of another."""


def _mixing(how: str) -> PrivacyError:
    return Mixing(
        f"the model mixes the examples of a batch: {how}. Clipping then cannot bound one "
        "example's effect. Remove anything that is computed across the batch, such as BatchNorm. "
        "If the batch is the second dimension of the inputs, pass batch_first=False."
    )


class ModelProbe:
    def __init__(self, model: CheckedModel, forward: Forward, call: Any) -> None:
        """`call` is boxed."""
        self._model, self._parameters, self._call = model, model.parameters, call
        self._inner, self._output_varies, self._edits_ids = forward, False, False
        self._sandbox = Sandbox(model.module)

    def plan(self, earlier: list[CallPlan]) -> CallPlan:
        """`earlier` holds the plans for the same model on inputs of other shapes."""
        # The first probe meets any layer that initialises itself from its first batch.
        snapshot = (
            None if earlier or not self._model.may_run_alone else Snapshot(self._model.module)
        )
        try:
            return self._plan(earlier)
        except PrivacyError:
            if snapshot:
                snapshot.restore()
            raise

    def _plan(self, earlier: list[CallPlan]) -> CallPlan:
        checksums = self._checksums()
        guesses = []
        for plan in self._guesses():
            if any(_inherit(plan, other) for other in earlier[:4]):
                break
            guesses.append(plan)
        else:
            if _likely_reorders(guesses[-1]):
                guesses.append(guesses.pop(0))
            self._check_size_independence(guesses[0])
            plan = self._first_that_holds(guesses)
            if plan.gathers and not plan.lost:
                self._check_capacity(plan)
            if self._sandbox.changed_attributes:
                self._check_memory(plan)
            if plan.lost:
                self.check_alone(plan)
        self._check_weights(checksums)
        plan.edits_ids, plan.is_random = self._edits_ids, self._is_random
        plan.draws_on_host = self._drew_on_host
        return plan

    def check_writes(self, plan: CallPlan, changed: list[str]) -> None:
        """For a model that has just run other operations than before, on real rows, and has
        `changed` these buffers. A write that it does not repeat may have been from the data."""
        if plan.edits_ids:
            return
        checksums, runs = self._checksums(), []
        self._pool = RowPool(self._call, plan.inputs)
        for rows in (RUNS[0], RUNS[2]):
            with self._trial(bool(plan.gathers)):
                self._run(rows)
            runs.append(self._sandbox.changed_buffers)
        once = [name for name in changed if name not in runs[0]]
        written = _differing(runs) + once
        for name, buffer in self._model.module.named_buffers():
            if name in written:
                mark_data(buffer)  # turning the writes off again does not undo this one
        self._check_buffers(runs)
        if once:
            self._model.check_state()
        if self._sandbox.changed_attributes:
            self._check_memory(plan)
        self._check_weights(checksums)

    def _check_weights(self, checksums: dict[str, Tensor]) -> None:
        after = self._checksums()  # by name, since a parametrization may reorder them
        for name, before in checksums.items():
            if name not in after or not same(before, after[name]):
                raise PrivacyError(
                    f"the forward pass rewrote parameter {name}, without noise: initialise it from "
                    "public data before make_private, and discard this model"
                )

    def _checksums(self) -> dict[str, Tensor]:
        return {name: p.detach().sum() for name, p in self._model.stored_weights().items()}

    def _forward(self, call: Any) -> Any:
        args, kwargs = unboxed(call)
        return self._inner(*args, **kwargs)

    def _run(self, rows: tuple[int, ...]) -> list[Tensor]:
        call = self._pool.call(rows)
        ids = [t for t in tensors(call) if not (t.is_floating_point() or t.is_inference())]
        versions = [t._version for t in ids]
        outputs = reachable_tensors(self._forward(call))
        self._edits_ids |= versions != [t._version for t in ids]
        return outputs

    @contextlib.contextmanager
    def _trial(self, routed: bool) -> Iterator[None]:
        """Routed tokens have no fixed places, so they would not draw the same masks again."""
        with (
            self._sandbox.run(),
            DisableRandomness(lambda: False) if routed else contextlib.nullcontext(),
        ):
            yield

    def _guesses(self) -> Iterator[CallPlan]:
        """Plans that fit how the tensors grow: a plain one, then any that follow routed tokens."""
        plain, gathers = self._trace()
        yield plain
        yield from self._trace_routes(plain) if gathers else ()

    def _trace(self) -> tuple[CallPlan, bool]:
        """Also whether the model gathers along an axis that grows with the batch."""
        failure = None
        for slots in input_layouts(tensors(self._call), self._model.batch_first):
            try:
                self._pool = RowPool(self._call, slots)
                # Equal rows, so that shapes which depend on the data still grow in proportion.
                with self._sandbox.run(), Tracer(self._parameters) as first:
                    two = [t.detach() for t in self._run((2, 2))]
                with self._sandbox.run(), Tracer(self._parameters, first.log) as second:
                    three = [t.detach() for t in self._run((2, 2, 2))]
            except PrivacyError:
                raise
            except Exception as error:  # a wrong guess can fail in any way
                failure = failure or error
                continue
            if len(two) != len(three):
                raise _mixing("the number of its outputs depends on the batch size")
            self._equal_rows, self._is_random = (two, three), self._sandbox.was_random
            self._drew_on_host = self._sandbox.drew_on_host
            outputs = [slot_from_growth(a.shape, b.shape) for a, b in zip(two, three, strict=True)]
            plan = CallPlan(slots, outputs, second.steps, lost=second.lost)
            plan.half_precision = second.half_precision
            return plan, _gathered_sizes(first) != _gathered_sizes(second)
        with self._sandbox.run():
            self._forward(self._call)  # a mistake of the user's should read as their own
        raise PrivacyError(
            "cannot find the batch in the model's inputs: it must run on any number of rows of "
            "tensors with one row per example (pad ragged inputs; see also batch_first)"
        ) from failure

    def _trace_routes(self, plain: CallPlan) -> list[CallPlan]:
        with self._trial(routed=True), Tracer(self._parameters) as first:
            self._run((2, 2))
        with self._trial(routed=True), RoutingTracer(self._parameters, first) as second:
            self._run((2, 2, 2))
        if second.lost or not second.routes_to_weights:
            return []
        examples_first = second.routes.gathers
        examples_last = {
            gather: [with_outer(s, s.shape[s.layout.axis]) if s.layout else s for s in slots]
            for gather, slots in examples_first.items()
        }
        orders = [examples_first, examples_last][: 1 + (examples_first != examples_last)]
        return [
            CallPlan(
                plain.inputs, [*plain.outputs], second.steps, gathers=order,
                half_precision=plain.half_precision,
            )
            for order in orders
        ]  # fmt: skip

    def _first_that_holds(self, guesses: list[CallPlan]) -> CallPlan:
        """Or else one that is lost. Mixing is refused unless randomness alone looked like it."""
        refusal = None
        for plan in guesses:
            try:
                self._follow_changes(plan)
            except Mixing as mixing:
                if plan.gathers:
                    raise
                refusal = mixing
                continue
            if not plan.lost:
                return plan
        if routed := [plan for plan in guesses if plan.gathers]:
            return routed[0]
        if refusal:
            raise refusal
        return guesses[0]

    def _check_size_independence(self, plan: CallPlan) -> None:
        """Equal rows must give equal outputs, whatever their number and place."""
        two, three = self._equal_rows
        if self._is_random:
            with self._sandbox.run(evaluating=True):
                two, three = ([t.detach() for t in self._run((2,) * n)] for n in (2, 3))
            if self._sandbox.was_random or len(two) != len(three):
                return
        for a, b in zip(two, three, strict=True):
            slot = slot_from_growth(a.shape, b.shape)
            if slot and slot.layout and a.is_floating_point() and slot.shape[slot.layout.axis] == 1:
                digest = Digest.of(torch.cat([a, b], slot.layout.axis), slot, plan)
                if digest.changed_with_size(digest.first_row()):
                    raise _mixing(
                        "an example's output depends on the batch's size or its place in it"
                    )

    def _follow_changes(self, plan: CallPlan) -> None:
        has_rows = any(slot and slot.layout for slot in plan.outputs)
        has_totals = any(slot and not slot.layout for slot in plan.outputs)
        for with_totals in (True, False) if has_rows and has_totals else (True,):
            watchers, outputs, buffers = zip(
                *[self._watch(plan, rows, with_totals) for rows in RUNS], strict=True
            )
            self._check_buffers(buffers)
            self._settle_outputs(plan, outputs)
            if plan.lost:
                return
            try:
                if plan.gathers:
                    shifted = self._watch(plan, SHIFTED, with_totals)[0]
                    check_routes(list(watchers), shifted)
                runs = [watcher.observations for watcher in watchers]
                plan.steps, plan.coupled_totals = settle_steps(plan, runs), not with_totals
                return
            except Unplanned as reason:
                lost = str(reason)
        plan.lost = lost

    def _watch(self, plan: CallPlan, rows: tuple[int, ...], with_totals: bool) -> tuple[Any, ...]:
        watcher = (RoutingWatcher if plan.gathers else Watcher)(self._parameters, plan)
        with self._trial(bool(plan.gathers)), watcher:
            outputs = self._run(rows)
            calls, watcher.calls = watcher.calls, None  # a backward pass may not repeat itself
            if len(outputs) != len(plan.outputs):
                raise _mixing("the number of its outputs depends on the data")
            pairs = list(zip(outputs, plan.outputs, strict=True))
            if any(slot and slot.layout and t.shape != slot.shape_at(ROWS) for t, slot in pairs):
                self._output_varies = True
            digests = [Digest.of(output, slot, plan, calls) for output, slot in pairs]
            roots = [
                output
                for output, slot in pairs
                if output.grad_fn
                and slot
                and (slot.layout or with_totals)
                and id(output) not in watcher.sources
            ]
            if roots and not plan.lost:
                generator = torch.Generator(roots[0].device).manual_seed(0)
                seeds = [torch.empty_like(root).normal_(generator=generator) for root in roots]
                try:
                    undispatched(torch.autograd.backward)(roots, seeds)
                except StrayGradient:
                    plan.lost = (
                        "a parameter is used where the engine cannot see it, as in a custom "
                        "autograd.Function"
                    )
        return watcher, digests, self._sandbox.changed_buffers

    def _check_capacity(self, plan: CallPlan) -> None:
        """Two batches' worth of one row crowd its experts, as other data might later on."""
        count = 2 * (plan.rows(tensors(self._call)) or 1)
        with self._trial(routed=True), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # checkpoints complain of having no gradient
            outputs = self._run((2,) * count)
        if self._sandbox.was_random or len(outputs) != len(plan.outputs):
            return
        for output, slot in zip(outputs, plan.outputs, strict=True):
            if slot and slot.layout and output.is_floating_point():
                ends = slot.layout.split(output, count)[:: count - 1]
                digest = Digest.of(ends, Slot((), Layout(0)), plan)
                if digest.changed_with_size(digest.first_row()):
                    raise _mixing("they compete for its experts, as under a capacity for the batch")

    def _check_memory(self, plan: CallPlan) -> None:
        """An attribute may keep an activation, as long as no later call reads it."""
        names, after = sorted(self._sandbox.changed_attributes), []
        paths = (name.rpartition(".") for name in names)
        places = [(self._model.module.get_submodule(path), name) for path, _, name in paths]
        held = []
        for rows in (RUNS[0], RUNS[2]):
            with self._trial(bool(plan.gathers)):
                self._run(rows)
                held.append([arrays(vars(module).get(name)) for module, name in places])
                after.append([Digest.of(output, None, plan) for output in self._run(RUNS[1])])
        pairs = zip(places, *held, strict=True)
        self._model.kept |= {place for place, a, b in pairs if not all(map(same, a, b))}
        if any(a.changed(b).any() for a, b in zip(*after, strict=True)):
            raise PrivacyError(
                f"the model's output depends on the batch before, through {' or '.join(names)}, "
                "which keeps data without noise: start afresh in every call"
            )

    @staticmethod
    def _check_buffers(runs: Sequence[dict[str, Tensor]]) -> None:
        if names := _differing(runs):
            raise PrivacyError(
                f"buffer {names[0]} is updated from the data, without noise: turn that off "
                "(track_running_stats=False), or keep its module in eval mode"
            )

    def _settle_outputs(self, plan: CallPlan, runs: tuple[list[Digest], ...]) -> None:
        for index, slot in enumerate(plan.outputs):
            digests = [run[index] for run in runs]
            if slot and slot.layout and len({digest.values.shape for digest in digests}) == 1:
                outers = [layout.outer for layout in possible_layouts(slot, digests) if layout]
                if not outers and self._output_varies:
                    raise PrivacyError(
                        "the shape of the model's output depends on the data, so its examples "
                        "cannot be told apart: keep the input's length, as pad_packed_sequence "
                        "does with total_length"
                    )
                if not outers:
                    raise _mixing("one example's output changes when another's input does")
                plan.outputs[index] = with_outer(slot, min(outers))
            elif slot is None or slot.layout:
                plan.outputs[index] = None
        if plan.outputs and not any(plan.outputs):
            raise _mixing("its output has no batch axis")

    def check_alone(self, plan: CallPlan) -> None:
        """Running the examples one at a time must not change what the model computes."""
        call = self._pool.call(RUNS[0])
        with self._sandbox.run(evaluating=True):
            together, *alone = (
                [t.detach() for t in tensors(self._forward(each))]
                for each in (call, *row_calls(call, plan.inputs, ROWS))
            )
        if self._sandbox.was_random or len(together) != len(plan.outputs):
            return
        for whole, parts, slot in zip(
            together, zip(*alone, strict=True), plan.outputs, strict=True
        ):
            digest = Digest.of(assemble(list(parts), slot, self._model.loss_reduction), slot, plan)
            if Digest.of(whole, slot, plan).changed_with_size(digest):
                plan.coupled_totals = True
                if slot and slot.layout:
                    raise _mixing("an example alone gives another output than in a batch")


def _differing(runs: Sequence[dict[str, Tensor]]) -> list[str]:
    """The buffers that these runs did not all leave alike."""
    return [
        name
        for name in sorted({name for run in runs for name in run})
        if not all(name in run and same(run[name], runs[0][name]) for run in runs)
    ]


def _gathered_sizes(tracer: Tracer) -> set[tuple[int, ...]]:
    return {tuple(shape[axis] for axis in gather.axes) for gather, shape in tracer.gathers}


def _likely_reorders(plan: CallPlan) -> bool:
    """Indices for several axes, as in x[arange(B), last], tend to keep the examples in order."""
    return any(
        slot.layout and gather.axes == (slot.layout.axis,)
        for gather, slots in plan.gathers.items()
        for slot in slots
    )


def _order(plan: CallPlan) -> bool | None:
    """Whether routed tokens come from tensors with the examples first; None if there are none."""
    slots = [slot for slots in plan.gathers.values() for slot in slots]
    return all(slot.layout.outer == 1 for slot in slots if slot.layout) if slots else None


def _inherit(plan: CallPlan, verified: CallPlan) -> bool:
    """Spares a new sequence length the slower half of the probe, if nothing else differs."""

    def carried(new: Slot | None, old: Slot | None) -> Slot:
        if (
            not new
            or not old
            or (new.layout and new.layout.axis) != (old.layout and old.layout.axis)
        ):
            raise LookupError
        if not new.layout or not old.layout or new.shape[new.layout.axis] == 1:
            return new
        width = old.shape[old.layout.axis]
        if width == 1 or old.layout.outer not in (1, width):
            raise LookupError
        return with_outer(new, 1 if old.layout.outer == 1 else new.shape[new.layout.axis])

    def each(new: Any, old: Any) -> tuple[Slot, ...]:
        return tuple(carried(a, b) for a, b in zip(new, old, strict=True))

    if plan.lost or verified.lost or plan.steps.keys() != verified.steps.keys():
        return False
    if _order(plan) != _order(verified):
        return False
    with contextlib.suppress(LookupError, ValueError):
        each(plan.inputs, verified.inputs)
        outputs = each(plan.outputs, verified.outputs)
        plan.steps = {
            key: [
                Step(*map(each, new, old))
                for new, old in zip(steps, verified.steps[key], strict=True)
            ]
            for key, steps in plan.steps.items()
        }
        plan.outputs, plan.coupled_totals = list(outputs), verified.coupled_totals
        return True
    return False
