import torch
from torch import Tensor

from .._checks import compute_dtype
from .._native import run
from . import gradient, matrices, reference
from .gradient import Comparison

gradients = gradient.gradients


def compare(
    layers: list[Tensor], rows: int, bandwidth: float | None, unbiased: bool
) -> tuple[Tensor, Comparison]:
    count, n = len(layers), layers[0].shape[0]
    grams = layers[0].new_empty((count, n, n), dtype=compute_dtype(*layers))
    scales = grams.new_empty(count, dtype=torch.float64)
    products = scales.new_empty((count, count))
    run("centred_grams", layers, bandwidth, unbiased, grams, scales)
    run("gram_products", grams, products)
    if bandwidth is not None:
        scales.fill_(1)
    redone = products.diagonal().isnan()  # the kernel's sign of too few digits
    if lost := [i for i, flag in enumerate(redone.tolist()) if flag]:
        for i in lost:
            grams[i], scales[i] = reference.centred_gram(layers[i], bandwidth, unbiased)
        run("gram_products", grams, products)
    cka = matrices.similarities(products, rows).to(grams.dtype)
    return cka, Comparison(products, grams, scales, redone.double())
