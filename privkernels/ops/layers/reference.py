"""x is a layer's input and g its output's gradient. Norms are float64 [B]."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import grad as nn_grad

from .._checks import compute_dtype
from ..noise.reference import chacha20
from .weights import Weights, cast

Pair = tuple[Tensor, Tensor]  # left [B, T, p] and right [B, T, d], for a weight [p, d]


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


def segment_sq_norms(
    x: Tensor, g: Tensor, offsets: Tensor, norm: Callable[[Tensor, Tensor], Tensor] = ghost_sq_norm
) -> Tensor:
    """[N, d], [N, p] and int64 [B + 1]. Neighbours of equal length go to `norm` as one batch."""
    norms, start = [], 0
    for length, same in itertools.groupby(offsets.diff().tolist()):
        count = len(list(same))
        views = (t[start : start + count * length].unflatten(0, (count, length)) for t in (x, g))
        norms.append(norm(*views) if length else x.new_zeros(count, dtype=torch.float64))
        start += count * length
    return torch.cat(norms)


def segment_grads(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """[B, p, d]: each segment's left^T right, from [N, p] and [N, d]."""
    dtype, lengths = compute_dtype(left, right), offsets.diff().tolist()
    out = left.new_empty(len(lengths), left.shape[1], right.shape[1], dtype=dtype)
    lefts, rights = cast(left, dtype).T.split(lengths, 1), cast(right, dtype).split(lengths)
    for own_left, own_right, grad in zip(lefts, rights, out.unbind(), strict=True):
        torch.mm(own_left, own_right, out=grad)
    return out


def segment_sum(left: Tensor, right: Tensor, offsets: Tensor, weights: Weights) -> Tensor:
    """[p, d]: the weighted sum of those."""
    owners = torch.repeat_interleave(offsets.diff(), output_size=len(left))
    left, right = weights.of(owners).scale_smaller(left, right)
    return left.T @ right


def outer_sq_norms(pairs: Sequence[Pair]) -> Tensor:
    """The squared norm of left^T right, added up over the pairs, of which there is at least one."""
    return torch.stack([ghost_sq_norm(right, left) for left, right in pairs]).sum(0)


def outer_sums(pairs: Sequence[Pair], weights: Weights) -> list[Tensor]:
    """For each pair [p, d], the weighted sum of left^T right."""
    scaled = (weights.scale_smaller(left, right) for left, right in pairs)
    return [left.flatten(0, 1).T @ right.flatten(0, 1) for left, right in scaled]


def outer_grads(left: Tensor, right: Tensor) -> Tensor:
    """[B, p, d]: left^T right."""
    dtype = compute_dtype(left, right)
    return cast(left, dtype).mT @ cast(right, dtype)


def token_sums(grads: Sequence[Tensor]) -> list[Tensor]:
    """[B, T, p] each -> [B, p] each, the gradients of biases."""
    return [g.sum(1, dtype=compute_dtype(g)) for g in grads]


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


def dropout_mask(key: Tensor, p: float, like: Tensor) -> Tensor:
    """0 with probability p, otherwise 1 / (1 - p). For the CPU alone."""
    blocks = torch.arange(16 * -(-like.numel() // 256), device=like.device)
    words = chacha20(key, blocks).unflatten(1, (-1, 16)).transpose(0, 1).flatten()
    kept = words[: like.numel()].view(like.shape) >= min(int(p * 2**32), 2**32 - 1)
    return (kept.to(compute_dtype(like)) * (1 / (1 - p))).to(like.dtype)
