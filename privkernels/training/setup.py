"""From settings to tasks, refusing bad input before any writing."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic

import numpy as np
from torch import nn

from .._version import __version__
from ..data import manifest as manifests
from ..data import overlap, reading
from ..data.examples import Examples, Problem
from ..data.manifest import Manifest
from ..data.statistics import EXACT, Statistics
from ..dp.fsdp import sharding
from ..ops._dispatch import choose_device
from ..runtime.ranks import ALONE, Ranks
from ..tasks.task import Public, Task
from . import preparation, published
from .config import FROM_PYTHON, LanguageConfig, PrivateConfig, RunConfig
from .preparation import PreparedData
from .run_folder import FORMAT_VERSION
from .settings import BatchSettings, ModelSettings, PrivacySettings, resolve
from .trainer import C, Method, T

TOKENS_IN_CACHE = 2048


@dataclass
class Given:
    """What `train` takes from Python."""

    model: nn.Module | None = None
    data: Any = None
    test_data: Any = None
    teacher: nn.Module | None = None
    units: Any = None


@dataclass
class Setup(Generic[C, T]):
    config: C  # with every default filled in
    train: T
    held_out: dict[str, T]  # "test", and "validation" if there is one
    prepared: PreparedData
    facts: dict[str, Any]  # about the data, all of them public
    fingerprint: str
    digests: np.ndarray  # of each input in the training data, before any was held out
    problems: list[Problem]
    is_public: bool
    notices: Sequence[str] = ()
    cut: Sequence[str] = ()  # the held-out parts that were taken from the training data

    def content(self) -> dict[str, Any]:
        """What config.json holds, though still with whole paths."""
        prepared, current = self.prepared.content(), self.prepared.manifest.version
        found = {
            "format_version": FORMAT_VERSION if current else 1,
            "privkernels_version": __version__,
            "method": self.config.method,
            **published.saved(self.config),
            **self.facts,
        }
        if current:
            found |= {"manifest": prepared["manifest"], "preparation": prepared["cost"]}
        if self.prepared.search:
            found["search"] = self.prepared.search
        if (earlier := self.train.earlier) is not None and (earlier.has_spent() or earlier.aside):
            found["earlier"] = earlier.state_dict()
        return found


def declared(config: RunConfig) -> Manifest:
    """The schema's manifest, overridden by the settings that describe the file."""
    found = manifests.read(config.schema) if config.schema else Manifest()
    multiline = config.multiline and config.multiline == "yes"
    found = found.given(sheet=config.sheet, encoding=config.encoding, multiline=multiline)
    return found.with_header(config.columns)


def data_paths(
    config: RunConfig, given: Given, locate: Callable[[str], str | None] = reading.absolute
) -> dict[str, Any]:
    """The settings that name the data, as absolute paths, so that the run opens from any folder."""
    test_data = config.test_data and locate(config.test_data)
    return {
        "data": locate(config.data) if given.data is None else FROM_PYTHON,
        "test_data": test_data if given.test_data is None else FROM_PYTHON,
        "schema": reading.absolute(config.schema),
    }


class Reader(ABC, Generic[C, T]):
    """One kind of data, from its files to its tasks."""

    config: C
    declared: Manifest
    test_share: float  # the share to hold out, or zero if there is separate test data
    problems: Sequence[Problem] = ()  # records that were left out
    notices: Sequence[str] = ()  # tell the user which defaults were chosen
    row_digests: np.ndarray | None = None  # of a table's raw rows, which each run encodes anew
    ranks = ALONE
    is_public = False  # as generated and built-in data are

    @cached_property
    def privacy(self) -> PrivacySettings:
        return resolve(PrivacySettings, self.config)

    @abstractmethod
    def with_size(self, statistics: Statistics) -> Manifest: ...

    def questions(self) -> int | None:
        return None

    def learn(self, manifest: Manifest, statistics: Statistics) -> Manifest:
        return manifest

    @abstractmethod
    def parse(self, manifest: Manifest) -> tuple[Any, Any]:
        """The training records, and the separate test records or None. Each has the methods
        `hold_out` and `fingerprint`."""

    @abstractmethod
    def tasks(self, splits: dict[str, Any], prepared: PreparedData, size: int) -> dict[str, T]:
        """A task for each split. It also fills in the model and the paths in `self.config`."""

    def facts(self, train: Any, manifest: Manifest) -> dict[str, Any]:
        return {}

    def refuse_shared_people(self) -> None:
        """Refuses separate test data that shares people with the training data. It is called before
        the records are parsed."""

    def refuse_shared_records(self, kept: Sequence[Any], test: Any) -> None:
        """Refuses separate test data that shares records with `kept`, the training data's
        splits."""
        *ours, theirs = (part.digests(same_draw=True) for part in (*kept, test))
        overlap.refuse_shared_records(np.concatenate(ours), theirs, images=test.kind == "image")

    def refuse_copies(self, train: Any) -> None:
        """Refuses duplicated records, where the guarantee is for a single record."""

    def placed(self, tasks: dict[str, T]) -> None:
        """Called once the model is on its devices."""

    def shares(self) -> dict[str, float]:
        """Each split's share of the training data's records."""
        rest, validation = 1 - self.test_share, self.config.validation
        found = {
            "train": rest * (1 - validation),
            "test": 1 - rest,
            "validation": rest * validation,
        }
        return {name: share for name, share in found.items() if share}

    def prepare(self) -> PreparedData:
        config = self.config
        if self.is_public or not (isinstance(config, PrivateConfig) and config.is_private):
            return PreparedData(self.learn(self.with_size(EXACT), EXACT))
        share = self.shares()["train"]
        return preparation.privately(self, config, lambda n: config.delta_for(round(n * share)))

    def split(self, prepared: PreparedData) -> dict[str, Any]:
        config, (train, test) = self.config, self.parse(prepared.manifest)
        key = config.seed if prepared.cost is None else prepared.split
        if test is None:
            train, test = train.hold_out(self.test_share, f"test {key}")
        splits = {"train": train, "test": test}
        if config.validation:
            splits["train"], splits["validation"] = train.hold_out(
                config.validation, f"validation {key}"
            )
        for name, part in splits.items():
            if not len(part):
                raise ValueError(
                    f"the data has too few distinct records: the {name} split is empty"
                )
        return splits


