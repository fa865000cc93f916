import torch
from torch import Tensor

from .._checks import compute_dtype
from .._native import run
from . import reference
from .reference import ConvGeometry

weighted_outer = reference.weighted_outer  # a kernel of our own measured no faster than torch's


def _norms(kernel: str, x: Tensor, *args: object) -> Tensor:
    out = x.new_empty(x.shape[0], dtype=torch.float64)
    run(kernel, x, *args, out)
    return out


def _grads(kernel: str, shape: tuple[int, ...], x: Tensor, g: Tensor, *args: object) -> Tensor:
    out = x.new_empty(shape, dtype=compute_dtype(x, g))
    run(kernel, x, g, *args, out)
    return out


def ghost_sq_norm(x: Tensor, g: Tensor) -> Tensor:
    return _norms("ghost_sq_norm", x, g)


def conv_grads(x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    shape = (*g.shape[:2], x.shape[1] // geometry.groups, *geometry.kernel)
    return _grads("conv_grads", shape, x, g, geometry)


def conv_sq_norm(x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    return _norms("conv_sq_norm", x, g, geometry)


def embedding_sq_norm(ids: Tensor, g: Tensor) -> Tensor:
    return _norms("embedding_sq_norm", ids.long().contiguous(), g)


def layer_norm_grads(x: Tensor, g: Tensor, eps: float, centre: bool) -> Tensor:
    return _grads("layer_norm_grads", (2, x.shape[0], x.shape[2]), x, g, eps, centre)


def group_norm_grads(x: Tensor, g: Tensor, groups: int, eps: float) -> Tensor:
    return _grads("group_norm_grads", (2, *x.shape[:2]), x, g, groups, eps)
