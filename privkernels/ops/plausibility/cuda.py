from torch import Tensor

from .._dispatch import kernels, without_cuda
from .._gpu.cuda_streaming import streaming
from . import reference

log_ratios = streaming.log_ratios
count_similar = reference.count_similar


def pairwise_sqdist(x: Tensor, y: Tensor, out: Tensor) -> None:
    kernels(__name__.rpartition(".")[0], x.device, without_cuda(x.device)).pairwise_sqdist(
        x, y, out
    )
