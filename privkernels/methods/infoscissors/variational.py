"""The device's small attackers: q(x | r), q(y | z), and a decoder that is trained on SSIM.

All standardise what they see. Otherwise the network could fool them by shrinking or shifting its
features, which hides nothing.
"""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from ...models.blocks import as_map, pooled
from ...models.inversion import Decoder, ssims

GRID = 4  # z is pooled over at most this many regions each way


def _standardised(features: Tensor) -> Tensor:
    if features.numel() == features.shape[1]:  # one value of each channel has no spread
        return features * 0
    return F.batch_norm(features, None, None, training=True)


class _Attacker(nn.Module):
    standardised = staticmethod(_standardised)  # several ranks replace it


class Adversary(_Attacker):
    """A convolutional decoder, which sees through what a linear one cannot."""

    def __init__(self, r: Tensor, x: Tensor) -> None:
        super().__init__()
        self.decoder = Decoder(r, x.shape[1:], width=48, depth=1)

    def forward(self, r: Tensor, x: Tensor) -> Tensor:
        """Each image's SSIM with its reconstruction, or with the negative of that."""
        low, high = x.amin((1, 2, 3), keepdim=True), x.amax((1, 2, 3), keepdim=True)
        guess = self.decoder(self.standardised(as_map(r)))
        return ssims(guess, (x - low) / (high - low + 1e-6)).amax(0)


class Generator(_Attacker):
    """One linear layer: a convolution, if both sides have a grid."""

    def __init__(self, r: Tensor, x: Tensor) -> None:
        super().__init__()
        _, channels, *grid = as_map(r).shape
        self._shape, self._on_grid = x.shape[1:], x.ndim == 4 and min(grid) > 1
        if self._on_grid:
            scale = math.ceil(max(x.shape[2] / grid[0], x.shape[3] / grid[1]))
            conv = nn.Conv2d(channels, x.shape[1] * scale**2, 3, padding=1)
            self.layer = nn.Sequential(conv, nn.PixelShuffle(scale))
        else:
            self.layer = nn.Sequential(nn.Flatten(), nn.Linear(r[0].numel(), x[0].numel()))

    def forward(self, r: Tensor) -> Tensor:
        means = self.layer(self.standardised(as_map(r)))
        if self._on_grid and means.shape[2:] != self._shape[1:]:
            means = F.interpolate(means, self._shape[1:], mode="bilinear")
        return means.reshape(-1, *self._shape)


class LabelGuesser(_Attacker):
    def __init__(self, z: Tensor, classes: int) -> None:
        super().__init__()
        hidden = nn.Linear(pooled(z, GRID).shape[1], 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()
        self.layers = nn.Sequential(*hidden, nn.Linear(128, classes))

    def forward(self, z: Tensor) -> Tensor:
        return self.layers(self.standardised(pooled(z, GRID).to(self.layers[0].weight.dtype)))  # type: ignore[arg-type]
