"""Records a call of a model with no mode, once a watched call has shown that to be enough.

A mode costs a fifth of a step, and most of the calls that it sees need nothing from it. Here the
parameters, buffers and inputs take a subclass of Tensor for the call, so that torch hands over only
the calls that take one of them. So does whatever is computed from them without a gradient, since
mixing the inputs would make no autograd node. The rest is summed up by the count of those nodes.
"""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...runtime import torch_internals
from ..randomness.dropout import dropout
from ..trees import operands
from .collector import Collector
from .interceptor import BRANCHES, METADATA, READS, results
from .plan import Func, Plan, name_of
from .recorder import PLAIN_KINDS, Recorder

# The calls on marked tensors, the branches that were taken on them, and the autograd nodes made.
Fingerprint = tuple[Hashable, ...]
_SAMPLERS = ("rand", "bernoulli", "uniform", "normal", "multinomial", "exponential", "_sample")


class _Active(threading.local):
    recorder: "SparseRecorder | None" = None


_active = _Active()


def _hand_over(cls: type, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    with torch_internals.no_subclass_dispatch():
        if func in METADATA or (recorder := _active.recorder) is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        return recorder.take(func, args, kwargs or {})


class _MarkedTensor(Tensor):
    __torch_function__: Any = classmethod(_hand_over)


class _MarkedParameter(nn.Parameter):
    __torch_function__: Any = classmethod(_hand_over)


PLAIN_KINDS.update((_MarkedTensor, _MarkedParameter))


class Marks:
    """A model's tensors that can take a mark, and its dropout layers that need our own masks."""

    def __init__(self, state: list[Tensor], modules: list[nn.Module]) -> None:
        self.parameters = [tensor for tensor in state if type(tensor) is nn.Parameter]
        self.buffers = [tensor for tensor in state if type(tensor) is Tensor]
        on_cpu = any(tensor.is_cpu for tensor in state)
        layers = (module for module in modules if type(module) is nn.Dropout and on_cpu)
        self.dropouts = [layer for layer in layers if layer.p and "forward" not in vars(layer)]

    @contextlib.contextmanager
    def dropping(self, forward: Any) -> Iterator[None]:
        """The dropout layers call forward(layer, input)."""
        for layer in self.dropouts:
            vars(layer)["forward"] = partial(forward, layer)
        try:
            yield
        finally:
            for layer in self.dropouts:
                del vars(layer)["forward"]


class _Fingerprinting(Recorder):
    def __init__(self, plan: Plan, collector: Collector, marks: Marks) -> None:
        super().__init__(plan, collector)
        self._marks, self._taken = marks, list[Hashable]()
        self.fingerprint: Fingerprint = ()

    def _mark(self, tensor: Tensor) -> None:
        raise NotImplementedError

    def _note(self, func: Func, args: Any, result: Any) -> None:
        self._taken.append((func, result) if func in BRANCHES else func)
        for tensor in results(func, args, result):
            if type(tensor) is Tensor and (not tensor.requires_grad or id(tensor) in self.sources):
                self._mark(tensor)

    def _finish(self) -> None:
        self.fingerprint = (*self._taken, torch_internals.sequence_number() - self.first_node)


class Rehearsal(_Fingerprinting):
    """Watches every call, and finds the fingerprint that a sparse recording would give."""

    def __init__(self, plan: Plan, collector: Collector, marks: Marks) -> None:
        super().__init__(plan, collector, marks)
        self._marked = WeakIdKeyDictionary()
        self._of_activations = WeakIdKeyDictionary()  # or of random draws, with no gradient
        self._listening = self._in_dropout = False
        self.needs_mode = False  # for a call that a sparse recording would miss

    def run(self, forward: Any, call: Any, inputs: list[Tensor]) -> Any:
        for tensor in (*self._marks.parameters, *self._marks.buffers, *inputs):
            self._mark(tensor)
        self._listening = True
        try:
            with self._marks.dropping(self._dropout), self:
                return forward(*call[0], **call[1])
        finally:
            self._listening = False
            self._finish()

    def _mark(self, tensor: Tensor) -> None:
        self._marked[tensor] = True

    def _dropout(self, layer: nn.Dropout, input: Tensor) -> Tensor:
        self._in_dropout = True
        try:
            return F.dropout(input, layer.p, layer.training, layer.inplace)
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
        marks, kinds, before = self._marks, [type(tensor) for tensor in inputs], _active.recorder
        self.hold = None
        _set_class(marks.parameters, _MarkedParameter)
        _set_class([*marks.buffers, *inputs], _MarkedTensor)
        _active.recorder = self
        try:
            with marks.dropping(self._dropout), torch_internals.with_torch_function():
                return forward(*call[0], **call[1])
        finally:
            _active.recorder = before
            _set_class(marks.parameters, nn.Parameter)
            _set_class(marks.buffers, Tensor)
            for tensor, kind in zip(inputs, kinds, strict=True):
                tensor.__class__ = kind
            self._finish()

    def take(self, func: Func, args: Any, kwargs: Any) -> Any:
        for value in args:
            if (shortcut := self.plan.shortcuts.get(id(value))) is not None:
                if (result := self.repeat(shortcut, func, args, kwargs)) is not None:
                    self._taken.append(func)
                    return result
                break
        result = self.__torch_function__(func, (), args, kwargs)
        self._note(func, args, result)
        return result

    def _mark(self, tensor: Tensor) -> None:
        tensor.__class__ = _MarkedTensor

    def _dropout(self, layer: nn.Dropout, input: Tensor) -> Tensor:
        if type(input) is not Tensor:  # so it is handed over in any case
            return F.dropout(input, layer.p, layer.training, layer.inplace)
        return dropout(input, layer.p, layer.training, layer.inplace)


def unmark(outputs: list[Tensor]) -> None:
    _set_class([tensor for tensor in outputs if type(tensor) is _MarkedTensor], Tensor)


def _set_class(tensors: list[Any], kind: type) -> None:
    for tensor in tensors:
        tensor.__class__ = kind
