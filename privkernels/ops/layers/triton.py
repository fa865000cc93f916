import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import reference, triton_normalisation
from . import triton_products as products
from .reference import ConvGeometry, Pair
from .weights import Weights

layer_norm_grads = triton_normalisation.layer_norm_grads
group_norm_grads = triton_normalisation.group_norm_grads


def ghost_sq_norm(x: Tensor, g: Tensor) -> Tensor:
    return products.sq_norms(products.Operands(x[:, None], g[:, None], None, None))


def embedding_sq_norm(ids: Tensor, g: Tensor) -> Tensor:
    return products.sq_norms(
        products.Operands(ids[:, None, :, None], g[:, None], None, None), ids=True
    )


def outer_sq_norms(pairs: Sequence[Pair]) -> Tensor:
    return torch.stack([ghost_sq_norm(right, left) for left, right in pairs]).sum(0)


def outer_sums(pairs: Sequence[Pair], weights: Weights) -> list[Tensor]:
    return [_weighted_outer(left, right, weights) for left, right in pairs]


outer_grads, token_sums = reference.outer_grads, reference.token_sums


def _weighted_outer(left: Tensor, right: Tensor, weights: Weights) -> Tensor:
    # Scaling half-precision operands would round them, and widening them would give up the tensor
    # cores, so each example's product is scaled instead.
    if left.dtype == right.dtype and left.element_size() == 2 and left.shape[1] >= 16:
        return products.weighted_sum(right, left, weights.factors.contiguous())
    return reference.outer_sums([(left, right)], weights)[0]


@functools.lru_cache(maxsize=256)
def _offsets(sizes: tuple[int, ...], steps: tuple[int, ...], device: torch.device) -> Tensor:
    offsets = torch.zeros(1, dtype=torch.int64, device=device)
    for size, step in zip(sizes, steps, strict=True):
        offsets = (offsets[:, None] + torch.arange(size, device=device) * step).flatten()
    return offsets


def _patches(x: Tensor, g: Tensor, geometry: ConvGeometry) -> products.Operands:
    kernel, stride, padding, dilation, groups = geometry
    x = F.pad(x, [cells for cells in reversed(padding) for _ in range(2)]) if any(padding) else x
    x = x.unflatten(1, (groups, -1))

    def steps(multiples: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(a * b for a, b in zip(multiples, x.stride()[3:], strict=True))

    tokens = _offsets(tuple(g.shape[2:]), steps(stride), x.device)
    features = _offsets((x.shape[2], *kernel), (x.stride(2), *steps(dilation)), x.device)
    corner = x.as_strided((*x.shape[:2], 1, 1), (*x.stride()[:2], 0, 0))
    return products.Operands(corner, g.flatten(2).unflatten(1, (groups, -1)).mT, tokens, features)


def conv_grads(x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    return products.gradients(_patches(x, g, geometry)).view(*g.shape[:2], -1, *geometry.kernel)


def conv_sq_norm(x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    return products.sq_norms(_patches(x, g, geometry))
