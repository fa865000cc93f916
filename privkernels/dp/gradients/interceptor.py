"""Sees every torch call of a model, and picks out those that consume a trainable parameter."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import PrivacyError
from ..trees import operands
from .collector import Weight
from .plan import Func, Key, name_of

# These take only a dtype or a shape from their other tensor.
FIRST_ONLY = {Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.reshape_as, Tensor.expand_as}
_OPERATORS = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor")
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
METADATA = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point} | {
    getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad")
}
# These hand Python a truth value, and these the values themselves.
BRANCHES = {Tensor.__bool__, Tensor.__contains__, Tensor.equal, Tensor.allclose, Tensor.is_nonzero}
BRANCHES |= {torch.equal, torch.allclose, torch.is_nonzero}
READS = {Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
READS |= {Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__complex__}


@functools.cache
def undispatched(func: Any) -> Func:
    """A Python function of torch's that runs its body under the current mode, not the handler."""
    scope = {**func.__globals__, "has_torch_function": lambda _: False}
    twin = types.FunctionType(func.__code__, scope, func.__name__, func.__defaults__)
    twin.__kwdefaults__ = func.__kwdefaults__
    return twin


def mutates(func: Func) -> bool:
    name = name_of(func)
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


def results(func: Func, args: tuple[Any, ...], result: Any) -> list[Tensor]:
    return [args[0]] if func is Tensor.__setitem__ else operands(result)


def weights_of(parameters: list[Tensor]) -> dict[int, Weight]:
    return {id(p): Weight(p, (index,)) for index, p in enumerate(parameters)}


class Interceptor(TorchFunctionMode):
    def __init__(self, weights: dict[int, Weight]) -> None:
        """`weights` are the parameters', from `weights_of`."""
        super().__init__()
        self.sources = weights.copy()

    def __torch_function__(
        self, func: Func, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in METADATA:
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward or func is torch.autograd.backward:
            with self:  # look inside: the former is linear layers, the latter may rerun checkpoints
                return undispatched(func)(*args, **kwargs)
        if func in _REFUSALS:
            _REFUSALS[func](*args, **kwargs)
        tensors = operands(*(args[:1] if func in FIRST_ONLY else (*args, *kwargs.values())))
        roots = [
            root for t in tensors if id(t) in self.sources for root in self.sources[id(t)].roots
        ]
        if not roots:
            return self.other(func, args, kwargs, tensors)
        return self.consume((func, tuple(sorted(set(roots)))), args, kwargs, tensors)

    def other(self, func: Func, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        return func(*args, **kwargs)

    def consume(self, key: Key, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        raise NotImplementedError

    def derive(self, key: Key, args: Any, kwargs: Any) -> Any:
        """Runs a call on parameters alone, and follows its results as sources."""
        # Kept out of any checkpoint, since these graphs are differentiated after the rest.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            result = key[0](*args, **kwargs)
        self.follow([t for t in results(key[0], args, result) if t.requires_grad], key)
        return result

    def follow(self, outputs: list[Tensor], key: Key) -> None:
        for tensor in outputs:
            if not isinstance(tensor, torch.nn.Parameter):
                self.sources[id(tensor)] = Weight(tensor, key[1])

    def new_gradient_routes(self, func: Func, args: Any, result: Any) -> bool:
        outputs = results(func, args, result)
        return any(
            t.requires_grad and (mutates(func) or id(t) not in self.sources) for t in outputs
        )


def _refuse_batch_statistics(
    input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, *_: Any, **__: Any,
) -> None:  # fmt: skip
    """Without running statistics it may be standardising a weight, which the probe can tell."""
    if training and running_mean is not None:
        raise PrivacyError(
            "BatchNorm in training mode mixes the examples of a batch: use GroupNorm "
            "(ModuleValidator.fix does that), or keep the layer in eval mode"
        )


def _refuse_max_norm(*_: Any, max_norm: float | None = None, **__: Any) -> None:
    if max_norm is not None:
        raise PrivacyError(
            "an embedding with max_norm rewrites the rows that the data names, without noise: "
            "remove max_norm"
        )


_REFUSALS: dict[Func, Callable[..., None]] = {
    F.batch_norm: _refuse_batch_statistics,
    F.embedding: _refuse_max_norm,
    F.embedding_bag: _refuse_max_norm,
}
WATCHED = {*_REFUSALS, F.multi_head_attention_forward, torch.autograd.backward}
