"""Keeps data out of a private model in the calls that are not recorded, and out of its pickles."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .errors import PrivacyError
from .loop.state import holds_data, mark_data
from .loop.tape import Tracked
from .per_example.sandbox import Sandbox, same
from .per_example.trees import map_leaves, tensors, with_tensors


def without_data_writes(
    module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Calls `forward`, and refuses if that wrote its inputs into the module's saved state.

    A write that is the same for other inputs, as a counter's or a spectral norm's, is no such one.
    """
    sandbox, before = Sandbox(module), _state(module)
    result = forward(*args, **kwargs)
    after = _state(module)
    written = [name for name in after if name not in before or not same(before[name], after[name])]
    if not written:
        return result
    sandbox.restore()
    with torch._C.DisableTorchFunctionSubclass(), sandbox.run(), contextlib.suppress(Exception):
        call = with_tensors((args, kwargs), [*map(_changed, tensors((args, kwargs)))])
        forward(*call[0], **call[1])  # which may fail on such inputs
        other = _state(module)
        written = [name for name in written if not same(after[name], other[name])]
    if not written:
        return forward(*args, **kwargs)
    for name, parameter in module.named_parameters():
        if name in written:  # which, unlike a buffer, cannot be put back
            mark_data(parameter)
    raise PrivacyError(
        f"this call writes {written[0]} from its inputs, without noise. Keep such layers in eval "
        "mode, and set their statistics from public data before make_private.",
        section="data-in-the-model",
    )


def _state(module: nn.Module) -> dict[str, Tensor]:
    """Copies of the buffers that are saved, and checksums of the parameters."""
    with torch._C.DisableTorchFunctionSubclass():
        state = {name: p.detach().sum() for name, p in module.named_parameters()}
        for path, part in module.named_modules():
            for name, buffer in part.named_buffers(recurse=False):
                if name not in part._non_persistent_buffers_set:
                    state[f"{path}.{name}".lstrip(".")] = buffer.clone()
    return state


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
