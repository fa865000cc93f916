"""CUDA graphs: real ones if TEST_DEVICE names a GPU, else emulated."""

import os

import pytest
import torch
from oracle import private, step, wavy
from torch import nn

import privkernels as pk

pytest.importorskip("triton")
import emulated_graphs

DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))
ON_GPU = DEVICE.type != "cpu"

pytestmark = pytest.mark.filterwarnings(
    "ignore:noise_generator is seeded", "ignore:The CUDA Graph is empty"
)


@pytest.fixture(autouse=True)
def _graphs(monkeypatch):
    if not ON_GPU:
        emulated_graphs.install(monkeypatch)


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


@pytest.mark.parametrize("what", ["add_noise_", "clip_and_noise", "an old key"])
def test_noise_is_refused_in_another_graph(what):
    stream, x = pk.NoiseStream(), torch.ones(2, 3)
    key = stream._draw()
    work = {
        "add_noise_": lambda: pk.ops.add_noise_(x, 1.0, stream=stream),
        "clip_and_noise": lambda: pk.ops.clip_and_noise(x, 1.0, 1.0),
        # As torch.compile's reduce-overhead may call it, with the draw outside the capture.
        "an old key": lambda: torch.ops.privkernels.add_noise_([x], 1.0, key),
    }
    with pytest.raises(RuntimeError, match="every replay would repeat it"):
        captured(work[what])
    assert x.eq(1).all()


@pytest.mark.parametrize("part", ["forward", "backward", "step"])
def test_a_private_step_is_refused_in_another_graph(part):
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    optimizer = private(model, noise=1.0)
    step(model, optimizer, wavy, (x,))
    loss = wavy(model, x)
    work = {"forward": lambda: model(x), "backward": loss.backward, "step": optimizer.step}
    with pytest.raises(pk.PrivacyError, match="unchecked and uncharged"):
        captured(work[part])
    assert len(optimizer._mechanism.accountant) == 1


def test_an_op_without_noise_replays_in_another_graph():
    from privkernels.ops.clipping import sq_norms

    rows = [torch.randn(3, 40), torch.randn(3, 2, 5)]
    sq_norms(rows)
    graph, norms = captured(lambda: sq_norms(rows))
    for _ in range(2):
        sq_norms([torch.randn(2, 9)])  # its table must not take the place of the graph's
        for tensor in rows:
            tensor.normal_()
        graph.replay()
        expected = sum(tensor.double().flatten(1).square().sum(1) for tensor in rows)
        torch.testing.assert_close(norms, expected)
