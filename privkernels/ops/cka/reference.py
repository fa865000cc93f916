import torch
from torch import Tensor

from .._checks import compute_dtype

RESOLVED = 2.0**-10  # a result this much smaller than its terms has too few digits in float32


def features(layer: Tensor) -> Tensor:
    return layer.unsqueeze(-1).flatten(1)


def sq_distances(gram: Tensor) -> Tensor:
    sq_norms = gram.diagonal()
    return (sq_norms[:, None] + sq_norms - 2 * gram).clamp(min=0)


def median(values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of the two middle values, and their flat indices."""
    ordered, order = values.flatten().sort()
    middle = slice((len(order) - 1) // 2, len(order) // 2 + 1)
    return ordered[middle].mean(), order[middle]


def exponents(distances: Tensor, middle: Tensor, bandwidth: float) -> Tensor:
    """A zero median leaves the kernel's limit: one for equal samples and zero for the rest."""
    return (distances / middle / (-2 * bandwidth**2)).where(distances != 0, 0)


def rbf_from_linear(gram: Tensor, bandwidth: float) -> Tensor:
    """NaN if the Gram matrix has too few digits for the distances that matter."""
    distances = sq_distances(gram)
    middle = median(distances)[0]
    resolved = 2 * bandwidth**2 * middle > RESOLVED * gram.diagonal().max()
    return exponents(distances, middle, bandwidth).exp().where(resolved, torch.nan)


def _centre(grams: Tensor, unbiased: bool) -> Tensor:
    """[..., n, n], in place. Returns roughly the norms of what it subtracted."""
    n, diagonal = grams.shape[-1], grams.diagonal(0, -2, -1)
    if unbiased:
        diagonal.zero_()
    sums = grams.sum(-1, keepdim=True)
    shifts = (sums - sums.sum(-2, keepdim=True) / (2 * (n - unbiased))) / (n - 2 * unbiased)
    grams.sub_(shifts).sub_(shifts.mT)
    if unbiased:
        diagonal.zero_()
    return sums.norm(dim=(-2, -1)) / n**0.5


def centre(grams: Tensor, unbiased: bool) -> Tensor:
    """The same, with NaN for a matrix that is left with too few digits."""
    removed = _centre(grams, unbiased)
    lost = grams.norm(dim=(-2, -1)) <= RESOLVED * removed + 1e-12
    return grams.masked_fill_(lost[..., None, None], torch.nan)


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


def centred_gram(layer: Tensor, bandwidth: float | None, unbiased: bool) -> tuple[Tensor, Tensor]:
    """In float64 and of size about one, and the power of two whose square it was multiplied by."""
    x, scale = standardised(layer)
    gram = x @ x.T
    if bandwidth is not None:
        distances = sq_distances(gram)
        powers = exponents(distances, median(distances)[0], bandwidth)
        # Centring removes the constant, which would leave a wide kernel no digits.
        gram, scale = powers.expm1() if bandwidth > 1 else powers.exp(), torch.ones_like(scale)
    if unbiased:
        gram.diagonal().zero_()
    root = power_of_two_against(gram.abs().max().sqrt()).minimum(2.0**1022 / scale)
    removed = _centre(gram.mul_(root).mul_(root), unbiased)
    # What is left of a matrix that should have vanished is rounding.
    return gram.masked_fill_(gram.norm() < 2.0**-44 * removed, 0), scale * root


def centred_grams(
    layers: list[Tensor], bandwidth: float | None, unbiased: bool
) -> tuple[Tensor, Tensor]:
    """[n, ...] each -> [L, n, n] and scales [L]. Other back ends may give up on a matrix and put
    NaN in it; their scales hold for the linear kernel only."""
    grams, scales = zip(*(centred_gram(x, bandwidth, unbiased) for x in layers), strict=True)
    return torch.stack(grams).to(compute_dtype(*layers)), torch.stack(scales)


def gram_products(grams: Tensor) -> Tensor:
    flat = grams.flatten(1).double()
    return flat @ flat.T
