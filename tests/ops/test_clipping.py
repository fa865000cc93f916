import math

import pytest
import torch
from helpers import DTYPES, LAYOUTS, accuracy, assert_near, given, relaid, rounding, st
from noise_oracle import assert_released, stream_words

from privkernels import NoiseStream, ops
from privkernels.ops.clipping import sq_norms, weighted_sums


def oracle(grads, max_norm):
    sums = [torch.zeros(grad.shape[1:], dtype=torch.float64) for grad in grads]
    for example in zip(*grads, strict=True):
        norm = math.sqrt(sum(part.double().square().sum() for part in example))
        if math.isfinite(norm) and norm:
            for total, part in zip(sums, example, strict=True):
                total += part.double() * min(1, max_norm / norm)
    return sums


def gradients(batch, shapes, dtype=torch.float32):
    sizes = torch.logspace(-3, 0, batch)
    return [
        (torch.randn(*shape, batch) * sizes).movedim(-1, 0).to(dtype).contiguous()
        for shape in shapes
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("batch", [0, 7, pytest.param(45, marks=pytest.mark.large)])
def test_matches_the_loop(backend, batch, dtype, layout):
    grads = gradients(
        batch, [(3, 5), (), (0,), (17, 2, 513 if backend not in ("triton", "cuda") else 129)], dtype
    )
    laid = [relaid(grad, layout) for grad in grads]
    sums = ops.clip_and_noise(laid, 2.0, 0.0)
    for got, expected in zip(sums, oracle(grads, 2.0), strict=True):
        assert got.dtype == dtype
        assert_near(got, expected, rounding(dtype))
    expected = sum(grad.double().unsqueeze(-1).flatten(1).square().sum(1) for grad in grads)
    assert_near(sq_norms(laid), expected, accuracy(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_taken_in_several_groups(dtype, threads):
    (grads,) = gradients(11, [(2**20 - 3,)], dtype)
    got = ops.clip_and_noise(grads, 50.0, 0.0)
    assert_near(got, oracle([grads], 50.0)[0], rounding(dtype))
    threads(1)
    assert torch.equal(got, ops.clip_and_noise(grads, 50.0, 0.0))


@pytest.mark.parametrize("batch", [0, 3, 40])
def test_noise_is_the_streams_scaled_by_both_factors(backend, batch):
    grads = gradients(batch, [(301,), (301,)])
    got = ops.clip_and_noise(grads, 0.5, 3.0, stream=NoiseStream(1))
    expected, words = torch.cat(oracle(grads, 0.5)), stream_words(NoiseStream(1)._draw())
    assert_released(torch.cat(got), expected, 1.5, words, slack=4e-6 * expected.abs().max().item())


@pytest.mark.parametrize("bound", [1e-35, 1e35])
def test_noise_beyond_the_kernels_range(backend, bound):
    grads = torch.randn(1, 300) * bound / 100
    got = ops.clip_and_noise(grads, bound, 1.0, stream=NoiseStream(1))
    assert_released(got, grads, bound, stream_words(NoiseStream(1)._draw()))


@given(
    width=st.integers(1, 40_000),
    size=st.integers(-30, 37),
    bound=st.integers(-25, 3),
    constant=st.booleans(),
    batch=st.sampled_from([1, 32]),
)
def test_no_example_exceeds_the_bound(backend, width, size, bound, constant, batch):
    width, batch = (width // 10 + 1, 1) if backend == "triton" else (width, batch)  # interpreted
    grads = torch.zeros(batch, width)
    grads[0] = (torch.full((width,), 1.1) if constant else torch.randn(width)) * 10.0**size
    norm = ops.clip_and_noise(grads, 10.0**bound, 0.0).double().norm().item()
    assert norm <= 10.0**bound
    if bound - size > -30:  # beyond that the factor itself underflows
        assert norm == pytest.approx(
            min(10.0**bound, grads.double().norm().item()), rel=3e-6, abs=0
        )


@pytest.mark.parametrize(("size", "bound"), [(1e200, 1.0), (1e-200, 1e-201)])
def test_float64_beyond_its_squares_range(backend, size, bound):
    got = ops.clip_and_noise(torch.tensor([[3.0, 4.0]], dtype=torch.float64) * size, bound, 0.0)
    assert (got / bound).tolist() == pytest.approx([0.6, 0.8], rel=1e-12)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("batch", [5, 40])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_non_finite_example_contributes_zero(backend, bad, batch, dtype):
    grads = gradients(batch, [(33,), (9,)], dtype)
    grads[1][3, 8] = bad
    for got, expected in zip(ops.clip_and_noise(grads, 1, 0), oracle(grads, 1), strict=True):
        assert_near(got, expected, rounding(dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_weighted_sums(backend, dtype, layout):
    grads, factors = gradients(7, [(3, 5), (), (16_500,)], dtype), torch.rand(7).double()
    expected = [torch.tensordot(factors[1:], grad[1:].double(), 1) for grad in grads]
    factors[0], grads[0][0] = 0, torch.nan
    sums = weighted_sums([relaid(grad, layout) for grad in grads], factors)
    for got, truth in zip(sums, expected, strict=True):
        assert_near(got, truth, accuracy(dtype))


def test_mixed_dtypes_and_broadcast_rows(backend):
    grads = [torch.randn(1, 9).expand(4, 9), torch.randn(4, 3).half(), torch.randn(4, 2).double()]
    for got, expected in zip(ops.clip_and_noise(grads, 1, 0), oracle(grads, 1), strict=True):
        assert_near(got, expected, rounding(got.dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_sums_and_norms_of_a_tree(backend, dtype):
    a, b = gradients(7, [(3, 5), ()], dtype)
    a[2, 0, 0] = math.inf
    sums, norms = ops.clip_and_sum({"a": a, "rest": (b,)}, torch.tensor(0.5))
    for got, expected in zip([sums["a"], *sums["rest"]], oracle([a, b], 0.5), strict=True):
        assert got.dtype == norms.dtype == torch.promote_types(dtype, torch.float32)
        assert_near(got, expected, accuracy(dtype))
    expected = torch.cat([a.flatten(1), b[:, None]], 1).double().norm(dim=1)
    torch.testing.assert_close(norms.double(), expected, rtol=accuracy(dtype), atol=0)


@pytest.mark.parametrize("size", [1e200, 1e-200, 0])
def test_norms_beyond_their_squares_range(backend, size):
    _, norms = ops.clip_and_sum(torch.tensor([[3.0, 4.0]], dtype=torch.float64) * size, 1)
    assert norms.item() == pytest.approx(5 * size, rel=1e-12, abs=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bounds", [{"b": 0.4, "a": 0.3}, [0.3, 0.4]])
def test_a_bound_for_each_tensor(backend, bounds, dtype):
    grads = dict(zip("ab", gradients(5, [(301,), (40,)], dtype), strict=True))
    expected = torch.cat([*oracle([grads["a"]], 0.3), *oracle([grads["b"]], 0.4)])
    sums, norms = ops.clip_and_sum(grads, bounds)
    assert_near(torch.cat([*sums.values()]), expected, 4e-6)
    assert_near(norms["b"], grads["b"].double().norm(dim=1), 4e-6)
    # One example moves the sums by at most 0.5, and no two values share their noise.
    noised = ops.add_noise_(torch.cat([*sums.values()]), 3 * 0.5, stream=NoiseStream(1))
    got = ops.clip_and_noise(grads, bounds, 3.0, stream=NoiseStream(1))
    assert torch.equal(torch.cat([*got.values()]), noised.to(dtype))
