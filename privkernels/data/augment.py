"""Resizes images, and augments them from one random seed per image. A private run keeps the seeds
secret."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.transfer import sent
from . import spill
from .lazy import Lazy


def resized(images: Any, side: int) -> Any:
    """[N, C, H, W] -> [N, C, side, side], of the same type."""

    def change(part: np.ndarray) -> np.ndarray:
        values = torch.from_numpy(part.astype(np.float32))
        values = F.interpolate(values, (side, side), mode="bilinear", antialias=True)
        return (values if part.dtype.kind == "f" else values.round()).numpy().astype(part.dtype)

    if images.shape[2:] == (side, side):
        return images
    each = images.shape[1], side, side
    if isinstance(images, Lazy):
        return dataclasses.replace(images, fetch=lambda *a: change(images.fetch(*a)), each=each)
    rows = max(1, 2**22 // math.prod(each))
    parts = (change(images[start : start + rows]) for start in range(0, len(images), rows))
    return spill.gather(parts, images.dtype, (len(images), *each))


def shift_and_flip(images: Tensor, seeds: np.ndarray) -> Tensor:
    """Moves each of [B, C, H, W] by up to an eighth of its side, and mirrors half of them. The
    result is laid out channels last."""
    count, _, height, width = images.shape
    reach = min(height, width) // 8
    parts = torch.from_numpy(seeds.view(np.uint16).astype(np.int64).reshape(count, 4))
    parts = sent(parts, images.device)
    rows = torch.arange(height, device=images.device) + parts[:, :1] % (2 * reach + 1)
    columns = torch.arange(width, device=images.device) + parts[:, 1:2] % (2 * reach + 1)
    columns = columns.where(parts[:, 2:3] % 2 == 0, columns.flip(1))
    padded = F.pad(images, [reach] * 4, mode="reflect")
    examples = torch.arange(count, device=images.device)[:, None, None]
    return padded[examples, :, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)
