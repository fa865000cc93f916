"""The CUDA module streams the rows, and leaves the rest to Triton if the card can run it."""

from types import ModuleType

from torch import Tensor

from .._dispatch import kernels, without_cuda
from .._gpu.cuda_streaming import streaming


def _rest(like: Tensor) -> ModuleType:
    return kernels(__package__, like.device, without_cuda(like.device))


def log_ratios(
    noisy: list[Tensor], seed: list[Tensor], others: list[Tensor], sigma: float, out: Tensor
) -> None:
    _rest(out).ratios_from(streaming.ratio_sums(noisy, seed, others), sigma, out)


def count_similar(ratios: Tensor, gamma: float, counting: str, offset: float) -> Tensor:
    return _rest(ratios).count_similar(ratios, gamma, counting, offset)


def pairwise_sqdist(x: Tensor, y: Tensor, out: Tensor) -> None:
    _rest(x).pairwise_sqdist(x, y, out)
