"""x is a layer's input and g its output's gradient. Norms are float64 [B]."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import grad as nn_grad

from .._checks import compute_dtype
from .weights import Weights


class ConvGeometry(NamedTuple):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


def ghost_sq_norm(x: Tensor, g: Tensor) -> Tensor:
    """[B, T, d], [B, T, p]."""
    x, g = x.double(), g.double()
    if x.shape[1] ** 2 < x.shape[2] * g.shape[2]:
        return ((x @ x.mT) * (g @ g.mT)).sum((1, 2)).clamp(min=0)
    return (g.mT @ x).square().sum((1, 2))


def weighted_outer(left: Tensor, right: Tensor, weights: Weights) -> Tensor:
    """[B, T, p], [B, T, d] -> the weighted sum of left^T right."""
    left, right = weights.scale_smaller(left, right)
    return left.flatten(0, 1).T @ right.flatten(0, 1)


def conv_grads(x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    """[B, C, ...], [B, P, ...] -> [B, P, C / groups, *kernel]."""
    kernel, stride, padding, dilation, groups = geometry
    dtype, batch = compute_dtype(x, g), x.shape[0]
    shape = (batch * g.shape[1], x.shape[1] // groups, *kernel)
    weight_grad = getattr(nn_grad, f"conv{len(kernel)}d_weight")
    # Each example becomes a group of channels.
    x, g = x.to(dtype).flatten(0, 1)[None], g.to(dtype).flatten(0, 1)[None]
    grads = weight_grad(x, shape, g, stride, padding, dilation, batch * groups)
    return grads.unflatten(0, (batch, -1))


def conv_sq_norm(x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    return conv_grads(x.double(), g, geometry).flatten(1).square().sum(1)


def embedding_sq_norm(ids: Tensor, g: Tensor) -> Tensor:
    """int64 [B, T], negative to skip a token; [B, T, d]."""
    g = g.double().where(ids[..., None] >= 0, 0)
    return ((ids[:, :, None] == ids[:, None]) * (g @ g.mT)).sum((1, 2)).clamp(min=0)


def layer_norm_grads(x: Tensor, g: Tensor, eps: float, centre: bool) -> Tensor:
    """[B, T, d] twice -> [2, B, d] for the weight and the bias. Uncentred is RMSNorm."""
    x, g = x.to(compute_dtype(x, g)), g.to(compute_dtype(x, g))
    normalised = (F.layer_norm if centre else F.rms_norm)(x, x.shape[2:], eps=eps)
    return torch.stack([(g * normalised).sum(1), g.sum(1)])


def group_norm_grads(x: Tensor, g: Tensor, groups: int, eps: float) -> Tensor:
    """[B, C, S] twice -> [2, B, C]."""
    x, g = x.to(compute_dtype(x, g)), g.to(compute_dtype(x, g))
    return torch.stack([(g * torch.group_norm(x, groups, eps=eps)).sum(2), g.sum(2)])
