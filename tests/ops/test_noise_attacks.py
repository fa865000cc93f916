"""Attacks that read the exact bits of one release, to tell which of two inputs it came from.

Each takes a guess of the input and looks for a lattice in what is left. It should find no more
under the right guess than under the wrong one.
"""

import math

import pytest
import torch
from helpers import DTYPES

from privkernels import NoiseStream, ops

NEIGHBOURS = (0.0, 77 / 256 + 2.0**-13 / 3)


def pairs(rest):
    first, second = rest.view(-1, 2, 16).unbind(1)
    return first.flatten(), second.flatten()


def uniforms(rest, least, most, bits):
    """exp(-r²/2) in units of 2^-bits, for the pairs with radii in a range."""
    radii = torch.hypot(*pairs(rest))
    return (-radii[(least < radii) & (radii < most)].square() / 2).exp() * 2.0**bits


def angles(rest):
    return torch.atan2(*pairs(rest.abs())) * (2**23 / math.pi) - 0.5


def float32_spacings(rest, least, most):
    values = rest[(least < rest.abs()) & (rest.abs() < most)]
    return torch.frexp(values).mantissa * 2.0**24


ATTACKS = {
    "uniform": lambda rest: uniforms(rest, 0, 0.25, 24),
    "uniform near zero": lambda rest: uniforms(rest, 0, 0.01, 24),
    "angle": angles,
    "float32 near zero": lambda rest: float32_spacings(rest, 0, 0.1),
    "float32 in the tail": lambda rest: float32_spacings(rest, 3, math.inf),
}


def release(value, dtype, std, count=2**21):
    values = torch.full((count,), value, dtype=dtype)
    return ops.add_noise_(values, std, stream=NoiseStream(0)).double()


@pytest.mark.parametrize("std", [1.0, 0.728])
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_lattice_tells_a_release_from_its_neighbour(dtype, std):
    inputs = torch.tensor(NEIGHBOURS, dtype=dtype).tolist()
    releases = [release(value, dtype, std) for value in inputs]
    for truth, guess in enumerate(inputs):
        rests = [(y - guess) / std for y in (releases[truth], releases[1 - truth])]
        for name, attack in ATTACKS.items():
            right, wrong = map(attack, rests)
            # The public grid shows under any guess, so compare means rather than expect zero.
            means = [(2 * math.pi * phases).cos().mean().item() for phases in (right, wrong)]
            spread = math.sqrt(1 / len(right) + 1 / len(wrong))
            assert abs(means[0] - means[1]) < 4 * spread, name


@pytest.mark.parametrize("dtype", DTYPES)
def test_both_neighbours_reach_the_same_values_near_zero(dtype):
    """Floats crowd there, and a sum that cancels has lost its low bits."""
    reached = [release(value, dtype, 1.0) for value in (0.0, 1.0)]
    first, second = (y[y.abs() < 2.0**-6].view(torch.int64).unique() for y in reached)
    assert torch.equal(first, second)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_last_bits_on_the_grid_are_even_handed(dtype):
    stats = pytest.importorskip("scipy.stats")
    for value in NEIGHBOURS:
        steps = (release(value, dtype, 1.0) * 2**10).long()
        first, second = pairs(steps % 16)
        assert stats.chisquare((16 * first + second).bincount().cpu()).pvalue > 1e-3
