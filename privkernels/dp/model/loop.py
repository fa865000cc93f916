"""Joins a private model to the user's loop: records its calls, and runs the backward pass."""

from typing import Any

import torch
from torch import Tensor, nn

from ...runtime import torch_internals
from ..checks import backward
from ..checks.grads import GradGuard
from ..checks.model import CheckedModel
from ..checks.replay.check import Check
from ..checks.tape import selection, shared
from ..checks.tape.escapes import escape
from ..checks.tape.memory import mark_data
from ..checks.tape.nodes import Node, Ref, Tape, ancestors, constants
from ..checks.tape.trace import Trace
from ..checks.tape.tracked import Tracked, new_node, track
from ..errors import PrivacyError
from ..gradients.collector import Collector
from ..gradients.interceptor import undispatched
from ..gradients.passes import LoopPass, Pass
from ..gradients.plan import Func
from ..randomness.generators import LOCK, reseeded
from ..trees import tensors

# Stands in for GradScaler's scale. That one changes when a gradient overflows, which would leak.
FIXED_SCALE = 128.0


class Loop:
    def __init__(self, model: CheckedModel, grads: GradGuard) -> None:
        self.model, self._grads, self.check = model, grads, Check(model)

    @property
    def reduction(self) -> str:
        return self.model.loss_reduction

    @property
    def batch_first(self) -> bool:
        return self.model.batch_first

    @property
    def latest(self) -> Collector:
        return self.model.latest

    def begin(self, func: Func, name: str, call: Any) -> Node:
        if self.model.unknown is None or not self.model.module.training:
            self.model.unknown = Tape()
        args, kwargs = call
        with torch_internals.no_subclass_dispatch():
            return new_node(
                func, f"model {name}", args, kwargs, tensors(call), unknown=self.model.unknown
            )

    def end(self, node: Node, forward: Pass, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Tracks the outputs, and the activations that something has kept."""
        rows, self.model.latest = forward.collector.rows, forward.collector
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
        if self.model.replaying:
            self.model.replaying.results = results

    def grad(self, node: Node, args: Any, kwargs: Any) -> Any:
        """torch.autograd.grad, which records nothing by itself."""
        with backward.recording(self.model, [each.call for each in ancestors([node]) if each.call]):
            return undispatched(torch.autograd.grad)(*args, **kwargs)

    def backward(self, losses: list[Tensor], *args: Any, **kwargs: Any) -> None:
        """Takes the arguments of Tensor.backward or torch.autograd.backward."""
        seeds = args[0] if args else kwargs.get("gradient", kwargs.get("grad_tensors"))
        if kwargs.get("create_graph") or kwargs.get("inputs"):
            raise PrivacyError(
                "backward() of a private loss takes neither create_graph nor inputs: for a "
                "gradient penalty use torch.autograd.grad"
            )
        unscaled = getattr(losses[0], "_unscaled", None)
        scaled = None
        if unscaled is not None and len(losses) == 1 and seeds is None:
            scaled, losses = losses[0], [unscaled]
        self._grads.pause()
        self.model.unknown, trace, consumer = None, None, self.model.consumer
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
        consumer, signature = self.model.consumer, trace.signature() | {self.model.settings}
        if not self.check.knows(signature) or any(node.takes_trainable for node in trace.nodes):
            outside, reached = self._leaves(trace)
            if outside and trace.data:
                raise shared.outside(outside[0])
            if outside or not reached:  # as a generator's step, which takes no private data
                backward.discard(
                    self.model,
                    trace.passes,
                    [scaled] if scaled is not None else trace.losses,
                    trace.seeds,
                )
                return consumer.distrust(shared.outside(outside[0])) if reached else None
        origin = trace.origin(consumer.sampler.identify, consumer.sampler.views)
        if trace.tape.lease and trace.tape.lease.reseeded():
            raise reseeded()
        consumer.admit(origin)
        if reason := escape(trace):
            consumer.unchecked("exported", reason)
        reduction = self.check.reduction(trace, origin, signature)
        backward.unit_gradients(
            self.model,
            trace,
            origin,
            reduction,
            consumer.add,
            1.0 if scaled is None else FIXED_SCALE,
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
                "penalty use the optimizer's weight_decay."
            )
        reached = [found.pop(id(t)) for t in own if id(t) in found]
        outside = [
            t
            for key, t in found.items()  # an input that asks for its gradient has the batch's rows
            if isinstance(t, nn.Parameter) or (key in given and not rows & {*t.shape[:2]})
        ]
        return outside, bool(reached)
