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


def gradients(
    layers: list[Tensor],
    wanted: list[int],
    grad: Tensor,
    found: Comparison,
    bandwidth: float | None,
    out: Tensor,
) -> None:
    """A centred Gram matrix's gradient is a mix of them all. Centring is a projection, so it drops
    out. `out` takes the wanted layers' gradients end to end."""
    weights, inverse = torch.zeros_like(found.products), inverse_norms(found.products)
    weights[: len(grad), len(grad) % len(layers) :] = grad
    weights = ((weights + weights.T) * inverse[:, None] * inverse).fill_diagonal_(0)
    through_norms = (weights * found.products).sum(1) * inverse * inverse
    mixes = (weights - through_norms.diag()).to(found.grams.dtype)
    with full_precision():
        for i, part in zip(wanted, out.split([layers[i].numel() for i in wanted]), strict=True):
            x, mix = features(layers[i]), torch.tensordot(mixes[i], found.grams, 1)
            _of_layer(x, mix, found.scales[i], bool(found.notes[i]), bandwidth, part.view(x.shape))


def _of_layer(
    x: Tensor, mix: Tensor, scale: Tensor, redone: bool, bandwidth: float | None, out: Tensor
) -> None:
    if redone:
        wide, unit = standardised(x)
        _pull_back(mix.double(), lambda: [(slice(None), wide)], unit, scale, bandwidth, out)
        return
    unit = scale
    if bandwidth is not None:
        half_ranges = x.amax(0).to(mix.dtype) / 2 - x.amin(0).to(mix.dtype) / 2
        unit = power_of_two_against(half_ranges.max())
    _pull_back(mix, lambda: _blocks(x, unit, mix.dtype), unit, scale, bandwidth, out)
