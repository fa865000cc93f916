"""Runs a module so that a loss on its outputs gives every unit's gradient."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ...runtime import torch_internals
from ...runtime.rewind import rewinder
from ..checks.dynamo import is_compiled
from ..checks.model import tracks_data
from ..checks.probe.planner import Planner
from ..checks.scripts import Scripts
from ..checks.tape.nodes import Tape
from ..errors import PrivacyError
from ..gradients import divisors
from ..gradients.collector import Collector
from ..gradients.layout import slot_from_growth
from ..gradients.passes import BatchedPass, LoopPass, Pass, RowCollector
from ..gradients.plan import CallPlan, Unplanned
from ..gradients.ragged import batch_size, unboxed
from ..gradients.recorder import Idle
from ..mechanism.consumer import GradientConsumer
from ..randomness.generators import SecretGenerators, reseeded
from ..trees import map_leaves, reachable_tensors, tensors, with_tensors
from .forward_wrapper import ForwardWrapper, WrappedModel
from .inputs import with_dense_rows
from .loop import Loop


class PrivateModel(WrappedModel):
    """Plans each call of the module, and records it for the loop."""

    def __init__(self, module: nn.Module, consumer: GradientConsumer, **options: Any) -> None:
        super().__init__(module, consumer, **options)
        self.loop, self.scripts = Loop(self, self.grads), Scripts(self)

    def call(self, wrapper: ForwardWrapper, call: Any) -> Any:
        self.grads.pause()
        self.refusal = None
        randomness = None if self.replaying else self.consumer.randomness
        try:
            with with_dense_rows(call) as dense, self.inside(), self._precision():
                self.survey()
                self.scripts.note_settings()
                self.schedules.evaluated |= not self.module.training
                node = self.loop.begin(wrapper, wrapper.path, dense)
                with self._secret(randomness, node.tape):
                    forward, result = self._forward(wrapper, dense)
                self.loop.end(node, forward, tensors(dense), reachable_tensors(result))
                return result
        except PrivacyError as refusal:
            if self.module.training and not wrapper.path:
                raise
            self.refusal = refusal  # evaluation without no_grad is fine until it calls backward
        self.running = True
        try:
            return wrapper.inner(*call[0], **call[1])
        finally:
            self.running = False

    def _precision(self) -> contextlib.AbstractContextManager[object]:
        full = self.replaying and self.replaying.without_autocast
        return torch_internals.no_autocast() if full else contextlib.nullcontext()

    @contextlib.contextmanager
    def _secret(self, randomness: SecretGenerators | None, tape: Tape) -> Iterator[None]:
        if randomness is None:
            yield
            return
        leased = tape.lease is not None and tape.lease.active  # so the others are secret already
        with SecretGenerators(randomness.stream, torch_only=leased) as generators:
            yield
            if generators.reseeded():
                raise reseeded()

    def _forward(self, wrapper: ForwardWrapper, call: Any) -> tuple[Pass, Any]:
        boxed = wrapper.planner.box(call)
        if batch_size(boxed, self.batch_first) == 0:
            return self._forward_empty(wrapper, boxed)
        plan, rows = self._plan(wrapper.planner, boxed)
        forward: BatchedPass | LoopPass
        lost = plan.lost
        # Replays are compared, so one that starts again must skip the same layers as the others.
        rewind = rewinder() if self.replaying else None
        while not lost:
            forward = BatchedPass(self.scripts.recorder(plan, self._collector(rows), call), boxed)
            try:
                result = self._record(forward, wrapper, call)
                wrapper.planner.notice(forward)
                break
            except Unplanned as reason:
                if rewind:
                    rewind()
                if self.may_run_alone and wrapper.planner.extend(plan, boxed):
                    continue
                if not wrapper.planner.may_differ(plan, boxed):
                    lost = str(reason)
                    wrapper.planner.notice(forward, lost)
                    break
            plan, rows = self._plan(wrapper.planner, boxed, anew=True)
            lost = plan.lost
        if lost:
            self._run_slowly(lost)
            self.scripts.steady = False
            collector = RowCollector(self.parameters, rows, self.ordinary_gradients)
            collector.refuse_unseen_backward()
            forward = LoopPass(collector, boxed, plan, self.loss_reduction)
            result = forward.forward(wrapper.inner, call)
        outputs = reachable_tensors(result)
        slots = plan.outputs if len(outputs) == len(plan.outputs) else [None] * len(outputs)
        sources = forward.recorder.sources if forward.recorder else {}
        for output, slot in zip(outputs, slots, strict=True):
            summary = slot is None or (plan.coupled_totals and not slot.layout)
            if summary and output.grad_fn is not None and id(output) not in sources:
                divisors.forbid(
                    output,
                    "the model returns a loss or a summary that mixes examples, such as a mean "
                    "over the batch's unmasked tokens; build the loss from its logits instead",
                )
        return forward, result

    def _record(self, forward: BatchedPass, wrapper: ForwardWrapper, call: Any) -> Any:
        recorder, inputs = forward.recorder, {*map(id, tensors(call))}

        def screen(given: list[Tensor]) -> None:
            for tensor in given:
                if tracks_data(tensor) and id(tensor) not in inputs:
                    self.check_state()
                    raise PrivacyError(
                        "the model reads a tensor from a batch that is not among its arguments, "
                        "so it cannot be checked: pass it to forward(), and keep none for later"
                    )

        def alias(leaf: Any) -> Any:
            """The loop cannot be followed from a parameter itself."""
            if id(leaf) not in recorder.sources or not isinstance(leaf, nn.Parameter):
                return leaf
            view = leaf.view_as(leaf)
            recorder.sources[id(view)] = recorder.sources[id(leaf)]._replace(tensor=view)
            return view

        default, recorder.screen = recorder.screen, screen
        if self.replaying:
            recorder.own_dropout = False
            if self.replaying.keeps_activations:
                recorder.hold = lambda tensor: lambda: tensor
        result = forward.forward(wrapper.inner, call)
        recorder.screen = default
        self.scripts.ran(recorder, call, result)
        if not wrapper.planner.describes(recorder.plan, forward, result):
            raise Unplanned("its outputs change from batch to batch")
        returns_weights = any(isinstance(t, nn.Parameter) for t in tensors(result))
        return map_leaves(alias, result) if returns_weights else result

    def _run_slowly(self, reason: str) -> None:
        if not self.replaying:
            warnings.warn(
                f"{type(self.module).__name__} runs one example at a time, which is exact but "
                f"slow: {reason}",
                stacklevel=3,
            )

    def _collector(self, rows: int) -> Collector:
        collector = Collector(self.parameters, rows)
        collector.refuse_unseen_backward()
        return collector

    def _plan(self, planner: Planner, call: Any, *, anew: bool = False) -> tuple[CallPlan, int]:
        if known := None if anew else planner.known(call):
            return known
        if any(map(is_compiled, self.modules)):
            self.tell_of_compiling()
        return planner.probe(call)

    def _forward_empty(self, wrapper: ForwardWrapper, call: Any) -> tuple[Pass, Any]:
        """Many models fail on no rows, so the shapes come from rows of zeros if need be."""

        def run(rows: int, value: int = 0) -> Any:
            filled = [t.new_full([size or rows for size in t.shape], value) for t in tensors(call)]
            args, kwargs = unboxed(with_tensors(call, filled) if rows else call)
            if rows:  # lists of lengths
                fill = lambda x: [1] * rows if _is_empty_list(x) else x  # noqa: E731
                args, kwargs = map_leaves(fill, (args, kwargs), _is_empty_list)
            with Idle(forward.collector):
                return wrapper.inner(*args, **kwargs)

        forward = Pass(self._collector(0), call, [])
        try:
            result = run(0)
            outputs = [t.detach() for t in tensors(result)]
        except (RuntimeError, IndexError, ValueError):
            try:
                result, larger = run(2), run(3)
            except (RuntimeError, IndexError, ValueError):  # a length must not be zero
                result, larger = run(2, 1), run(3, 1)
            outputs = []
            for two, three in zip(tensors(result), tensors(larger), strict=True):
                slot = slot_from_growth(two.shape, three.shape)
                outputs.append(two.new_zeros(slot.shape_at(0) if slot else two.shape))
        links = [t.sum() for t in tensors(call) if t.requires_grad]  # for a gradient penalty
        for index, output in enumerate(outputs):
            if output.is_floating_point():
                outputs[index] = forward.collector.tap(output, lambda _: None) + 0 * sum(links)
        return forward, with_tensors(result, outputs)


def _is_empty_list(value: Any) -> bool:
    return type(value) is list and not value
