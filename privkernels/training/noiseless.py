"""Refuses a private run whose initial weights were trained on the same data without noise.

Users often pass one module to a baseline and then to a private run, but the baseline has changed it
in place. So every run without noise records in this machine's index of weights which data they have
seen, and a private run looks its weights up there.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from safetensors.torch import load_file
from torch import Tensor, nn

from ..data import reading
from ..dp.errors import PrivacyError
from ..dp.spending import index, marks
from ..tasks.supervised import Supervised
from .config import StudentConfig
from .inheritance import is_same_data, modules_of
from .setup import Setup

KIND = b"noiseless "  # before each digest, since the same weights may have a ledger too
SAMPLED = 2048  # records
FEWEST_SHARED, MOST_SHARED = 3, 0.05  # of those, since public data sets have a few in common


@dataclass(frozen=True)
class _Seen:
    """Identifies a data set by its path and by its records, since it may come in another format
    next time."""

    path: str
    total: int  # the sum of its records' digests
    size: int
    some: list[int]  # the lowest of the distinct digests
    single: list[bool]  # whether each of those occurs only once
    chance: float  # that unrelated data has one of those unique records, as in a narrow table

    @classmethod
    def of(cls, setup: Setup) -> "_Seen":
        digests = setup.digests
        distinct, counts = np.unique(digests, return_counts=True)
        once, twice = (int((counts == times).sum()) for times in (1, 2))
        chance = 2 * (twice + 1) / max(1, once)  # by Good and Turing
        some, single = distinct[:SAMPLED].tolist(), (counts[:SAMPLED] == 1).tolist()
        return cls(setup.config.data, int(digests.sum()), len(digests), some, single, chance)

    def _recurs_in(self, other: "_Seen") -> bool:
        """Whether more of its unique records occur in `other` than chance explains. Duplicates
        inflate `chance`, so `is_in` tries both directions."""
        top = min(max(self.some, default=0), max(other.some, default=0))
        ours = {own for own in itertools.compress(self.some, self.single) if own <= top}
        theirs = {own for own in other.some if own <= top}
        allowed = MOST_SHARED + 2 * self.chance * max(1, other.size / max(1, self.size))
        return len(ours & theirs) >= max(FEWEST_SHARED, allowed * min(len(ours), len(theirs)))

    def is_in(self, other: "_Seen") -> bool:
        """Whether the two overlap. `other` is the current data; this one's file may be gone."""
        return bool(
            self._recurs_in(other)
            or other._recurs_in(self)
            or (len(self.some) > 1 and self.total == other.total)
            or is_same_data(self.path, other.path)
        )


def _seen_by(samples: Iterable[marks.Sample]) -> list[_Seen]:
    saves = index.find({KIND + digest for own in samples for digest in marks.to_find(own)})
    found = (_Seen(**seen) for save in saves for seen in save.seen or ())
    return [*{(seen.path, seen.total): seen for seen in found}.values()]


def _samples(modules: list[nn.Module]) -> dict[Tensor, marks.Sample]:
    return {p: own for part in modules for p in part.parameters() if (own := marks.sample(p))}


def _teachers_weights(setup: Setup) -> Iterable[Tensor]:
    if isinstance(setup.train, Supervised) and setup.train.teacher:
        return setup.train.teacher.module.parameters()
    if isinstance(setup.config, StudentConfig) and setup.config.teacher:
        return load_file(Path(setup.config.teacher, "model.safetensors")).values()
    return ()


@contextlib.contextmanager
def noted(setup: Setup, *, private: bool) -> Iterator[None]:
    """Wraps a run, and then records which data its weights have seen without noise, in this run or
    before. It also does so for an interrupted run, which has changed the module too."""
    start = _samples(modules_of(setup.train))
    seen = _seen_by(start.values()) + ([] if private else [_Seen.of(setup)])
    try:
        yield
    finally:
        if seen:
            now = _samples(modules_of(setup.train))
            digests = {
                KIND + own for p in now.keys() & start for own in marks.to_keep(now[p], start[p])
            }
            index.add(digests, index.Save({}, None, [*map(asdict, seen)]), frequent=False)


def refuse(setup: Setup) -> None:
    if setup.config.data in reading.BUILT_IN:  # public data
        return
    model = (p for part in modules_of(setup.train) for p in part.parameters())
    for name, weights in {"the model": model, "the teacher": _teachers_weights(setup)}.items():
        earlier = _seen_by(filter(None, map(marks.sample, weights)))
        if not earlier:  # as is usual, so the records need no sorting
            continue
        data = _Seen.of(setup)
        if any(seen.is_in(data) for seen in earlier):
            raise PrivacyError(
                f"{name} has already been trained on this same data without noise, so no ε would "
                "hold. Training changes a module in place: build a new one for the private run"
            )
