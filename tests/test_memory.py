"""The default micro-batch fits, and follows from public sizes alone."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import privkernels as pk
from privkernels.bench import measure, steps
from privkernels.methods import registry
from privkernels.models.resnet import cifar_resnet
from privkernels.runtime import memory

CPU = torch.device("cpu")


@pytest.fixture
def with_memory(monkeypatch):
    return lambda size: monkeypatch.setattr(memory, "total_bytes", lambda device: size)


@pytest.mark.parametrize("kind", ["resnet", "gpt", "lora"])
def test_a_private_step_takes_most_of_its_share_and_no_more(kind, with_memory):
    with_memory(total := 2**24)
    if kind == "resnet":
        images = torch.randn(256, 3, 8, 8)
        load = steps.Workload(cifar_resnet((3, 8, 8), 4, 8), images, torch.randint(4, (256,)))
    else:
        load = steps.gpt(256, 256, 32, 64, 1, tied=True, lora=2 * (kind == "lora"))
    rows = memory.rows_that_fit(load.model, lambda n: load.model(load.x[:n]))
    load.x, load.y = load.x[:rows], load.y[:rows]
    (step := load.step("private"))()
    peak = min(measure.peak_tensor_bytes(step, CPU) for _ in range(2))  # one may be checked
    assert total / 16 < peak < total / 2


def test_the_model_and_the_generator_are_left_as_they_were(with_memory):
    with_memory(1)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).eval()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert memory.rows_that_fit(model, lambda rows: model(torch.ones(rows, 4))) == 1
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert not model.training


@pytest.mark.usefixtures("scratch")
def test_the_longest_text_does_not_change_the_micro_batch(with_memory):
    def micro_batch(words, **settings):
        texts = [f"text {i}" for i in range(40)] + ["long " * words]
        labels = np.arange(len(texts)) % 2
        Path("a.csv").write_text("text,label\n" + "".join(map("{},{}\n".format, texts, labels)))
        config = pk.PlainConfig(data="a.csv", text_column="text", device="cpu", **settings)
        setup = registry.prepare(config)
        assert setup.train.micro_batch_size == setup.config.micro_batch_size
        return setup.config.micro_batch_size

    with_memory(2_200_000)
    assert 1 < micro_batch(2) == micro_batch(100) < micro_batch(2, max_tokens=16)
    assert micro_batch(2, micro_batch_size=999) == 999
