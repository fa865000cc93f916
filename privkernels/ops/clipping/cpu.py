import torch
from torch import Tensor

from .._native import run
from .reference import gain


def clip_and_noise(
    grads: list[Tensor], max_norm: float, std: float, key: Tensor, sums: list[Tensor]
) -> None:
    run("clip_and_noise", grads, max_norm, gain(max_norm), std, key, sums)


def sq_norms(grads: list[Tensor]) -> Tensor:
    out = grads[0].new_empty(grads[0].shape[0], dtype=torch.float64)
    run("sq_norms", grads, out)
    return out


def weighted_sums(grads: list[Tensor], factors: Tensor, sums: list[Tensor]) -> None:
    run("weighted_sums", grads, factors, sums)
