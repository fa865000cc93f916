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
SAMPLED = 256  # records
MOST_SHARED = 0.05  # of those, since public data sets have a few records in common


@dataclass(frozen=True)
class _Seen:
    """Data, by its path and by its records, since it may be given in another form next time."""

    path: str
    total: int  # of all its records' digests
    some: list[int]  # none where records repeat, since other people's would then match as well

    @classmethod
    def of(cls, setup: Setup) -> "_Seen":
        distinct = np.unique(setup.digests)
        some = distinct[:SAMPLED].tolist() if len(distinct) > 0.9 * len(setup.digests) else []
        return cls(setup.config.data, int(setup.digests.sum()), some)

    def is_in(self, setup: Setup) -> bool:
        if setup.config.data in reading.BUILT_IN:  # which is nobody's
            return False
        shared = np.isin(np.array(self.some, np.uint64), setup.digests).sum()
        return bool(
            shared > MOST_SHARED * len(self.some)
            or (self.total and self.total == int(setup.digests.sum()))
            or is_same_data(self.path, setup.config.data)
        )


def _samples(modules: list[nn.Module]) -> dict[Tensor, marks.Sample]:
    return {p: own for part in modules for p in part.parameters() if (own := marks.sample(p))}


def _teachers_weights(setup: Setup) -> Iterable[Tensor]:
    if isinstance(setup.train, Supervised) and setup.train.teacher:
        return setup.train.teacher.module.parameters()
    if isinstance(setup.config, StudentConfig) and setup.config.teacher:
        return load_file(Path(setup.config.teacher, "model.safetensors")).values()
    return ()


@contextlib.contextmanager
def noted(setup: Setup) -> Iterator[None]:
    """Around a run without noise. One that is interrupted has changed the module too."""
    start, seen = _samples(modules_of(setup.train)), _Seen.of(setup)
    try:
        yield
    finally:
        now = _samples(modules_of(setup.train))
        digests = {
            KIND + own for p in now.keys() & start for own in marks.to_keep(now[p], start[p])
        }
        index.add(digests, index.Save({}, None, asdict(seen)), frequent=False)


def refuse(setup: Setup) -> None:
    model = (p for part in modules_of(setup.train) for p in part.parameters())
    for name, weights in {"the model": model, "the teacher": _teachers_weights(setup)}.items():
        samples = filter(None, map(marks.sample, weights))
        saves = index.find({KIND + digest for own in samples for digest in marks.to_find(own)})
        if any(save.seen and _Seen(**save.seen).is_in(setup) for save in saves):
            raise PrivacyError(
                f"{name} has already been trained on this same data without noise, so no ε would "
                "hold. Training changes a module in place: build a new one for the private run"
            )
