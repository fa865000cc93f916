"""From tiles of float32 products to squared norms that are never understated.

Each tile leaves three float64 sums in [example, tile, 3]: its value, the size of the value's
terms, and a margin for rounding. As on the CPU, an example that is out of float32's range, or
whose terms cancel, is done again in float64. Its norm is NaN until then, and the programs of all
other examples return at once, so the host need not look."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._gpu.triton_launch import launch, span

# Covers the tensor cores' truncation within one 32-deep product.
SAFETY = tl.constexpr(1 + 2.0**-19)
# Of a longer sum, they lose less than this share for each term: up to 11 units in the last place
# for 16 terms on sm_80, which aligns 8 products and the total to 25 bits, and half that on sm_90.
TRUNCATION = tl.constexpr(2.0**-23)
# Each addition to a float32 total may lose this share. On an H100, 256 of them lost 3 in 10^5.
ROUNDING = tl.constexpr(2.0**-24)
# More than a sum of products can lose to underflow.
UNDERFLOW = tl.constexpr(2.0**-110)
# In Gram matrices, an example without a gradient, such as padding, looks like one that underflowed.
# If it can have lost no more than this, that bound may stand for its norm and save the redo.
NEGLIGIBLE = 2.0**-60


@triton.jit
def _total(terms: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(terms, 1).to(tl.float64))


@triton.jit
def gram_sums(a: tl.tensor, b: tl.tensor, diagonal: tl.tensor) -> tuple[tl.tensor, ...]:
    """The value and size of a tile of two Gram matrices' product, with its mirror image."""
    times = tl.where(diagonal, 1, 2)
    if a.dtype == tl.float64:
        size = _total(tl.abs(a * b))
    else:
        size = _total((tl.abs(a) + UNDERFLOW) * (tl.abs(b) + UNDERFLOW)) + UNDERFLOW
    return times * _total(a * b), times * size


@triton.jit
def gradient_sums(tile: tl.tensor) -> tuple[tl.tensor, ...]:
    """The value and size of a tile of a gradient."""
    value = _total(tile * tile)
    size = value
    if tile.dtype != tl.float64:  # a square may underflow
        size += tl.where(_total(tl.abs(tile)) > 0, UNDERFLOW, 0.0)
    return value, size


@triton.jit
def store_sums(sums: tl.tensor, value: tl.tensor, size: tl.tensor, margin: tl.tensor) -> None:
    tl.store(sums, value)
    tl.store(sums + 1, size)
    tl.store(sums + 2, margin)


@triton.jit
def is_doubtful(norm: tl.tensor) -> tl.tensor:
    value = tl.load(norm)
    return value != value


@triton.jit
def _totals(sums: tl.tensor, b: tl.tensor, tiles: tl.tensor) -> tuple[tl.tensor, ...]:
    values = tl.zeros((512,), tl.float64)
    sizes, margins = values, values
    for step in range(tl.cdiv(tiles, 512)):
        k = span(step, 512)
        own = sums + 3 * (b * tiles + k)
        values += tl.load(own, k < tiles, 0)
        sizes += tl.load(own + 1, k < tiles, 0)
        margins += tl.load(own + 2, k < tiles, 0)
    return tl.sum(values), tl.sum(sizes), tl.sum(margins)


@triton.jit
def settled(sums: tl.tensor, b: tl.tensor, tiles: tl.tensor, negligible: tl.tensor) -> tl.tensor:
    """An example's norm from its float32 tiles, or NaN if it is doubtful."""
    value, size, margin = _totals(sums, b, tiles)
    trusted = (value > 1e-24) & (value < 1e38) & (64 * value >= size)
    norm = tl.where(trusted, value * SAFETY + margin, float("nan"))
    return tl.where((value == 0) & (size <= negligible), size, norm)


@triton.jit(do_not_specialize=["tiles"])
def _settle(sums: tl.tensor, norms: tl.tensor, tiles: tl.tensor, negligible: tl.tensor) -> None:
    b = tl.program_id(0).to(tl.int64)
    tl.store(norms + b, settled(sums, b, tiles, negligible))


@triton.jit(do_not_specialize=["tiles"])
def _amend(sums: tl.tensor, norms: tl.tensor, out: tl.tensor, tiles: tl.tensor) -> None:
    b = tl.program_id(0).to(tl.int64)
    norm = tl.load(norms + b)
    if norm != norm:
        value, size, margin = _totals(sums, b, tiles)
        floor = (
            size * 2.0**-50 + margin
        )  # where terms cancel, the weighted sum keeps their rounding
        norm = tl.where(value < floor, floor, value)
    tl.store(out + b, norm.to(out.dtype.element_ty))


def new_sums(like: Tensor, tiles: int) -> Tensor:
    return like.new_empty((like.shape[0], tiles, 3), dtype=torch.float64)


def all_doubtful(like: Tensor) -> Tensor:
    return like.new_full((like.shape[0],), torch.nan, dtype=torch.float64)


def settle(sums: Tensor, negligible: float = 0.0) -> Tensor:
    """The norms from float32 tiles, with NaN for the doubtful ones."""
    norms = sums.new_empty(sums.shape[0])
    launch(_settle, norms.shape, sums, norms, sums.shape[1], negligible)
    return norms


def amend(norms: Tensor, sums: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """The norms, with the doubtful ones from float64 tiles."""
    out = norms.new_empty(norms.shape, dtype=dtype)
    launch(_amend, norms.shape, sums, norms, out, sums.shape[1])
    return out
