"""CKA's gradient. It is one matrix product per layer, so every back end leaves it to torch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .reference import features, median, rbf, sq_distances

BLOCK_VALUES = 1 << 19


def _standardised(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Centred and scaled columns, a block at a time so that the layer is never copied whole."""
    width = max(256, BLOCK_VALUES // len(x))
    for start in range(0, x.shape[1], width):
        columns = slice(start, start + width)
        block = x[:, columns] - x[0, columns].to(dtype)
        yield columns, block.sub_(block.mean(0)).mul_(scale)


def _through_rbf(grad: Tensor, gram: Tensor, bandwidth: float) -> Tensor:
    """From the gradient of the RBF kernel matrix to that of the linear one beneath it."""
    distances = sq_distances(gram)
    middle, where = median(distances)
    rate = torch.where(middle > 0, -1 / (2 * bandwidth**2 * middle), 0)
    grad = grad * rbf(distances, middle, bandwidth) * rate
    through_median = -(grad * distances).sum() / middle.where(middle > 0, 1) / len(where)
    grad.view(-1).index_add_(0, where, through_median.expand(len(where)))
    grad = grad + grad.T
    return grad.sum(1).diag() - grad


def layer_gradient(
    layer: Tensor, grams: Tensor, mix: Tensor, scale: Tensor, bandwidth: float | None
) -> Tensor:
    """`mix` weights the centred Gram matrices; centring is a projection, so it drops out."""
    x, scale = features(layer), scale.to(grams.dtype)
    out = x.new_empty(x.shape)
    with torch.autocast(x.device.type, enabled=False):
        grad = (mix @ grams.flatten(1)).view_as(grams[0])
        if bandwidth is not None:
            gram = torch.zeros_like(grad)
            for _, block in _standardised(x, scale, grams.dtype):
                gram.addmm_(block, block.T)
            grad = _through_rbf(grad, gram, bandwidth)
        for columns, block in _standardised(x, scale, grams.dtype):
            out[:, columns] = (grad @ block).mul_(2 * scale)
    return out.view(layer.shape)
