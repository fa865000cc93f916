import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import privkernels as pk
from privkernels import models

X = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def check(model, x, *cuts):
    split = pk.SplitModel(model.eval(), x, *cuts)
    torch.testing.assert_close(split(x), model(x))
    costs = split.costs()
    assert costs["device_parameters"] + costs["server_parameters"] == sum(
        p.numel() for p in model.parameters()
    )
    assert set(split.parameters()) == set(model.parameters())
    assert costs["bytes_to_server"] == split.head(x)[0].nbytes
    return split


@pytest.mark.parametrize("name", ["cnn", "resnet8", "resnet18", "wrn-10-1", "vit"])
def test_default_cuts_of_the_built_in_models(name):
    check(models.build(name, (3, 32, 32), 5).module, X)


@pytest.mark.parametrize("name", ["resnet18", "test_vit", "test_convnext", "test_efficientnet"])
def test_default_cuts_of_timm_models(name):
    check(
        pytest.importorskip("timm").create_model(name, num_classes=5), torch.randn(2, 3, 160, 160)
    )


def test_the_parts_follow_the_mode():
    class Dropping(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](torch.dropout(self[0](x), 0.5, self.training)))

    x = torch.randn(9, 3)
    split = check(Dropping(*(nn.Linear(3, 3) for _ in range(3))), x, "0", "1")
    assert not torch.equal(split.train()(x), split(x))


def test_costs():
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 7), nn.Linear(7, 2))
    assert check(model, torch.randn(4, 3), "0", "1").costs() == {
        "device_parameters": 36, "server_parameters": 42, "device_flops": 58, "server_flops": 70,
        "bytes_to_server": 20, "bytes_to_device": 28,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("cuts", "message"),
    [
        (("3.body.0", "4"), "values from before"),
        (("4", "2"), "wrong order"),
        (("2", "2"), "both end"),
        (("stem", "4"), "no layer 'stem'"),
    ],
)
def test_bad_cuts(cuts, message):
    with pytest.raises(ValueError, match=message):
        pk.SplitModel(models.build("resnet8", (3, 32, 32), 5).module, X, *cuts)


def test_a_weight_on_both_sides_is_refused():
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="the device uses too"):
        pk.SplitModel(model, torch.randn(2, 3), "0", "1")


def test_the_exported_server_holds_nothing_of_the_device(tmp_path):
    model = models.build("resnet8", (3, 32, 32), 5).module
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    split = pk.SplitModel(model, X)
    paths = split.export(tmp_path)
    head, encoder, classifier = (torch.export.load(path).module() for path in paths.values())
    for x in (X, X[:1]):
        torch.testing.assert_close(classifier(encoder(head(x))), model(x))
    content, own = Path(paths["encoder"]).read_bytes(), set(split.encoder.parameters())
    for parameter in model.parameters():
        assert (parameter.detach().numpy().tobytes() in content) == (parameter in own)
    with pytest.raises(ValueError, match="never overwritten"):
        split.export(tmp_path)


def test_onnx_does_not_pass_off_the_first_device_as_another(cli, refusal):
    cli("train split --epochs 1 --devices 2 --out r")
    assert "first device" in refusal("export r --format onnx --device-number 1")
    assert not Path("r/model.onnx").exists()


def test_two_processes_give_the_joined_models_predictions(cli):
    cli("train infoscissors --epochs 1 --devices 2 --out r")
    parts = [cli(f"export r --out parts{n} --device-number {n}") for n in (0, 1)]
    for name, shared in (("encoder", True), ("head", False)):
        a, b = (next(iter(torch.export.load(part[name]).state_dict.values())) for part in parts)
        assert torch.equal(a, b) == shared
    example = Path(__file__).parents[1] / "examples/split_inference.py"
    done = subprocess.run(
        [sys.executable, example, "r"], capture_output=True, text=True, check=True
    )
    assert "agree on 100.0%" in done.stdout
