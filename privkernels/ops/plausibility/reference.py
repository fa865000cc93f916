from torch import Tensor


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
        out += (gap * (gap + 2 * noise)).unsqueeze(-1).flatten(1).sum(1) / (2 * sigma**2)
