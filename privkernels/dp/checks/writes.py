"""Keeps data out of a private model in the calls that are not recorded, and out of its pickles."""

import contextlib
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


def without_data(attributes: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes, less the inputs and activations that its forward pass has kept."""

    def kept(value: Any) -> Any:
        if isinstance(value, Tracked):
            return None if value._ref.node.data else value
        return None if isinstance(value, Tensor) and holds_data(value) else value

    own = (name for name in attributes if name not in ("_parameters", "_buffers", "_modules"))
    return attributes | {name: map_leaves(kept, attributes[name]) for name in own}
