"""A user's whole loop under the engine, and the same from one record at a time in float64."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from oracle import Net, flat, relative_error
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

import privkernels as pk

STRICT = pytest.mark.filterwarnings("error:this step|batches were drawn")


def mlp(out=3):
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, out))


def table(count=24):
    return [(torch.randn(6), torch.tensor(i % 3)) for i in range(count)]


def texts(count=24):
    return [(torch.randint(1, 30, (5 + i * 5 % 7,)), torch.tensor(i % 3)) for i in range(count)]


def padded(records, side="right"):
    ids, labels = zip(*records, strict=True)
    return pad_sequence(ids, batch_first=True, padding_side=side), torch.stack(labels)


def masked_mean(values, mask):
    return (values * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def pooling(pool=masked_mean):
    return Net(lambda m, x: m.o(pool(m.e(x), x > 0)), e=nn.Embedding(30, 8), o=nn.Linear(8, 3))


def keeping():
    def run(m, x):
        m.hidden = m.a(x)
        return m.b(m.hidden.tanh())

    return Net(run, a=nn.Linear(6, 8), b=nn.Linear(8, 3))


def language():
    return nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30))


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def make_private(
    model, records, batch_size=None, collate=None, engine=None, loader=None, **options
):
    """By default without noise, on all the data at once, and leaving the weights alone."""
    return (engine or pk.PrivacyEngine(accountant="rdp")).make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=options.pop("lr", 0)),
        data_loader=DataLoader(
            records, batch_size or len(records), collate_fn=collate, **(loader or {})
        ),
        **{"noise_multiplier": 0, "max_grad_norm": 1.0, **options},
    )


def epoch(model, optimizer, loader, loss=classify):
    """The last step's sum."""
    for batch in loader:
        optimizer.zero_grad()
        loss(model, *batch).backward()
        optimizer.step()
    return (
        flat(p.grad for p in model.parameters() if p.requires_grad) * optimizer.expected_batch_size
    )


def record_gradients(model, loss, records, collate=None):
    exact, rows = copy.deepcopy(model).double(), []
    for record in records:
        batch = (collate or default_collate)([record])
        wide = [t.double() if torch.is_tensor(t) and t.is_floating_point() else t for t in batch]
        exact.zero_grad()
        loss(exact, *wide).backward()
        trained = [p for p in exact.parameters() if p.requires_grad]
        rows.append(flat(torch.zeros_like(p) if p.grad is None else p.grad for p in trained))
    return torch.stack(rows)


def clipped(gradients, bound):
    return (bound / gradients.norm(dim=1)).clamp(max=1) @ gradients


@dataclass
class Case:
    loss: object = classify
    model: object = mlp
    records: object = table
    collate: object = None

    def assert_exact(self, steps=2, **options):
        """Returns the engine."""
        model, records, engine = self.model(), self.records(), pk.PrivacyEngine(accountant="rdp")
        gradients = record_gradients(model, self.loss, records, self.collate)
        bound = gradients.norm(dim=1).median().item()
        made = make_private(
            model, records, None, self.collate, engine, max_grad_norm=bound, **options
        )
        for _ in range(steps):
            assert relative_error(epoch(*made, self.loss), clipped(gradients, bound)) < 2e-5
        return engine

    def run(self, epochs=1, **options):
        """Returns the engine."""
        engine = pk.PrivacyEngine(accountant="rdp")
        made = make_private(
            self.model(), self.records(), collate=self.collate, engine=engine, **options
        )
        for _ in range(epochs):
            epoch(*made, self.loss)
        return engine
