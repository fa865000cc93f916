"""How close reconstructions are. Images are [B, C, H, W] in [0, 1]; there is one value for each."""

from torch import Tensor

from ...models.inversion import ssims


def ssim(a: Tensor, b: Tensor) -> Tensor:
    return ssims(a.double(), b.double())[0]


def oriented(guess: Tensor, image: Tensor) -> Tensor:
    """Each guess or its negative, whichever is closer. Anyone can read a negative."""
    as_it_is, negated = ssims(guess.double(), image.double())
    return guess.where((as_it_is >= negated).view(-1, 1, 1, 1), 1 - guess)


def psnr(a: Tensor, b: Tensor) -> Tensor:
    """In decibels, and at most 100."""
    return -10 * (a.double() - b).square().flatten(1).mean(1).clamp(min=1e-10).log10()
