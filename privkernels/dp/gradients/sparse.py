"""Records a call of a model with no mode, once a watched call has shown that to be enough.

A mode costs a fifth of a step, and most of the calls that it sees need nothing from it. Here the
parameters, buffers and inputs take a subclass of Tensor for the call, so that torch hands over only
the calls that take one of them. So does whatever is computed from them without a gradient, since
mixing the inputs would make no autograd node. The rest is summed up by the count of those nodes.
A library's layer whose forward is one such call goes straight to that call's shortcut.
"""

import contextlib
import threading
from abc import abstractmethod
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...runtime import torch_internals
from ..randomness.dropout import dropout
from ..trees import operands, set_class
from .collector import Collector
from .interceptor import BRANCHES, METADATA, READS, results
from .passes import Forward
from .plan import CallPlan, Func, name_of
from .recorder import PLAIN_KINDS, Recorder
from .shortcut import Shortcut

# The calls on marked tensors, the branches that were taken on them, and the autograd nodes made.
Fingerprint = tuple[Hashable, ...]
# Each one's only call, and whether its input is flattened to [tokens, features] for it.
Layers = dict[nn.Module, tuple[Shortcut, bool]]
_SAMPLERS = ("rand", "bernoulli", "uniform", "normal", "multinomial", "exponential", "_sample")


class _Active(threading.local):
    recorder: "_Fingerprinting | None" = None


_active = _Active()


