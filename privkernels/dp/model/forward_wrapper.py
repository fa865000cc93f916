"""Stands in for a module's forward, so that its names, class and state_dict stay as they are."""

import copy
import types
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial, update_wrapper
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary

from ...runtime.torch_internals import eval_frame, graph_break
from ..checks.dynamo import count_as_compiled, never_compile, uncompiled, with_frame
from ..checks.grads import GradGuard
from ..checks.model import CheckedModel
from ..checks.probe.planner import Planner
from ..checks.probe.probe import StrayGradient
from ..checks.tape.settings import Schedules
from ..checks.writes import keep_data_out_of_pickles, without_data, without_data_writes
from ..errors import PrivacyError
from ..mechanism.consumer import GradientConsumer
from . import hugging_face
from .hooks import OwnHook, UserHooks

_OPACUS_NAMES = (
    "_module", "to_standard_module", "remove_hooks", "cleanup", "disable_hooks", "enable_hooks"
)  # fmt: skip
_OWN_GRAPH = (
    "A private model trains without torch.compile, so a function that calls it cannot be one "
    "graph: leave out fullgraph=True."
)
# The module itself is no guide, since another library may have wrapped its forward since.
_WRAPPERS: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[ForwardWrapper]]"
_WRAPPERS = weakref.WeakKeyDictionary()


