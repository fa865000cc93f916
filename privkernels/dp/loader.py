"""The private data loader: it draws the batches, and gives each one its identity."""

import contextlib
import functools
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    get_worker_info,
)

from ..ops.noise import NoiseStream
from ..runtime.ranks import ALONE, Ranks
from .checks.tape.batches import identified
from .errors import PrivacyError
from .mechanism.order import RowOrder
from .mechanism.records import LoaderRecords, SkipsEmptyBatches, refuse_repeats
from .mechanism.sampling import Epoch, Piece, PoissonSampler, Sampler, Units
from .randomness.generators import Lease, key_generators, secret_generator
from .randomness.holders import Generator, held_by_callers

if TYPE_CHECKING:
    from .optimizer import DPOptimizer

_OPTIONS = (
    "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context",
    "prefetch_factor", "persistent_workers",
)  # fmt: skip


def options_of(loader: DataLoader) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in _OPTIONS}


class _Pieces:
    """A batch sampler. Workers run ahead of the loop, so its pieces wait until they are yielded."""

    def __init__(self, loader: "PrivateLoader") -> None:
        self._loader = loader
        self.waiting: deque[tuple[int, Piece]] = deque()
        self.announced = 0

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        self.waiting, self.announced = deque(), 0
        self._loader._begin()
        return self._rows(self.waiting)

    def _rows(self, waiting: deque[tuple[int, Piece]]) -> Iterator[list[int]]:
        epoch = Epoch()
        for place, piece in enumerate(self._loader._epoch()):
            piece.draw.epoch = epoch
            waiting.append((place, piece))
            self._loader._before_fetching()
            yield piece.rows.tolist()
        epoch.ended = True


class _WorkerStart:
    """Gives a worker secret generators, after the user's own function may have seeded them."""

    def __init__(
        self, own: Callable[[int], None] | None, records: LoaderRecords, key: NoiseStream
    ) -> None:
        self._own, self._records, self._key = own, records, key.state_dict()

    def __call__(self, worker: int) -> None:
        info, key = get_worker_info(), NoiseStream()
        assert info is not None
        object.__setattr__(info, "dataset", self._records.dataset)  # and not what stands for it
        if self._own:
            self._own(worker)
        key.load_state_dict(self._key)
        self._records.begin_epoch(here=True)
        key_generators(key._child(f"worker {info.seed}"), self._records.generators)


_LOADERS: "weakref.WeakValueDictionary[int, PrivateLoader]" = weakref.WeakValueDictionary()


class _Identifying:
    """The collator for those who build a loader of their own from ours, as Accelerate does."""

    def __init__(self, loader: "PrivateLoader") -> None:
        self._records, self._key = loader._records, id(loader)
        _LOADERS[self._key] = loader

    def __call__(self, records: Any) -> Any:
        info = get_worker_info()
        worker = (info.id, info.num_workers) if info else (0, 1)
        arguments = self._records(records), self._key, len(records), *worker
        return _Parcel(arguments) if info else _deliver(*arguments)