def _hand_over(cls: type, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    with torch_internals.no_subclass_dispatch():
        if func in METADATA or (recorder := _active.recorder) is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        return recorder.take(func, args, kwargs or {})


def _call_layer(layer: nn.Module, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    if (recorder := _active.recorder) is None or kwargs or len(args) != 1:
        return forward(*args, **kwargs)
    return recorder.call_layer(layer, forward, args[0])


def _call_dropout(layer: nn.Dropout, input: Tensor) -> Tensor:
    drop = _active.recorder.dropout if _active.recorder else F.dropout
    return drop(input, layer.p, layer.training, layer.inplace)


def _is_library_layer(module: nn.Module) -> bool:
    """Whether its forward is known to do nothing in Python that skipping it would lose."""
    source = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    known = source.startswith("torch.nn.modules.") or source == "transformers.pytorch_utils"
    return known and not module._modules


class _MarkedTensor(Tensor):
    __torch_function__: Any = classmethod(_hand_over)


class _MarkedParameter(nn.Parameter):
    __torch_function__: Any = classmethod(_hand_over)


PLAIN_KINDS.update((_MarkedTensor, _MarkedParameter))


class Marks:
    """A model's tensors that can take a mark, and the forward methods that it has during a call.

    `forwards` are the plain ones of its trained parts.
    """

    def __init__(
        self, state: list[Tensor], modules: list[nn.Module], forwards: dict[nn.Module, Forward]
    ) -> None:
        self.parameters = [tensor for tensor in state if type(tensor) is nn.Parameter]
        self.buffers = [tensor for tensor in state if type(tensor) is Tensor]
        on_cpu = any(tensor.is_cpu for tensor in state)
        during = {
            part: partial(_call_layer, part, forward) if _is_library_layer(part) else forward
            for part, forward in forwards.items()
        }
        for part in modules:
            if on_cpu and type(part) is nn.Dropout and part.p and "forward" not in vars(part):
                during[part] = partial(_call_dropout, part)  # which needs our own masks
        self._swaps = [(vars(part), vars(part).get("forward"), own) for part, own in during.items()]

    @contextlib.contextmanager
    def calling(self, recorder: "_Fingerprinting") -> Iterator[None]:
        before, _active.recorder = _active.recorder, recorder
        for attributes, _, during in self._swaps:
            attributes["forward"] = during
        try:
            yield
        finally:
            _active.recorder = before
            for attributes, usual, _ in self._swaps:
                if usual is None:
                    del attributes["forward"]
                else:
                    attributes["forward"] = usual


class _Fingerprinting(Recorder):
    def __init__(self, plan: CallPlan, collector: Collector, marks: Marks, layers: Layers) -> None:
        super().__init__(plan, collector)
        self._marks, self.layers, self._taken = marks, layers, list[Hashable]()
        self.fingerprint: Fingerprint = ()

    @abstractmethod
    def call_layer(self, layer: nn.Module, forward: Forward, input: Any) -> Any: ...

    @abstractmethod
    def dropout(self, input: Tensor, p: float, training: bool, inplace: bool) -> Tensor: ...

    @abstractmethod
    def _mark(self, tensor: Tensor) -> None: ...

    def _shortcut(self, func: Func, args: Any, kwargs: Any) -> tuple[Shortcut | None, Any]:
        """That of an earlier call like this one, and this one's data."""
        for value in (*args, *kwargs.values()):
            if shortcut := self.plan.shortcuts.get(id(value)):
                data = shortcut.data(func, args, kwargs)
                return (None, None) if data is None else (shortcut, data)
        return None, None

    def take(self, func: Func, args: Any, kwargs: Any) -> Any:
        """A call on a marked tensor."""
        shortcut, data = self._shortcut(func, args, kwargs)
        if shortcut and (result := self.repeat(shortcut, data)) is not None:
            self._taken.append(func)
            return result
        result = self.__torch_function__(func, (), args, kwargs)
        self._note(func, args, result)
        return result

    def _note(self, func: Func, args: Any, result: Any) -> None:
        self._taken.append((func, result) if func in BRANCHES else func)
        for tensor in results(func, args, result):
            if type(tensor) is Tensor and (not tensor.requires_grad or id(tensor) in self.sources):
                self._mark(tensor)

    def _finish(self) -> None:
        self.fingerprint = (*self._taken, torch_internals.sequence_number() - self.first_node)


class Rehearsal(_Fingerprinting):
    """Watches every call, and finds the fingerprint that a sparse recording would give."""

    def __init__(self, plan: CallPlan, collector: Collector, marks: Marks) -> None:
        super().__init__(plan, collector, marks, {})
        self._calls: list[Shortcut | Func] = []
        self._marked = WeakIdKeyDictionary()
        self._of_activations = WeakIdKeyDictionary()  # or of random draws, with no gradient
        self._listening = self._in_dropout = False
        self.needs_mode = False  # for a call that a sparse recording would miss

    def run(self, forward: Any, call: Any, inputs: list[Tensor]) -> Any:
        for tensor in (*self._marks.parameters, *self._marks.buffers, *inputs):
            self._mark(tensor)
        self._listening = True
        try:
            with self._marks.calling(self), self:
                return forward(*call[0], **call[1])
        finally:
            self._listening = False
            self._finish()

    def _mark(self, tensor: Tensor) -> None:
        self._marked[tensor] = True

    def call_layer(self, layer: nn.Module, forward: Forward, input: Any) -> Any:
        start, output = len(self._calls), forward(input)
        match self._calls[start:]:
            case [Shortcut() as shortcut]:
                self.layers[layer] = shortcut, False
            case [Tensor.view, Shortcut(func=torch.addmm) as shortcut, Tensor.view]:  # GPT-2's
                self.layers[layer] = shortcut, True
        return output

    def dropout(self, input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
        self._in_dropout = True
        try:
            return F.dropout(input, p, training, inplace)
        finally:
            self._in_dropout = False

    def __torch_function__(
        self, func: Func, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in METADATA or not self._listening:
            return super().__torch_function__(func, types, args, kwargs)
        given = operands(*args, *(kwargs or {}).values())
        marked = any(tensor in self._marked for tensor in given)
        unmarked = (tensor for tensor in given if tensor not in self._marked)
        activations = any(t.requires_grad or t in self._of_activations for t in unmarked)
        interventions, self._listening = self.interventions, False
        try:
            result = super().__torch_function__(func, types, args, kwargs)
        finally:
            self._listening = True
        self._calls.append(self._shortcut(func, args, kwargs or {})[0] or func)
        if marked:
            self._note(func, args, result)
        elif not self._in_dropout:
            self.needs_mode |= self.interventions != interventions
        drawn = name_of(func).startswith(_SAMPLERS)
        for tensor in results(func, args, result) if activations or drawn else ():
            if not tensor.requires_grad:
                self._of_activations[tensor] = True
        # Python may choose by a value that it has read, and the count of nodes need not show that.
        self.needs_mode |= (marked or activations) and func in READS
        self.needs_mode |= activations and not marked and func in BRANCHES
        return result


class SparseRecorder(_Fingerprinting):
    def run(self, forward: Any, call: Any, inputs: list[Tensor]) -> Any:
        marks, kinds = self._marks, [type(tensor) for tensor in inputs]
        self.hold = None
        set_class(marks.parameters, _MarkedParameter)
        set_class([*marks.buffers, *inputs], _MarkedTensor)
        try:
            with marks.calling(self), torch_internals.with_torch_function():
                return forward(*call[0], **call[1])
        finally:
            set_class(marks.parameters, nn.Parameter)
            set_class(marks.buffers, Tensor)
            for tensor, kind in zip(inputs, kinds, strict=True):
                tensor.__class__ = kind
            self._finish()

    def call_layer(self, layer: nn.Module, forward: Forward, input: Any) -> Any:
        if layer not in self.layers or type(input) is not Tensor:
            return forward(input)
        shortcut, flat = self.layers[layer]
        with torch_internals.no_subclass_dispatch():
            output = self.repeat(shortcut, input.view(-1, input.size(-1)) if flat else input)
        if output is None:
            return forward(input)
        self._taken.append(shortcut.func)
        return output.view(*input.shape[:-1], -1) if flat else output

    def _mark(self, tensor: Tensor) -> None:
        tensor.__class__ = _MarkedTensor

    def dropout(self, input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
        drop = dropout if type(input) is Tensor else F.dropout  # which is handed over
        return drop(input, p, training, inplace)


def unmark(outputs: list[Tensor]) -> None:
    set_class([tensor for tensor in outputs if type(tensor) is _MarkedTensor], Tensor)
