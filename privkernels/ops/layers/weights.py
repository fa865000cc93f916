"""The examples' clipping factors, applied in float32 or wider."""

from dataclasses import dataclass

import torch
from torch import Tensor


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Comparing the dtypes costs a tenth of asking torch."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


@dataclass
class Weights:
    """Each example's factor. Examples outside `finite` must be masked, since 0 * NaN is NaN."""

    factors: Tensor
    finite: Tensor | None

    def to(self, device: torch.device) -> "Weights":
        if self.factors.device == device:
            return self
        return Weights(
            self.factors.to(device), None if self.finite is None else self.finite.to(device)
        )

    def of(self, index: slice | Tensor) -> "Weights":
        return Weights(self.factors[index], None if self.finite is None else self.finite[index])

    def mask(self, tensor: Tensor) -> Tensor:
        if self.finite is None:
            return wide(tensor)
        return wide(tensor).where(self.finite.view(-1, *[1] * (tensor.ndim - 1)), 0)

    def scale(self, tensor: Tensor) -> Tensor:
        tensor = self.mask(tensor)
        return tensor * cast(self.factors, tensor.dtype).view(-1, *[1] * (tensor.ndim - 1))

    def scale_smaller(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        if a.dtype != b.dtype and torch.float64 in (a.dtype, b.dtype):
            a, b = a.double(), b.double()
        if a.numel() <= b.numel():
            return self.scale(a), self.mask(b)
        return self.mask(a), self.scale(b)
