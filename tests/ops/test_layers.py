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


def random_pairs(shapes, dtype, batch=2):
    return [
        (torch.randn(batch, tokens, p).to(dtype), torch.randn(batch, tokens, d).to(dtype))
        for tokens, p, d in shapes
    ]


def products(pairs):
    return [left.double().mT @ right.double() for left, right in pairs]


# One token, Gram matrices, thin either way round, and no tokens at all.
MIXED = [(1, 24, 40), (5, 70, 33), (37, 70, 9), (17, 8, 24), (0, 8, 8)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_layers_of_many_shapes_at_once(backend, dtype, layout):
    pairs, factors = random_pairs(MIXED, dtype, 3), torch.rand(3)
    expected, kernels = products(pairs), layers.backend(factors)
    laid = [(relaid(left, layout), right) for left, right in pairs]
    assert_near(kernels.outer_sq_norms(laid), sum(map(sq, expected)), accuracy(dtype))
    assert_near(kernels.outer_grads(*laid[3]), expected[3], accuracy(dtype))
    grads = [laid[2][0], laid[3][1], laid[4][0]]
    for got, g in zip(kernels.token_sums(grads), grads, strict=True):
        assert_near(got, g.double().sum(1), accuracy(dtype))

    factors[1] = 0
    for left, right in laid:
        left[1], right[1] = torch.nan, torch.inf
    sums = kernels.outer_sums(laid, layers.Weights(factors, factors > 0))
    for got, grads in zip(sums, expected, strict=True):
        assert got.dtype == torch.promote_types(dtype, torch.float32)
        assert_near(got, (factors.double()[:, None, None] * grads).sum(0), accuracy(dtype))


@pytest.mark.parametrize("other", [torch.float32, torch.float16, torch.float64])
def test_layers_of_many_dtypes_at_once(backend, other, monkeypatch):
    if backend == "triton":  # the middle pair goes to torch
        monkeypatch.setattr("privkernels.ops.layers.triton.LARGE_PRODUCT", 0)
    pairs, factors = random_pairs([(3, 9, 24), (16, 24, 8)], torch.bfloat16), torch.rand(2)
    pairs[0] = pairs[0][0], torch.randn(2, 3, 24, dtype=other)
    pairs.insert(1, *random_pairs([(2, 24, 24)], torch.float32))
    expected, kernels = products(pairs), layers.backend(factors)
    assert_near(kernels.outer_sq_norms(pairs), sum(map(sq, expected)), 4e-6)
    sums = kernels.outer_sums(pairs, layers.Weights(factors, None))
    for got, grads in zip(sums, expected, strict=True):
        assert_near(got, (factors.double()[:, None, None] * grads).sum(0), 4e-6)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("strides", [(2**31, 24, 1), (24, 2**27, 1), (1, 2, 2**27)])
def test_offsets_beyond_32_bits(backend, strides):
    """The memory between the rows is never touched."""
    ((left, right),), factors = random_pairs([(17, 24, 24)], torch.bfloat16), torch.rand(2)
    far = torch.empty_strided(left.shape, strides, dtype=left.dtype).copy_(left)
    pairs, kernels = [(far, right), (far[:, ::16], right[:, :2])], layers.backend(factors)
    expected = products(pairs)
    assert_near(kernels.outer_sq_norms(pairs), sum(map(sq, expected)), 4e-6)
    sums = kernels.outer_sums(pairs, layers.Weights(factors, None))
    for got, grads in zip(sums, expected, strict=True):
        assert_near(got, (factors.double()[:, None, None] * grads).sum(0), 4e-6)
    assert_near(kernels.token_sums([far])[0], left.double().sum(1), 4e-6)


def test_no_layers(backend):
    kernels = layers.backend(torch.ones(2))
    assert kernels.outer_sums([], layers.Weights(torch.ones(2), None)) == []
    assert kernels.token_sums([]) == []


@pytest.mark.parametrize(
    "shape",
    [
        (70, 1160, 136),  # more than one band of tiles
        (130, 2048, 264),  # Gram tiles off the diagonal
        (66, 4203, 104),  # an odd vocabulary, in two parts
        (300, 136, 130),  # the gradient's own tiles
    ],
)
def test_wide_layers_in_half_precision(backend, shape):
    """Tensor cores may lose 2^-23 of a sum for each of its terms, and norms make up for it."""
    (tokens, p, d), factors = shape, torch.rand(2 if shape[1] < 2000 else 1)
    pairs = random_pairs([shape], torch.bfloat16, len(factors))
    (expected,), kernels = products(pairs), layers.backend(factors)
    excess = kernels.outer_sq_norms(pairs) / sq(expected) - 1
    assert excess.min() > (0 if backend == "triton" else -4e-6)
    assert excess.max() < 2 * (tokens + p + d) * 2.0**-23
    if p < 2000:
        (got,) = kernels.outer_sums(pairs, layers.Weights(factors, None))
        assert_near(got, (factors.double()[:, None, None] * expected).sum(0), tokens * 2.0**-23)


@pytest.mark.parametrize("tokens", [2, 40])
def test_only_doubtful_examples_differ_from_their_float32_norms(backend, tokens):
    """Plain, zero, huge, tiny, lopsided and NaN examples, each beside an ordinary layer."""
    pairs = random_pairs([(tokens, 24, 16), (2, 8, 8)], torch.float32, 6)
    pairs[0][0].mul_(torch.tensor([1, 0, 1e25, 1e-25, 1e-24, torch.nan])[:, None, None])
    pairs[0][1][4] *= 1e18
    pairs[1][0].mul_(torch.tensor([1, 0, 1, 0, 1e-6, 1])[:, None, None])
    got, expected = layers.backend(pairs[0][0]).outer_sq_norms(pairs), sum(map(sq, products(pairs)))
    torch.testing.assert_close(got[[0, 2, 4]], expected[[0, 2, 4]], rtol=4e-6, atol=0)
    assert 0 <= got[1] < 1e-24
    assert expected[3] * (1 - 4e-6) <= got[3] < 1e-24
    assert got[5].isnan()


@pytest.mark.parametrize(
    ("tokens", "width"), [(130, 40), (1, 40), (21, 1000), (3, 4096), (17, 4100)]
)
def test_layer_norm_over_long_sequences_and_wide_rows(backend, tokens, width):
    x, g = torch.randn(2, tokens, width) + 2, torch.randn(2, tokens, width)
    expected = loop(lambda a, w: F.layer_norm(a, (width,), *w, 0.1), torch.ones(2, width), x, g)
    assert_near(layers.backend(x).layer_norm_grads(x, g, 0.1, True), expected.transpose(0, 1), 4e-6)


def test_a_long_sequence_in_an_embedding(backend):
    ids, g = torch.randint(3, (1, 20)), torch.randn(1, 20, 520)
    expected = sq(loop(F.embedding, torch.zeros(3, 520), ids, g))
    assert_near(layers.backend(g).embedding_sq_norm(ids, g), expected, 4e-6)


def test_a_long_padded_filter(backend):
    geometry = layers.ConvGeometry((33,), (2,), (16,), (1,), 1)
    check_conv(geometry, 1, 2, (9,), torch.float32, "contiguous")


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


@pytest.mark.parametrize("image", [(2, 3), (6, 5)])  # by the Gram matrices, and by the gradient
def test_convolution_with_channels_last(backend, image):
    geometry = layers.ConvGeometry((2, 3), (1, 1), (1, 1), (1, 1), 2)
    check_conv(geometry, 3, 8, image, torch.float32, "channels last")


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
    norms, exact = layers.backend(x).conv_sq_norm(x, g, geometry)[1:], sq(expected)[1:]
    steps = g[0, 0].numel() // 16 if x.is_cuda and g[0, 0].numel() > 256 else 0
    # A GPU's norm includes 2^-23 for each step of a long sum, so that it is never understated.
    assert_near(norms, exact * (1 + steps * 2.0**-23), accuracy(dtype))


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


@pytest.mark.parametrize(("dtype", "layout"), list(zip(DTYPES, LAYOUTS, strict=True)))
def test_gradients_of_segments(backend, dtype, layout):
    lengths, kernels = [2, 0, 35, 1], layers.backend(torch.zeros(1))
    left, right = torch.randn(38, 3).to(dtype), torch.randn(38, 19).to(dtype)
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    pairs = zip(left.double().split(lengths), right.double().split(lengths), strict=True)
    expected, close = torch.stack([a.T @ b for a, b in pairs]), {"rtol": 1e-5, "atol": 1e-5}
    got = kernels.segment_grads(relaid(left, layout), relaid(right, layout), offsets)
    torch.testing.assert_close(got.double(), expected, **close)
    left[37], factors = torch.nan, torch.tensor([0.3, 1, 0.7, 0])
    got = kernels.segment_sum(right, left, offsets, layers.Weights(factors, factors > 0))
    torch.testing.assert_close(got.double().T, (expected * factors[:, None, None]).sum(0), **close)


@pytest.mark.parametrize(("dtype", "layout"), list(zip(DTYPES, LAYOUTS, strict=True)))
def test_ghost_norms_of_segments(backend, dtype, layout):
    lengths = [2, 2, 0, 67, 1, 2]
    x, g = torch.randn(74, 19).to(dtype), torch.randn(74, 8).to(dtype)
    x[1], g[1] = x[0] * 1.03, -g[0]  # the first segment's terms cancel
    offsets = torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32)
    got = ops.ghost_sq_norm(relaid(x, layout), relaid(g, layout), offsets)
    pairs = zip(x.double().split(lengths), g.double().split(lengths), strict=True)
    expected = torch.stack([(right.T @ left).square().sum() for left, right in pairs])
    torch.testing.assert_close(got.double(), expected, rtol=max(accuracy(dtype), 1e-11), atol=0)
    x[72] = torch.nan
    assert torch.equal(
        ops.ghost_sq_norm(relaid(x, layout), relaid(g, layout), offsets)[:5], got[:5]
    )
