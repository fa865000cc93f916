"""docs/noise.md in NumPy's float64. Only the key stream, with its test vectors, is shared."""

import math

import numpy as np
import torch

from privkernels.ops.noise import cpu

ERROR = 6e-7  # of the radius: the sampler's documented error
FAR = {1: 192, 2: 5618831850}  # a position at each level of the tail under `example_key`, by search


def stream_words(key):
    def words(block, level):
        return cpu.keystream(key, block | level << 59, 1).numpy().view("<u4").tolist()

    return words


def gaussian(words, start, count):
    """Each position's noise and its pair's radius. `words(block, level)` gives sixteen words."""
    values = np.empty((2, (start % 256 + count + 255) // 256, 16, 16))
    for index in range(16 * values.shape[1]):
        block = start // 256 * 16 + index
        first = words(block, 0)
        for w in range(0, 16, 2):
            level, (a, b) = 0, first[w : w + 2]
            while a < 2**16 and level < 31:
                level += 1
                a, b = words(block, level)[w : w + 2]
            radius = math.sqrt(-2 * math.log((a * 256 + b % 256 + 0.5) / 2 ** (40 + 16 * level)))
            b = first[w + 1]
            angle = ((b >> 8) % 2**22 + 0.5) / 2**22 * math.pi / 2
            pair = math.cos(angle) * (-1) ** (b >> 31), math.sin(angle) * (-1) ** (b >> 30)
            values[:, index // 16, w : w + 2, index % 16] = radius * np.array([pair, (1, 1)])
    return values.reshape(2, -1)[:, start % 256 :][:, :count]


def grid(std):
    return max(2.0 ** (math.floor(math.log2(std)) - 10), 5e-324)


def assert_released(got, values, std, words, *, start=0, scale=1.0, slack=0.0):
    """`got` is exactly values + noise, rounded to the grid, scaled by a power of two and stored.

    Only a sum within the sampler's error of a cell's edge may fall on either side. `slack` is the
    error of `values` themselves.
    """
    noise, radius = gaussian(words, start, got.numel())
    total, step = values.double().cpu().numpy().ravel() + std * noise, grid(std)
    half_ulp = 2.0**-53 if got.dtype == torch.float64 else 2.0**-24
    error = std * ERROR * radius + half_ulp * abs(total) + slack

    def stored(sums):
        with np.errstate(over="ignore"):
            rounded = np.where(abs(sums) < step * 2.0**53, np.rint(sums / step) * step, sums)
        return torch.from_numpy(rounded * scale).to(got.dtype).double()

    found = got.flatten().double().cpu()
    wrong = ~((stored(total - error) <= found) & (found <= stored(total + error)))
    assert not wrong.any(), f"{wrong.sum()} wrong values, the first at {wrong.nonzero()[0]}"
    assert not np.fmod(found[found.isfinite()].numpy() / scale, step).any(), "off the grid"
