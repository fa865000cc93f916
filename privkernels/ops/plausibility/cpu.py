from torch import Tensor

from .._native import run


def pairwise_sqdist(x: Tensor, y: Tensor, out: Tensor) -> None:
    run("pairwise_sqdist", x, y, out)


def log_ratios(
    noisy: list[Tensor], seed: list[Tensor], others: list[Tensor], sigma: float, out: Tensor
) -> None:
    run("log_ratios", noisy, seed, others, sigma, out)
