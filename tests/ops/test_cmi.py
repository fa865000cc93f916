import math

import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, LAYOUTS, accuracy, assert_near, relaid
from ops_oracle import cmi as oracle

from privkernels import ops


def compare(logits, labels, powers, omega, log_centroids=None, slack=1):
    exact = logits.double().detach().requires_grad_()
    got = ops.power_cmi(
        logits.requires_grad_(), labels, powers, omega=omega, log_centroids=log_centroids
    )
    expected = oracle(exact, labels, powers, omega, log_centroids)
    assert_near(got, expected, accuracy(logits.dtype))
    (3 * got).backward()
    (3 * expected).backward()
    tolerance = max(10 * slack * accuracy(logits.dtype), torch.finfo(logits.dtype).eps)
    assert_near(logits.grad, exact.grad, tolerance)


def test_worked_example(backend):
    logits = (
        torch.tensor([[2, 0, -1], [1, 0.5, 0], [0, 3, 1], [-1, 1, 2]]).double().requires_grad_()
    )
    labels = torch.tensor([0, 0, 1, 1])
    value = ops.power_cmi(logits, labels, [0.5, 1, 1.5, 2])
    (F.cross_entropy(logits, labels) + 0.5 * value).backward()
    assert value.item() == pytest.approx(0.24389381, abs=1e-8)
    assert logits.grad[0].tolist() == pytest.approx([-0.02555188, 0.01845659, 0.00709529], abs=1e-8)


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(("dtype", "layout"), list(zip(DTYPES, LAYOUTS, strict=True)))
@pytest.mark.parametrize(
    ("classes", "powers"), [(2, 1), (9, 18), pytest.param(33, 66, marks=pytest.mark.large)]
)
@pytest.mark.parametrize("even", [pytest.param(False, marks=pytest.mark.large), True])
def test_value_and_gradient(backend, even, classes, powers, dtype, layout, given):
    logits = relaid((2 * torch.randn(9, classes)).to(dtype), layout)
    grid = torch.linspace(2 / powers, 2, powers).double() if even else 0.5 + 2 * torch.rand(powers)
    log_q = relaid(torch.randn(classes, powers, classes).log_softmax(2), layout) if given else None
    compare(logits, torch.randint(min(classes, 4), (9,), dtype=torch.int32), grid, 25.0, log_q)


@pytest.mark.parametrize(("batch", "classes"), [(5, 130), (600, 2)])
def test_more_classes_or_samples_than_a_tile(backend, batch, classes):
    compare(2 * torch.randn(batch, classes), torch.arange(batch) % 2, torch.ones(1), 25.0)


@pytest.mark.large
def test_a_class_too_large_to_keep(backend):
    compare(torch.randn(40, 130), torch.zeros(40).long(), torch.linspace(0.1, 2, 20), 25.0)


@pytest.mark.parametrize(("omega", "scale"), [(1000.0, 5), (1000.0, 300), (1e-6, 5)])
def test_extreme_omega_and_logits(backend, omega, scale):
    logits, labels = scale * torch.randn(24, 10), torch.arange(24) % 3
    # omega multiplies the divergences' rounding on its way into the weights.
    compare(logits, labels, torch.linspace(0.25, 2, 8), omega, slack=max(1, omega / 100))


def test_masked_logits_count_as_zero_probability(backend):
    logits, labels = torch.randn(8, 4), torch.arange(8) % 2
    masked = F.pad(logits, (0, 1), value=-math.inf).requires_grad_()
    value = ops.power_cmi(masked, labels, [0.5, 1.0])
    assert_near(value, oracle(logits.double(), labels, torch.tensor([0.5, 1.0]), 25.0), 4e-6)
    assert torch.autograd.grad(value, masked)[0].isfinite().all()


@pytest.mark.parametrize("batch", [0, 3])
def test_no_class_with_two_samples(backend, batch):
    logits = torch.randn(batch, 3, requires_grad=True)
    value = ops.power_cmi(logits, torch.arange(batch), [1.0])
    assert value.item() == pytest.approx(0, abs=1e-15)
    assert torch.autograd.grad(value, logits)[0].abs().sum() < 1e-15
