"""Dropout whose masks are as secret as the noise."""

import torch
from torch import Tensor

from ...ops._dispatch import host_kernels


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """F.dropout from ChaCha20. On the CPU, torch's own makes a whole mask from a 32-bit seed.

    The key comes from torch's generator, so that a checkpointed block draws its mask again.
    """
    if p == 0 or (not training and 0 < p <= 1):
        return input
    if not (training and 0 < p < 1 and input.is_cpu and input.numel()):
        return torch.nn.functional.dropout(input, p, training, inplace)
    key = torch.empty(5, dtype=torch.int64, device="cpu").random_(-(2**63), None)
    mask = host_kernels("privkernels.ops.layers").dropout_mask(key, p, input)
    return input.mul_(mask) if inplace else input * mask
