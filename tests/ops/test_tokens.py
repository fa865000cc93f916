import pytest
import torch
import torch.nn.functional as F

from privkernels.ops import tokens


@pytest.mark.parametrize("consume", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 8e-3)])
def test_token_losses(monkeypatch, consume, dtype, tolerance):
    monkeypatch.setattr(tokens, "CHUNK", 30)
    source, labels = torch.randn(3, 5, 7).to(dtype).requires_grad_(), torch.randint(7, (3, 5))
    labels[0], labels[1, :2], seeds = -100, -100, torch.rand(3, 5)
    exact = F.cross_entropy((wide := source.double()).mT, labels, reduction="none")
    (expected,) = torch.autograd.grad(exact, wide, seeds.double())
    losses = tokens.token_losses(logits := source.clone(), labels, consume=consume)
    torch.testing.assert_close(losses.double(), exact, rtol=0, atol=1e-6)
    means = tokens.example_means(losses, labels).double()
    torch.testing.assert_close(means, exact.sum(1) / torch.tensor([1, 3, 5]), rtol=0, atol=1e-6)
    for again in (True, False):
        (grad,) = torch.autograd.grad(losses, source, seeds, retain_graph=again)
        torch.testing.assert_close(grad.double(), expected, rtol=0, atol=tolerance)
        assert torch.equal(logits, source) == (again or not consume)
