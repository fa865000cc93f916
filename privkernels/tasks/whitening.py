"""Centres and decorrelates features. What all examples share would otherwise use up the clip norm,
and the faint directions that tell them apart would drown in the noise."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..data import spill
from ..data.statistics import Statistics
from ..models.probe import Whitening

NORM = 5.0  # of a typical whitened example. The bias's input is 1.
# Variances below this many times their mean are not lifted. Maps have many positions to go by.
FLOOR_OF_MAPS, FLOOR = 0.2, 2.0
OCTAVES = np.arange(-7, 6, 0.25)  # of a norm, around what is expected


def learn(
    x: np.ndarray,
    channels: int,
    centre: bool,
    size: int,
    units: np.ndarray | None,
    statistics: Statistics,
) -> Whitening:
    """`size` is the public number of the units, or of the rows if the statistics are exact."""
    width = x.shape[1]

    def parts(change: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        return (change(torch.from_numpy(x[part])) for part in spill.chunks(x))

    def typical_norm(change: Callable[[Tensor], Tensor], expected: float) -> float:
        """The mode, which a few counts that are mere noise cannot move."""
        norms = torch.cat([part.norm(dim=1) for part in parts(change)]).nan_to_num(0).numpy()
        bins = (expected * 2 ** (OCTAVES[1:] - 0.125)).searchsorted(norms)
        counts = statistics.histogram(bins, len(OCTAVES), units, 0.1)
        return expected * 2 ** OCTAVES[np.convolve(counts, [1, 2, 3, 2, 1], "same").argmax()]

    radius = typical_norm(lambda part: part, math.sqrt(width))
    mean = torch.zeros(width, device="cpu")
    if centre:
        mean = torch.from_numpy(statistics.total(x, units, 1.3 * radius, 0.3) / size).float()
    centred = parts(lambda part: (part - mean).unflatten(1, (channels, -1)))
    variances, axes = torch.linalg.eigh(statistics.moments(centred, len(x), units, 0.5) / size)
    # Noise alone gives eigenvalues up to this.
    doubt = math.sqrt(2 * channels) * statistics.noise(1, 0.5) / size
    floor = (FLOOR if channels == width else FLOOR_OF_MAPS) / channels + doubt
    gains = (1 + (variances - doubt).clamp(min=0) / floor) ** -0.5
    found = Whitening(mean, ((axes * gains) @ axes.T).float())
    return Whitening(mean, found.matrix * float(NORM / typical_norm(found, radius)))
