"""Stands in for a module's forward, so that its names, class and state_dict stay as they are."""

import contextlib
import functools
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import PrivacyError
from . import divisors
from .layout import slot_from_growth
from .ledger import Ledger
from .loss import Trail, track
from .passes import BatchedPass, Gradients, LoopPass, Pass
from .plan import Plan, Unplanned
from .probe import Probe, StrayGradient
from .trees import leaves, reachable_tensors, tensors, with_tensors


class PrivateModel:
    """After each backward pass, `sink` receives the per-example gradients."""

    ENTRY = "forward"  # the module's method that this stands in for

    def __init__(
        self,
        module: nn.Module,
        sink: Callable[[Gradients], None],
        *,
        loss_reduction: str,
        batch_first: bool = True,
        views: int = 1,
    ) -> None:
        self.module, self.sink = module, sink
        self.loss_reduction, self.batch_first, self.views = loss_reduction, batch_first, views
        self.checked_losses: set[frozenset[str]] = set()
        self._plans: dict[Any, list[Plan]] = {}
        self.parameters: list[Tensor] = []
        self._hooks = WeakIdKeyDictionary()
        self._ordinary = self._running = False
        self._refusal: PrivacyError | None = None
        self._own_forward = vars(module).get(self.ENTRY)
        self.inner = getattr(module, self.ENTRY)
        functools.update_wrapper(self, self.inner, updated=())  # libraries inspect the signature
        setattr(module, self.ENTRY, self)
        self.survey()

    def release(self) -> None:
        delattr(self.module, self.ENTRY)
        if self._own_forward:
            setattr(self.module, self.ENTRY, self._own_forward)
        for handle in self._hooks.values():
            handle.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model is a plain one."""
        return _plain_forward, (self.module, self._own_forward)

    def survey(self) -> list[Tensor]:
        """Notes today's trainable parameters and modes, and returns all parameters. It runs twice a
        step, and takes a third of the time of Module.parameters()."""
        found: dict[int, Tensor] = {}
        modes, pending = [], [self.module]
        while pending:
            module = pending.pop()
            modes.append(module.training)
            for p in module._parameters.values():
                if p is not None:
                    found[id(p)] = p
            if module._modules:
                pending += [m for m in reversed(module._modules.values()) if m is not None]
        self._modes = tuple(modes)
        parameters = [p for p in found.values() if p.requires_grad]
        if [*map(id, parameters)] != [*map(id, self.parameters)]:
            for name, p in self.module.named_parameters():
                if p.is_complex() or nn.parameter.is_lazy(p):
                    raise PrivacyError(f"parameter {name} must be real and initialised")
            self._watch([(k, p) for k, p in self.module.named_parameters() if p.requires_grad])
        return list(found.values())

    def _watch(self, trainable: list[tuple[str, Tensor]]) -> None:
        self.parameters, self._plans = [p for _, p in trainable], {}
        for name, p in trainable:
            if p not in self._hooks:
                self._hooks[p] = p.register_hook(_Guard(self, name))

    def stored_weights(self) -> dict[str, Tensor]:
        return dict(self.module.named_parameters())

    @contextlib.contextmanager
    def ordinary_gradients(self) -> Iterator[None]:
        self._ordinary = True
        try:
            yield
        finally:
            self._ordinary = False

    @torch._disable_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or self._running:
            return self.inner(*args, **kwargs)
        self._running, self._refusal = True, None
        try:
            # Compiled graphs hide their operations, so compiled parts run eagerly.
            with torch.compiler.set_stance("force_eager"):
                return self._forward((args, kwargs))
        except PrivacyError as refusal:
            if self.module.training:
                raise
            self._refusal = refusal  # evaluation without no_grad is fine until it calls backward
            return self.inner(*args, **kwargs)
        finally:
            self._running = False

    def _forward(self, call: Any) -> Any:
        self.survey()
        inputs = tensors(call)
        lead = next((t for t in inputs if t.ndim), None)
        if lead is not None and lead.shape[0 if self.batch_first or lead.ndim < 2 else 1] == 0:
            return self._forward_empty(call)
        plan, rows = self._plan(call, inputs)
        if rows % self.views:
            raise PrivacyError(f"{rows} rows are not whole examples of {self.views} views each")
        forward: BatchedPass | LoopPass
        lost = plan.lost
        if not lost:
            forward = BatchedPass(self, self._ledger(rows), plan)
            try:
                result = forward.forward(*call)
            except Unplanned as reason:
                lost = str(reason)
        if lost:
            self._run_slowly(lost)
            forward = LoopPass(self, self._ledger(rows), plan)
            result = forward.forward(*call)
        outputs = reachable_tensors(result)
        slots = plan.outputs if len(outputs) == len(plan.outputs) else [None] * len(outputs)
        for index, (output, slot) in enumerate(zip(outputs, slots, strict=True)):
            if output.grad_fn is not None:
                if slot is None or (plan.coupled_totals and not slot.layout):
                    divisors.forbid(
                        output,
                        "the model returns a loss or a summary that mixes examples, such as a mean "
                        "over the batch's unmasked tokens; build the loss from its logits instead",
                    )
                forward.note_output(index, output, slot)
                track(output, Trail((forward,), frozenset({index})))
        return result

    def _run_slowly(self, reason: str) -> None:
        warnings.warn(
            f"{type(self.module).__name__} runs one example at a time, which is exact but slow: "
            f"{reason}",
            stacklevel=3,
        )

    def _ledger(self, rows: int) -> Ledger:
        ledger = Ledger(self.parameters, rows, self.views)
        ledger.refuse_unseen_backward()
        return ledger

    def _plan(self, call: Any, inputs: list[Tensor]) -> tuple[Plan, int]:
        if known := self._known_plan(call, inputs):
            return known
        plans = self._plans_for(call, inputs)
        plans.append(Probe(self, self.parameters, call).plan(plans))
        return plans[-1], plans[-1].rows(inputs) or 0

    def _known_plan(self, call: Any, inputs: list[Tensor]) -> tuple[Plan, int] | None:
        for plan in self._plans_for(call, inputs):
            if (rows := plan.rows(inputs)) is not None:
                return plan, rows
        return None

    def _plans_for(self, call: Any, inputs: list[Tensor]) -> list[Plan]:
        key = (
            self._modes,
            tuple(call[1]),
            tuple(leaf for leaf in leaves(call) if leaf is None or isinstance(leaf, bool | str)),
            tuple((t.ndim, t.dtype, t.device, t.requires_grad) for t in inputs),
            tuple(torch.is_autocast_enabled(device) for device in ("cpu", "cuda")),
        )
        return self._plans.setdefault(key, [])

    def _forward_empty(self, call: Any) -> Any:
        """Many models fail on no rows, so the shapes come from rows of zeros if need be."""

        def run(rows: int) -> Any:
            filled = [t.new_zeros([size or rows for size in t.shape]) for t in tensors(call)]
            args, kwargs = with_tensors(call, filled) if rows else call
            with torch.no_grad():
                return self.inner(*args, **kwargs)

        try:
            result = run(0)
            outputs = tensors(result)
        except (RuntimeError, IndexError, ValueError):
            result, outputs = run(2), []
            for two, three in zip(tensors(result), tensors(run(3)), strict=True):
                slot = slot_from_growth(two.shape, three.shape)
                outputs.append(two.new_zeros(slot.shape_at(0) if slot else two.shape))
        forward = Pass(self, self._ledger(0))
        for index, output in enumerate(outputs):
            if output.is_floating_point():
                outputs[index] = forward.ledger.tap(output, lambda _: None)
                track(outputs[index], Trail((forward,), frozenset()))
        return with_tensors(result, outputs)


class _Guard:
    """Recorded operations use detached weights, so any gradient that arrives here is a leak."""

    __torch_unserializable__ = True

    def __init__(self, model: PrivateModel, name: str) -> None:
        self._model, self._name = model, name

    def __call__(self, grad: Tensor | None) -> None:
        if grad is not None and not self._model._ordinary:
            raise self._model._refusal or StrayGradient(
                f"a gradient reached parameter {self._name} from outside the model's forward pass, "
                "so it cannot be clipped. For an L2 penalty use the optimizer's weight_decay; "
                "otherwise move that use of the parameter into forward()."
            )


def _plain_forward(module: nn.Module, own: Callable[..., Any] | None) -> Callable[..., Any]:
    return own or types.MethodType(type(module).forward, module)
