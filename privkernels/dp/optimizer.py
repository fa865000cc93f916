"""Wraps an optimizer so that it steps on what the mechanism releases."""

import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import spending
from .accounting import Accountant
from .checks.dynamo import uncompiled
from .checks.grads import OtherLearners
from .checks.tape.memory import holds_data
from .checks.tape.reads import Marked
from .checks.tape.settings import from_the_data
from .errors import PrivacyError
from .mechanism.clipping import AutomaticClipping, FlatClipping
from .mechanism.gaussian import Mechanism
from .model.forward_wrapper import to_standard_module
from .model.private_model import PrivateModel
from .randomness.generators import Lease, refuse_capture
from .step import PrivateStep


def is_sharded(module: nn.Module) -> bool:
    """Asked without importing FSDP, which takes a second."""
    return any(type(part).__name__.startswith("FSDP") for part in module.modules())


def refuse_settings_from_data(groups: list[dict[str, Any]]) -> None:
    for name, value in (setting for group in groups for setting in group.items()):
        if isinstance(value, Marked) or (isinstance(value, Tensor) and holds_data(value)):
            raise from_the_data("the learning rate" if name == "lr" else name)


def _refuse_other_optimizer(private: "weakref.ref[DPOptimizer]", other: Any, *_: Any) -> None:
    if (wrapper := private()) is None:
        return
    own = set(map(id, wrapper._model.parameters))
    if any(id(p) in own for group in other.param_groups for p in group["params"]):
        wrapper._stop_watching()
        raise PrivacyError(
            f"this {type(other).__name__} is not the model's private optimizer, so it has no "
            "gradient to step on: use the optimizer that make_private returned"
        )


