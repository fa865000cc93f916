"""Keeps data out of a private model in the calls that are not recorded, and out of its pickles."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime import torch_internals
from ...runtime.snapshot import Snapshot
from ..errors import PrivacyError
from ..trees import map_leaves, tensors, with_tensors
from .tape.memory import holds_data
from .tape.tracked import Tracked

_TORCHS_OWN = frozenset(vars(nn.Module()))


def without_data_writes(
    module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Calls `forward`, and refuses if that wrote its inputs into the module's saved state.

    A write that is the same for other inputs, as a counter's or a spectral norm's, is no such one.
    """
    before = Snapshot(module)
    result = forward(*args, **kwargs)
    if not before.written():
        return result
    after, call = Snapshot(module), (args, kwargs)
    before.restore()
    with torch_internals.no_subclass_dispatch(), contextlib.suppress(Exception):
        other = with_tensors(call, [*map(_changed, tensors(call))])
        forward(*other[0], **other[1])  # which may fail on such inputs
    if written := after.written():
        before.restore()
        raise PrivacyError(
            f"this call would write {written[0]} from its inputs, without noise. Keep such layers "
            "in eval mode, and set their statistics from public data before make_private."
        )
    after.restore()
    return result


def _changed(tensor: Tensor) -> Tensor:
    return tensor * 0.5 + 0.25 if tensor.is_floating_point() else torch.zeros_like(tensor)


def is_data(value: object) -> bool:
    """Whether it is a tensor that was computed from a private batch."""
    if isinstance(value, Tracked):
        return value._ref.node.data
    return isinstance(value, Tensor) and holds_data(value)


def without_data(attributes: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes, less the inputs and activations that it has kept."""
    changed, defaults = {}, attributes.get("_defaults", {})
    for name, value in attributes.items():
        if name not in _TORCHS_OWN:
            kept = map_leaves(lambda leaf: None if is_data(leaf) else leaf, value)
            if kept is not value:  # a metric of torchmetrics gets the state that it began with
                changed[name] = copy.deepcopy(defaults[name]) if name in defaults else kept
    return attributes | changed


def keeps_data(module: nn.Module) -> bool:
    own = vars(module)
    return any(value is not own[name] for name, value in without_data(own).items())


def keep_data_out_of_pickles(module: nn.Module) -> None:
    """For the parts that have kept some, which stays theirs to use."""
    for part in module.modules():
        if "__getstate__" not in vars(part) and keeps_data(part):
            vars(part)["__getstate__"] = functools.partial(_state_without_data, part)


def _state_without_data(module: nn.Module) -> dict[str, Any]:
    state = dict(type(module).__getstate__(module))  # type: ignore[call-overload]
    state.pop("__getstate__", None)
    return without_data(state)