class _Parcel:
    """Becomes a batch with its identity when the main process unpickles it."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._arguments


def _deliver(batch: Any, key: int, rows: int, worker: int, workers: int) -> Any:
    """Workers take the pieces in turn, and each returns its own in order."""
    loader = _LOADERS[key]
    pieces: Any = loader.batch_sampler
    waiting = pieces.waiting
    while not loader.num_workers and len(waiting) > 1:  # as skip_first_batches leaves them
        waiting.popleft()
    own = next((pair for pair in list(waiting) if pair[0] % workers == worker), None)
    if own is None or len(own[1].rows) != rows:
        return batch
    for place, piece in list(waiting):  # in their order, though a later one may arrive first
        if pieces.announced <= place <= own[0]:
            loader._announce(piece)
    pieces.announced = max(pieces.announced, own[0] + 1)
    waiting.remove(own)
    return identified(batch, own[1], loader._new_lease())


class PrivateLoader(DataLoader):
    """`most` cuts the draws into micro-batches, of which it tells `optimizer`."""

    successor: "PrivateLoader | None" = None  # what make_private returned for it
    device: torch.device | None = None  # to which it moves its batches

    def __new__(cls, source: Any = None, *_: Any, **__: Any) -> "PrivateLoader":
        """A loader's own `__iter__` is kept. It gets our batches, so what it does is checked."""
        if cls is not PrivateLoader or not own_iteration(source):
            return super().__new__(cls)
        kind: Any = type(source)
        loader, usual = super().__new__(_private_kind(kind)), vars(DataLoader(source.dataset))
        vars(loader).update({k: v for k, v in vars(source).items() if k not in usual})
        return loader

    def __init__(
        self,
        source: DataLoader,
        sampler: Sampler,
        stream: NoiseStream,
        augmentation: NoiseStream,
        most: int | None = None,
        optimizer: "DPOptimizer | None" = None,
    ) -> None:
        self.source, self._sampler, self._stream = source, sampler, stream
        self._most, self._optimizer, self._records = most, optimizer, LoaderRecords(source)
        self._steps = sampler.steps if isinstance(sampler, PoissonSampler) else len(source)
        self.sample_rate = sampler.rate if sampler.amplifies else 1 / self._steps
        self._augmentation, self._in_loop = augmentation, list[Generator]()
        self._around: list[Generator] | None = None
        options = options_of(source)
        options["generator"] = secret_generator(self._augmentation)  # the workers' seeds
        key = augmentation._child("workers")
        options["worker_init_fn"] = _WorkerStart(source.worker_init_fn, self._records, key)
        by_row = self._records.fetches_by_row
        rows: Any = source.dataset if by_row else SkipsEmptyBatches(source.dataset)
        self._own = DataLoader(
            rows, batch_sampler=_Pieces(self), collate_fn=self._records, **options
        )
        super().__init__(
            source.dataset, batch_sampler=_Pieces(self), collate_fn=_Identifying(self), **options
        )

    def __len__(self) -> int:
        """With micro-batches, an estimate."""
        if not self._most:
            return self._steps
        units, ranks = self._sampler.units, self._sampler.ranks
        most = max(1, self._most // (units.rows_per_unit if units else 1))
        return self._steps * math.ceil(self._sampler.expected / ranks.size / most)

    def __iter__(self) -> Any:
        # torch draws the workers' seed on the default device, but our generator is the CPU's.
        on_cpu = torch.get_default_device().type == "cpu"
        with contextlib.nullcontext() if on_cpu else torch.device("cpu"):
            batches = iter(self._own)
        return self._yield(batches, self._own.batch_sampler.waiting)  # type: ignore[union-attr]

    def _yield(self, batches: Iterator[Any], waiting: deque[tuple[int, Piece]]) -> Iterator[Any]:
        lease = None
        try:
            for batch in batches:
                self._announce(piece := waiting.popleft()[1])
                batch = identified(batch, piece, lease := self._new_lease())
                yield batch if self.device is None else _moved(batch, self.device)
        except GeneratorExit:  # which the garbage collector may raise during another loop
            if lease and lease.active:
                Lease.end()
            raise
        except BaseException:
            Lease.end()
            raise
        Lease.end()

    def _before_fetching(self) -> None:
        if not (self.num_workers or self._records.stored):
            Lease.begin_fetch(self._augmentation, self._records.generators)

    def _new_lease(self) -> Lease:
        lease = Lease(self._augmentation, self._in_loop)
        lease.begin_afresh()
        return lease

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this before it deals whole batches to its processes, which have their
        shares of each draw already. Only its moving of the batches is taken over."""
        if self._sampler.ranks.size > 1:
            from accelerate import PartialState

            self.device = PartialState().device
        return self.device is not None

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    def _begin(self) -> None:
        if self._sampler.units and not self._sampler.trusted:
            self._sampler.units.check_order()
        self._sampler.begin_epoch()
        self._records.begin_epoch(here=not self.num_workers)
        if self._around is None:
            self._around = held_by_callers(deep=True)
        self._in_loop = [*dict.fromkeys([*self._around, *held_by_callers(deep=False)])]
        if self._optimizer:
            self._optimizer._abandon_batch()

    def _epoch(self) -> Iterator[Piece]:
        sampler = self._sampler
        if isinstance(sampler, PoissonSampler):
            for _ in range(self._steps):
                yield from sampler.draw(self._stream, self._most)
            return
        for batch in self.source.batch_sampler or ():
            rows = np.array(list(batch))
            if len(np.unique(rows)) < len(rows):
                raise PrivacyError(_REPEATS)
            yield from sampler.whole(rows, np.ones(len(rows), np.int64), self._most)

    def _announce(self, piece: Piece) -> None:
        piece.records = self._records
        self._sampler.hand_out(piece)
        if self._optimizer:
            self._optimizer.signal_skip_step(not piece.last)


def own_iteration(loader: Any) -> bool:
    """Whether the user's class has an `__iter__` of its own. Accelerate's only moves batches."""
    theirs = isinstance(loader, PrivateLoader) or hasattr(loader, "base_dataloader")
    return not theirs and type(loader).__iter__ is not DataLoader.__iter__


@functools.cache
def _private_kind(kind: type[DataLoader]) -> Any:
    """In which `super().__iter__()` leads to the private loader's."""
    own = {"__init__": PrivateLoader.__init__, "__len__": PrivateLoader.__len__}
    return type(f"Private{kind.__name__}", (kind, PrivateLoader), own)


def _moved(batch: Any, device: torch.device) -> Any:
    from accelerate.utils import send_to_device

    return send_to_device(batch, device)


def plain_loader(loader: DataLoader) -> tuple[DataLoader, torch.device | None]:
    """The user's own, from a private one or from Accelerate's, and where that moves its batches."""
    if isinstance(loader, PrivateLoader):
        return loader.source, loader.device
    if not hasattr(loader, "base_dataloader"):
        return loader, None
    prepared: Any = loader
    base, device = prepared.base_dataloader, getattr(prepared, "device", None)
    batches = getattr(base.batch_sampler, "batch_sampler", base.batch_sampler)
    if type(batches) is not BatchSampler:
        return base, device
    own: Any = batches.sampler
    seedable = type(own).__name__ == "SeedableRandomSampler"
    if seedable and not own.replacement and len(own) == len(base.dataset):
        own = RandomSampler(base.dataset)
    whole = BatchSampler(own, prepared.total_batch_size, batches.drop_last)
    options = {"batch_sampler": whole, "collate_fn": base.collate_fn, **options_of(base)}
    return DataLoader(base.dataset, **options), device


_REPEATS = "data_loader's sampler can repeat a record in a batch: sample without replacement"


def make_sampler(
    loader: DataLoader,
    *,
    poisson: bool,
    units: Any = None,
    rows_per_unit: int = 1,
    views: int = 1,
    ranks: Ranks = ALONE,
) -> Sampler:
    """The sampler that takes the place of the loader's own."""
    if not isinstance(loader, DataLoader):
        raise TypeError(f"data_loader must be a DataLoader, not {type(loader).__name__}")
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        raise PrivacyError(
            "data_loader must batch a dataset that can be indexed, so that it can be sampled"
        )
    for name, count in (("rows_per_unit", rows_per_unit), ("augmentation_multiplicity", views)):
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(f"{name} must be a positive integer")
    if units is None and rows_per_unit != 1:
        raise ValueError("rows_per_unit needs units: one id for each row of the data set")
    if units is not None and not poisson:
        raise ValueError("units need poisson_sampling=True, which samples whole people")
    records = len(loader.dataset)  # type: ignore[arg-type]
    if not len(loader):
        raise ValueError("data_loader yields no batch")
    people = None if units is None else Units(units, records, int(rows_per_unit))
    refuse_repeats(loader.dataset, people)
    if people:
        people.check_order = RowOrder(loader.dataset).check
    refuse_seeded(loader.collate_fn)
    own: Any = getattr(loader.batch_sampler, "sampler", None)
    if not poisson:
        if getattr(own, "replacement", False):
            raise PrivacyError(_REPEATS)
        expected = loader.batch_size or records / len(loader)
        return Sampler(expected * ranks.size, views=views, ranks=ranks)  # a batch on every rank
    count, given = len(people) if people else records, getattr(loader.batch_sampler, "poisson", 0)
    if isinstance(given, PoissonSampler) and given.count == records:  # Opacus's uniform sampler
        return PoissonSampler(count, given.rate, units=people, views=views, ranks=ranks)
    uniform = type(own) is SequentialSampler or (type(own) is RandomSampler and not own.replacement)
    if type(loader.batch_sampler) is not BatchSampler or not uniform or len(own) != records:
        raise PrivacyError(
            "data_loader has a custom sampler, which Poisson sampling would replace: use a Subset "
            "of the dataset with a plain batch_size, or pass poisson_sampling=False. Every rank "
            "passes the whole dataset, without a DistributedSampler."
        )
    batches = loader.batch_sampler
    steps = max(1, len(BatchSampler(range(count), batches.batch_size, batches.drop_last)))
    return PoissonSampler(count, 1 / steps, units=people, views=views, ranks=ranks)


def refuse_seeded(collate: Any) -> None:
    """Hugging Face's masking collators, given a seed, keep a generator of their own."""
    collate = getattr(collate, "data_collator", collate)
    if getattr(collate, "mlm", False) and getattr(collate, "seed", None) is not None:
        raise PrivacyError(
            "the collator has its own seed, so one record would shift the masks of all the "
            "others in a predictable way: leave seed out"
        )


class BatchMemoryManager:
    """Yields each batch in pieces of at most `max_physical_batch_size` examples.

    The loop calls `optimizer.step()` after every piece; only the last one of a batch updates.
    A unit's rows stay together, so the size must be at least `rows_per_unit`.

    Args:
        data_loader: The private loader.
        max_physical_batch_size: The most rows in a piece.
        optimizer: The private optimizer.

    Raises:
        ValueError: The loader is not a private one, or the size is too small.
    """

    def __init__(
        self,
        *,
        data_loader: DataLoader,
        max_physical_batch_size: int,
        optimizer: "DPOptimizer",
    ) -> None:
        device = getattr(data_loader, "device", None)
        if hasattr(data_loader, "base_dataloader"):  # Accelerate's, around ours
            data_loader = _LOADERS.get(getattr(data_loader.collate_fn, "_key", 0), data_loader)
        if not hasattr(optimizer, "signal_skip_step"):
            optimizer = getattr(optimizer, "optimizer", optimizer)
        if not isinstance(data_loader, PrivateLoader) or not hasattr(optimizer, "signal_skip_step"):
            raise TypeError("data_loader and optimizer must be those that make_private returned")
        if not isinstance(max_physical_batch_size, int) or max_physical_batch_size < 1:
            raise ValueError("max_physical_batch_size must be a positive integer")
        sampler, self._optimizer = data_loader._sampler, optimizer
        if sampler.units and max_physical_batch_size < sampler.units.rows_per_unit:
            raise ValueError("max_physical_batch_size must be at least rows_per_unit")
        streams = data_loader._stream, data_loader._augmentation
        self._loader = PrivateLoader(
            data_loader.source, sampler, *streams, max_physical_batch_size, optimizer
        )
        self._loader.device = device

    def __enter__(self) -> DataLoader:
        return self._loader

    def __exit__(self, *_: object) -> None:
        self._optimizer._abandon_batch()