class DPOptimizer(Optimizer):
    """`noise_multiplier` and `max_grad_norm` may be changed between steps.

    Its `state_dict()` holds the budget that was spent, and no key.
    """

    _step_supports_amp_scaling = True  # GradScaler must neither unscale nor skip

    def __init__(
        self,
        optimizer: Optimizer,
        module: nn.Module,
        mechanism: Mechanism,
        *,
        other_people: bool = False,
        **model_options: Any,
    ) -> None:
        self.original_optimizer, self._mechanism = optimizer, mechanism
        self._skips: deque[bool] = deque()
        self._step_hooks: list[Callable[[DPOptimizer], Any]] = []
        self._watch: Callable[[], Any] | None = None
        spending.begin(mechanism, module, optimizer, other_people=other_people)
        kind = PrivateModel
        if is_sharded(module):
            from .fsdp.model import ShardedModel as kind  # type: ignore[assignment]

            if type(mechanism.clipping) not in (FlatClipping, AutomaticClipping):
                raise PrivacyError("a sharded model takes flat or automatic clipping only")
        else:
            self._check_parameters(list(module.parameters()))
        self._model = kind(to_standard_module(module), mechanism, **model_options)
        self._check_parameters(self._model.survey())
        mechanism.sampler.on_plain_backward = OtherLearners(self._model).note
        mechanism.on_backward = self._after_backward
        self._signed: list[Tensor] = []
        self._charge_to(mechanism.accountant)
        spending.keep_in_state(optimizer, self._resumed)

    def _charge_to(self, accountant: Accountant) -> None:
        accountant.protect(self._mechanism.unit)
        accountant.optimizers.add(self)
        self._mechanism.accountant, self._signed = accountant, self._model.parameters
        spending.follow(accountant, self._model.module, self.original_optimizer)

    def __getattr__(self, name: str) -> Any:
        """defaults and the hook tables are the wrapped optimizer's."""
        if name == "original_optimizer":
            raise AttributeError(name)
        if name == "param_groups" and (model := vars(self).get("_model")):
            model.schedules.on_lookup(mid_batch=self._mechanism.mid_batch)
        return getattr(self.original_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("param_groups", "state", "defaults"):
            setattr(self.original_optimizer, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def noise_multiplier(self) -> float:
        return self._mechanism.noise_multiplier

    @noise_multiplier.setter
    def noise_multiplier(self, value: float) -> None:
        self._mechanism.noise_multiplier = value

    @property
    def max_grad_norm(self) -> float:
        return self._mechanism.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float) -> None:
        self._mechanism.max_grad_norm = value

    @property
    def expected_batch_size(self) -> float:
        return self._mechanism.sampler.expected

    @expected_batch_size.setter
    def expected_batch_size(self, value: float) -> None:
        self._mechanism.sampler.check_public(value)
        self._mechanism.sampler.expected = value

    @property
    def _stream(self) -> Any:
        return self._mechanism.stream

    def __repr__(self) -> str:
        return f"Private{self.original_optimizer!r}"

    def __reduce__(self) -> Any:
        raise TypeError("a private optimizer holds the noise key: save its state_dict() instead")

    def state_dict(self) -> dict[str, Any]:
        self._mechanism.doubts.check(wait=True)
        state = self.original_optimizer.state_dict()
        spending.save(spending.innermost(self.original_optimizer), state)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        spending.load(self._mechanism.accountant, state_dict["param_groups"])
        self.original_optimizer.load_state_dict(state_dict)

    def _serves(self, part: nn.Module | Optimizer) -> bool:
        own = self._model.module, spending.innermost(self.original_optimizer)
        return any(part is each for each in own) and not self._model.released

    def _resumed(self, ledger: dict[str, Any]) -> None:
        """Even a seeded run must not replay its first steps' noise."""
        if self._model.released:
            return
        mechanism = self._mechanism
        mechanism.resume(ledger)
        if steps := len(mechanism.accountant):
            mechanism.use(mechanism.stream._child(f"resumed at {steps}"))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.original_optimizer.add_param_group(param_group)

    def attach_step_hook(self, fn: Callable[["DPOptimizer"], Any]) -> None:
        """`fn(optimizer)` runs after each step's noise, before the weights move."""
        self._step_hooks = [fn]

    def signal_skip_step(self, do_skip: bool = True) -> None:
        """Makes a coming step() only end a micro-batch."""
        self._skips.append(do_skip)

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        self._mechanism.zero_grad()
        self._stop_watching()
        self._model.grads.reset()
        self.original_optimizer.zero_grad(set_to_none)
        if not set_to_none:
            self._model.grads.accept(self._model.parameters)

    def _abandon_batch(self) -> None:
        self._skips.clear()
        self._mechanism.reset()

    def _holds_only(self, in_module: list[Any]) -> bool:
        known = set(map(id, in_module))
        return all(known.issuperset(map(id, group["params"])) for group in self.param_groups)

    def _check_parameters(self, in_module: list[Any]) -> None:
        if not self._holds_only(in_module):
            raise PrivacyError(
                "the optimizer holds parameters that are not the module's: build it after "
                "replacing layers (as ModuleValidator.fix does), from module.parameters()"
            )

    def _check_model(self) -> None:
        self._mechanism.check_skipped()
        self._mechanism.doubts.check(wait=True)
        if not self._model.released:
            self._model.survey()
        self._model.check_state()

    def _after_backward(self, scaled: bool) -> None:
        if self._watch is None:  # only until our own step, since this hook is the whole process's
            hook = partial(_refuse_other_optimizer, weakref.ref(self))
            self._watch = weakref.finalize(self, register_optimizer_step_pre_hook(hook).remove)
        model = self._model
        if model.took_plain_gradients:
            model.grads.accept(model.parameters)
            model.took_plain_gradients = False
        model.grads.drop_old()
        if scaled:  # GradScaler insists on having seen some gradient
            held = (p for group in self.param_groups for p in group["params"] if p.requires_grad)
            smallest = min(held, key=Tensor.numel)
            smallest.grad = torch.zeros_like(smallest)
        model.grads.watch(model.parameters)

    def _stop_watching(self) -> None:
        if self._watch is not None:
            self._watch()
            self._watch = None

    def graphed(self, loss_fn: Callable[[Any], Tensor], micro_batch_size: int) -> PrivateStep:
        """Returns `step`, such that `step(batch)` takes a whole private step through CUDA graphs.

        It moves the private loader's batch to the model's device, and returns the mean loss, which
        has no noise. Micro-batches on which a check is due run eagerly.

        Args:
            loss_fn: from a batch to one loss for each row. A replay does not call it, so whatever
                in it changes from step to step must be a tensor that is changed in place.
            micro_batch_size: batches are cut into pieces of so many examples, and the last is
                padded.
        """
        return PrivateStep.graphed(self, loss_fn, micro_batch_size)

    def _check_in_use(self) -> None:
        if self._model.released:
            raise PrivacyError(
                "this optimizer's model has since been made private again, or standard, so it "
                "would step on noise alone: use the optimizer that make_private returned last"
            )

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        self._check_in_use()
        refuse_capture()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._stop_watching()
        self._model.grads.pause()
        inner = spending.innermost(self.original_optimizer)
        self._model.schedules.on_step(inner, mid_batch=self._mechanism.mid_batch)
        if self._skips and self._skips.popleft():
            self._mechanism.check_sound()
            self._mechanism.mid_batch = True
            Lease.end(stepped=True)
            return loss
        accelerated = getattr(self.original_optimizer, "gradient_state", None)
        if accelerated and not accelerated.sync_gradients:
            raise PrivacyError(
                "accelerator.accumulate would discard this step after it was charged: leave it "
                "out, raise batch_size and use BatchMemoryManager"
            )
        try:
            trained = self._privatise()
        finally:
            self._mechanism.reset()
            Lease.end(stepped=True)
        for hook in self._step_hooks:
            hook(self)
        self.original_optimizer.step()
        self._model.grads.accept(trained)
        return loss

    @torch.no_grad()
    def _privatise(self) -> list[Tensor]:
        """Returns the parameters that now hold the noised gradient."""
        everything = self._model.survey(flags_only=True)
        if not self._holds_only(everything):
            everything = self._model.survey()
            self._check_parameters(everything)
        self._mechanism.check_sound()
        self._model.check_state()
        refuse_settings_from_data(self.param_groups)
        self._model.grads.check(everything)
        if self._signed is not self._model.parameters:
            self._charge_to(self._mechanism.accountant)
        trainable = [p for p in everything if p.requires_grad]
        grads = self._mechanism.release(trainable, mean=self._model.loss_reduction == "mean")
        for p in everything:
            p.grad = None
        for p, grad in zip(trainable, grads, strict=True):
            fits = (grad.dtype, grad.stride()) == (p.dtype, p.stride())
            p.grad = grad if fits else torch.empty_like(p).copy_(grad)
        self._model.user_hooks.run(trainable)
        return trainable
