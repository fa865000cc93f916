"""CKA's gradient in torch, which is one matrix product for each layer."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._dispatch import full_precision
from .matrices import features, inverse_norms, power_of_two_against, standardised, through_rbf

BLOCK_VALUES = 1 << 19
Blocks = Callable[[], Iterable[tuple[slice, Tensor]]]


class Comparison(NamedTuple):
    """What the gradient needs from the forward pass."""

    products: Tensor  # the centred Gram matrices' inner products, in float64
    grams: Tensor  # those matrices
    scales: Tensor  # for each, the power of two whose square was needed to keep it in range
    notes: Tensor  # a back end's own, for each layer: here whether it was done in float64


def _blocks(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Centred and scaled columns, a block at a time so that the layer is never copied whole."""
    width = max(256, BLOCK_VALUES // len(x))
    for start in range(0, x.shape[1], width):
        columns = slice(start, start + width)
        block = (x[:, columns] - x[0, columns].to(dtype)).mul_(scale)
        yield columns, block.sub_(block.mean(0))


def _pull_back(
    grad: Tensor, blocks: Blocks, unit: Tensor, scale: Tensor, bandwidth: float | None, out: Tensor
) -> None:
    """`blocks` gives the features times `unit`; `grad` is of their Gram matrix times scale²."""
    if bandwidth is None:
        grad = grad * (scale / unit) * (scale / unit)
    else:
        gram = torch.zeros_like(grad)
        for _, block in blocks():
            gram.addmm_(block, block.T)
        grad = through_rbf(grad, gram, bandwidth, scale)
    for columns, block in blocks():
        out[:, columns] = (grad @ block).mul_(2 * unit)


def _layer_gradient(
    layer: Tensor,
    grams: Tensor,
    mix: Tensor,
    scale: Tensor,
    redone: Tensor,
    bandwidth: float | None,
) -> Tensor:
    """`mix` weights the centred Gram matrices; centring is a projection, so it drops out."""
    x, unit = features(layer), scale
    out = x.new_empty(x.shape)
    with full_precision():
        grad = (mix @ grams.flatten(1)).view_as(grams[0])
        if redone:
            wide, unit = standardised(x)
            _pull_back(grad.double(), lambda: [(slice(None), wide)], unit, scale, bandwidth, out)
        else:
            if bandwidth is not None:
                unit = power_of_two_against(
                    (x.amax(0).to(grad.dtype) / 2 - x.amin(0).to(grad.dtype) / 2).max()
                )
            _pull_back(grad, lambda: _blocks(x, unit, grad.dtype), unit, scale, bandwidth, out)
    return out.view(layer.shape)


def gradients(
    layers: list[Tensor],
    wanted: list[int],
    grad: Tensor,
    found: Comparison,
    bandwidth: float | None,
) -> list[Tensor]:
    weights, inverse = torch.zeros_like(found.products), inverse_norms(found.products)
    weights[: len(grad), len(grad) % len(layers) :] = grad
    weights = ((weights + weights.T) * inverse[:, None] * inverse).fill_diagonal_(0)
    through_norms = (weights * found.products).sum(1) * inverse * inverse
    mixes = (weights - through_norms.diag()).to(found.grams.dtype)
    return [
        _layer_gradient(
            layers[i], found.grams, mixes[i], found.scales[i], found.notes[i], bandwidth
        )
        for i in wanted
    ]
