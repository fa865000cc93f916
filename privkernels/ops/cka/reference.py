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


def centre(gram: Tensor, unbiased: bool) -> Tensor:
    n = len(gram)
    if not unbiased:
        return gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean()
    off_diagonal = 1 - torch.eye(n, dtype=gram.dtype, device=gram.device)
    gram = gram * off_diagonal
    shifts = (gram.sum(0) - gram.sum() / (2 * (n - 1))) / (n - 2)
    return (gram - shifts - shifts[:, None]) * off_diagonal


def centred_grams(
    layers: list[Tensor], bandwidth: float | None, unbiased: bool
) -> tuple[Tensor, Tensor]:
    """[n, ...] each -> [L, n, n], and the power of two that each layer was multiplied by."""
    grams, scales = [], []
    for layer in layers:
        x = features(layer).double()
        x = x - x[0]
        spread = x.abs().max() if x.numel() else x.new_zeros(())
        scales.append(spread.where(spread > 0, 1).log2().floor().neg().clamp(max=1022).exp2())
        x = (x - x.mean(0)) * scales[-1]
        gram = x @ x.T
        if bandwidth is not None:
            distances = sq_distances(gram)
            gram = rbf(distances, median(distances)[0], bandwidth)
        grams.append(centre(gram, unbiased))
    return torch.stack(grams).to(compute_dtype(*layers)), torch.stack(scales)


def gram_products(grams: Tensor) -> Tensor:
    flat = grams.flatten(1).double()
    return flat @ flat.T
