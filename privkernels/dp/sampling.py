"""Poisson batches from the secret stream, cut into micro-batches on request."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from .._ranks import ALONE, Ranks
from ..ops.noise import NoiseStream
from .errors import PrivacyError
from .per_example.trees import leaves, map_leaves

if TYPE_CHECKING:
    from .optimizer import DPOptimizer


def poisson_sample(records: int, rate: float, stream: NoiseStream) -> np.ndarray:
    """Each index independently with probability `rate`, in time proportional to their number."""
    if rate >= 1:
        return np.arange(records)
    parts, last = [], -1
    while last < records:
        expected = (records - last) * rate
        words = stream._words(int(expected + 6 * math.sqrt(expected)) + 8)
        uniform = ((words >> np.uint64(11)) + 1.0) * 2.0**-53
        gaps = np.minimum(np.log(uniform) / math.log1p(-rate), records).astype(np.int64) + 1
        parts.append(last + gaps.cumsum())
        last = int(parts[-1][-1])
    indices = np.concatenate(parts)
    return indices[indices < records]


class PoissonBatches:
    """Every rank draws the same batch, and `_Pieces` takes this rank's share of it."""

    def __init__(self, records: int, steps: int, stream: NoiseStream, ranks: Ranks) -> None:
        self.records, self.steps, self.stream, self.ranks = records, steps, stream, ranks

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[list[int]]:
        for _ in range(self.steps):
            yield poisson_sample(self.records, 1 / self.steps, self.stream).tolist()


class Draws:
    """The Poisson batches that were handed out and have not yet been stepped on."""

    def __init__(self, sample_rate: float) -> None:
        self.sample_rate = sample_rate
        self.count = 0
        self.sizes: deque[int] = deque(maxlen=math.ceil(2 / sample_rate) + 1024)

    def note(self, size: int) -> None:
        self.count += 1
        self.sizes.append(size)


class _Piece(NamedTuple):
    batch_size: int
    first: bool
    last: bool


class _Pieces:
    """Workers run ahead of the loop, so what each piece is waits in a queue until it is yielded."""

    def __init__(self, batches: Any, views: int, most: int | None) -> None:
        self.batches, self.views, self.most = batches, views, most
        self.ranks: Ranks = getattr(batches, "ranks", ALONE)
        self.pending: deque[_Piece] = deque()

    def __iter__(self) -> Iterator[list[int]]:
        self.pending = deque()
        return self._cut(self.batches, self.pending)

    def _cut(self, batches: Iterable[list[int]], pending: deque[_Piece]) -> Iterator[list[int]]:
        for batch in batches:
            pieces = self.ranks.cut(batch, self.most)
            share = sum(map(len, pieces))
            for i, piece in enumerate(pieces):
                pending.append(_Piece(share, i == 0, i == len(pieces) - 1))
                yield [index for index in piece for _ in range(self.views)]


class _CollateOrEmpty:
    def __init__(self, collate: Callable[..., Any], dataset: Any) -> None:
        self.collate, self.dataset = collate, dataset

    def __call__(self, rows: Any) -> Any:
        if len(rows):
            return self.collate(rows)
        # Two sizes show which dimension of each tensor, and which list, runs over the batch.
        return _emptied(*(self.collate([self.dataset[0]] * count) for count in (2, 3)))


def _emptied(two: Any, three: Any) -> Any:
    if isinstance(two, Tensor | np.ndarray):
        return two[
            tuple(slice(None if a == b else 0) for a, b in zip(two.shape, three.shape, strict=True))
        ]
    if isinstance(two, list | tuple):
        if len(two) != len(three):
            return two[:0]
        return getattr(type(two), "_make", type(two))(list(map(_emptied, two, three)))
    if hasattr(two, "keys"):
        for key in list(two.keys()):
            two[key] = _emptied(two[key], three[key])
        return two
    others = iter(list(leaves(three)))
    return (
        two
        if next(leaves(two), two) is two
        else map_leaves(lambda leaf: _emptied(leaf, next(others)), two)
    )


