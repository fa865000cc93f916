"""The noise of csrc/common, in plain PyTorch. Words are int64 with 32 bits in use."""

import math

import torch
from torch import Tensor

from .._checks import compute_dtype

MASK = 0xFFFFFFFF
CONSTANTS = [0x61707865, 0x3320646E, 0x79622D32, 0x6B206574]


def chacha20(key: Tensor, blocks: Tensor) -> Tensor:
    """Block numbers [n] -> words [16, n]."""
    words = [word & MASK for word in key.view(torch.int32).tolist()]
    start = blocks.new_tensor([*CONSTANTS, *words[:8], 0, 0, *words[8:]])
    start = start[:, None].repeat(1, len(blocks))
    start[12], start[13] = blocks & MASK, (blocks >> 32) & MASK

    def mix(total: Tensor, addend: Tensor, other: Tensor, bits: int) -> tuple[Tensor, Tensor]:
        total = (total + addend) & MASK
        other = other ^ total
        return total, (other << bits | other >> (32 - bits)) & MASK

    a, b, c, d = start.chunk(4)
    for turn in (-1, 1) * 10:  # rolling the rows turns columns into diagonals, and back
        for first, second in ((16, 12), (8, 7)):
            a, d = mix(a, b, d, first)
            c, b = mix(c, d, b, second)
        b, c, d = b.roll(turn, 0), c.roll(2 * turn, 0), d.roll(3 * turn, 0)
    return (torch.cat([a, b, c, d]) + start) & MASK


def keystream(key: Tensor, first_block: int, blocks: int) -> Tensor:
    words = chacha20(key, first_block + torch.arange(blocks, device=key.device))
    return words.T.flatten().to(torch.int32).view(torch.int64)


def gaussian(key: Tensor, position: int, count: int, layer: int, device: torch.device) -> Tensor:
    first, last = position // 256, (position + count + 255) // 256
    blocks = torch.arange(16 * first, 16 * last, device=device)
    words = chacha20(key, blocks | torch.full_like(blocks, layer) << 62)
    a, b = words[0::2], words[1::2]
    bits = (a >> 8) << 16 | (a & 0xFF) << 8 | b & 0xFF
    uniform = ((2 * bits + 1).float() * 2.0**-41).double()
    radius = (-2 * uniform.log()).sqrt()
    angle = ((b >> 8 & 0x3FFFFF).double() + 0.5) * (math.pi / 2**23)
    pairs = [angle.cos() * (1 - 2 * (b >> 31)), angle.sin() * (1 - 2 * (b >> 30 & 1))]
    values = (radius[:, None] * torch.stack(pairs, 1)).view(16, -1, 16).transpose(0, 1)
    return values.flatten()[position % 256 :][:count]


def noise_like(tensor: Tensor, key: Tensor, position: int) -> Tensor:
    layers = range(3 if tensor.dtype == torch.float64 else 1)
    parts = [
        gaussian(key, position, tensor.numel(), k, tensor.device) / 2 ** (22 * k) for k in layers
    ]
    return torch.stack(parts).sum(0).view(tensor.shape)


def add_noise(tensors: list[Tensor], std: float, scale: float, key: Tensor, start: int = 0) -> None:
    position = start
    for tensor in tensors:
        total = tensor.to(compute_dtype(tensor))
        if std and tensor.numel():
            total = total + std * noise_like(tensor, key, position).to(total.dtype)
        tensor.copy_(total * scale)
        position += tensor.numel()
