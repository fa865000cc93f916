import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, LAYOUTS, accuracy, assert_near, assume, given, relaid, st

from privkernels import ops
from privkernels.ops import layers


def loop(function, weight, x, g):
    """Autograd's gradient for each example alone, in float64."""
    weight = weight.double().requires_grad_()
    x = x.double() if x.is_floating_point() else x
    pairs = zip(x.split(1), g.double().split(1), strict=True)
    return torch.stack([torch.autograd.grad(function(a, weight), weight, b)[0] for a, b in pairs])


def sq(grads):
    return grads.flatten(1).square().sum(1)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(3, 1, 33, 7), (2, 9, 64, 35), (2, 801, 9, 16), (5, 3, 2, 1)])
def test_ghost_norm(backend, shape, dtype, layout):
    batch, tokens, d, p = shape
    x, g = torch.randn(batch, tokens, d).to(dtype), torch.randn(batch, tokens, p).to(dtype)
    got = ops.ghost_sq_norm(relaid(x, layout), relaid(g, layout))
    assert got.dtype == torch.promote_types(dtype, torch.float32)
    assert_near(got, sq(loop(F.linear, torch.zeros(p, d), x, g)), accuracy(dtype))


@pytest.mark.parametrize(
    "shape",
    [
        (1, 70, 130, 90),
        (1, 99, 70, 66),
        pytest.param((1, 201, 811, 400), marks=pytest.mark.large),
        pytest.param((1, 500, 200, 195), marks=pytest.mark.large),
    ],
)
def test_ghost_norm_over_several_tiles(backend, shape):
    x, g = torch.randn(shape[:3]), torch.randn(*shape[:2], shape[3])
    assert_near(ops.ghost_sq_norm(x, g), sq(g.double().mT @ x.double()), 4e-6)


@pytest.mark.parametrize("shape", [(0, 3, 4, 5), (2, 0, 4, 5), (2, 3, 0, 5)])
def test_ghost_norm_of_nothing(backend, shape):
    got = ops.ghost_sq_norm(torch.ones(shape[:3]), torch.ones(*shape[:2], shape[3]))
    assert got.tolist() == [0] * shape[0]


@pytest.mark.parametrize(("dtype", "layout"), list(zip(DTYPES, LAYOUTS, strict=True)))
def test_weighted_outer(backend, dtype, layout):
    left, right, factors = (
        torch.randn(3, 37, 70).to(dtype),
        torch.randn(3, 37, 9).to(dtype),
        torch.rand(3),
    )
    expected = (factors.double()[1:, None, None] * left.double()[1:].mT @ right.double()[1:]).sum(0)
    factors[0], left[0], right[0] = 0, torch.nan, torch.inf
    weights = layers.Weights(factors, factors > 0)
    got = layers.backend(left).outer_sums([(relaid(left, layout), relaid(right, layout))], weights)[
        0
    ]
    assert_near(got, expected, accuracy(dtype))


def test_cancelling_tokens_do_not_hide_a_norm(backend):
    x = torch.randn(8, 1, 64).repeat(1, 2, 1) * 1e3 + torch.randn(8, 2, 64) * 0.1
    g = torch.randn(8, 1, 64) * torch.tensor([[1.0], [-1.0]])
    expected = sq(g.double().mT @ x.double())
    torch.testing.assert_close(ops.ghost_sq_norm(x, g).double(), expected, rtol=1e-5, atol=0)
    geometry = layers.ConvGeometry((1,), (1,), (0,), (1,), 1)
    got = layers.backend(x).conv_sq_norm(x.mT, g.mT, geometry)
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("tokens", [1, 5])
def test_opposite_extreme_scales(backend, tokens):
    x, g = torch.randn(2, tokens, 40) * 1e25, torch.randn(2, tokens, 40) * 1e-25
    assert_near(ops.ghost_sq_norm(x, g), sq(g.double().mT @ x.double()), 4e-6)


@given(
    data=st.data(), dims=st.integers(1, 3), groups=st.integers(1, 3), dtype=st.sampled_from(DTYPES)
)
def test_convolutions(backend, data, dims, groups, dtype):
    def sizes(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * dims))

    geometry = layers.ConvGeometry(sizes(1, 3), sizes(1, 2), sizes(0, 2), sizes(1, 2), groups)
    image = sizes(1, [40, 13, 5][dims - 1])
    spans = zip(image, geometry.kernel, geometry.padding, geometry.dilation, strict=True)
    assume(all(n + 2 * pad > step * (k - 1) for n, k, pad, step in spans))
    channels, filters = (
        data.draw(st.integers(1, 4 if backend == "triton" else 18)),
        data.draw(st.integers(1, 9)),
    )
    check_conv(geometry, channels, filters, image, dtype, data.draw(st.sampled_from(LAYOUTS)))


@pytest.mark.large
@pytest.mark.parametrize("stride", [1, 2])
def test_convolution_of_a_larger_image(backend, stride):
    geometry = layers.ConvGeometry((3, 3), (1, stride), (1, 1), (1, 1), 1)
    check_conv(geometry, 9, 17, (29, 54), torch.float32, "contiguous")


def check_conv(geometry, channels, filters, image, dtype, layout):
    def conv(x, weight):
        return getattr(F, f"conv{len(image)}d")(x, weight, None, *geometry[1:])

    weight = torch.zeros(filters * geometry.groups, channels, *geometry.kernel)
    x = torch.randn(3, channels * geometry.groups, *image)
    x, g = x.to(dtype), torch.randn_like(conv(x, weight)).to(dtype)
    expected = loop(conv, weight, x, g)
    x, g = relaid(x, layout), relaid(g, layout)
    x[0] = torch.nan  # must not reach the examples after it
    assert_near(layers.backend(x).conv_grads(x, g, geometry)[1:], expected[1:], accuracy(dtype))
    assert_near(
        layers.backend(x).conv_sq_norm(x, g, geometry)[1:], sq(expected)[1:], accuracy(dtype)
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_embeddings_and_normalisation(backend, dtype, layout):
    x, g = (torch.randn(3, 18, 37) + 2).to(dtype), torch.randn(3, 18, 37).to(dtype)
    kernels, laid = layers.backend(x), (relaid(x, layout), relaid(g, layout))
    ids = torch.randint(5, (3, 18))
    expected = sq(loop(lambda i, w: F.embedding(i, w, padding_idx=0), torch.zeros(5, 37), ids, g))
    assert_near(kernels.embedding_sq_norm(ids - 1, laid[1]), expected, accuracy(dtype))

    expected = loop(lambda a, w: F.layer_norm(a, (37,), *w, 0.1), torch.ones(2, 37), x, g)
    assert_near(
        kernels.layer_norm_grads(*laid, 0.1, True), expected.transpose(0, 1), accuracy(dtype)
    )
    expected = loop(lambda a, w: F.rms_norm(a, (37,), w, 0.1), torch.ones(37), x, g)
    assert_near(kernels.layer_norm_grads(*laid, 0.1, False)[0], expected, accuracy(dtype))
    expected = loop(lambda a, w: F.group_norm(a, 2, *w, 0.1), torch.ones(2, 18), x, g)
    assert_near(kernels.group_norm_grads(*laid, 2, 0.1), expected.transpose(0, 1), accuracy(dtype))
