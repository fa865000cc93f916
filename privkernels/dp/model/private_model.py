"""Runs a module so that a loss on its outputs gives every unit's gradient."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..checks.grads import GradGuard
from ..checks.probe.planner import Planner
from ..checks.probe.probe import StrayGradient
from ..checks.tape.memory import holds_data
from ..checks.tape.nodes import Tape
from ..checks.tape.settings import Schedules
from ..checks.tape.trace import Trace
from ..checks.tape.tracked import Tracked
from ..errors import PrivacyError
from ..gradients import divisors
from ..gradients.collector import Collector
from ..gradients.layout import slot_from_growth
from ..gradients.passes import BatchedPass, LoopPass, Pass, RowCollector
from ..gradients.plan import Plan, Unplanned
from ..gradients.ragged import batch_size, unboxed
from ..gradients.recorder import Idle
from ..mechanism.consumer import GradientConsumer
from ..randomness.generators import SecretGenerators, reseeded
from ..trees import map_leaves, reachable_tensors, tensors, with_tensors
from .dynamo import eagerly, is_compiled
from .forward_wrapper import ForwardWrapper
from .hooks import OwnHook, UserHooks
from .inputs import with_dense_rows
from .loop import Loop

T = TypeVar("T")


class PrivateModel:
    """After each backward pass, `consumer` receives every unit's gradient."""

    ENTRY = "forward"  # the module's method that this stands in for
    may_run_alone = True  # without the other ranks

    def __init__(
        self,
        module: nn.Module,
        consumer: GradientConsumer,
        *,
        loss_reduction: str,
        batch_first: bool = True,
    ) -> None:
        self.module, self.consumer = module, consumer
        self.loss_reduction, self.batch_first = loss_reduction, batch_first
        self.parameters: list[Tensor] = []
        self.state: dict[int, Tensor] = {}  # all parameters and buffers
        self.running = self.probing = self.paused = self.released = self._ordinary = False
        self.took_plain_gradients = False  # while it was paused
        self.schedules = Schedules(lambda: consumer.sampler.trusted)
        self.grads = GradGuard(module.parameters())
        self.kept: set[tuple[nn.Module, str]] = set()  # attributes that forward() puts data in
        self.evaluating = False  # in a call without gradients that is being watched
        self.loop = Loop(self)
        self._told_of_compiling = False
        self._hooks = WeakIdKeyDictionary()
        self.user_hooks = UserHooks(lambda: self.paused)
        self._refusal: PrivacyError | None = None
        self._wrappers: dict[nn.Module, ForwardWrapper] = {}
        self._wrap(module, "")
        self.survey()

    def _wrap(self, module: nn.Module, path: str) -> None:
        if module not in self._wrappers:
            self._wrappers[module] = ForwardWrapper(self, module, path, self.ENTRY)

    def release(self) -> None:
        self.released = self.paused = True  # another wrapper may have taken a stand-in's place
        for wrapper in self._wrappers.values():
            wrapper.remove()
        for handle in self._hooks.values():
            handle.remove()
        self.user_hooks.give_back()
        self.grads.reset()
        self.forget_activations()

    def forget_activations(self) -> None:
        """Those that forward() keeps as attributes, which a pickle of the model would hold."""
        for module, name in self.kept:
            vars(module)[name] = None

    def survey(self) -> list[Tensor]:
        """Notes today's trainable parameters and modes, and returns all parameters. It runs twice a
        step, and takes a third of the time of Module.parameters()."""
        found: dict[int, Tensor] = {}
        buffers: dict[int, Tensor] = {}
        self.modules, pending = [], [self.module]
        while pending:
            self.modules.append(module := pending.pop())
            for own, into in ((module._parameters, found), (module._buffers, buffers)):
                for tensor in own.values() if own else ():
                    if tensor is not None:
                        into[id(tensor)] = tensor
            if module._modules:
                pending += [m for m in reversed(module._modules.values()) if m is not None]
        self.modes, self.state = tuple([m.training for m in self.modules]), found | buffers
        self._follow([p for p in found.values() if p.requires_grad])
        self.user_hooks.defer(self.parameters)
        return list(found.values())

    def _follow(self, parameters: list[Tensor]) -> None:
        if [*map(id, parameters)] == [*map(id, self.parameters)]:
            return
        for name, p in self.module.named_parameters():
            if p.is_complex() or nn.parameter.is_lazy(p):
                raise PrivacyError(
                    f"parameter {name} must be real and initialised", section="unsupported-models"
                )
        self._watch([(k, p) for k, p in self.module.named_parameters() if p.requires_grad])
        for path, part in self.module.named_modules():
            trained = any(p.requires_grad for p in part.parameters())
            scripted = isinstance(part, torch.jit.ScriptModule)
            if trained and not scripted and type(part).forward is not nn.Module.forward:
                self._wrap(part, path)

    def _watch(self, trainable: list[tuple[str, Tensor]]) -> None:
        self.parameters = [p for _, p in trainable]
        for wrapper in self._wrappers.values():
            wrapper.planner.forget()
        for name, p in trainable:
            if p not in self._hooks:
                self._hooks[p] = p.register_hook(_Guard(self, name))

    def check_state(self) -> None:
        """Refuses a model into which the loop has written from a batch."""
        with torch._C.DisableTorchFunctionSubclass():
            written = next(
                (t for t in self.state.values() if holds_data(t) or _tracks_data(t)), None
            )
        if written is not None:
            named = [*self.module.named_parameters(), *self.module.named_buffers()]
            raise PrivacyError(
                f"{next(name for name, t in named if t is written)} was written from the data, "
                "without noise, so this model must not be released. Start again, and take such "
                "values from public data.",
                section="data-in-the-model",
            )

    def check_before_saving(self) -> None:
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if not (self.running or self.released or traced):
            self.survey()
            self.check_state()

    def stored_weights(self) -> dict[str, Tensor]:
        return dict(self.module.named_parameters())

    def jointly(self, wish: int, action: Callable[[], T]) -> T | None:
        """Runs a check's `action` if `wish`, its number of units, is not zero."""
        return action() if wish else None

    def before_replayed_backward(self, trace: Trace) -> None:
        """A sharded model tells the other ranks."""

    @contextlib.contextmanager
    def ordinary_gradients(self) -> Iterator[None]:
        before, self._ordinary = self._ordinary, True
        try:
            yield
        finally:
            self._ordinary = before

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        """The model's parts are plain modules, and its operations are not the loop's."""
        before, self.running = self.running, True
        try:
            with torch._C.DisableTorchFunctionSubclass(), eagerly():
                yield
        finally:
            self.running = before

    def call(self, wrapper: ForwardWrapper, call: Any) -> Any:
        self.grads.pause()
        self._refusal = None
        randomness = None if self.loop.check.replaying else self.consumer.randomness
        try:
            with with_dense_rows(call) as dense, self.inside(), self._precision():
                self.survey()
                self.schedules.evaluated |= not self.module.training
                node = self.loop.begin(wrapper, wrapper.path, dense)
                with self._secret(randomness, node.tape):
                    forward, result = self._forward(wrapper, dense)
                self.loop.end(node, forward, tensors(dense), reachable_tensors(result))
                return result
        except PrivacyError as refusal:
            if self.module.training and not wrapper.path:
                raise
            self._refusal = refusal  # evaluation without no_grad is fine until it calls backward
        self.running = True
        try:
            return wrapper.inner(*call[0], **call[1])
        finally:
            self.running = False

    def _precision(self) -> contextlib.AbstractContextManager[object]:
        full = self.loop.check.without_autocast
        return torch._C._DisableAutocast() if full else contextlib.nullcontext()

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
        while not lost:
            forward = BatchedPass(self._collector(rows), boxed, plan)
            try:
                result = self._record(forward, wrapper, call)
                wrapper.planner.notice(forward)
                break
            except Unplanned as reason:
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
                if _tracks_data(tensor) and id(tensor) not in inputs:
                    self.check_state()
                    raise PrivacyError(
                        "the model reads a tensor from a batch that is not among its arguments, "
                        "so it cannot be checked: pass it to forward(), and keep none for later",
                        section="unsupported-models",
                    )

        def alias(leaf: Any) -> Any:
            """The loop cannot be followed from a parameter itself."""
            if id(leaf) not in recorder.sources or not isinstance(leaf, nn.Parameter):
                return leaf
            view = leaf.view_as(leaf)
            recorder.sources[id(view)] = recorder.sources[id(leaf)]._replace(tensor=view)
            return view

        default, recorder.screen = recorder.screen, screen
        self.loop.check.prepare(recorder)
        result = forward.forward(wrapper.inner, call)
        recorder.screen = default
        if not wrapper.planner.describes(recorder.plan, forward, result):
            raise Unplanned("its outputs change from batch to batch")
        returns_weights = any(isinstance(t, nn.Parameter) for t in tensors(result))
        return map_leaves(alias, result) if returns_weights else result

    def _run_slowly(self, reason: str) -> None:
        if not self.loop.check.replaying:
            warnings.warn(
                f"{type(self.module).__name__} runs one example at a time, which is exact but "
                f"slow: {reason}",
                stacklevel=3,
            )

    def _collector(self, rows: int) -> Collector:
        collector = Collector(self.parameters, rows)
        collector.refuse_unseen_backward()
        return collector

    def _plan(self, planner: Planner, call: Any, *, anew: bool = False) -> tuple[Plan, int]:
        if known := None if anew else planner.known(call):
            return known
        if any(map(is_compiled, self.modules)):
            self.tell_of_compiling()
        return planner.probe(call)

    def tell_of_compiling(self) -> None:
        if not self._told_of_compiling:
            self._told_of_compiling = True
            warnings.warn(
                f"{type(self.module).__name__} trains without torch.compile, which a private step "
                "does not use. On a GPU, optimizer.graphed saves the same host time.",
                stacklevel=2,
            )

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


def _tracks_data(tensor: Tensor) -> bool:
    return isinstance(tensor, Tracked) and tensor._ref.node.data


def _is_empty_list(value: Any) -> bool:
    return type(value) is list and not value


class _Guard(OwnHook):
    """Recorded operations use detached weights, so any gradient that arrives here is a leak."""

    def __init__(self, model: PrivateModel, name: str) -> None:
        self._model, self._name = model, name

    def __call__(self, grad: Tensor | None) -> None:
        self._model.took_plain_gradients |= self._model.paused
        if grad is not None and not (self._model._ordinary or self._model.paused):
            raise self._model._refusal or StrayGradient(
                f"a gradient reached parameter {self._name} from outside the model's forward pass, "
                "so it cannot be clipped: move that use of the parameter into forward(). A penalty "
                "on the weights alone may be added to the loss of a batch from the private loader, "
                "or go in the optimizer's weight_decay."
            )
