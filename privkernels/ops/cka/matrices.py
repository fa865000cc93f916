"""CKA's arithmetic in torch, on one n × n matrix or a stack of them."""

import torch
from torch import Tensor

RESOLVED = 2.0**-10  # a result this much smaller than its terms has too few digits in float32
VANISHED = 2.0**-44  # and one this much smaller is float64's rounding of zero
EACH = (-2, -1)


def features(layer: Tensor) -> Tensor:
    return layer.unsqueeze(-1).flatten(1)


def power_of_two_against(spread: Tensor) -> Tensor:
    """The scale that brings a layer's spread to about one."""
    most = 1022 if spread.dtype == torch.float64 else 126
    return spread.where(spread > 0, 1).double().log2().floor().neg().clamp(-most, most).exp2()


def standardised(layer: Tensor) -> tuple[Tensor, Tensor]:
    """Float64 features of size about one, and their scale. They are measured from their medians:
    one sample that stands out would move the mean, and its square then have to cancel."""
    x = features(layer).double()
    if not x.numel():
        return x, x.new_ones(())
    x = x - x.sort(0).values[x.shape[0] // 2]
    scale = power_of_two_against(x.abs().max())
    return x * scale, scale


def _sq_distances(gram: Tensor) -> Tensor:
    sq_norms = gram.diagonal(0, *EACH)
    return (sq_norms[..., None] + sq_norms[..., None, :] - 2 * gram).clamp(min=0)


def _median(values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of the two middle values as [..., 1, 1], and their flat indices."""
    ordered, order = values.flatten(-2).sort()
    middle = slice((order.shape[-1] - 1) // 2, order.shape[-1] // 2 + 1)
    return ordered[..., middle].mean(-1)[..., None, None], order[..., middle]


def _exponents(distances: Tensor, middle: Tensor, bandwidth: float) -> Tensor:
    """A zero median leaves the kernel's limit: one for equal samples and zero for the rest."""
    return (distances / middle / (-2 * bandwidth**2)).where(distances != 0, 0)


def centred(
    gram: Tensor, scale: Tensor, bandwidth: float | None, unbiased: bool
) -> tuple[Tensor, Tensor]:
    """From the float64 Gram matrix of features times `scale`, which it overwrites, to the centred
    kernel matrix at a size of about one, and the power of two whose square brought it there."""
    if bandwidth is not None:
        distances = _sq_distances(gram)
        powers = _exponents(distances, _median(distances)[0], bandwidth)
        # Centring removes the constant, which would leave a wide kernel no digits.
        gram, scale = powers.expm1() if bandwidth > 1 else powers.exp(), torch.ones_like(scale)
    n, diagonal = gram.shape[-1], gram.diagonal(0, *EACH)
    if unbiased:
        diagonal.zero_()
    root = power_of_two_against(gram.abs().amax(EACH).sqrt()).minimum(2.0**1022 / scale)
    sums = gram.mul_(root[..., None, None]).mul_(root[..., None, None]).sum(-1, keepdim=True)
    shifts = (sums - sums.sum(-2, keepdim=True) / (2 * (n - unbiased))) / (n - 2 * unbiased)
    gram.sub_(shifts).sub_(shifts.mT)
    if unbiased:
        diagonal.zero_()
    vanished = gram.norm(dim=EACH) < VANISHED / n**0.5 * sums.norm(dim=EACH)
    return gram.masked_fill_(vanished[..., None, None], 0), scale * root


def through_rbf(grad: Tensor, gram: Tensor, bandwidth: float, gain: Tensor) -> Tensor:
    """From the gradient of gain² times the RBF kernel matrix to that of the linear one."""
    distances, gain = _sq_distances(gram), gain[..., None, None].to(grad.dtype)
    middle, where = _median(distances)
    kernel = _exponents(distances, middle, bandwidth).exp().where(distances != 0, 0)
    grad = (grad * (kernel * gain / (-2 * bandwidth**2) * gain) / middle).where(middle > 0, 0)
    through_median = (grad * distances).sum(EACH, keepdim=True) / middle.where(middle > 0, 1)
    shares = (through_median[..., 0] / -where.shape[-1]).expand(where.shape)
    grad = grad.flatten(-2).scatter_add(-1, where, shares).view(grad.shape)
    grad = grad + grad.mT
    return grad.sum(-1).diag_embed() - grad


def inverse_norms(products: Tensor) -> Tensor:
    """Zero for a constant layer."""
    sq_norms = products.diagonal()
    return sq_norms.masked_fill(sq_norms == 0, torch.inf).rsqrt()


def similarities(products: Tensor, rows: int) -> Tensor:
    """Of the first `rows` layers with the others, or with themselves if there are no others."""
    inverse, first = inverse_norms(products), rows % len(products)
    return products[:rows, first:] * inverse[:rows, None] * inverse[first:]
