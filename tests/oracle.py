"""The engine's clipped sum, and the same from one example at a time in float64."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader

import privkernels as pk
from privkernels.dp.gradients.collector import Collector


def rows(batch, index):
    return tuple(tensor[index] for tensor in batch)


def example_gradients(model, loss_fn, batch, views=1):
    exact = copy.deepcopy(model).double()
    batch = tuple(t.double() if t.is_floating_point() else t for t in batch)
    for first in range(0, len(batch[0]), views):
        exact.zero_grad()
        loss_fn(exact, *rows(batch, slice(first, first + views))).backward()
        yield [
            torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
            for p in exact.parameters()
            if p.requires_grad
        ]


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def loop_sum(model, loss_fn, batch, bound=None, views=1):
    """The sum and the bound, by default the median norm, so that only some are clipped."""
    grads = torch.stack([flat(g) for g in example_gradients(model, loss_fn, batch, views)])
    grads = grads[grads.isfinite().all(1)]
    bound = bound or grads.norm(dim=1).median().item()
    return (bound / grads.norm(dim=1)).clamp(max=1) @ grads, bound


def private(model, bound=1.0, noise=0.0, optimizer=None, **options):
    """An optimizer that takes any batch, divides by one and leaves the weights alone."""
    return pk.PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer or torch.optim.SGD(model.parameters(), lr=0),
        data_loader=DataLoader(range(4), batch_size=1),
        noise_multiplier=noise,
        max_grad_norm=bound,
        poisson_sampling=False,
        **options,
    )[1]


def step(model, optimizer, loss_fn, batch):
    optimizer.zero_grad()
    loss_fn(model, *batch).backward()
    optimizer.step()
    return flat(p.grad for p in model.parameters() if p.requires_grad)


def relative_error(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


def assert_exact(model, loss_fn, batch, tolerance=None, **options):
    """Also on a second, smaller batch, which reuses what the first one's probe found."""
    double = next(model.parameters()).dtype == torch.float64
    views = options.get("augmentation_multiplicity", 1)
    expected, bound = loop_sum(model, loss_fn, batch, views=views)
    optimizer = private(model, bound, **options)
    smaller = rows(batch, slice(views, None))
    for data, truth in (
        (batch, expected),
        (smaller, loop_sum(model, loss_fn, smaller, bound, views)[0]),
    ):
        with torch.backends.flags(fp32_precision="ieee"):  # TF32 would round the model's own pass
            error = relative_error(step(model, optimizer, loss_fn, data), truth)
        assert error < (tolerance or (1e-11 if double else 2e-5))


@pytest.fixture
def no_loops(monkeypatch):
    """Fails if an operation runs once for each example. A whole model that does so warns."""
    copies = Collector.copies

    def batched(collector, source, path):
        assert path != "example by example"
        return copies(collector, source, path)

    monkeypatch.setattr(Collector, "copies", batched)


class Net(torch.nn.Module):
    """A model from a function and named parts: Net(lambda m, x: m.a(x), a=nn.Linear(2, 2))."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, torch.nn.Parameter(part) if torch.is_tensor(part) else part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Scale(torch.autograd.Function):
    """A use of a weight that the engine cannot see into."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum_to_size(weight.shape)


def wavy(model, *inputs):
    """A loss under which every output matters differently."""
    out = model(*inputs).flatten(1)
    return (out * torch.arange(1, out.shape[1] + 1, device=out.device).cos()).sum(1).sin().mean()
