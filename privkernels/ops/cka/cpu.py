import torch
from torch import Tensor

from .._checks import compute_dtype
from .._native import run


def centred_grams(
    layers: list[Tensor], bandwidth: float | None, unbiased: bool
) -> tuple[Tensor, Tensor]:
    n = layers[0].shape[0]
    grams = layers[0].new_empty((len(layers), n, n), dtype=compute_dtype(*layers))
    scales = grams.new_empty(len(layers), dtype=torch.float64)
    run("centred_grams", layers, bandwidth, unbiased, grams, scales)
    return grams, scales


def gram_products(grams: Tensor) -> Tensor:
    products = grams.new_empty((len(grams), len(grams)), dtype=torch.float64)
    run("gram_products", grams, products)
    return products
