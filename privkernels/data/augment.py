"""Image augmentation from given random words, so that a private run can keep them secret."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.transfer import sent


def shift_and_flip(images: Tensor, words: np.ndarray) -> Tensor:
    """Moves each of [B, C, H, W] by up to an eighth of its side, and mirrors half of them."""
    count, _, height, width = images.shape
    reach = min(height, width) // 8
    parts = torch.from_numpy(words.view(np.uint16).astype(np.int64).reshape(count, 4))
    parts = sent(parts, images.device)
    rows = torch.arange(height, device=images.device) + parts[:, :1] % (2 * reach + 1)
    columns = torch.arange(width, device=images.device) + parts[:, 1:2] % (2 * reach + 1)
    columns = columns.where(parts[:, 2:3] % 2 == 0, columns.flip(1))
    padded = F.pad(images, [reach] * 4, mode="reflect")
    examples = torch.arange(count, device=images.device)[:, None, None]
    return padded[examples, :, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2).contiguous()
