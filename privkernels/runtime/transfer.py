"""Copies to a GPU that do not wait for it, and training data that stays there."""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..ops._gpu.capture import capturing, pinned
from . import torch_internals
from .memory import total_bytes

DATA_SHARE = 0.2  # of a GPU's memory, for all the data that is kept on it

# A host tensor's copy on a GPU, for as long as the tensor lives. A teacher and its student, or the
# trials of a search, share the one copy.
_kept = WeakTensorKeyDictionary()


def sent(tensor: Tensor, device: torch.device | str) -> Tensor:
    """As `tensor.to(device)`, which would first wait for all the work that the GPU has queued."""
    if not tensor.is_cpu or torch.device(device).type == "cpu":
        return tensor.to(device)
    if torch_internals.functorch.is_functorch_wrapped_tensor(tensor):
        return _SentUnderVmap.apply(tensor, device)
    return pinned(tensor).to(device, non_blocking=True)


class _SentUnderVmap(torch.autograd.Function):
    """vmap cannot pin, so this sends the tensor that it wraps. That is data, with no gradient."""

    @staticmethod
    def forward(tensor: Tensor, device: torch.device | str) -> Tensor:
        return sent(tensor, device)

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: Tensor) -> None:
        pass

    @staticmethod
    def vmap(
        info: object, dims: tuple[int, None], tensor: Tensor, device: torch.device | str
    ) -> tuple[Tensor, int]:
        return sent(tensor, device), dims[0]


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def prefetched(tensor: Tensor, device: torch.device) -> Tensor:
    """As `sent`, for a batch of inputs. The host runs ahead of the GPU, so on a stream of its own
    the copy takes place while the batch before is still being computed."""
    under_vmap = torch_internals.functorch.is_functorch_wrapped_tensor(tensor)
    if device.type != "cuda" or not tensor.is_cpu or under_vmap or capturing():
        return sent(tensor, device)
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        copy = sent(tensor, device)
    computing.wait_stream(copying)
    copy.record_stream(computing)  # or the next batch could be given its memory too soon
    return copy


def keep_on(device: torch.device, data: Tensor) -> None:
    """Copies `data` to a GPU for `take`, if it fits. It must not be written to afterwards."""
    if device.type == "cpu" or not data.is_cpu or data in _kept:
        return
    held = sum(copy.nbytes for copy in _kept.values() if copy.device == device)
    if held + data.nbytes <= DATA_SHARE * total_bytes(device):
        _kept[data] = data.to(device)


def take(data: Tensor, rows: np.ndarray | Tensor) -> Tensor:
    """`data[rows]`: on the GPU if the data is kept there, and otherwise where the data is."""
    data = _kept.get(data, data)
    # A third quicker than indexing.
    return data.index_select(0, sent(torch.as_tensor(rows, device="cpu").long(), data.device))
