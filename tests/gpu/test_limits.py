"""Where the streaming kernels could go wrong on a card alone: alignment, size and the far tail."""

import math
import os

import pytest
import torch
from helpers import DTYPES, accuracy, assert_near, rounding

import privkernels as pk
from privkernels.ops import clipping
from privkernels.ops.noise import reference

ON_GPU = os.environ.get("TEST_DEVICE", "cpu") != "cpu"
BEYOND = 2**31 + 4099

needs_a_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def _share_the_card():
    yield
    torch.cuda.empty_cache()


def assert_released(got, values, key, position=0):
    """With a standard deviation of 1. Right kernels may differ by a step of the grid."""
    expected = reference.noised(values, 1.0, key, position)
    slack = reference.grid_step(1.0) + rounding(got.dtype) * expected.abs()
    assert ((got.double() - expected).abs() <= slack).all()


def among_nans(dtype, start, width, gap):
    """Two rows that begin `start` values into an allocation, and lie `gap` apart."""
    memory = torch.full((start + 2 * (width + gap) + 16,), torch.nan, dtype=dtype)
    return memory, memory[start:].as_strided((2, width), (width + gap, 1)).normal_()


# A 16-byte load from any but the first two would fault, or take a NaN.
PLACES = [(0, 2056, 0), (8, 24, 8), (1, 24, 0), (2, 2056, 0), (0, 24, 1), (0, 4101, 3), (0, 3, 5)]


@pytest.mark.parametrize("dtype", DTYPES if ON_GPU else [torch.bfloat16], ids=str)
def test_misaligned_rows_are_summed(kernels, dtype):
    rows = [among_nans(dtype, *place)[1] for place in PLACES]
    expected = sum(each.double().square().sum(1) for each in rows)
    assert_near(clipping.sq_norms(rows), expected, 1e-12)
    factors = torch.tensor([0.5, -2.0])
    for got, each in zip(clipping.weighted_sums(rows, factors), rows, strict=True):
        assert_near(got, factors.double() @ each.double(), accuracy(dtype))


@needs_a_gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_misaligned_tensors_get_their_noise_and_nothing_else_does(kernels, dtype):
    pairs = [among_nans(dtype, *place) for place in PLACES * 2]  # at aligned and odd positions
    tensors = [rows[0] for _, rows in pairs]
    before = torch.cat(tensors)
    pk.ops.add_noise_(tensors, 1.0, stream=pk.NoiseStream(0))
    assert_released(torch.cat(tensors), before, pk.NoiseStream(0)._draw())
    assert all(memory.isfinite().sum() == rows.numel() for memory, rows in pairs)


@needs_a_gpu
def test_more_than_two_billion_elements(kernels):
    values, key = torch.zeros(BEYOND, dtype=torch.bfloat16), pk.NoiseStream(0)._draw()
    values[0], values[-1] = 3, 4
    assert clipping.sq_norms([values[None]]).item() == 25
    rows = values[3:].view(2048, -1)  # whose last row begins below 2³¹, and ends above
    assert clipping.sq_norms([rows])[-1].item() == 16
    assert clipping.weighted_sums([rows], torch.full((2048,), 0.5))[0][-1].item() == 2
    before = values[-10_000:].clone()
    pk.ops.add_noise_(values, 1.0, stream=pk.NoiseStream(0))
    assert_released(values[-10_000:], before, key, BEYOND - 10_000)


@needs_a_gpu
def test_the_far_tail_has_the_gaussians_mass_and_the_references_values(kernels):
    values, key = torch.zeros(2**28), pk.NoiseStream(0)._draw()
    sizes = pk.ops.add_noise_(values, 1.0, stream=pk.NoiseStream(0)).abs()
    for edge in (4, 4.75, 5.25):  # beyond 4.71 the sampler has gone to a deeper level
        expected = len(values) * math.erfc(edge / math.sqrt(2))
        assert abs((sizes > edge).count_nonzero().item() - expected) < 5 * math.sqrt(expected)
    for place in sizes.topk(8).indices.tolist():
        assert_released(values[place : place + 1], torch.zeros(1), key, place)
