import pytest
import torch
from torch import nn

import privkernels as pk
from privkernels import models
from privkernels.models.blocks import find_blocks, owners
from privkernels.similarity.boundaries import partition, partition_into, usual_threshold
from privkernels.similarity.streaming import informative, variances

IMAGES = torch.randn(24, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def built(name):
    return models.build(name, (3, 32, 32), 5).module


def blocks(model, x=IMAGES[:2]):
    return find_blocks(model, lambda: model(x))


def test_blocks_of_the_built_in_models():
    assert blocks(built("resnet8")) == ["2", "3", "4", "5"]
    assert blocks(built("cnn")) == ["2", "5", "9"]
    assert blocks(built("mlp")) == ["3"]
    assert blocks(built("vit")) == ["patches", *(f"blocks.{i}" for i in (0, 1, 2, 3, 4, 6))]


@pytest.mark.parametrize(
    ("name", "some"),
    [
        ("resnet18", ["act1", "layer1.0", "layer1.1", "layer4.1"]),
        ("test_vit", ["blocks.0", "blocks.5"]),
        ("test_convnext", ["stem", "stages.0.blocks.0", "stages.1.downsample"]),
        ("mobilevit_xxs", ["stem", "stages.1.2", "stages.2.1.transformer.0"]),
    ],
)
def test_blocks_of_timm_models(name, some):
    model = pytest.importorskip("timm").create_model(name, num_classes=5)
    found = blocks(model, torch.randn(2, 3, 160, 160))
    assert [block for block in found if block in some] == some
    assert not [block for block in found if "attn" in block or "fc" in block or block == "head"]


def test_each_parameter_belongs_to_the_first_block_that_needs_it():
    model = built("vit")
    first, second = owners(model, ["patches", "blocks.0"], lambda: model(IMAGES[:2]))
    assert set(first) == set(model.patches.parameters())
    assert set(second) == {model.positions, *model.blocks[0].parameters()}


def unbiased_hsic(x, y):
    k, m = (v.flatten(1).double() @ v.flatten(1).double().T for v in (x, y))
    k, m, n = k.fill_diagonal_(0), m.fill_diagonal_(0), len(x)
    return ((k * m).sum() + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)) / (
        n * (n - 3)
    )


def test_compare_layers(tmp_path):
    a, b, batches = built("resnet8"), built("cnn"), IMAGES.split([10, 14])
    result = pk.compare_layers(a, b, ((x, None) for x in batches))
    assert result.cka.shape == (4, 3)
    assert [name for module in result.modules_a for name in module] == result.layers_a
    with torch.no_grad():
        outputs = [(a[:4](x), b[:6](x)) for x in batches]
    ab, aa, bb = (
        sum(unbiased_hsic(pair[i], pair[j]) for pair in outputs)
        for i, j in ((0, 1), (0, 0), (1, 1))
    )
    assert result.cka[1, 1].item() == pytest.approx((ab / (aa * bb).sqrt()).item(), abs=1e-4)
    assert a.training
    assert not any(module._forward_hooks for module in a.modules())
    result.save(tmp_path / "map.png")
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


class Swap(nn.Module):
    def forward(self, x):
        return x.transpose(0, 1)


@pytest.mark.parametrize("steps", [8, 5])
@pytest.mark.parametrize("keywords", [False, True])
def test_a_time_first_layer(steps, keywords):
    layer, batches = nn.Linear(3, 8), torch.randn(15, steps, 3).split(8)
    a, b = nn.Sequential(layer), nn.Sequential(Swap(), layer, Swap())
    loader = [{"input": x} for x in batches] if keywords else batches
    result = pk.compare_layers(a, b, loader, layers_a=["0"], layers_b=["1", "2"])
    assert result.cka[0].tolist() == pytest.approx([1, 1])


def test_layers_whose_samples_cannot_be_found():
    x = torch.randn(6, 6, 3)
    fixed = nn.Sequential(nn.Flatten(0, 1), nn.Unflatten(0, (6, 6)), nn.Linear(3, 2))
    with pytest.warns(UserWarning, match="does not run on 2 samples"):
        assert pk.compare_layers(fixed, fixed, [x]).cka.item() == pytest.approx(1)
    pooled = nn.Sequential(nn.Flatten(0, 1), Swap(), nn.AdaptiveAvgPool1d(6), Swap(), nn.Tanh())
    with pytest.raises(ValueError, match="layer 2 has no dimension for the batch"):
        pk.compare_layers(pooled, pooled, [x], layers_a="2", layers_b="2")


def test_clear_messages():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2)), torch.randn(11, 3)
    with pytest.raises(ValueError, match="no layer 'fc'"):
        pk.compare_layers(model, model, [x], layers_a=["fc"])
    with pytest.raises(ValueError, match="at least four"):
        pk.compare_layers(model, model, x.split(3))
    with pytest.warns(UserWarning, match="3 samples were left out"):
        assert pk.compare_layers(model, model, x.split(8)).cka.isfinite().all()
    with pytest.raises(ValueError, match="no batch"):
        pk.compare_layers(model, model, [])
    with pytest.raises(ValueError, match="NaN"):
        pk.compare_layers(model, model, [x / 0])
    nn.init.zeros_(model[1].weight)
    with pytest.raises(ValueError, match="layer 1 of model_a is constant"):
        pk.compare_layers(model, model, [x])


def test_streaming_variances_and_masks():
    x = 1e3 + torch.randn(100, 2, 2) * torch.tensor([[1, 2], [0, 4]])
    (spread,) = variances([part] for part in x.split(7))
    torch.testing.assert_close(
        spread, x.flatten(1).double().var(0, correction=0), rtol=1e-5, atol=0
    )
    for rule, level, kept in (
        ("variance", 1e-4, [0, 1, 3]),
        ("variance", 1e9, [3]),
        ("fraction", 0.5, [1, 3]),
        ("share", 0.6, [3]),
    ):
        assert informative(spread, rule, level).nonzero()[:, 0].tolist() == kept


def test_boundaries():
    cka = 0.3 + 0.6 * torch.block_diag(*(torch.ones(n, n) for n in (2, 3, 1, 2)))
    assert partition(cka, usual_threshold(cka)) == partition_into(cka, 4) == [1, 4, 5, 7]
    assert partition(cka, 0.8) == [7]
    assert partition(cka, 0.05) == list(range(8))
