import torch
from torch import Tensor

from .._checks import compute_dtype
from .._native import run
from . import reference
from .reference import NO_KEY, gain


def clip_and_noise(
    grads: list[Tensor], max_norm: float, std: float, key: Tensor, sums: list[Tensor]
) -> None:
    run("clip_and_noise", grads, max_norm, gain(max_norm), std, key, sums)


def clip_and_sum(grads: list[Tensor], max_norm: float, sums: list[Tensor]) -> Tensor:
    clip_and_noise(grads, max_norm, 0.0, NO_KEY, sums)
    norms = sq_norms(grads).sqrt_()
    if compute_dtype(*grads) == torch.float64:  # whose squares can leave the range
        outside = (norms < 1e-140) | (norms > 1e140)
        norms[outside] = reference.norms([grad[outside] for grad in grads])
    return norms


def sq_norms(grads: list[Tensor]) -> Tensor:
    out = grads[0].new_empty(grads[0].shape[0], dtype=torch.float64)
    run("sq_norms", grads, out)
    return out


def weighted_sums(grads: list[Tensor], factors: Tensor, sums: list[Tensor]) -> None:
    run("weighted_sums", grads, factors, sums)
