from collections.abc import Sequence

import torch
from torch import Tensor

from .._checks import new_result
from .._native import run
from . import reference
from .reference import ConvGeometry, Pair
from .weights import Weights

outer_grads = reference.outer_grads
segment_grads, segment_sum = reference.segment_grads, reference.segment_sum
# Multiply-adds. Our kernel spares the calls around a product, but within a step torch's is faster
# on operands that have left the cache: it took a Xeon's GPT step from 1.21 to 1.17 times plain.
LARGE_PRODUCT = 2**24


def _norms(kernel: str, x: Tensor, *args: object) -> Tensor:
    out = x.new_empty(x.shape[0], dtype=torch.float64)
    run(kernel, x, *args, out)
    return out


def _grads(kernel: str, shape: tuple[int, ...], x: Tensor, g: Tensor, *args: object) -> Tensor:
    out = new_result(shape, x, g)
    run(kernel, x, g, *args, out)
    return out


def ghost_sq_norm(x: Tensor, g: Tensor) -> Tensor:
    return outer_sq_norms([(g, x)])


def segment_sq_norms(x: Tensor, g: Tensor, offsets: Tensor) -> Tensor:
    return reference.segment_sq_norms(x, g, offsets, ghost_sq_norm)


def outer_sq_norms(pairs: Sequence[Pair]) -> Tensor:
    out = pairs[0][0].new_empty(pairs[0][0].shape[0], dtype=torch.float64)
    run("outer_sq_norms", *zip(*pairs, strict=True), out)
    return out


def outer_sums(pairs: Sequence[Pair], weights: Weights) -> list[Tensor]:
    sums, small = [], []
    for left, right in pairs:
        shape = left.shape[2], right.shape[2]
        if left.numel() * shape[1] < LARGE_PRODUCT:
            sums.append(new_result(shape, left, right))
            small.append((left, right, sums[-1]))
        else:
            sums += reference.outer_sums([(left, right)], weights)
    if small:
        run("outer_sums", *zip(*small, strict=True), weights.factors.double().contiguous())
    return sums


def token_sums(grads: Sequence[Tensor]) -> list[Tensor]:
    sums = [new_result(g.shape[::2], g) for g in grads]
    run("token_sums", grads, sums)
    return sums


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


def dropout_mask(key: Tensor, p: float, like: Tensor) -> Tensor:
    mask = torch.empty_like(like, memory_format=torch.contiguous_format)
    run("dropout_mask", key, p, mask)
    return mask