class WrappedModel(CheckedModel, ABC):
    """A module whose forward methods are wrapped, as are those of its trained parts."""

    ENTRY = "forward"  # the module's method that is wrapped

    def __init__(self, module: nn.Module, consumer: GradientConsumer, **options: Any) -> None:
        super().__init__(module, consumer, **options)
        self.paused = self.released = False
        self.took_plain_gradients = False  # while it was paused
        self.evaluating = False  # in a call without gradients that is being watched
        self.refusal: PrivacyError | None = None  # of a call that may only have been evaluating
        self.schedules = Schedules(lambda: consumer.sampler.trusted)
        self.grads = GradGuard(module.parameters())
        self.user_hooks = UserHooks(lambda: self.paused)
        self._told_of_compiling = False
        self._hooks = WeakIdKeyDictionary()
        self._wrappers: dict[nn.Module, ForwardWrapper] = {}
        self._wrap(module, "")
        self.survey()

    @abstractmethod
    def call(self, wrapper: "ForwardWrapper", call: Any) -> Any:
        """Runs a call that takes gradients. `call` holds its arguments and keyword arguments."""

    def _wrap(self, module: nn.Module, path: str) -> None:
        if module not in self._wrappers:
            self._wrappers[module] = ForwardWrapper(self, module, path, self.ENTRY)

    def plain_forwards(self) -> dict[nn.Module, Callable[..., Any]]:
        return {part: own.inner for part, own in self._wrappers.items() if own.is_alone()}

    def release(self) -> None:
        self.released = self.paused = True  # another wrapper may have taken a stand-in's place
        for wrapper in self._wrappers.values():
            wrapper.remove()
        for handle in self._hooks.values():
            handle.remove()
        self.user_hooks.give_back()
        self.grads.reset()
        self.forget_activations()
        keep_data_out_of_pickles(self.module)

    def forget_activations(self) -> None:
        """Those that forward() keeps as attributes, which a pickle of the model would hold."""
        for module, name in self.kept:
            vars(module)[name] = None

    def survey(self, *, flags_only: bool = False) -> list[Tensor]:
        """Notes today's trainable parameters and modes, and returns all parameters. With
        `flags_only` it may miss a layer that was added since the last call."""
        if not (self.python_state and (flags_only or self.python_state.holds())):
            self.python_state = None
            self._find_state()
            for wrapper in self._wrappers.values():
                wrapper.follow_class()
        self._follow([p for p in self._all_parameters if p.requires_grad])
        self.user_hooks.defer(self.parameters)
        return self._all_parameters

    def _find_state(self) -> None:
        """In a third of the time of Module.parameters()."""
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
        self._all_parameters = list(found.values())

    def _follow(self, parameters: list[Tensor]) -> None:
        if len(parameters) == len(self.parameters) and all(map(is_, parameters, self.parameters)):
            return
        self.python_state = None
        for name, p in self.module.named_parameters():
            if p.is_complex() or nn.parameter.is_lazy(p):
                raise PrivacyError(
                    f"parameter {name} must be real and initialised: complex parameters are not "
                    "supported, and a lazy layer must first run on made-up rows"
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

    def check_before_saving(self) -> None:
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if not (self.running or self.released or traced):
            self.survey()
            self.check_state()

    def tell_of_compiling(self) -> None:
        if not self._told_of_compiling:
            self._told_of_compiling = True
            warnings.warn(
                f"{type(self.module).__name__} trains without torch.compile, which a private step "
                "does not use. On a GPU, optimizer.graphed saves the same host time.",
                stacklevel=2,
            )


class _Guard(OwnHook):
    """Recorded operations use detached weights, so any gradient that arrives here is a leak."""

    def __init__(self, model: WrappedModel, name: str) -> None:
        self._model, self._name = model, name

    def __call__(self, grad: Tensor | None) -> None:
        self._model.took_plain_gradients |= self._model.paused
        if grad is not None and not (self._model.takes_ordinary_gradients or self._model.paused):
            raise self._model.refusal or StrayGradient(
                f"a gradient reached parameter {self._name} from outside the model's forward pass, "
                "so it cannot be clipped: move that use of the parameter into forward(). A penalty "
                "on the weights alone may be added to the loss of a batch from the private loader, "
                "or go in the optimizer's weight_decay."
            )


class ForwardWrapper:
    """For the private module, or for a part at `path` that the loop may call by itself."""

    def __init__(self, model: WrappedModel, module: nn.Module, path: str, method: str) -> None:
        self.model, self.module, self.path, self._method = model, module, path, method
        self._own = vars(module).get(method)
        self._bind()
        self._is_container = bool(module._modules)
        self._added: dict[str, Any] = {
            "__getstate__": partial(_plain_state, module),
            "__prepare_scriptable__": partial(_plain_twin, module),
        }
        if not path:
            self._added["zero_grad"] = partial(_zero_grad, module)
            self._added["state_dict"] = partial(_state_dict, module, module.state_dict)
            release = partial(to_standard_module, module)
            switches = partial(_pause, module, True), partial(_pause, module, False)
            vars(module).update(
                zip(_OPACUS_NAMES, (module, *[release] * 3, *switches), strict=True)
            )
        vars(module).update({**self._added, method: self})
        _WRAPPERS[module] = weakref.ref(self)

    def _bind(self) -> None:
        self._of_class = getattr(type(self.module), self._method)
        self._plain = self._own or self._of_class.__get__(self.module)
        self.inner = hugging_face.fitted(self.module, self._plain)
        self.planner = Planner(self.model, self.inner)
        self._harmless: set[tuple[bool, ...]] = set()
        update_wrapper(self, self._plain, updated=())  # libraries inspect the signature

    def follow_class(self) -> None:
        """A library may give a layer another class, or the class another forward."""
        if getattr(type(self.module), self._method) is not self._of_class:
            self._bind()

    def is_alone(self) -> bool:
        """Whether no other library has wrapped the class's forward, before or since."""
        return self._own is None and vars(self.module).get("forward") is self

    def remove(self) -> None:
        self._strip(vars(self.module))
        _WRAPPERS.pop(self.module, None)

    def _strip(self, attributes: dict[str, Any]) -> None:
        for name in self._added:
            attributes.pop(name, None)
        if attributes.get(self._method) is self:
            del attributes[self._method]
            if self._own:
                attributes[self._method] = self._own

    @property
    def __code__(self) -> types.CodeType:
        return self._plain.__code__  # torch.export names its graph from this

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model is a plain one."""
        return _plain_forward, (self.module, self._own)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        if model.running:
            return self.inner(*args, **kwargs)
        self.follow_class()
        passive = model.paused or not torch.is_grad_enabled()
        if passive or torch.compiler.is_exporting() or torch.jit.is_tracing():
            inner, model.schedules.evaluated = self._plain, True
            if (
                self._is_container
                and not is_dynamo_compiling()
                and eval_frame.get_eval_frame_callback()
            ):
                return with_frame(inner)(*args, **kwargs)
            if not (is_dynamo_compiling() or model.paused):
                return self._unrecorded(args, kwargs)
            return inner(*args, **kwargs)
        if is_dynamo_compiling():
            graph_break(_OWN_GRAPH)
        callback = eval_frame.set_eval_frame(None)
        try:
            if callback:
                count_as_compiled()
                model.tell_of_compiling()
            return model.call(self, (args, kwargs))
        finally:
            eval_frame.set_eval_frame(callback)

    def _unrecorded(self, args: Any, kwargs: Any) -> Any:
        """As for evaluation. The first such call in each mode is watched for writes."""
        modes = tuple(part.training for part in self.module.modules())
        model, traced = self.model, torch.compiler.is_exporting() or torch.jit.is_tracing()
        watch = model.may_run_alone and not (model.consumer.sampler.trusted or model.evaluating)
        if modes in self._harmless or traced or not watch:
            return self._plain(*args, **kwargs)
        model.evaluating = True
        try:
            result = without_data_writes(self.module, self._plain, args, kwargs)
        finally:
            model.evaluating = False
        self._harmless.add(modes)
        return result


never_compile(ForwardWrapper.__call__, nor_its_calls=False)


def _wrapper_of(module: nn.Module) -> ForwardWrapper | None:
    return _WRAPPERS.get(module, lambda: None)()


def private_models(module: nn.Module) -> list[WrappedModel]:
    """Those that stand in for the module or any part of it."""
    found = filter(None, map(_wrapper_of, module.modules()))
    return list(dict.fromkeys(wrapper.model for wrapper in found))


def to_standard_module(module: nn.Module) -> nn.Module:
    """Undoes make_private."""
    models = private_models(module)
    for model in models:
        model.release()
    for own in (module, *(model.module for model in models)):
        if vars(own).get("_module") is own:
            for name in _OPACUS_NAMES:
                vars(own).pop(name, None)
    return module


def _pause(module: nn.Module, paused: bool) -> None:
    for model in private_models(module):
        model.paused = paused
        model.grads.pause()


@uncompiled
def _zero_grad(module: nn.Module, set_to_none: bool = True) -> None:
    if wrapper := _wrapper_of(module):
        wrapper.model.consumer.zero_grad()
        wrapper.model.grads.reset()
    type(module).zero_grad(module, set_to_none)


def _state_dict(module: nn.Module, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if wrapper := _wrapper_of(module):
        wrapper.model.check_before_saving()
    return plain(*args, **kwargs)


def _plain_state(module: nn.Module) -> Any:
    if wrapper := _wrapper_of(module):
        if not wrapper.path:
            wrapper.model.check_before_saving()
            keep_data_out_of_pickles(module)
        wrapper.model.forget_activations()
    state = dict(type(module).__getstate__(module))  # type: ignore[call-overload]
    if wrapper:
        wrapper._strip(state)
    return without_data(state)


def _plain_twin(module: nn.Module) -> nn.Module:
    """With the same weights, for TorchScript, which reads the source of forward."""
    if _wrapper_of(module) is None:
        return module
    shared = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    return to_standard_module(copy.deepcopy(module, shared))


def _plain_forward(module: nn.Module, own: Callable[..., Any] | None) -> Callable[..., Any]:
    return own or types.MethodType(type(module).forward, module)
