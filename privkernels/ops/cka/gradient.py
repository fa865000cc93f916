"""CKA's gradient. It is one matrix product per layer, so every back end leaves it to torch."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from .._dispatch import full_precision
from .reference import exponents, features, median, power_of_two_against, sq_distances, standardised

BLOCK_VALUES = 1 << 19
Blocks = Callable[[], Iterable[tuple[slice, Tensor]]]


def _blocks(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Centred and scaled columns, a block at a time so that the layer is never copied whole."""
    width = max(256, BLOCK_VALUES // len(x))
    for start in range(0, x.shape[1], width):
        columns = slice(start, start + width)
        block = (x[:, columns] - x[0, columns].to(dtype)).mul_(scale)
        yield columns, block.sub_(block.mean(0))


def _through_rbf(grad: Tensor, gram: Tensor, bandwidth: float, gain: Tensor) -> Tensor:
    """From the gradient of gain² times the RBF kernel matrix to that of the linear one."""
    distances = sq_distances(gram)
    middle, where = median(distances)
    kernel = exponents(distances, middle, bandwidth).exp().where(distances != 0, 0)
    grad = (grad * (kernel * gain / (-2 * bandwidth**2) * gain) / middle).where(middle > 0, 0)
    through_median = -(grad * distances).sum() / middle.where(middle > 0, 1) / len(where)
    grad.view(-1).index_add_(0, where, through_median.expand(len(where)))
    grad = grad + grad.T
    return grad.sum(1).diag() - grad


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
        grad = _through_rbf(grad, gram, bandwidth, scale)
    for columns, block in blocks():
        out[:, columns] = (grad @ block).mul_(2 * unit)


def layer_gradient(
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
