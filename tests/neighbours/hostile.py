"""Ordinary data of each kind, and the hostile units that are added to it."""

import math
import random
from dataclasses import dataclass

import numpy as np

NUMBERS = [1e30, -1e30, 3e38, 1e-30, 1e6, -7.5, 0.0, math.nan, math.inf, -math.inf]
CELLS = [
    *NUMBERS, 1e308, 10**17, "", "n/a", "?", "12 kg", "1,5", "1.234,56", "45%", "$3", "TRUE", "007",
    "31/12/1999", "12/31/1999", "0001-01-01", "9999-12-31T23:59:59+14:00", "Ødegård-Quist", "NORTH",
    " south ", "=1+1", 'a "quoted", cell', "two\nlines", "a;b;c;d;e;f;g;h", "x" * 5000,
    " ".join(f"word{i}" for i in range(300)), None, True,
]  # fmt: skip
BYTES = [
    b"caf\xe9",
    b"\xff\xfe",
    b"\xef\xbb\xbf1",
    b"\0",
    b'"open',
    b'5"',
    b"a\rb",
    b",;|" * 900,
    b"1e9",
]
WORDS = ["cough", "fever", "since", "monday", "mild", "pain", "left", "knee", "no", "change"]


@dataclass
class Hostile:
    dice: random.Random
    first: bool  # in the data, or last
    usable: bool  # it has a known label and fits, so that it reaches a gradient or a score

    def among(self, ordinary, rows):
        return [*rows, *ordinary] if self.first else [*ordinary, *rows]

    def rows(self, people):
        return self.dice.choice([1, 3, 200]) if people else 1

    def label(self, known, *odd):
        return self.dice.choice(known if self.usable else odd)

    def values(self, shape):
        """An array that is huge, or that holds a few odd numbers."""
        found = np.random.default_rng(self.dice.getrandbits(32)).normal(size=shape)
        if self.usable:
            return found * self.dice.choice([30, 1e6, 1e18])
        for _ in range(2):
            found.flat[self.dice.randrange(found.size)] = self.dice.choice(NUMBERS)
        return found

    def pixels(self, shape):
        draws = np.random.default_rng(self.dice.getrandbits(32))
        return (255 * (draws.random(shape) < self.dice.choice([0, 0.5, 1]))).astype(np.uint8)

    def text(self, longest):
        odd = ["", " ", "<|endoftext|>" * 3, "\x00\u202e😀", "Ødegård " * 2000]
        return "zq" * (longest // 2) if self.usable else self.dice.choice(odd)


LABELS = {
    "classify": lambda dice: dice.choice(["sick", "well", "well"]),
    "numbered": lambda dice: dice.randrange(3),
    "regress": lambda dice: round(dice.gauss(50, 10), 2),
    "multilabel": lambda dice: dice.choice(["a;b", "b", "a;c", "c"]),
}
HOSTILE_LABELS = {  # the usable ones, and the others
    "classify": (["sick", "SICK", " Well"], ["leprosy", "", "3.5", None]),
    "numbered": ([0, 2, 1.0], [7, -1, 10**9, 0.5, "two", None]),
    "regress": ([1e30, -1e9, 0], ["high", math.nan, math.inf, "1,5"]),
    "multilabel": (["a;b;c", ";".join(f"tag{i}" for i in range(99))], ["", "z", None]),
}


def visit(dice, task):
    return {
        "age": dice.randint(18, 90),
        "dose": round(dice.lognormvariate(0, 1), 2),
        "ward": dice.choice(["north", "south", "east"]),
        "code": dice.choice([1, 2, 3]),
        "seen": f"2024-{dice.randint(1, 12):02}-{dice.randint(1, 28):02}",
        "note": " ".join(dice.sample(WORDS, 5)),
        "label": LABELS[task](dice),
    }


def visits(dice, hostile, task, people=False, count=400):
    """A table's rows. One ward has a single ordinary visitor, whom one more can bring into play."""
    rows = [
        visit(dice, task) | ({"who": f"p{person}"} if people else {})
        for person in range(count)
        for _ in range(dice.randint(1, 3) if people else 1)
    ]
    rows[0]["ward"] = "isolation"
    if not hostile:
        return rows
    own, (known, odd) = hostile.dice, HOSTILE_LABELS[task]
    cells = NUMBERS if own.random() < 0.3 else CELLS

    def hostile_visit():
        row = visit(own, task)
        row |= {name: own.choice(cells) for name in row if own.random() < 0.6}
        row["ward"] = own.choice([row["ward"], "isolation", "Ødegård"])
        row["label"] = hostile.label(known, *odd)
        return row | ({"who": own.choice(["Ødegård", "ØDEGÅRD "])} if people else {})

    same = hostile_visit() if own.random() < 0.5 else None
    return hostile.among(rows, [same or hostile_visit() for _ in range(hostile.rows(people))])


def arrays(dice, hostile, shape, people=False, count=300):
    """Inputs, labels and ids. Those with three dimensions are images."""
    draws, picture = np.random.default_rng(dice.getrandbits(32)), len(shape) == 3
    ordinary = [
        (
            draws.integers(60, 200, shape, np.uint8) if picture else draws.normal(size=shape),
            label,
            who,
        )
        for who in range(count)
        for label in draws.integers(2, size=dice.randint(1, 3) if people else 1).tolist()
    ]
    if hostile:
        x = hostile.pixels(shape) if picture else hostile.values(shape)
        row = x, hostile.label([0, 1], 1, 2, 9, -1, 10**6), -5
        ordinary = hostile.among(ordinary, [row] * hostile.rows(people))
    return [np.array(column) for column in zip(*ordinary, strict=True)]
