"""Copies to a GPU that do not wait for it."""

import torch
from torch import Tensor


def sent(tensor: Tensor, device: torch.device | str) -> Tensor:
    """As `tensor.to(device)`, which would first wait for all the work that the GPU has queued."""
    mapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)  # vmap cannot pin
    if mapped or not tensor.is_cpu or torch.device(device).type == "cpu":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)
