"""Training rows are known in evaluation data however they got there, and honest splits pass."""

import copy

import datasets
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import privkernels as pk
from privkernels.integrations.overlap import refuse_overlap

DRAWS = torch.Generator().manual_seed(0)
X, FEW = torch.randn(200, 3, generator=DRAWS), torch.randint(4, (600, 4), generator=DRAWS)
ROWS = [{"x": x, "who": i // 4} for i, x in enumerate(X.tolist())]
TABLE, TENSORS = datasets.Dataset.from_list(ROWS), TensorDataset(X)
SPLIT = TABLE.train_test_split(0.2, seed=0)


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.data = X.clone()

    def __len__(self):
        return len(self.data)

    def __getitem__(self, row):
        return self.data[row] + torch.randn(3)


class Own(torch.utils.data.Dataset):
    """Its positions and labels are those of any other of its length."""

    def __init__(self, x, noise=0.0):
        self.inputs, self.noise, self.samples = x, noise, list(range(len(x)))
        self.labels = torch.eye(4)[torch.arange(len(x)) % 4]

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, row):
        return self.inputs[row] + self.noise * torch.randn(3), self.labels[row]


class Transformed(torch.utils.data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, row):
        return self.inner[row][0] + torch.randn(3)


class Framed(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return torch.randn(3)


FRAME, FILES = pd.DataFrame(X.numpy()), [f"{row}.png" for row in range(50)]


def padded(rows, length, left=False):
    def pad(own, value):
        rest = [value] * (length - len(own))
        return rest + own if left else own + rest

    return [
        {"input_ids": pad(r, 1), "attention_mask": pad([1] * len(r), 0), "labels": pad(r, -100)}
        for r in rows
    ]


TOKENS = torch.randint(2, 99, (60, 5), generator=DRAWS).tolist()
LARGE = datasets.Dataset.from_dict({"text": [f"text {i}" for i in range(20000)]})
NOTED = [datasets.Dataset.from_dict({"note": [None] * 9, "x": x[:9]}) for x in (X, -X)]
SHARED = {
    "a part of a DataFrame": (Framed(FRAME), Framed(FRAME.sample(30, random_state=0))),
    "one list of files": (Subset(Framed(FILES), range(40)), Subset(Framed(FILES), range(39, 50))),
    "augmented and plain": (Subset(Own(X, 1), range(101)), Subset(Own(X), range(100, 200))),
    "an augmented copy": (Own(X.clone(), 1), TensorDataset(X[:30])),
    "a copy as it is read": (Own(X), [Own(X)[row] for row in range(30)]),
    "a transformed subset": (Transformed(Subset(TENSORS, range(101))), Subset(TENSORS, [100])),
    "other padding": (padded(TOKENS, 9), padded(TOKENS[:30], 7, left=True)),
    "padding with zeros": (TensorDataset(torch.nn.functional.pad(X, (0, 2))), Own(X[:30])),
    "a small sample": (LARGE, [LARGE[row] for row in range(3000, 20000, 400)]),
    "subsets": (Subset(TENSORS, range(101)), Subset(TENSORS, range(100, 200))),
    "a concatenation": (ConcatDataset([TensorDataset(-X), TENSORS]), Subset(TENSORS, [7])),
    "a view": (TENSORS, TensorDataset(X[198:])),
    "a slice": (ROWS, ROWS[5:6]),
    "a selection": (TABLE.shuffle(seed=0), TABLE.select(range(50, 52)).with_format("torch")),
    "a split and the whole": (TABLE, SPLIT["test"].select([3])),
    "a copy": (ROWS[:5], copy.deepcopy(ROWS[:5])),
    "copies among others": (TENSORS, TensorDataset(torch.cat([-X, X[:30]]))),
    "another format": (TABLE, [{"x": x} for x in X[:20]]),
    "a second instance": (Augmented(), Subset(Augmented(), range(20))),
}
APART = {
    "halves of a DataFrame": (Framed(FRAME[:100]), Framed(FRAME[100:])),
    "two folders with like names": [Framed(pd.DataFrame({"file": FILES})) for _ in range(2)],
    "like positions and labels": (Own(X[:100], 1), Own(X[100:])),
    "like padding": (padded(TOKENS[:30], 9), padded(TOKENS[30:], 9)),
    "a column of None": NOTED,
    "subsets": (Subset(TENSORS, range(100)), Subset(TENSORS, range(100, 200))),
    "views": (TensorDataset(X[::2]), TensorDataset(X[1::2])),
    "a split": (SPLIT["train"], SPLIT["test"]),
    "ranges": (TABLE.select(range(100)), TABLE.select(range(100, 200))),
    "two instances": (Subset(Augmented(), range(100)), Subset(Augmented(), range(100, 200))),
    "rows that are equal by chance": (TensorDataset(FEW[:300]), TensorDataset(FEW[300:])),
    "other fields": (ROWS[:2], [{"text": "a"}, {"text": "b"}]),
}


@pytest.mark.parametrize("kind", SHARED)
def test_shared_rows(kind):
    with pytest.raises(pk.PrivacyError, match="shares rows"):
        refuse_overlap(SHARED[kind][:1], SHARED[kind][1], None)


@pytest.mark.parametrize("kind", APART)
def test_honest_splits(kind):
    assert refuse_overlap(APART[kind][:1], APART[kind][1], None) is None


def test_shared_people():
    table = TABLE.with_format("torch")
    refuse_overlap([table.select(range(8))], table.select(range(8, 20)), "who")
    refuse_overlap([[{"who": "NA"}, {"who": "a"}]], [{"who": "NA"}], "who")
    for held in (table.select([7, 9]), [{"who": "01 "}]):
        with pytest.raises(pk.PrivacyError, match="shares people"):
            refuse_overlap([table.select(range(6))], held, "who")
