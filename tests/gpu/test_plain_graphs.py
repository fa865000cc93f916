"""The CUDA graphs of training without privacy: real ones on a GPU, else emulated."""

import os
import random

import numpy as np
import pytest
import torch
from oracle import flat, relative_error
from safetensors.torch import load_file
from small_runs import images, train  # noqa: F401
from torch import nn

import privkernels as pk
from privkernels.ops._gpu.capture import GraphRecorder

pytest.importorskip("triton")

DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))
ON_GPU = DEVICE.type != "cpu"

pytestmark = pytest.mark.usefixtures("images")


def both_ways(run, monkeypatch):
    """What `run` returns with graphs, and without."""
    graphed = run()
    monkeypatch.setattr(GraphRecorder, "takes", staticmethod(lambda device: False))
    return graphed, run()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plain", {"model": "convnet", "label_smoothing": 0.1}),
        ("plain", {"micro_batch_size": 4}),
        ("cmim", {}),
        ("cmim", {"centroids": "balanced"}),
        ("kd", {"loss": "ofa"}),
        ("pkd", {"epochs": 8, "hint_share": 0.5, "batch_size": 10}),
        ("pkd", {"epochs": 8, "variant": "paper", "batch_size": 10}),
        ("infoscissors", {}),
        ("infoscissors", {"variant": "link", "bound": "pairs", "devices": 1, "model": "convnet"}),
        ("split", {}),
        ("advreg", {}),
        ("hamp", {}),
        ("nasty", {}),
        ("selena", {}),
    ],
)
def test_a_method_replays_graphs_and_learns_as_it_does_eagerly(name, options, replays, monkeypatch):
    def weights():
        run = train(name, DEVICE, **{"epochs": 5, "optimizer": "sgd"} | options)["run"]
        return flat(w.double() for w in load_file(f"{run}/model.safetensors").values())

    graphed, eager = both_ways(weights, monkeypatch)
    assert len(replays) >= 6
    assert relative_error(graphed, eager) < (1e-2 if ON_GPU else 1e-5)


def test_cmim_in_several_micro_batches_runs_eagerly(replays):
    train("cmim", DEVICE, epochs=3, micro_batch_size=5)
    assert not replays


class Odd(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.linear, self.habit, self.calls = nn.Linear(4, 3), habit, 0
        self.draws = np.random.default_rng(0) if habit == "generator" else None

    def forward(self, x):
        if not self.training:
            return self.linear(x)
        if self.habit == "counts":
            self.calls += 1
            x = x * self.calls
        elif self.habit == "draws":
            x = x * random.random()
        elif self.habit == "generator":
            x = x * self.draws.random()
        elif self.habit == "reads":
            x = x / x.max().item()
        return self.linear(x)


@pytest.mark.parametrize("habit", ["counts", "draws", "generator", "reads"])
def test_a_model_that_a_graph_would_freeze_runs_eagerly(habit, replays, monkeypatch, capsys):
    def weights():
        random.seed(0)
        torch.manual_seed(0)
        model, data = Odd(habit), (torch.randn(40, 4), torch.arange(40) % 3)
        config = pk.PlainConfig(epochs=3, batch_size=10, device=str(DEVICE))
        pk.train(config, model=model, data=data, test_data=data)
        return flat(model.parameters())

    graphed, eager = both_ways(weights, monkeypatch)
    assert not replays
    assert capsys.readouterr().err.count("runs eagerly") == 1
    torch.testing.assert_close(graphed, eager)
