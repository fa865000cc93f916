import math

import torch
from torch import Tensor

from .._checks import compute_dtype
from ..noise.reference import noised

NO_KEY = torch.zeros(5, dtype=torch.int64, device="cpu")  # for a standard deviation of zero


def margin(dtype: torch.dtype) -> float:
    """Clipping aims this far under the bound, which covers every rounding on the way."""
    return 1 - (2.0**-44 if dtype == torch.float64 else 2.0**-20)


def gain(max_norm: float) -> float:
    """The kernels sum in units that put the bound above 2³¹, where no finite row's factor can
    underflow. A power of two changes no digit of the sums, the noise or the grid."""
    return math.ldexp(1, max(0, 32 - math.frexp(max_norm)[1]))


def _rows(grads: list[Tensor]) -> Tensor:
    return torch.cat([grad.unsqueeze(-1).flatten(1).double() for grad in grads], 1)


def sq_norms(grads: list[Tensor]) -> Tensor:
    return _rows(grads).square().sum(1)


def norms(grads: list[Tensor]) -> Tensor:
    rows = torch.nn.functional.pad(_rows(grads), (0, 1))  # or an empty row would have no maximum
    size = rows.abs().amax(1)
    return (size * (rows / size[:, None]).norm(dim=1)).where((size > 0) & size.isfinite(), size)


def clip_and_sum(grads: list[Tensor], max_norm: float, sums: list[Tensor]) -> Tensor:
    """Returns the norms."""
    clip_and_noise(grads, max_norm, 0.0, NO_KEY, sums)
    return norms(grads)


def clip_and_noise(
    grads: list[Tensor], max_norm: float, std: float, key: Tensor, sums: list[Tensor]
) -> None:
    rows = _rows(grads)
    if not rows.shape[1]:
        return
    rows = rows.where(rows.isfinite().all(1, keepdim=True), 0)
    size = rows.abs().amax(1, keepdim=True)  # squares, norms and factors can leave the range
    directions = rows / size.where(size > 0, 1)
    longest = max_norm * margin(compute_dtype(*grads)) / directions.norm(dim=1, keepdim=True)
    total = rows.where(size <= longest, directions * longest).sum(0)
    position = 0
    for out, part in zip(sums, total.split([out.numel() for out in sums]), strict=True):
        out.copy_(noised(part, std, key, position).view(out.shape))
        position += out.numel()


def weighted_sums(grads: list[Tensor], factors: Tensor, sums: list[Tensor]) -> None:
    for grad, out in zip(grads, sums, strict=True):
        out.copy_((factors @ _rows([grad]).where(factors[:, None] != 0, 0)).view(out.shape))
