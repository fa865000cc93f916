import torch
from torch import Tensor

from .._checks import compute_dtype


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


def rbf(distances: Tensor, middle: Tensor, bandwidth: float) -> Tensor:
    """A zero median leaves the limit: one for equal samples and zero for the rest."""
    spread = (2 * bandwidth**2 * middle).clamp(min=torch.finfo(distances.dtype).tiny)
    return (-distances / spread).exp()


def rbf_from_linear(gram: Tensor, bandwidth: float) -> Tensor:
    distances = sq_distances(gram)
    return rbf(distances, median(distances)[0], bandwidth)


def centre(grams: Tensor, unbiased: bool) -> Tensor:
    """[..., n, n], in place."""
    n, diagonal = grams.shape[-1], grams.diagonal(0, -2, -1)
    if unbiased:
        diagonal.zero_()
    sums = grams.sum(-1, keepdim=True)
    shifts = (sums - sums.sum(-2, keepdim=True) / (2 * (n - unbiased))) / (n - 2 * unbiased)
    grams.sub_(shifts).sub_(shifts.mT)
    if unbiased:
        diagonal.zero_()
    return grams


def power_of_two_against(spread: Tensor) -> Tensor:
    """The scale that brings a layer's spread to about one."""
    most = 1022 if spread.dtype == torch.float64 else 126
    return spread.where(spread > 0, 1).double().log2().floor().neg().clamp(-most, most).exp2()


def centred_grams(
    layers: list[Tensor], bandwidth: float | None, unbiased: bool
) -> tuple[Tensor, Tensor]:
    """[n, ...] each -> [L, n, n], and the power of two that each layer was multiplied by."""
    grams, scales = [], []
    for layer in layers:
        x = features(layer).double()
        x = x - x[0]
        spread = x.abs().max() if x.numel() else x.new_zeros(())
        scales.append(power_of_two_against(spread))
        x = (x - x.mean(0)) * scales[-1]
        grams.append(
            centre(x @ x.T if bandwidth is None else rbf_from_linear(x @ x.T, bandwidth), unbiased)
        )
    return torch.stack(grams).to(compute_dtype(*layers)), torch.stack(scales)


def gram_products(grams: Tensor) -> Tensor:
    flat = grams.flatten(1).double()
    return flat @ flat.T
