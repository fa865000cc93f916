"""An exported model answers as `predict` does, or is not written."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import privkernels as pk

pytestmark = pytest.mark.usefixtures("scratch")
PLACES = [
    "Île à Évry",
    "Gießen",
    "Bad Tölz",
    "Bad",
    "İzmir",
    "Μαΐου",
    "a+b (c)",
    "Flußstraße",
    7,
    2.5,
]


def test_cells_in_any_spelling():
    schema = {
        "div": {"categories": [*(f"place {i}" for i in range(300)), *PLACES]},
        "val_0": {"words": ["slow", "große", "well", "etc."]},
        "day": {"dates": ["2024-02-28", "2024-03-02"]},
    }
    Path("s.json").write_text(json.dumps(schema))
    cells = {
        "div": [
            *map(str, PLACES),
            " BAD\xa0 TO\u0308LZ\t",
            "\uff22ad",
            "07,0",
            "place 254",
            "Ulm",
            " ",
        ],
        "val_0": ["Slow,\nGROSSE\xa0well!", "etc.. etc. slow..", "n/a", ""] * 4,
        "day": ["2024-02-29", " 2024-03-01 08:30", "2024-02-29T23:00:01.5-05:00", "?"] * 4,
    }
    data = {name: own * 3 for name, own in cells.items()} | {"label": [0, 1] * 24}
    config = pk.PlainConfig(schema="s.json", epochs=1, out="r")
    pk.train(config, data=data)
    session = onnxruntime.InferenceSession(pk.export_onnx("r")["model"])
    feed = {name: np.array(own, object) for name, own in cells.items()}
    expected = pk.load("r").predict_proba(cells)
    assert len(np.unique(expected[:, 0].round(5))) == 13  # three rows only respell another
    np.testing.assert_allclose(session.run(["probabilities"], feed)[0], expected, atol=1e-6)
    with pytest.raises(Exception, match="day takes dates as YYYY-MM-DD"):
        session.run(None, feed | {"day": np.array(["29/02/2024"] * 16, object)})


def test_a_model_that_onnx_would_change_is_not_written():
    x = np.random.default_rng(0).normal(size=(40, 2))
    pk.train(pk.PlainConfig(epochs=1, out="r"), model=nn.Linear(2, 2), data=(x, x[:, 0] > 0))

    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.onnx.is_in_onnx_export() * x

    with pytest.raises(ValueError, match="differ from predict's"):
        pk.export_onnx("r", model=Shifted(2, 2))
    assert not Path("r/model.onnx").exists()


def test_a_module_of_the_training_folder_is_found_from_another(monkeypatch, tmp_path):
    Path("own_net.py").write_text("import torch\ndef make():\n    return torch.nn.Linear(2, 3)\n")
    x = np.random.default_rng(0).normal(size=(60, 2))
    np.savez("a.npz", x=x, y=np.arange(60) % 3, class_names=["cat", "dog", "eel"])
    pk.train(pk.PlainConfig(data="a.npz", model="own_net:make", epochs=1, out="r"))
    del sys.modules["own_net"]
    monkeypatch.chdir(tmp_path / "r")
    names = pk.load(".").predict(x).tolist()
    assert set(names) <= {"cat", "dog", "eel"}
    session = onnxruntime.InferenceSession(pk.export_onnx(".")["model"])
    assert session.run(["prediction"], {"x": x.astype("float32")})[0].tolist() == names
    del sys.modules["own_net"]
    (tmp_path / "own_net.py").write_text("raise SystemExit")
    with pytest.raises(ValueError, match="--trust-code"):
        pk.load(".")
