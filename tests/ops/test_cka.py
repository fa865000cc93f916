import numpy as np
import pytest
import torch
from helpers import DTYPES, LAYOUTS, accuracy, assert_near, relaid
from ops_oracle import FORMS, hsic

from privkernels import ops


def gram(x, kernel):
    x = x.double().reshape(len(x), -1)
    if kernel == "linear":
        return (x - x.mean(0)) @ (x - x.mean(0)).T
    distances = torch.stack([(x - row).square().sum(1) for row in x])
    return (-distances / (2 * distances.quantile(0.5))).exp()


def oracle(xs, ys, kernel, unbiased, batches=(slice(None),)):
    def total(x, y):
        return sum(hsic(gram(x[b], kernel), gram(y[b], kernel), unbiased) for b in batches)

    rows = [[total(x, y) / (total(x, x).sqrt() * total(y, y).sqrt()) for y in ys] for x in xs]
    return torch.stack([torch.stack(row) for row in rows])


def related(n, shapes, dtype=torch.float32):
    source = torch.randn(n, 3)
    layers = [source @ torch.randn(3, int(np.prod(shape))) for shape in shapes]
    return [
        (x + torch.randn_like(x)).view(n, *s).to(dtype) for x, s in zip(layers, shapes, strict=True)
    ]


def test_published_vectors(backend):
    generator = np.random.RandomState(1337)
    x = torch.tensor(generator.randn(100, 10))
    y = torch.tensor(generator.randn(100, 10)) + x
    assert ops.cka_matrix([x], [y], unbiased=False).item() == pytest.approx(0.55761, abs=1e-5)
    assert ops.cka_matrix([x], [y]).item() == pytest.approx(0.51346, abs=1e-5)
    rbf = ops.cka_matrix([x], [y], kernel="rbf", unbiased=False, bandwidth=0.5)
    assert rbf.item() == pytest.approx(0.65483, abs=1e-5)


@pytest.mark.parametrize(("kernel", "unbiased"), FORMS)
@pytest.mark.parametrize(("dtype", "layout"), list(zip(DTYPES, LAYOUTS, strict=True)))
@pytest.mark.parametrize("n", [6, pytest.param(21, marks=pytest.mark.large)])
def test_value_and_gradient(backend, n, dtype, layout, kernel, unbiased):
    layers = related(n, [(5,), (2, 3, 131), (33,)], dtype)
    laid = [relaid(layer, layout).requires_grad_() for layer in layers]
    exact = [layer.double().requires_grad_() for layer in layers]
    got = ops.cka_matrix(laid[:2], laid[1:], kernel=kernel, unbiased=unbiased)
    expected = oracle(exact[:2], exact[1:], kernel, unbiased)
    assert_near(got, expected, accuracy(dtype))
    weights = torch.randn(2, 2)
    (got * weights).sum().backward()
    (expected * weights).sum().backward()
    for layer, reference in zip(laid, exact, strict=True):
        assert_near(layer.grad, reference.grad, max(20 * accuracy(dtype), torch.finfo(dtype).eps))


@pytest.mark.parametrize(
    ("n", "width"),
    [
        (70, 9),
        (10, 2100),
        pytest.param(531, 9, marks=pytest.mark.large),
        pytest.param(10, 70_001, marks=pytest.mark.large),
    ],
)
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_many_samples_or_features(backend, n, width, kernel):
    layers = related(n, [(width,), (4,)])
    assert_near(ops.cka_matrix(layers, kernel=kernel), oracle(layers, layers, kernel, True), 4e-6)


@pytest.mark.parametrize(("kernel", "unbiased"), FORMS)
@pytest.mark.parametrize(
    ("mean", "scale"),
    [
        (1e5, 1),
        *(
            pytest.param(*each, marks=pytest.mark.large)
            for each in [(0, 1e30), (0, 1e-30), (1e22, 1e19)]
        ),
    ],
)
def test_large_mean_or_scale(backend, mean, scale, kernel, unbiased):
    x, y = related(30, [(70,), (9,)])
    x = (x * scale + mean).requires_grad_()
    got = ops.cka_matrix([x], [y], kernel=kernel, unbiased=unbiased)
    expected = oracle([x], [y], kernel, unbiased)
    assert_near(got, expected, 4e-6)
    assert_near(torch.autograd.grad(got, x)[0], torch.autograd.grad(expected, x)[0], 1e-4)


@pytest.mark.parametrize(("kernel", "unbiased"), FORMS)
def test_degenerate_layers(backend, kernel, unbiased):
    mostly_equal = torch.ones(11, 4).index_fill(0, torch.tensor([0, 1]), 3.0)
    layers = [torch.full((11, 3), 0.1), mostly_equal, torch.randn(11, 2)]
    got = ops.cka_matrix([x.requires_grad_() for x in layers], kernel=kernel, unbiased=unbiased)
    assert got[0].tolist() == [0, 0, 0]
    assert got.diagonal()[1:].tolist() == pytest.approx([1, 1])
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(got.sum(), layers))
    poisoned = torch.randn(11, 2).index_fill(0, torch.tensor([4]), torch.nan)
    got = ops.cka_matrix([poisoned, layers[2]], kernel=kernel, unbiased=unbiased)
    assert got.isnan().tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_minibatches_of_unequal_size_and_scale(backend, kernel):
    layers = [x * torch.logspace(0, 1.5, 40)[:, None] for x in related(40, [(7,), (20,), (3,)])]
    batches = [slice(0, 4), slice(4, 25), slice(25, 40)]
    streaming = ops.MinibatchCKA(kernel=kernel)
    for batch in batches:
        streaming.update([layers[0][batch]], [layer[batch] for layer in layers[1:]])
    assert_near(streaming.compute(), oracle(layers[:1], layers[1:], kernel, True, batches), 1e-5)
    with pytest.raises(ValueError, match="same number of layers"):
        streaming.update(layers)


def test_many_layers_of_mixed_types(backend):
    """More than one tile of layers, of which one has no features and only some need a gradient."""
    layers = related(5, [(4,)] * 17)
    layers[1], layers[16], layers[2] = layers[1].half(), layers[16].bfloat16(), layers[2][:, :0]
    exact = [layer.double().requires_grad_() for layer in layers]
    chosen, weights = [layers[i].requires_grad_() for i in (0, 1, 16)], torch.randn(15, 2)
    got = ops.cka_matrix(layers[2:], layers[:2])
    expected = oracle(exact[3:], exact[:2], "linear", True)
    assert_near(got, torch.cat([expected[:1] * 0, expected]), 4e-6)
    truths = torch.autograd.grad(expected, [exact[i] for i in (0, 1, 16)], weights[1:].double())
    for grad, truth in zip(torch.autograd.grad(got, chosen, weights), truths, strict=True):
        assert_near(grad, truth, max(1e-4, torch.finfo(grad.dtype).eps))
