"""Weights that one of our trainers trained without noise are no public start on the same data.

A baseline and a private run are often given the same module, which the first has changed in place.
So the index learns which data such weights have seen, and a private run asks it.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from torch import nn

from ..dp.errors import PrivacyError
from ..dp.spending import index, marks
from ..tasks.supervised import Supervised
from .inheritance import is_same_data, modules_of
from .setup import Setup

KIND = b"noiseless "  # before each digest, since the same weights may have a ledger too


@dataclass(frozen=True)
class _Seen:
    data: str
    sketch: list[float]  # of data that was given in Python, which has no name

    def overlaps(self, other: "_Seen") -> bool:
        shared = len({*self.sketch} & {*other.sketch})
        return shared > len(self.sketch) / 4 or is_same_data(self.data, other.data)


def _samples(modules: list[nn.Module]) -> dict[nn.Parameter, marks.Sample]:
    return {p: own for part in modules for p in part.parameters() if (own := marks.sample(p))}


@contextlib.contextmanager
def noted(setup: Setup) -> Iterator[None]:
    """Around a run without noise. One that is interrupted has changed the module too."""
    start, seen = _samples(modules_of(setup.train)), _Seen(setup.config.data, setup.sketch)
    try:
        yield
    finally:
        now = _samples(modules_of(setup.train))
        digests = {
            KIND + own for p in now.keys() & start for own in marks.to_keep(now[p], start[p])
        }
        index.add(digests, index.Save({}, None, asdict(seen)), frequent=False)


def refuse(setup: Setup) -> None:
    task, here = setup.train, _Seen(setup.config.data, setup.sketch)
    starts = {"the model": modules_of(task)}
    if isinstance(task, Supervised) and task.teacher:
        starts["the teacher"] = [task.teacher.module]
    for name, modules in starts.items():
        digests = {
            KIND + digest for own in _samples(modules).values() for digest in marks.to_find(own)
        }
        if any(save.seen and _Seen(**save.seen).overlaps(here) for save in index.find(digests)):
            raise PrivacyError(
                f"{name} has already been trained on this same data without noise, so no ε would "
                "hold. Training changes a module in place: build a new one for the private run"
            )
