"""Opacus's samplers and loader, which draw from the secret stream and remember what they drew."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from ...dp import BatchMemoryManager, PrivacyEngine, PrivacyError
from ...dp.loader import _OPTIONS, PrivateLoader, make_sampler, own_iteration
from ...dp.mechanism.sampling import Draw, Piece, PoissonSampler
from ...ops import _checks as check
from ...ops.noise import NoiseStream
from ...runtime.ranks import ALONE, Ranks

Generator = NoiseStream | torch.Generator | None


def root_stream(generator: Generator, ranks: Ranks, *, secure_mode: bool = False) -> NoiseStream:
    """The same on all of `ranks`. It is secret unless `generator` is seeded, which warns."""
    root = PrivacyEngine(secure_mode=secure_mode)._root_stream(generator)
    root.load_state_dict(ranks.broadcast(root.state_dict()))
    return root


_SOURCE_OF: "weakref.WeakKeyDictionary[Draw, weakref.ref[TraceableSampler]]" = (
    weakref.WeakKeyDictionary()
)
_LAST_USE: "weakref.WeakKeyDictionary[TraceableSampler, int]" = weakref.WeakKeyDictionary()
_CLOCK = itertools.count()


class TraceableSampler(PoissonSampler):
    """A sampler that an optimizer can find from its draws: nothing else ties the two together."""

    def __init__(self, count: int, rate: float, ranks: Ranks, *, seeded: bool) -> None:
        super().__init__(count, rate, ranks=ranks)
        self.seeded = seeded
        self.passed = 0  # the number of the last draw that the loop has left behind
        self._last: Draw | None = None

    @staticmethod
    def of(draw: Draw) -> "TraceableSampler | None":
        return _SOURCE_OF.get(draw, lambda: None)()

    @staticmethod
    def latest(rate: float) -> "TraceableSampler | None":
        """The last to have drawn at this rate."""
        alike = [source for source in _LAST_USE if same_rate(source.rate, rate)]
        return max(alike, key=_LAST_USE.__getitem__, default=None)

    def hand_out(self, piece: Piece) -> None:
        super().hand_out(piece)
        self._last = piece.draw
        _SOURCE_OF[piece.draw], _LAST_USE[self] = weakref.ref(self), next(_CLOCK)

    def settle(self, draw: Draw | None, rows: int) -> bool:
        """Matches a batch to its draw. An untracked batch may only be the next unused draw or the
        last one drawn: among all the unused draws, another loader's batch would often find one of
        its size."""
        known = draw
        if draw is None and rows:
            oldest = next((d for d in self.waiting if d.number > self.passed and d.size), None)
            draw = oldest if oldest and oldest.size == rows else self._last
        fresh = super().settle(draw, rows)
        self.passed = max(self.passed, draw.number if draw else 0)
        self.settled = known.number if known else 0
        return fresh


def same_rate(one: float, other: float) -> bool:
    """Also true if `other` is 1 / steps per epoch, which is how Opacus's scripts compute the
    rate."""
    return math.isclose(one, other) or math.isclose(1 / int(1 / one + 1e-6), other)


class UniformWithReplacementSampler(Sampler[list[int]]):
    """A batch sampler that takes each index independently with probability `sample_rate`.

    Its batches carry no identity, so prefer DPDataLoader. `generator` is for tests.
    """

    _ranks = ALONE

    def __init__(
        self,
        *,
        num_samples: int,
        sample_rate: float,
        generator: Generator = None,
        steps: int | None = None,
    ) -> None:
        check.positive("num_samples", num_samples)
        if not 0 < check.number("sample_rate", sample_rate) <= 1:
            raise ValueError(f"sample_rate must be above 0 and at most 1, not {sample_rate}")
        self._ranks.require_same({"dataset size": num_samples, "sample_rate": sample_rate})
        self._root = root_stream(generator, self._ranks)
        self._stream = self._root._child("sampling")
        self.poisson = TraceableSampler(
            num_samples, sample_rate, self._ranks, seeded=self._root.seeded
        )
        self.steps = self.poisson.steps if steps is None else steps

    @property
    def num_samples(self) -> int:
        return self.poisson.count

    @property
    def sample_rate(self) -> float:
        return self.poisson.rate

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[list[int]]:
        self.poisson.passed = self.poisson.drawn  # workers may have run ahead of the last pass
        for _ in range(self.steps):
            (piece,) = self.poisson.draw(self._stream, None)
            self.poisson.hand_out(piece)
            yield piece.rows.tolist()


class DistributedUniformWithReplacementSampler(UniformWithReplacementSampler):
    """Yields this rank's share of one draw from the whole data set, even an empty share.

    Every draw is fresh, so `shuffle`, `shuffle_seed` and `set_epoch` have no part in it.
    """

    def __init__(
        self,
        *,
        total_size: int,
        sample_rate: float,
        shuffle: bool = True,
        shuffle_seed: int = 0,
        steps: int | None = None,
        generator: Generator = None,
    ) -> None:
        self._ranks, self.total_size, self.epoch = Ranks.current(), total_size, 0
        super().__init__(
            num_samples=total_size, sample_rate=sample_rate, generator=generator, steps=steps
        )

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class DPDataLoader(PrivateLoader):
    """Yields Poisson batches that carry their identity. Other arguments are DataLoader's.

    An empty batch has a full one's structure and no rows, whatever `batch_first` and
    `rand_on_empty` say, and `drop_last` has nothing to drop. `generator` is for tests.
    With `distributed`, all ranks build it together, and each gets its share of every draw.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        sample_rate: float,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        generator: Generator = None,
        distributed: bool = False,
        batch_first: bool = True,
        rand_on_empty: bool = False,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset):
            raise PrivacyError("the dataset must be one that can be indexed, to be sampled")
        rows = len(dataset)  # type: ignore[arg-type]
        draws: dict[str, Any] = {"sample_rate": sample_rate, "generator": generator}
        batches = (
            DistributedUniformWithReplacementSampler(total_size=rows, **draws)
            if distributed
            else UniformWithReplacementSampler(num_samples=rows, **draws)
        )
        source = DataLoader(dataset, batch_sampler=batches, collate_fn=collate_fn, **options)
        make_sampler(source, poisson=True)  # refuses a record that stands twice
        self.distributed = distributed
        augmentation = batches._root._child(f"augmentation {batches._ranks.rank}")
        super().__init__(source, batches.poisson, batches._stream, augmentation)

    @classmethod
    def from_data_loader(
        cls,
        data_loader: DataLoader,
        *,
        distributed: bool = False,
        generator: Generator = None,
        batch_first: bool = True,
        rand_on_empty: bool = False,
    ) -> "DPDataLoader":
        """With as many steps in an epoch. The loader's own generator is public, and not used."""
        source = getattr(data_loader, "source", data_loader)
        if own_iteration(source):
            raise PrivacyError(
                f"{type(source).__name__} has an __iter__ of its own, which would be lost: do that "
                "work in collate_fn, or use make_private, which keeps it"
            )
        return cls(
            source.dataset,
            sample_rate=make_sampler(source, poisson=True).rate,
            collate_fn=source.collate_fn,
            generator=generator,
            distributed=distributed,
            **{name: getattr(source, name) for name in _OPTIONS},
        )


def wrap_data_loader(*, data_loader: DataLoader, max_batch_size: int, optimizer: Any) -> DataLoader:
    """BatchMemoryManager's loader, without the `with`."""
    return BatchMemoryManager(
        data_loader=data_loader, max_physical_batch_size=max_batch_size, optimizer=optimizer
    ).__enter__()
