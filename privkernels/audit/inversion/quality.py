"""How close reconstructions are. Images are [B, C, H, W] in [0, 1]; there is one value for each."""

import torch
import torch.nn.functional as F
from torch import Tensor


def ssim(a: Tensor, b: Tensor) -> Tensor:
    """With a Gaussian window of σ = 1.5 and 11 pixels, or as many as fit."""
    side = min(11, (min(a.shape[2:]) - 1) // 2 * 2 + 1)
    bell = (-((torch.arange(side, device=a.device) - side // 2).double() ** 2) / 4.5).softmax(0)

    def mean(values: Tensor) -> Tensor:
        return F.conv2d(values.flatten(0, 1)[:, None], bell.outer(bell)[None, None])

    a, b = a.double(), b.double()
    mean_a, mean_b = mean(a), mean(b)
    squares, product = mean_a**2 + mean_b**2, mean_a * mean_b
    light = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * (mean(a * b) - product) + 0.03**2) / (mean(a * a + b * b) - squares + 0.03**2)
    return (light * structure).view(len(a), -1).mean(1)


def psnr(a: Tensor, b: Tensor) -> Tensor:
    """In decibels, and at most 100."""
    return -10 * (a.double() - b).square().flatten(1).mean(1).clamp(min=1e-10).log10()
