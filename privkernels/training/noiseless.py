"""Weights that one of our trainers trained without noise are no public start on the same data.

A baseline and a private run are often given the same module, which the first has changed in place.
So the index learns which data such weights have seen, and a private run asks it.
"""

import contextlib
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
    """Data, by its path and by its records, since it may be given in another form next time."""

    path: str
    total: int  # of all its records' digests
    size: int
    some: list[int]  # the lowest digests of the records that stand once
    chance: float  # that as many other people have such a record too, as in a narrow table

    @classmethod
    def of(cls, setup: Setup) -> "_Seen":
        digests = setup.digests
        distinct, counts = np.unique(digests, return_counts=True)
        single = distinct[counts == 1]
        chance = 2 * int((counts == 2).sum()) / max(1, len(single))  # by Good and Turing
        some = single[:SAMPLED].tolist()
        return cls(setup.config.data, int(digests.sum()), len(digests), some, chance)

    def _shares_records(self, digests: np.ndarray) -> bool:
        """As a share of the smaller set, since either may be a small part of the other."""
        some = np.array(self.some, np.uint64)
        theirs = np.unique(digests[digests <= some.max(initial=0)])
        shared = np.isin(some, theirs).sum()
        allowed = MOST_SHARED + 2 * self.chance * max(1, len(digests) / max(1, self.size))
        return bool(shared >= FEWEST_SHARED and shared > allowed * min(len(some), len(theirs)))

    def is_in(self, setup: Setup) -> bool:
        if setup.config.data in reading.BUILT_IN:  # which is nobody's
            return False
        return bool(
            self._shares_records(setup.digests)
            or (self.total and self.total == int(setup.digests.sum()))
            or is_same_data(self.path, setup.config.data)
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
    """Around a run, whose weights keep what they had seen before it. One that is interrupted has
    changed the module too."""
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
    model = (p for part in modules_of(setup.train) for p in part.parameters())
    for name, weights in {"the model": model, "the teacher": _teachers_weights(setup)}.items():
        if any(seen.is_in(setup) for seen in _seen_by(filter(None, map(marks.sample, weights)))):
            raise PrivacyError(
                f"{name} has already been trained on this same data without noise, so no ε would "
                "hold. Training changes a module in place: build a new one for the private run"
            )
