"""At the ends of their range, ops give the float64 answer, rounded to their result's type."""

import math

import pytest
import torch
from helpers import assert_near
from ops_oracle import FORMS, cmi, hsic

from privkernels import NoiseStream, ops

NARROW = [torch.float32, torch.bfloat16, torch.float16]
KINDS = ["largest", "huge", "tiny", "subnormal", "offset", "nearly constant", "outlier"]


def extreme(kind, dtype, *shape):
    x, limits = torch.randn(shape, dtype=torch.float64), torch.finfo(dtype)
    first = torch.arange(shape[0]).view(-1, *[1] * (len(shape) - 1)) == 0
    values = {
        "largest": lambda: x.tanh() * limits.max,
        "huge": lambda: x * limits.max**0.52,
        "tiny": lambda: x * limits.tiny**0.6,
        "subnormal": lambda: x * limits.tiny / 8,
        "offset": lambda: x + 0.1 / limits.eps,
        "nearly constant": lambda: 1 + limits.eps * (x > 1).double(),
        "outlier": lambda: x * torch.where(first, min(1e7, limits.max / 10), 1),
    }
    return values[kind]().to(dtype)


def assert_rounded(got, expected, tolerance=1e-5):
    limits, expected = torch.finfo(got.dtype), expected.detach().cpu()
    got, beyond = got.detach().cpu().double(), expected.to(got.dtype).isinf()
    assert torch.equal(got[beyond], expected[beyond] * math.inf)
    allowed = max(tolerance, limits.eps) * expected.abs().max() + limits.tiny * limits.eps
    error = (got - expected)[~beyond].abs()
    assert (error <= allowed).all(), f"off by {error.max():.3g} in {expected.abs().max():.3g}"


def compare(op, oracle, inputs, tolerance=1e-5, smooth=True):
    """The value and the gradients. A scalar that float32 cannot hold is an error on the CPU."""
    inputs = [x.requires_grad_() for x in inputs]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    expected = oracle(*wide)
    if expected.float().isinf().any() and expected.is_cpu:
        with pytest.raises(ValueError, match="too large for float32"):
            op(*inputs)
        return
    got = op(*inputs)
    assert_rounded(got, expected, tolerance)
    if not smooth:
        return
    truths = torch.autograd.grad(expected.sum(), wide)
    for grad, truth in zip(torch.autograd.grad(got.sum(), inputs), truths, strict=True):
        assert_rounded(grad, truth, 10 * tolerance)


@pytest.fixture(
    params=[
        kind if kind in ("largest", "tiny") else pytest.param(kind, marks=pytest.mark.large)
        for kind in KINDS
    ]
)
def inputs(request, backend):
    """For each dtype, a maker of such inputs. Interpreted kernels are slow, and take one dtype."""
    slow = backend in ("triton", "cuda") and torch.empty(0).is_cpu
    return [
        lambda *shape, dtype=dtype: extreme(request.param, dtype, *shape)
        for dtype in NARROW[: 1 if slow else None]
    ]


