import itertools
import math

import pytest
import torch
from helpers import DTYPES, LAYOUTS, accuracy, assert_near, given, relaid, st

from privkernels import ops


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1),
        (67, 5, 19),
        (3, 6, 8200),
        pytest.param((3, 6, 17_001), marks=pytest.mark.large),
        (0, 3, 4),
        (2, 3, 0),
    ],
)
def test_distances(backend, shape, dtype, layout):
    n, m, width = shape
    x, y = (torch.randn(n, width) + 100).to(dtype), (torch.randn(m, width) + 100).to(dtype)
    got = ops.pairwise_sqdist(relaid(x, layout), relaid(y, layout))
    assert got.dtype == torch.float64
    assert_near(got, (x.double()[:, None] - y.double()).square().sum(2), accuracy(dtype))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_distances_beyond_float32(backend, scale):
    x = torch.randn(3, 40) * scale
    assert_near(ops.pairwise_sqdist(x, x), (x.double()[:, None] - x.double()).square().sum(2), 1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [0, 6])
def test_log_ratios(backend, count, dtype, layout):
    shapes = [(5, 3), (), (0,), (2, 9001)]
    seed = [torch.randn(shape).to(dtype) for shape in shapes]
    noisy = [part + 0.5 * torch.randn_like(part) for part in seed]
    others = [part + 0.1 * torch.randn(count, *part.shape).to(dtype) for part in seed]

    def sq_distance(parts):
        return sum(
            (y.double() - g.double()).square().sum() for y, g in zip(noisy, parts, strict=True)
        )

    expected = [
        (sq_distance(parts) - sq_distance(seed)) / 0.5 for parts in zip(*others, strict=True)
    ]
    laid = ([relaid(part, layout) for part in parts] for parts in (noisy, seed, others))
    got = ops.plausibility_log_ratios(*laid, 0.5)
    assert_near(got, torch.tensor(expected, dtype=torch.float64), accuracy(dtype))


def test_accurate_at_a_hundred_million_parameters():
    seed = ops.add_noise_(torch.zeros(10**8), 0.01)
    noisy, other = ops.add_noise_(seed.clone(), 1.0), ops.add_noise_(seed.clone(), 2e-4)
    parts = zip(*(tensor.split(2**18) for tensor in (noisy, seed, other)), strict=True)
    expected = math.fsum(
        ((y.double() - o).square() - (y.double() - s).square()).sum() / 2 for y, s, o in parts
    )
    got = ops.plausibility_log_ratios(noisy, seed, other[None], 1.0).item()
    assert got == pytest.approx(expected, abs=1e-5)


@given(
    positions=st.lists(st.integers(-12, 12), max_size=7),
    gamma=st.sampled_from([0.25, 1.0, 3.0]),
    offset=st.sampled_from([0.0, 0.3, 0.99]),
)
def test_countings_match_their_definitions(backend, positions, gamma, offset):
    others = torch.tensor(positions).view(-1, 1) / 4  # exact, so that ties are tested
    ratios = [((2 - position / 4) ** 2 - 4) / 2 for position in positions]
    subsets = (s for k in range(len(ratios) + 1) for s in itertools.combinations(ratios, k))
    expected = {
        "simple": 1 + sum(abs(ratio) <= gamma for ratio in ratios),
        "bins": 1 + sum(math.floor(ratio / gamma + offset) == 0 for ratio in ratios),
        "clique": 1 + max(len(s) for s in subsets if max((0, *s)) - min((0, *s)) <= gamma),
    }
    arguments = torch.tensor([2.0]), torch.zeros(1), others, 1.0, gamma
    got = {kind: ops.plausible_count(*arguments, counting=kind, offset=offset) for kind in expected}
    assert got == expected
    assert got["bins"] <= got["clique"] <= got["simple"]


@pytest.mark.parametrize("counting", ["simple", "bins", "clique"])
@pytest.mark.parametrize("gamma", [1.0, math.inf])
def test_a_non_finite_batch_is_not_similar(backend, counting, gamma):
    others = torch.zeros(300, 20)
    others[1, 3], others[299, 19] = torch.nan, torch.inf
    noisy, seed = torch.randn(20), torch.zeros(20)
    assert ops.plausible_count(noisy, seed, others, 1, gamma, counting=counting, offset=0.5) == 299
