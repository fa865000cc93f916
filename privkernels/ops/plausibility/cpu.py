import torch
from torch import Tensor

from .._native import run
from .reference import COUNTINGS


def pairwise_sqdist(x: Tensor, y: Tensor, out: Tensor) -> None:
    run("pairwise_sqdist", x, y, out)


def log_ratios(
    noisy: list[Tensor], seed: list[Tensor], others: list[Tensor], sigma: float, out: Tensor
) -> None:
    run("log_ratios", noisy, seed, others, sigma, out)


def count_similar(ratios: Tensor, gamma: float, counting: str, offset: float) -> Tensor:
    count = run("count_similar", ratios, gamma, COUNTINGS.index(counting), offset)
    return ratios.new_full((), count, dtype=torch.int64)
