import pytest
import torch
from helpers import DTYPES, LAYOUTS, accuracy, assert_near, relaid, rounding

from privkernels import ops


def all_pairs(log_q):
    """From ln q(target c | example b), [b, c]."""
    return log_q.diagonal().mean() - log_q.mean()


def gaussian(means, x):
    return all_pairs(-(x[None] - means[:, None]).flatten(2).square().sum(2) / 2)


def categorical(logits, labels):
    return all_pairs(logits.log_softmax(1)[:, labels])


def compare(op, oracle, inputs, dtype):
    floats = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    wide = [x.detach().double().requires_grad_() if x.is_floating_point() else x for x in inputs]
    value, expected = op(*inputs), oracle(*wide)
    assert value.dtype == torch.promote_types(dtype, torch.float32)
    assert_near(value, expected, accuracy(dtype))
    truths = torch.autograd.grad(3 * expected, wide[: len(floats)])
    for grad, truth in zip(torch.autograd.grad(3 * value, floats), truths, strict=True):
        assert_near(grad, truth, rounding(dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_against_all_pairs(backend, dtype, layout):
    x, labels = torch.randn(19, 3, 370), torch.randint(70, (19,))
    inputs = [relaid(values.to(dtype), layout) for values in (x + torch.randn_like(x), x)]
    compare(ops.club_gaussian, gaussian, inputs, dtype)
    logits = torch.randn(19, 77) + 2 * torch.eye(77)[labels]
    compare(ops.club_categorical, categorical, [relaid(logits.to(dtype), layout), labels], dtype)


def test_a_large_mean_cancels(backend):
    x = torch.randn(9, 40)
    compare(ops.club_gaussian, gaussian, [x + 1e4, 2 * x + 1e4], torch.float32)


def test_edges(backend):
    for batch in (0, 1):
        x = torch.randn(batch, 3, requires_grad=True)
        total = ops.club_gaussian(x, x) + ops.club_categorical(x, torch.zeros(batch).long())
        assert total == 0
        assert not torch.autograd.grad(total, x)[0].any()
    assert ops.club_gaussian(torch.arange(3.0), torch.arange(3.0)).item() == pytest.approx(2 / 3)
    logits = torch.tensor([[2, 0, -torch.inf], [0, 4, -torch.inf]])
    assert ops.club_categorical(logits, torch.tensor([0, 1])) == 1.5
