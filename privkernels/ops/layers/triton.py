from collections.abc import Sequence

from torch import Tensor

from .._checks import compute_dtype
from . import triton_convolution, triton_embedding, triton_normalisation, triton_schedule
from . import triton_outer as outer
from .reference import Pair
from .weights import Weights

conv_grads = triton_convolution.conv_grads
conv_sq_norm = triton_convolution.conv_sq_norm
embedding_sq_norm = triton_embedding.embedding_sq_norm
layer_norm_grads = triton_normalisation.layer_norm_grads
group_norm_grads = triton_normalisation.group_norm_grads
token_sums = triton_schedule.token_sums
outer_sq_norms = outer.sq_norms


def ghost_sq_norm(x: Tensor, g: Tensor) -> Tensor:
    return outer.sq_norms([(g, x)], exact=True)


def outer_sums(pairs: Sequence[Pair], weights: Weights) -> list[Tensor]:
    return outer.weighted_sums(pairs, weights.factors)


def outer_grads(left: Tensor, right: Tensor) -> Tensor:
    ones = left.new_ones(left.shape[0], dtype=compute_dtype(left, right))
    return outer.weighted_sums([(left, right)], ones, each=True)[0]
