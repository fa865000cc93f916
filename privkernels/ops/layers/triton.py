from collections.abc import Sequence

from torch import Tensor

from .._checks import compute_dtype
from . import (
    reference,
    triton_convolution,
    triton_embedding,
    triton_normalisation,
    triton_schedule,
    triton_segments,
)
from . import triton_outer as outer
from .reference import Pair
from .weights import Weights

# Multiply-adds from which a float32 or float64 sum outlasts several launches, and goes to cuBLAS:
# on most cards three TF32 passes are no faster.
LARGE_PRODUCT = 2**31

conv_grads = triton_convolution.conv_grads
conv_sq_norm = triton_convolution.conv_sq_norm
embedding_sq_norm = triton_embedding.embedding_sq_norm
layer_norm_grads = triton_normalisation.layer_norm_grads
group_norm_grads = triton_normalisation.group_norm_grads
token_sums = triton_schedule.token_sums
outer_sq_norms = outer.sq_norms
segment_sq_norms = triton_segments.sq_norms
segment_grads, segment_sum = triton_segments.grads, triton_segments.weighted_sum


def ghost_sq_norm(x: Tensor, g: Tensor) -> Tensor:
    return outer.sq_norms([(g, x)], exact=True)


def _suits_cublas(left: Tensor, right: Tensor) -> bool:
    return (
        left.element_size() > 2
        and left.numel() * right.shape[2] >= LARGE_PRODUCT
        and min(left.shape[2], right.shape[2]) > outer.THIN.cols
    )


def outer_sums(pairs: Sequence[Pair], weights: Weights) -> list[Tensor]:
    alone = [_suits_cublas(*pair) for pair in pairs]
    grouped = [pair for pair, apart in zip(pairs, alone, strict=True) if not apart]
    sums = iter(outer.weighted_sums(grouped, weights.factors))
    return [
        reference.outer_sums([pair], weights)[0] if apart else next(sums)
        for pair, apart in zip(pairs, alone, strict=True)
    ]


def outer_grads(left: Tensor, right: Tensor) -> Tensor:
    ones = left.new_ones(left.shape[0], dtype=compute_dtype(left, right))
    return outer.weighted_sums([(left, right)], ones, each=True)[0]
