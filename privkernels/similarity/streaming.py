"""Statistics of layers over a stream of batches, in memory that does not grow with it."""

import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..ops import MinibatchCKA

Batches = Iterable[list[Tensor]]  # for each batch, every layer's output


def variances(batches: Batches) -> list[Tensor]:
    """Each feature's variance. That equals its share of all principal components, so ranking
    features by it needs no PCA."""
    count, origins, sums = 0, [], []
    for layers in batches:
        if not count:  # measured from the first example, lest a large mean swamp the sums
            origins = [layer[0].flatten().double().clone() for layer in layers]
            sums = [origin.new_zeros(2, len(origin), dtype=torch.float64) for origin in origins]
        for layer, origin, total in zip(layers, origins, sums, strict=True):
            shifted = layer.flatten(1) - origin
            total[0] += shifted.sum(0)
            total[1] += shifted.square_().sum(0)
        count += len(layers[0])
    return [(squares / count - (total / count) ** 2).clamp(min=0) for total, squares in sums]


def informative(variance: Tensor, rule: str, level: float) -> Tensor:
    """Features to keep: those over a variance, a share of them, or a share of the variance."""
    falling = variance.sort(descending=True).values
    if rule == "variance":
        count = int((falling > level).sum())
    elif rule == "fraction":
        count = round(level * len(falling))
    else:
        count = int((falling.cumsum(0) < level * falling.sum()).sum()) + 1
    return variance >= falling[min(max(count, 1), len(falling)) - 1]


def similarities(batches: Batches, names: Sequence[str], kernel: str = "linear") -> Tensor:
    """Unbiased CKA between every two layers."""
    total, used, skipped = MinibatchCKA(kernel=kernel), 0, 0
    for layers in batches:
        if len(layers[0]) < 4:
            skipped += len(layers[0])
            continue
        for name, layer in zip(names, layers, strict=True):
            if len(layer) != len(layers[0]):
                raise ValueError(f"layer {name} does not have the batch as its first dimension")
            if not layer.abs().amax().isfinite():
                raise ValueError(f"layer {name} puts out NaN or infinity")
        total.update(layers)
        used += 1
    if not used:
        raise ValueError("CKA needs a batch of at least four samples, and there was none")
    if skipped:
        warnings.warn(f"{skipped} samples were left out, in batches of under four", stacklevel=3)
    matrix = total.compute().cpu()
    for name, own in zip(names, matrix.diagonal().tolist(), strict=True):
        if not own:
            raise ValueError(f"layer {name} is constant over the samples, so it has no CKA")
    return matrix
