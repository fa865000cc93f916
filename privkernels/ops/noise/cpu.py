import torch
from torch import Tensor

from .._native import run
from .reference import Bands


def keystream(key: Tensor, first_block: int, blocks: int) -> Tensor:
    words = key.new_empty(8 * blocks, dtype=torch.int64)
    run("keystream", key, first_block, words)
    return words


def add_noise(
    tensors: list[Tensor],
    std: float,
    scale: float,
    key: Tensor,
    start: int = 0,
    earlier: Bands = (),
) -> None:
    run("add_noise", tensors, std, scale, key, start, earlier)
