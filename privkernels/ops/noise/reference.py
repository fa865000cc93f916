"""The noise of csrc/common, in plain PyTorch. Words are int64 with 32 bits in use."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Bands = Sequence[tuple[Tensor, float]]  # the keys of earlier draws, and their weights
MASK = 0xFFFFFFFF
CONSTANTS = [0x61707865, 0x3320646E, 0x79622D32, 0x6B206574]
TAIL_BITS, LEVELS, LEVEL_SHIFT, GRID_BITS = 16, 32, 59, 10  # as in csrc/common/gaussian.h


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


def exponents(key: Tensor, blocks: Tensor, words: Tensor, level: int = 0) -> Tensor:
    """The words [16, n] of these blocks at one level -> each pair's -ln u, [8, n]."""
    a, b = words[0::2], words[1::2]
    result = -(((a << 8 | b & 0xFF).double() + 0.5) * 2.0**-40).log()
    in_tail = a >> (32 - TAIL_BITS) == 0
    if level + 1 < LEVELS and (some := in_tail.any(0)).any():
        name = torch.full_like(blocks[some], level + 1) << LEVEL_SHIFT
        deeper = exponents(key, blocks[some], chacha20(key, blocks[some] | name), level + 1)
        result[:, some] = (deeper + TAIL_BITS * math.log(2)).where(
            in_tail[:, some], result[:, some]
        )
    return result


def gaussian(key: Tensor, position: int, count: int, device: torch.device) -> Tensor:
    first, last = position // 256, (position + count + 255) // 256
    blocks = torch.arange(16 * first, 16 * last, device=device)
    words = chacha20(key, blocks)
    radius, b = (2 * exponents(key, blocks, words)).sqrt(), words[1::2]
    angle = ((b >> 8 & 0x3FFFFF).double() + 0.5) * (math.pi / 2**23)
    pairs = [angle.cos() * (1 - 2 * (b >> 31)), angle.sin() * (1 - 2 * (b >> 30 & 1))]
    values = (radius[:, None] * torch.stack(pairs, 1)).view(16, -1, 16).transpose(0, 1)
    return values.flatten()[position % 256 :][:count]


def grid_step(std: float) -> float:
    """What noised values are multiples of: the greatest power of two within std / 1024."""
    return max(math.ldexp(0.5, math.frexp(std)[1] - GRID_BITS), math.ulp(0))


def noised(values: Tensor, std: float, key: Tensor, position: int, earlier: Bands = ()) -> Tensor:
    """values + noise on the grid, in float64."""
    if not std or not values.numel():
        return values.double()
    total = values.double()
    for band, weight in (*earlier, (key, 1.0)):
        noise = gaussian(band, position, values.numel(), values.device).view(values.shape)
        total = total + std * weight * noise
    step = total.new_tensor(grid_step(std))  # a GPU inverts a plain number, which may overflow
    steps = total / step
    # Adding zero removes -0, which would tell the halves of a cell apart.
    return (steps.round() * step + 0.0).where(steps.isfinite(), total)


def add_noise(
    tensors: list[Tensor],
    std: float,
    scale: float,
    key: Tensor,
    start: int = 0,
    earlier: Bands = (),
) -> None:
    position = start
    for tensor in tensors:
        tensor.copy_(noised(tensor, std, key, position, earlier) * scale)
        position += tensor.numel()
