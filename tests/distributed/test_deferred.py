"""A model that is built on the meta device has the values that its constructor would have drawn."""

import copy

import pytest
import torch
from distributed.memory import Allocations
from torch import nn

from privkernels import models
from privkernels.models.vision import SIZES, Captioner
from privkernels.runtime import deferred


def habits():
    layer = nn.TransformerEncoderLayer(8, 2, 16)
    model = nn.ModuleList([layer, copy.deepcopy(layer), nn.Embedding(9, 8, 0), nn.Linear(8, 9)])
    model[3].weight = model[2].weight
    nn.init.trunc_normal_(layer.linear1.weight, a=-1, b=1)
    nn.init.orthogonal_(layer.linear1.weight.data[:4])
    layer.linear2.weight.data = layer.linear2.weight * torch.linspace(1, 2, 3).tolist()[1]
    layer.linear2.bias.data = torch.tensor([1.0] * 8) * torch.rand(()).item()
    own = torch.Generator().manual_seed(1)
    model.table = torch.randn(3, generator=own), torch.rand(2).numpy().sum()
    model.register_buffer("drawn", torch.randn(3, generator=own) + torch.randperm(3))
    return model.double()


def pretrained(folder):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=8, hidden_size=16, num_hidden_layers=3, num_attention_heads=2,
        intermediate_size=16, max_position_embeddings=8,
    )  # fmt: skip
    transformers.BertModel(config).bfloat16().save_pretrained(folder)
    return lambda: models.pretrained._hf_model("AutoModelForSequenceClassification", folder, 3)


BUILDERS = {
    "habits": lambda _: habits,
    "resnet": lambda _: lambda: models.build("resnet20", (3, 8, 8), 2).module,
    "captioner": lambda _: lambda: Captioner(SIZES["micro"], 30, 5),
    "pretrained in bfloat16": pretrained,
}


@pytest.mark.parametrize("name", BUILDERS)
def test_deferred_values_are_the_constructors(name, tmp_path):
    build = BUILDERS[name](tmp_path)
    torch.manual_seed(0)
    expected, after = build(), torch.rand(3)
    torch.manual_seed(0)
    with Allocations() as allocations, deferred.deferring():
        model = build()
    assert all(isinstance(p, deferred.Deferred) for p in model.parameters())
    assert len([*model.parameters()]) == len([*expected.parameters()])
    assert allocations.peak < sum(p.nbytes for p in expected.parameters()) / 2 or name == "habits"
    found = {k: deferred.value(v) for k, v in reversed(model.state_dict(keep_vars=True).items())}
    torch.testing.assert_close(found, expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.rand(3), after)


def test_a_constant_that_changes_after_its_use_is_refused():
    scale = torch.ones(2)
    with deferred.deferring():
        torch.randn(2).mul_(scale)
        with pytest.raises(ValueError, match="cannot be built on the meta device"):
            scale.add_(1)