def clipped(grads, bound):
    rows = grads.double()
    return (rows * (bound / rows.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0)


@pytest.mark.parametrize("shape", [(3, 40), (33, 3)])
def test_clipping(inputs, shape):
    for make in inputs:
        for bound in (1e-42, 1e-26, 1e-8, 1e30, 3e38, 1e300):
            grads = make(*shape)
            assert_rounded(ops.clip_and_noise(grads, bound, 0), clipped(grads, bound))


@pytest.mark.parametrize(
    ("size", "bound"), [(4e307, 1), (1e300, 1e-20), (1e300, 1e-300), (1e-310, 1e-311), (1, 1e308)]
)
def test_clipping_in_float64(backend, size, bound):
    row = torch.tensor([3.0, 4.0], dtype=torch.float64)
    got = ops.clip_and_noise(row[None] * size, bound, 0)
    assert_rounded(got, row * min(size, bound / 5), 1e-12)


@pytest.mark.parametrize(
    ("bound", "multiplier"), [(1e-26, 1), (1e-8, 1e17), (1e-8, 1e25), (1e20, 1e-25), (1, 1e-40)]
)
def test_clipping_adds_the_noise_of_add_noise(backend, bound, multiplier):
    got = ops.clip_and_noise(torch.zeros(2, 50), bound, multiplier, stream=NoiseStream(0))
    wide = torch.zeros(50, dtype=torch.float64)
    assert_rounded(got, ops.add_noise_(wide, bound * multiplier, stream=NoiseStream(0)), 1e-3)


def test_noise(inputs):
    for make in inputs:
        for std in (1e-300, 1e-42, 1e-30, 1e30, 1e36):
            x = make(50)
            expected = ops.add_noise_(x.double(), std, stream=NoiseStream(0))
            assert_rounded(ops.add_noise_(x, std, stream=NoiseStream(0)), expected, 1e-3)


@pytest.mark.parametrize("width", [3, 40])
def test_distances_and_log_ratios(inputs, width):
    for make in inputs:
        x = make(6, width)
        wide = x.double()
        assert_rounded(ops.pairwise_sqdist(x, x), (wide[:, None] - wide).square().sum(2))
        gaps = (wide[5] - wide[:4]).square().sum(1) - (wide[5] - wide[4]).square().sum()
        for sigma in (1e-200, 1e-30, 1, 1e200):
            got = ops.plausibility_log_ratios(x[5], x[4], x[:4], sigma)
            assert_rounded(got, gaps / sigma / sigma / 2)
        gamma = 1.001 * gaps.abs().median().item() / 2 or 1
        assert (
            ops.plausible_count(x[5], x[4], x[:4], 1, gamma) == 1 + (gaps.abs() < 2 * gamma).sum()
        )


def covariance(a, b):
    return ((a[:, None] - a) * (b[:, None] - b)).sum() / (2 * len(a) ** 2)


def test_club(inputs):
    labels = torch.arange(6) % 3
    for make in inputs:
        x = make(6, 20)
        compare(ops.club_gaussian, covariance, [x.clone(), x.clone()])
        compare(ops.club_gaussian, covariance, [x.clone(), torch.randn(6, 20) / 1000])
        compare(
            lambda z: ops.club_categorical(z, labels),
            lambda z: covariance(z, torch.eye(20, dtype=z.dtype)[labels]),
            [x.clone()],
        )


def compare_cmi(logits, powers, omega, log_centroids=None):
    """Rounding in float64 leaves about 10⁻¹⁶ in a divergence, whatever its size."""
    labels, powers = torch.arange(6) % 2, torch.tensor(powers, dtype=torch.float64)
    wide = logits.double().requires_grad_()
    gaps = wide - wide.detach().amax(1, keepdim=True)
    expected = cmi(gaps, labels, powers, omega, log_centroids)
    got = ops.power_cmi(
        logits.requires_grad_(), labels, powers, omega=omega, log_centroids=log_centroids
    )
    assert got.item() == pytest.approx(expected.item(), rel=1e-4, abs=1e-14)
    (grad,), (truth,) = torch.autograd.grad(got, logits), torch.autograd.grad(expected, wide)
    if truth.abs().max() > 1e-10 * powers.max():
        assert_rounded(grad, truth, 1e-3)
    else:
        assert grad.abs().max() <= 1e-9 * powers.max()


def test_cmi(inputs):
    for make in inputs:
        compare_cmi(make(6, 5), [0.5, 1.0], 25.0)


@pytest.mark.parametrize(
    ("scale", "power", "omega"),
    [
        (1e-3, 1, 25),
        (1e37, 1e-37, 25),
        (1e-25, 1e25, 25),
        (1, 1e-4, 25),
        (1, 1, 1e6),
        (1, 1, 1e300),
    ],
)
def test_cmi_with_extreme_scalars(backend, scale, power, omega):
    compare_cmi(torch.randn(6, 5) * scale, [0, power, power * (1 + 1e-6)], omega)


def test_cmi_with_a_vanishing_omega_is_the_mean(backend):
    logits, labels = torch.randn(6, 5), torch.arange(6) % 2
    expected = sum(ops.power_cmi(logits.double(), labels, [power]) for power in (1, 2)) / 2
    assert_rounded(ops.power_cmi(logits, labels, [1, 2], omega=5e-324), expected)


def gram(x, kernel, bandwidth):
    """Of size one, with no constant for the estimators to cancel."""
    x = x - x.detach().median(0).values
    x = x / x.detach().abs().max()
    if kernel == "linear":
        return x @ x.T
    distances = (x[:, None] - x).square().sum(2)
    exponents = -distances / (2 * bandwidth**2 * distances.quantile(0.5))
    return exponents.expm1() if bandwidth >= 1 else exponents.exp()


def cka(x, y, kernel, unbiased, bandwidth=1.0):
    k, other = gram(x, kernel, bandwidth), gram(y, kernel, bandwidth)
    k, other = (m / m.detach().triu(int(unbiased)).abs().max() for m in (k, other))
    sizes = hsic(k, k, unbiased).sqrt() * hsic(other, other, unbiased).sqrt()
    return (hsic(k, other, unbiased) / sizes).view(1, 1)


def compare_cka(layers, **options):
    distances = torch.pdist(layers[0].double())
    tied = len(distances.unique()) < len(distances)  # then the median may have no derivative
    compare(
        lambda x, y: ops.cka_matrix([x], [y], **options) + 1,
        lambda x, y: cka(x, y, **options) + 1,
        layers,
        1e-4,
        smooth=options["kernel"] == "linear" or not tied,
    )


@pytest.mark.parametrize(("kernel", "unbiased"), FORMS)
def test_cka(inputs, kernel, unbiased):
    for make in inputs:
        compare_cka([make(9, 20), torch.randn(9, 4)], kernel=kernel, unbiased=unbiased)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("bandwidth", [0.1, 30, 1e4, 1e30])
def test_cka_with_extreme_bandwidths(backend, bandwidth, unbiased):
    x = torch.randn(12, 4)
    layers = [x, x + torch.randn(12, 4) / 10]
    compare_cka(layers, kernel="rbf", unbiased=unbiased, bandwidth=bandwidth)


def test_rbf_cka_of_tight_clusters(backend):
    x = torch.randn(12, 4) + 1e4 * (torch.arange(12) < 3)[:, None]
    compare_cka([x, torch.randn(12, 4)], kernel="rbf", unbiased=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("differing", [[0], [3], [0, 2, 5]])
def test_unbiased_cka_is_zero_if_no_two_samples_share_a_change(backend, dtype, differing):
    x = torch.full((11, 7), 0.7, dtype=dtype)
    x[differing, differing] *= 1 + 2 * torch.finfo(dtype).eps
    got = ops.cka_matrix([x.requires_grad_(), torch.randn(11, 3)])
    assert got[0].tolist() == [0, 0]
    assert not torch.autograd.grad(got.sum(), x)[0].any()


@pytest.mark.parametrize("scales", [(0, 1e-200, 1e-200), (1e-200, 1e200, 1e200), (1e-300, 1, 1)])
def test_minibatches_of_very_different_scales(backend, scales):
    layers = torch.randn(3, 2, 8, 3, dtype=torch.float64)
    streaming, expected = ops.MinibatchCKA(), ops.MinibatchCKA()
    for batch, scale in zip(layers, scales, strict=True):
        streaming.update(list(batch * scale))
    for batch in layers[1:]:
        expected.update(list(batch))
    assert_near(streaming.compute(), expected.compute(), 1e-12)
