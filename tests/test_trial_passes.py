"""No pass over private data but the private step leaves anything in the model."""

import copy
from collections import deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import flat
from torch import nn

import privkernels as pk
from privkernels.models.classifier import Classifier
from privkernels.models.probe import Probe
from privkernels.runtime import snapshot

pytestmark = pytest.mark.usefixtures("scratch")
MARK = 1000  # every record lies near this, and nothing that is made up or learnt does
QUICK = {"epochs": 1, "noise_multiplier": 1.0, "accountant": "rdp", "lr": 1e-3}


def records(rows=120):
    x = np.random.default_rng(0).normal(size=(rows, 3)).astype("float32")
    return x + MARK, (x[:, 0] > 0).astype(int)


class Keeping(nn.Module):
    """Keeps its first batch, as ActNorm does, and what it is scored on, as an observer does."""

    def __init__(self):
        super().__init__()
        self.head, self.shift = nn.LazyLinear(2), nn.Parameter(torch.zeros(3))
        self.register_buffer("first", torch.zeros(3))
        self.register_buffer("latest", torch.zeros(0))
        self.ready, self.seen = False, []

    def forward(self, x):
        if not self.ready:
            self.first.copy_(x[0])
            self.shift.data.copy_(x[0])
            self.ready = True
        if not self.training:
            self.latest = x[0].clone()
            self.seen.append(x[0])
        return self.head((x - self.shift).tanh())


@pytest.mark.parametrize("way", ["dpsgd", "tuned", "pdsgd"])
def test_no_trainer_leaves_a_record_in_the_model(way):
    given = {"model": (model := Keeping()), "data": records()}
    if way == "tuned":
        config = pk.DPSGDConfig(**QUICK | {"noise_multiplier": None}, epsilon=8, validation=0.2)
        pk.tune_dpsgd(config, factors=(1, 2), **given)
    else:
        pk.train(pk.DPSGDConfig(**QUICK) if way == "dpsgd" else pk.PDSGDConfig(epochs=1), **given)
    assert flat([*model.state_dict().values(), *model.seen]).abs().max() < MARK / 10


@pytest.mark.parametrize(
    "write",
    [
        lambda m, x: m.weight.data.add_(x),
        lambda m, x: setattr(m.weight, "data", x),
        lambda m, x: setattr(m, "weight", nn.Parameter(x)),
        lambda m, x: m.range.resize_(x.shape).copy_(x),
        lambda m, x: m.register_buffer("new", x),
        lambda m, x: m.add_module("new", nn.Embedding.from_pretrained(x)),
        lambda m, x: m.cache["rows"][0].append(x),
        lambda m, x: m.cache["rows"][1].add_(x),
    ],
)
def test_a_snapshot_undoes_any_write(write):
    model, x = nn.Linear(3, 2), torch.ones(2, 3)
    model.register_buffer("range", torch.zeros(1))
    model.cache = {"rows": (deque(), torch.zeros(2, 3))}
    before = copy.deepcopy(model)
    with snapshot.unchanged(model):
        write(model, x)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert not model.cache["rows"][0]
    assert not model.cache["rows"][1].any()
    assert x.eq(1).all()


def test_a_write_to_a_parameter_too_large_to_copy_is_refused(monkeypatch):
    monkeypatch.setattr(snapshot, "MOST_COPIED", 0)
    model = nn.Embedding(4, 8, max_norm=0.1)
    with pytest.raises(ValueError, match="wrote into weight"), snapshot.unchanged(model):
        model(torch.tensor([1]))


@pytest.mark.parametrize("place", [0, 40, -1])
def test_a_frozen_body_that_mixes_on_some_data_only_is_refused(place):
    def call(module, x):
        return module(x / x.abs().max().clamp(min=10))

    probe, x = Probe.on(Classifier(nn.Sequential(nn.Linear(3, 2)), call)), records()[0] - MARK
    assert probe.encode(x).shape == x.shape
    x[place] = MARK
    with pytest.raises(ValueError, match="rest of the batch"):
        probe.encode(x)


def test_a_frozen_body_keeps_no_record():
    observer = torch.ao.quantization.MinMaxObserver()
    Probe.on(Classifier(nn.Sequential(observer, nn.Linear(3, 2)))).encode(records()[0])
    assert observer.max_val == -torch.inf


def test_pdsgd_refuses_a_loss_that_initialises_the_model():
    model, (x, y) = Keeping(), map(torch.from_numpy, records())
    optimizer = pk.PDSGD(
        torch.optim.SGD(model.parameters(), 0.1), model, records=len(y), batch_size=10, attempts=9,
        sigma=1, gamma=1, threshold=2,
    )  # fmt: skip
    with pytest.raises(pk.PrivacyError, match=r"head\.weight would be initialised"):
        optimizer.step(lambda rows: F.cross_entropy(model(x[rows]), y[rows]))
    model.head(torch.zeros(1, 3))
    with pytest.raises(pk.PrivacyError, match="writes into shift"):
        optimizer.step(lambda rows: F.cross_entropy(model(x[rows]), y[rows]))
    assert flat(model.state_dict().values()).abs().max() < MARK / 10


@pytest.mark.parametrize("name", ["shift", "first"])
@pytest.mark.parametrize("warm_up", [0, 3])
def test_a_write_during_training_is_refused_and_undone(name, warm_up):
    class Late(Keeping):
        def forward(self, x):
            if self.training:
                self.calls += 1
                if self.calls == warm_up + 1:
                    getattr(self, name).data.copy_(x[0])
            return self.head((x - self.shift).tanh())

    (model := Late()).calls = 0
    with pytest.raises(pk.PrivacyError):
        pk.train(pk.DPSGDConfig(**QUICK | {"epochs": 9}), model=model, data=records())
    assert flat(model.state_dict().values()).abs().max() < MARK / 10


def test_state_that_follows_no_data_may_begin_to_change():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2))
    before = flat(layer.buffers()).clone()
    pk.train(pk.DPSGDConfig(**QUICK | {"epochs": 3, "lr": 1.0}), model=layer, data=records())
    assert not torch.equal(flat(layer.buffers()), before)
