"""Sparse and ragged inputs, and layers that are skipped at random."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import Case, classify, clipped, epoch, make_private, mlp, record_gradients, table
from oracle import Net, relative_error
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import privkernels as pk

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR|.*nested tensors")
SLOW = pytest.mark.filterwarnings("ignore:.*one example at a time")


def sparse(layout):
    def collate(records):
        x, y = default_collate(records)
        return x.relu().to_sparse(layout=layout), y

    return collate


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_rows(layout):
    def model():
        return Net(lambda m, x: m.n(torch.sparse.mm(x, m.w)), w=torch.randn(6, 6), n=mlp())

    Case(collate=sparse(layout)).assert_exact()
    Case(model=model, collate=sparse(layout)).assert_exact()
    assert len(Case(collate=sparse(layout)).run(batch_size=1).accountant) == 24


def test_a_model_that_needs_its_rows_to_be_sparse_is_refused_in_words():
    def model():
        return Net(lambda m, x: m.n(x.to_dense() * len(x.indices())), n=mlp())

    with pytest.raises(pk.PrivacyError, match="sparse batch"):
        Case(model=model, collate=sparse(torch.sparse_coo)).run()


def bags():
    return [(torch.randn(1 + i % 5, 6), torch.tensor(i % 3)) for i in range(12)]


def listed(records):
    return [x for x, _ in records], torch.stack([y for _, y in records])


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_is_refused_by_name(layout):
    def collate(records):
        x, y = listed(records)
        return torch.nested.as_nested_tensor(x, layout=layout), y

    def model():
        return Net(lambda m, x: m.n(torch.nested.to_padded_tensor(x, 0).sum(1)), n=mlp())

    with pytest.raises(pk.PrivacyError, match="a nested tensor"):
        Case(classify, model, bags, collate).run()


POOLS = {
    "one by one": lambda m, bags: torch.stack([m.n(bag).mean(0) for bag in bags]),
    "joined": lambda m, bags: torch.stack(
        [part.mean(0) for part in m.n(torch.cat(bags)).split([len(bag) for bag in bags])]
    ),
    "padded": lambda m, bags: m.n(pad_sequence(bags, batch_first=True).sum(1)),
}


@SLOW
@pytest.mark.parametrize("name", POOLS)
def test_a_list_with_a_tensor_for_each_row(name):
    def loss(model, bags, y):
        return classify(model, [bag.to(next(model.parameters())) for bag in bags], y)

    case = Case(loss, lambda: Net(POOLS[name], n=mlp()), bags, listed)
    assert not case.assert_exact().accountant.caveats
    assert len(case.run(batch_size=2, epochs=2, noise_generator=pk.NoiseStream(0)).accountant) == 12


@SLOW
def test_bags_that_mix_are_refused():
    def run(m, bags):
        return torch.stack([m.n(bag - bags[0].mean()).mean(0) for bag in bags])

    with pytest.raises(pk.PrivacyError, match="mixes"):
        Case(classify, lambda: Net(run, n=mlp()), bags, listed).run()


@pytest.mark.filterwarnings("error:.*one example at a time")
@pytest.mark.parametrize("dropout", [0, 1e-9])
@pytest.mark.parametrize(
    "skips",
    [lambda: torch.rand([]) < 0.6, lambda: np.random.rand() < 0.3, lambda: random.random() < 0.3],
)
def test_layers_that_are_skipped_at_random_keep_the_fast_path(skips, dropout):
    def run(m, x):
        kept = []
        for place, block in enumerate(m.blocks):
            x = F.dropout(x, dropout, m.training)
            if place in m.kept if m.kept is not None else not (m.training and skips()):
                x = x + block(x).tanh()
                kept.append(place)
        if len(x) == len(records):  # and no trial on a few rows
            calls.append(kept)
        return m.head(x)

    def loss(model, x, y):
        loss, twin.kept = classify(model, x, y), calls[-1]
        return loss

    calls = []
    blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(5))
    model, records = Net(run, blocks=blocks, head=nn.Linear(6, 3), kept=None), table(20)
    twin = copy.deepcopy(model).eval()
    model, optimizer, loader = make_private(model, records)
    for _ in range(4):
        found = epoch(model, optimizer, loader, loss)
        assert relative_error(found, clipped(record_gradients(twin, classify, records), 1)) < 2e-5
