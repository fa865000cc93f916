import torch
from torch import Tensor

from .._checks import compute_dtype
from . import gradient, matrices
from .gradient import Comparison

gradients = gradient.gradients


def centred_gram(layer: Tensor, bandwidth: float | None, unbiased: bool) -> tuple[Tensor, Tensor]:
    x, scale = matrices.standardised(layer)
    return matrices.centred(x @ x.T, scale, bandwidth, unbiased)


def compare(
    layers: list[Tensor], rows: int, bandwidth: float | None, unbiased: bool
) -> tuple[Tensor, Comparison]:
    each = [centred_gram(layer, bandwidth, unbiased) for layer in layers]
    grams, scales = (torch.stack(parts) for parts in zip(*each, strict=True))
    grams = grams.to(compute_dtype(*layers))
    flat = grams.flatten(1).double()
    products = flat @ flat.T
    cka = matrices.similarities(products, rows).to(grams.dtype)
    return cka, Comparison(products, grams, scales, torch.ones_like(scales))