class PrivateLoader(DataLoader):
    def __init__(
        self,
        source: DataLoader,
        batches: Any,
        draws: Draws | None,
        views: int = 1,
        most: int | None = None,
        optimizer: "DPOptimizer | None" = None,
    ) -> None:
        self._pieces, self._draws, self._optimizer = _Pieces(batches, views, most), draws, optimizer
        self.source: DataLoader = getattr(source, "source", source)
        self.sample_rate = 1 / len(batches)
        options = (
            "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context",
            "prefetch_factor", "persistent_workers",
        )  # fmt: skip
        super().__init__(
            source.dataset,
            batch_sampler=self._pieces,
            collate_fn=_CollateOrEmpty(self.source.collate_fn, source.dataset),
            **{name: getattr(source, name) for name in options},
        )

    def __len__(self) -> int:
        """With micro-batches, an estimate."""
        steps, most = len(self._pieces.batches), (self._pieces.most or 0) * self._pieces.ranks.size
        return steps * math.ceil(len(self.dataset) / steps / most) if most else steps  # type: ignore[arg-type]

    def __iter__(self) -> Any:
        return self._announce(super().__iter__(), self._pieces.pending)

    def _announce(self, batches: Iterator[Any], pending: deque[_Piece]) -> Iterator[Any]:
        if self._optimizer:
            self._optimizer._abandon_batch()
        for batch in batches:
            piece = pending.popleft()
            if piece.first and self._draws:
                self._draws.note(piece.batch_size)
            if self._optimizer:
                self._optimizer.signal_skip_step(not piece.last)
            yield batch


def private_loader(
    loader: DataLoader,
    stream: NoiseStream,
    *,
    poisson: bool,
    views: int,
    ranks: Ranks = ALONE,
) -> PrivateLoader:
    loader = getattr(loader, "source", loader)
    if not isinstance(loader, DataLoader):
        raise TypeError(f"data_loader must be a DataLoader, not {type(loader).__name__}")
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        raise PrivacyError(
            "data_loader must batch a dataset that can be indexed, so that it can be sampled"
        )
    records = len(loader.dataset)  # type: ignore[arg-type]
    if not len(loader):
        raise ValueError("data_loader yields no batch")
    sampler = getattr(loader.batch_sampler, "sampler", None)
    uniform = type(sampler) is SequentialSampler or (
        type(sampler) is RandomSampler and not sampler.replacement
    )
    if not poisson:
        if getattr(sampler, "replacement", False):
            raise PrivacyError(
                "data_loader's sampler can repeat a record in a batch: draw without replacement"
            )
        return PrivateLoader(loader, loader.batch_sampler, None, views)
    if type(loader.batch_sampler) is not BatchSampler or not uniform or len(sampler) != records:  # type: ignore[arg-type]
        raise PrivacyError(
            "data_loader has a custom sampler, which Poisson sampling would replace: use a Subset "
            "of the dataset with a plain batch_size, or pass poisson_sampling=False. Every rank "
            "passes the whole dataset, without a DistributedSampler."
        )
    batches = PoissonBatches(records, len(loader), stream, ranks)
    return PrivateLoader(loader, batches, Draws(1 / len(loader)), views)


class BatchMemoryManager:
    """Yields each batch in pieces of at most `max_physical_batch_size` examples.

    The loop calls `optimizer.step()` after every piece; only the last one of a batch updates.
    """

    def __init__(
        self,
        *,
        data_loader: DataLoader,
        max_physical_batch_size: int,
        optimizer: "DPOptimizer",
    ) -> None:
        if not isinstance(data_loader, PrivateLoader) or not hasattr(optimizer, "signal_skip_step"):
            raise TypeError("data_loader and optimizer must be those that make_private returned")
        if not isinstance(max_physical_batch_size, int) or max_physical_batch_size < 1:
            raise ValueError("max_physical_batch_size must be a positive integer")
        pieces, self._optimizer = data_loader._pieces, optimizer
        self._loader = PrivateLoader(
            data_loader,
            pieces.batches,
            data_loader._draws,
            pieces.views,
            max_physical_batch_size,
            optimizer,
        )

    def __enter__(self) -> DataLoader:
        return self._loader

    def __exit__(self, *_: object) -> None:
        self._optimizer._abandon_batch()