def _split(reader: Reader[C, T], prepared: PreparedData, is_new: bool) -> dict[str, Any]:
    """Refuses what would void a guarantee. A resumed run may have been given other test data."""
    bounded = reader.privacy.wants_epsilon and not reader.is_public
    if prepared.cost is None and not bounded:
        return reader.split(prepared)
    if apart := not reader.test_share:
        reader.refuse_shared_people()
    splits = reader.split(prepared)
    if apart:
        kept = [part for name, part in splits.items() if name != "test"]
        reader.refuse_shared_records(kept, splits["test"])
    if is_new and not prepared.manifest.copies:
        reader.refuse_copies(splits["train"])
    return splits


def _input_digests(reader: Reader[C, T], splits: dict[str, Any]) -> np.ndarray:
    if reader.row_digests is not None:
        return reader.row_digests
    parts = [splits[name] for name in reader.shares() if isinstance(splits[name], Examples)]
    return np.concatenate([np.zeros(0, np.uint64), *(part.input_digests() for part in parts)])


def _rows_in_a_step(config: RunConfig, train: Task) -> int:
    """A Poisson draw seldom has twice the expected number."""
    rows = 2 * resolve(BatchSettings, config).batch_size
    if isinstance(config, PrivateConfig):
        rows *= config.augmentation_multiplicity
        rows *= 1 if train.units is None else config.rows_per_unit
    return max(rows, train.micro_batch_size)


def _micro_batch(config: RunConfig, train: Task, fitting: int) -> dict[str, Any]:
    """The micro-batch settings, given that `fitting` rows of the largest shape fit in memory.

    A CPU is fastest with as much as suits its cache, and a GPU with a whole step at once. Texts are
    limited by their tokens, since most are far shorter than the longest that is allowed.
    """
    on_cpu, length = config.device == "cpu", train.padded_length
    if length and isinstance(config, LanguageConfig):
        rows = min(fitting, max(1, TOKENS_IN_CACHE // length)) if on_cpu else fitting
        tokens = config.micro_batch_tokens or rows * length
        return {"micro_batch_size": _rows_in_a_step(config, train), "micro_batch_tokens": tokens}
    useful = train.micro_batch_size if on_cpu else _rows_in_a_step(config, train)
    return {"micro_batch_size": min(fitting, useful)}


def prepare(
    method: Method[C, T],
    reader: Reader[C, T],
    ranks: Ranks = ALONE,
    earlier: PreparedData | None = None,
) -> Setup[C, T]:
    device, reader.ranks = choose_device(reader.config.device), ranks
    has_micro_batch = reader.config.micro_batch_size is not None
    prepared = earlier or ranks.on_first(reader.prepare)
    manifest, splits, public = prepared.manifest, _split(reader, prepared, not earlier), {}
    if prepared.cost is not None:
        sizes = manifest.size or 0, manifest.rows or manifest.size or 0
        for name, share in reader.shares().items():
            units, rows = (max(1, round(size * share)) for size in sizes)
            public[name] = Public(units, rows, prepared.cost)
    size = public["train"].units if public else len(splits["train"])
    batch_size = reader.config.batch_size and min(reader.config.batch_size, size)
    reader.config = dataclasses.replace(reader.config, device=str(device), batch_size=batch_size)
    tasks = reader.tasks(splits, prepared, size)
    for name, known in public.items():
        tasks[name].public = known
    train = tasks["train"]
    train.ranks, train.search, train.unit = ranks, prepared.search, manifest.unit
    config = method.complete(reader.config, train)
    config = dataclasses.replace(config, schedule=config.schedule or "linear")
    ranks.require_same({"model": [p.shape for p in train.module.parameters()]})
    if resolve(ModelSettings, config).shard:
        sharding.shard(train.module, device, ranks)
    else:
        ranks.copy_first_([*train.module.parameters(), *train.module.buffers()])
        if not has_micro_batch and (fitting := train.rows_that_fit()):
            limits = _micro_batch(config, train, int(ranks.table(fitting).min()))
            config = dataclasses.replace(config, **limits)
            for task in tasks.values():
                vars(task).update(limits)
    reader.placed(tasks)
    problems = [*reader.problems, *(p for task in tasks.values() for p in task.problems())]
    facts, fingerprint = reader.facts(splits["train"], manifest), splits["train"].fingerprint()
    del tasks["train"]
    return Setup(
        config,
        train,
        tasks,
        prepared,
        facts,
        fingerprint,
        _input_digests(reader, splits),
        [*dict.fromkeys(problems)],
        reader.is_public,
        reader.notices,
        [name for name in tasks if name in reader.shares()],
    )
