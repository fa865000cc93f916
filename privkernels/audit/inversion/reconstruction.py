"""Attacks from the head's output r back to the image."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.blocks import as_map
from ...models.inversion import Decoder, ssims
from .learning import Standardiser, descend, learn

WIDTH = 32
MOST_EQUATIONS = 60_000
SMOOTHNESS = (0.0, 1.0)  # weights of total variation that the white-box attacker tries


class _Tiles:
    """An image as one tile of pixels for each position of r."""

    def __init__(self, r: Tensor, images: Tensor) -> None:
        self._size, grid = images.shape[2:], r.shape[2:]
        self._scale = math.ceil(max(self._size[0] / grid[0], self._size[1] / grid[1]))
        self._padded = torch.Size(side * self._scale for side in grid)

    @staticmethod
    def _resized(images: Tensor, size: torch.Size) -> Tensor:
        return images if images.shape[2:] == size else F.interpolate(images, size, mode="bilinear")

    def cut(self, images: Tensor) -> Tensor:
        return F.pixel_unshuffle(self._resized(images, self._padded), self._scale)

    def join(self, tiles: Tensor) -> Tensor:
        return self._resized(F.pixel_shuffle(tiles, self._scale), self._size)


class _Decoder(nn.Module):
    """A linear path, which undoes a convolution quickly, beside a deeper one with a wide view."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.deep = nn.Sequential(
            nn.Conv2d(inputs, WIDTH, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(WIDTH, WIDTH, 3, padding=2, dilation=2),
            nn.ReLU(),
            nn.Conv2d(WIDTH, outputs, 3, padding=1),
        )
        nn.init.zeros_(self.linear.weight)

    def forward(self, r: Tensor) -> Tensor:
        return self.linear(r) + self.deep(r)


def decoder(
    known: Tensor, images: Tensor, victims: Tensor, steps: int, *, standardise: bool = True
) -> Tensor:
    """Black box: a network fitted to the attacker's own pairs of r and image."""
    known, victims = as_map(known), as_map(victims)
    scale = Standardiser(known) if standardise else lambda r: r
    tiles = _Tiles(known, images)
    targets = tiles.cut(images - 0.5)
    network = _Decoder(known.shape[1], targets.shape[1])
    learn(network, F.mse_loss, scale(known), targets, steps, 16, 5e-3)
    return tiles.join(network(scale(victims))) + 0.5


def ssim_decoder(
    head: Callable[[Tensor], Tensor], images: Tensor, victims: Tensor, steps: int
) -> Tensor:
    """A larger network, trained on the score itself. It runs the head on every batch, mirrored at
    random, so that it cannot overfit any noise."""
    with torch.no_grad():
        scale = Standardiser(as_map(head(images[:256])))
    places = as_map(victims).shape[2:].numel()
    width = 96 if places <= 64 else 48 if places <= 256 else 32
    network = Decoder(victims, images.shape[1:], width, depth=2)

    def loss(shown: Tensor) -> Tensor:
        shown = shown.where(torch.rand_like(shown[:, :1, :1, :1]) < 0.5, shown.flip(3))
        with torch.no_grad():
            r = scale(as_map(head(shown)))
        return -ssims(network(r), shown).amax(0).mean()

    descend(
        network.to(images.device),
        lambda: loss(images[torch.randint(len(images), (32,))]),
        steps,
        2e-3,
    )
    return network(scale(as_map(victims)))


def least_squares(known: Tensor, images: Tensor, victims: Tensor, steps: int) -> Tensor:
    """Black box: the best linear map from a neighbourhood of r to its tile, in closed form."""
    known, victims = as_map(known), as_map(victims)
    scale, tiles, positions = Standardiser(known), _Tiles(known, images), known.shape[2:].numel()
    side = 1 if positions == 1 else 5 if known.shape[1] <= 32 else 3

    def patches(r: Tensor) -> Tensor:
        return F.pad(F.unfold(scale(r), side, padding=side // 2).mT, (0, 1), value=1.0)

    gram = moments = torch.zeros((), dtype=torch.float64, device=known.device)
    share = min(1, MOST_EQUATIONS / (len(known) * positions))
    for r, own in zip(known.split(32), images.split(32), strict=True):
        a, b = patches(r).flatten(0, 1), tiles.cut(own).flatten(2).mT.flatten(0, 1)
        kept = torch.randperm(len(a))[: math.ceil(share * len(a))]
        a, b = a[kept].double(), b[kept].double()
        gram, moments = gram + a.T @ a, moments + a.T @ b
    # Little damping where equations abound, since faint directions may carry the picture.
    gram.diagonal().add_(1e-2 * len(gram) * min(1, 10 * len(gram) / gram[-1, -1].item()))
    solution = torch.linalg.solve(gram, moments).float()
    found = torch.cat([patches(r) @ solution for r in victims.split(32)])
    return tiles.join(found.mT.unflatten(2, known.shape[2:]))


def rmle(
    head: Callable[[Tensor], Tensor], victims: Tensor, shape: torch.Size, steps: int, smooth: float
) -> Tensor:
    """White box: descends on an image until the head's output matches."""
    # Not flat grey, on which a head of edge filters and ReLUs has no gradient.
    guess = victims.new_empty(len(victims), *shape).uniform_(0.3, 0.7).requires_grad_()
    optimizer = torch.optim.Adam([guess], 0.05)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, steps)
    scale = Standardiser(as_map(victims))
    target = scale(as_map(victims))
    for _ in range(steps):
        loss = F.mse_loss(scale(as_map(head(guess))), target)
        roughness = guess.diff(dim=2).square().mean() + guess.diff(dim=3).square().mean()
        (guess.grad,) = torch.autograd.grad(len(guess) * (loss + smooth * roughness), guess)
        optimizer.step()
        schedule.step()
        guess.detach().clamp_(0, 1)
    return guess.detach()


BLACK_BOX = {"decoder": decoder, "least_squares": least_squares}
