import torch
from torch import Tensor

COUNTINGS = ("simple", "bins", "clique")


def pairwise_sqdist(x: Tensor, y: Tensor, out: Tensor) -> None:
    y = y.double()
    for row, distances in zip(x, out, strict=True):
        distances.copy_((y - row).square().sum(1))


def log_ratios(
    noisy: list[Tensor], seed: list[Tensor], others: list[Tensor], sigma: float, out: Tensor
) -> None:
    out.zero_()
    for y, s, other in zip(noisy, seed, others, strict=True):
        gap, noise = s.double() - other.double(), y.double() - s.double()
        out += (gap * (gap + 2 * noise)).unsqueeze(-1).flatten(1).sum(1)
    ratios_from(out[:, None], sigma, out)


def ratios_from(partial: Tensor, sigma: float, out: Tensor) -> None:
    """From the parts of each ratio times 2σ²."""
    torch.div(partial.sum(1) / sigma / sigma, 2, out=out)


def count_similar(ratios: Tensor, gamma: float, counting: str, offset: float) -> Tensor:
    """The count, seed included, from the other batches' log ratios. NaN compares false."""
    if counting == "simple":
        return (ratios.abs() <= gamma).sum() + 1
    if counting == "bins":
        return ((ratios / gamma + offset).floor() == 0).sum() + 1
    # The fullest window of width gamma that starts at a batch and covers the seed's zero.
    ordered = (
        torch.cat([ratios.where(ratios.isfinite(), torch.inf), ratios.new_zeros(1)]).sort().values
    )
    ends = torch.searchsorted(ordered, ordered + gamma, right=True)
    sizes = ends - torch.arange(len(ordered), device=ordered.device)
    return sizes.where((ordered >= -gamma) & (ordered <= 0), 0).max()
