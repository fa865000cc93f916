"""Copies to a GPU that do not wait for it."""

import torch
from torch import Tensor

from ..ops._gpu.capture import pinned


def sent(tensor: Tensor, device: torch.device | str) -> Tensor:
    """As `tensor.to(device)`, which would first wait for all the work that the GPU has queued."""
    uploads = tensor.is_cpu and torch.device(device).type != "cpu"
    if not uploads or torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # vmap cannot pin
        return tensor.to(device)
    return pinned(tensor).to(device, non_blocking=True)
