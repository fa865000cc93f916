"""Device tensors whose memory is a host tensor's."""

from typing import Any

import torch
from torch import Tensor

from ...runtime import torch_internals

NAME = "simulated"

_aten = torch.ops.aten
_CPU_KERNEL = torch_internals.DispatchKeySet(torch_internals.DispatchKey.CPU)


class _Placeholder(Tensor):
    """The one kind of tensor that Python can create on any device."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any) -> Any:  # type: ignore[override]
        return NotImplemented


def on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and value.device.type == NAME


def on_metadata(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a view or `set_`. The CPU's kernel touches no values, so it serves any device."""
    return op.redispatch(_CPU_KERNEL, *args, **kwargs)


def bind(tensor: Tensor, host: Tensor) -> Tensor:
    """Gives the device's `tensor` the memory and the shape of `host`."""
    owner = host.untyped_storage()
    storage: Any = torch_internals.storage_from_pointer(
        owner.data_ptr(), tensor.device, owner.nbytes()
    )
    storage.host = owner
    layout = host.storage_offset(), host.shape, host.stride()
    return on_metadata(_aten.set_.source_Storage_storage_offset, tensor, storage, *layout)


def as_device(host: Tensor, device: torch.device) -> Tensor:
    empty = Tensor._make_wrapper_subclass(_Placeholder, (0,), dtype=host.dtype, device=device)
    return bind(on_metadata(_aten.alias.default, empty), host)


def as_host(tensor: Tensor) -> Tensor:
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    storage: Any = tensor.untyped_storage()
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return host.set_(storage.host, tensor.storage_offset(), tensor.shape, tensor.stride())


def blank(like: Tensor, device: str) -> Tensor:
    """Memory that is never written costs nothing."""
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
