"""The simulation itself, and the counts that rest on it."""

import importlib
import threading

import pytest
import torch
from simulated_gpu import GPU, OTHER, machine, syncs_of

from privkernels.bench import launches, models


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(3),
        lambda x: x + torch.ones((), device=OTHER),
        lambda x: torch.zeros(()).add_(x[0]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.normal_(generator=torch.Generator()),
    ],
)
def test_devices_do_not_mix(mix):
    with pytest.raises(RuntimeError, match="Expected"):
        mix(torch.ones(3, device=GPU))


@pytest.mark.parametrize(
    ("action", "launched", "synced"),
    [
        (lambda x: (x.view(3, 1).mT, torch.empty_like(x)), 0, 0),
        (lambda x: (x * torch.tensor(2.0)).sum().to(OTHER), 3, 0),
        (lambda x: torch._foreach_mul_([x, x], 2), 1, 0),
        (lambda x: torch.ones(3).pin_memory().to(GPU, non_blocking=True), 1, 0),
        (lambda x: torch.tensor([1], device=GPU), 1, 1),
        (lambda x: x.tolist(), 1, 1),
        (lambda x: bool(x[0]), 1, 1),
        (lambda x: x[x > 0], 2, 1),
        (lambda x: x.unique(), 1, 1),
    ],
)
def test_what_launches_and_what_syncs(action, launched, synced):
    x = torch.ones(3, device=GPU)
    assert sum(syncs_of(lambda: action(x)).values()) == synced
    assert machine.launches.total() == launched


def test_autograd_runs_on_the_devices_thread():
    x, threads = torch.ones(3, device=GPU, requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.square().sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
    assert threads != [threading.get_ident()]


@pytest.mark.parametrize(
    "name", ["cka", "clipping", "club", "cmi", "layers", "noise", "plausibility"]
)
def test_triton_kernels_get_tensors_of_one_device(name):
    family = importlib.import_module(f"privkernels.ops.{name}")
    results = family.exercise(importlib.import_module(f"{family.__name__}.triton"), OTHER)
    assert {result.device for result in results} == {OTHER}


@pytest.mark.parametrize(("name", "most"), [*zip(launches.OPS, [6, 8, 6, 4, 3, 3, 5], strict=True)])
def test_an_op_takes_few_launches_and_no_sync(name, most):
    counts = launches.compare_op(launches.OPS[name](), GPU)
    assert counts["launches"] <= most
    assert counts["syncs"] == 0


NARROW = {
    "gpt-2": lambda: models.gpt2(4, 16, width=32, heads=2, vocabulary=64),
    "vit": lambda: models.vit(4, side=64, width=32, heads=2),
    "llama, lora": lambda: models.llama(4, 16, width=32, depth=12, vocabulary=64, lora=2),
}


@pytest.mark.parametrize("name", NARROW)
def test_a_private_step_adds_few_launches_and_no_sync(name):
    pytest.importorskip("peft")
    counts = launches.compare(NARROW[name](), GPU)
    assert counts["private_syncs"] == counts["plain_syncs"], machine.syncs
    assert counts["ratio"] <= 1.25, machine.launches.most_common(20)
    assert {"mm", "_noised_sums"} <= {name for name, _ in machine.launches}
