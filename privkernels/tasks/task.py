"""A model together with examples for it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..data.examples import Problem
from ..data.statistics import Statistics
from ..dp.accounting import Accountant
from ..dp.accounting.correlation import Plan
from ..dp.packed import PackedModel
from ..dp.preparation import Preparation
from ..models.probe import Probe
from ..report import Page
from ..runtime.ranks import ALONE, Ranks


class Batch(NamedTuple):
    """A micro-batch: the indices of its rows, with their seeds."""

    rows: np.ndarray
    seeds: np.ndarray | None = None  # a random uint64 seed for each row, for its augmentation
    positions: np.ndarray | None = None  # in the step's whole batch

    def taking(self, places: np.ndarray) -> "Batch":
        return Batch(*(None if part is None else part[places] for part in self))  # type: ignore[arg-type]


@dataclass
class Scores:
    figures: dict[str, Any]
    baselines: dict[str, float] = field(default_factory=dict)  # of a model that ignores its input
    calibration: list[list[float]] = field(default_factory=list)  # predicted and observed shares
    # Of those that are noised, at 95%. One that the noise swamps has None here, and no value above.
    intervals: dict[str, list[float] | None] = field(default_factory=dict)
    baseline_intervals: dict[str, list[float] | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Public:
    """What stands in for the exact size of a private run's training data, and what that cost."""

    units: int
    rows: int
    preparation: Preparation


@dataclass(kw_only=True)
class Task(ABC):
    sorts_by_seeds: ClassVar[bool] = False  # the rows' seeds decide how long each example is
    has_fixed_shapes: ClassVar[bool] = True  # few shapes, and `row_losses` never uses the host

    bfloat16: bool = False
    micro_batch_size: int = 512
    ranks: Ranks = ALONE  # those that train on it together
    units: np.ndarray | None = None  # numbers each row's unit, unless each row is one
    records: np.ndarray | None = None  # numbers each row's record, if some were cut into several
    unit: str | None = None  # the manifest's name for it
    public: Public | None = None
    pretrained: bool = False
    search: dict[str, Any] | None = None  # what tuning on it has spent and found
    earlier: Accountant | None = None  # what the initial weights have spent, once looked up
    # The module inside one that adds heads for a private run's loss. Copies of the task have none.
    scaffold: nn.Module | None = field(default=None, init=False)

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    def size(self) -> int:
        """The number of rows. In a private run it is the public, perhaps noised, number of
        units."""
        return self.public.units if self.public else len(self)

    @property
    def owners(self) -> np.ndarray | None:
        """For each row, the number of the group that it is protected with. None if each row stands
        alone."""
        return self.records if self.units is None else self.units

    @property
    def inherited(self) -> Accountant | None:
        """The initial weights' ledger, if they have spent anything."""
        return self.earlier if self.earlier is not None and self.earlier.has_spent() else None

    @property
    @abstractmethod
    def module(self) -> nn.Module: ...

    @property
    def takes_seeds(self) -> bool:
        """Whether `fetch` needs a seed for each row in `Batch.seeds`, even without --augment."""
        return False

    def losses(self, batches: Iterable[Batch]) -> Iterator[Tensor]:
        """Each micro-batch's mean loss."""
        return (self.row_losses(self.fetch(batch)).mean() for batch in batches)

    @property
    def packed(self) -> PackedModel | None:
        """The model's packed form, if it can take rows end to end without padding. `fetch` then
        gives such rows."""
        return None

    @abstractmethod
    def fetch(self, batch: Batch) -> Any:
        """The micro-batch's tensors, on the model's device."""

    @abstractmethod
    def row_losses(self, fetched: Any) -> Tensor:
        """Each row's loss, from what `fetch` gave. A CUDA graph may replay this without running its
        Python."""

    @abstractmethod
    def outputs(self, most: int | None = None) -> Tensor:
        """What the scores are taken from, on the CPU. Leaves the module in eval mode."""

    @abstractmethod
    def headline(self, outputs: Tensor) -> dict[str, float]:
        """The one exact score that is followed during training."""

    @abstractmethod
    def scores(self, outputs: Tensor, statistics: Statistics, share: float = 1.0) -> Scores: ...

    def merits(self, outputs: Tensor) -> Tensor:
        """A score from 0 to 1 for each example, by which a search chooses its settings."""
        raise NotImplementedError

    def twin(self) -> Self:
        """The same examples, with a copy of the model."""
        raise NotImplementedError

    def calibrate(self, outputs: Tensor, statistics: Statistics, share: float) -> float | None:
        """The temperature that suits these examples' probabilities, if the task has any."""
        return None

    def named(self, part: str, figures: dict[str, Any]) -> dict[str, Any]:
        """Renames the figures of this part of the data to their keys in metrics.json."""
        return {f"{part}_{name}": value for name, value in figures.items()}

    def advice(self, plan: Plan) -> list[str]:
        """What the user should know of a private run's sizes before it starts."""
        return []

    def problems(self) -> list[Problem]:
        """Records that it holds but cannot learn from."""
        return []

    def illustrate(self, public: Page, private: Page) -> None:  # noqa: B027
        """Adds examples to the report: to the public page only if they are generated."""

    def importance(self) -> dict[str, float]:
        """Each column's share in the model's answers, if the inputs are a table's."""
        return {}

    def published(self) -> nn.Module:
        return self.module

    def published_weights(self) -> dict[str, Tensor]:
        return self.published().state_dict()

    def export(self, weights: Path, ledger: Accountant | None) -> None:  # noqa: B027
        """Writes what other libraries need beside the published weights, with what those spent."""

    @property
    def probe(self) -> Probe | None:
        """The model, if only a head on frozen features is trained."""
        return None

    def whiten(self, statistics: Statistics) -> None:  # noqa: B027
        """Whitens a probe's features for training. This queries `statistics`, unless the whitening
        is known already."""

    def keep_on_device(self) -> None:  # noqa: B027
        """Moves the examples to the model's GPU, if they fit."""

    @property
    def padded_length(self) -> int:
        """The most tokens in a row, if shorter rows take less of the model's time and memory."""
        return 0

    def rows_that_fit(self) -> int | None:
        """How many rows fit in a micro-batch, judged by public sizes alone. None if the task has a
        limit of its own."""
        return None

    def check_records(self) -> None:  # noqa: B027
        """Refuses examples that are made from other examples."""

    def check_padding(self) -> None:  # noqa: B027
        """Refuses a model whose output for a row depends on how far the row is padded."""

    def freeze_statistics(self) -> None:  # noqa: B027
        """Keeps the layers with running statistics from taking in private data."""

    def _order(self, rows: np.ndarray, most: int, seeds: np.ndarray | None) -> np.ndarray:
        return np.arange(len(rows))

    def pieces(
        self, rows: np.ndarray, most: int, ranks: Ranks = ALONE, seeds: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """Splits `rows` into even micro-batches of at most `most`, and returns this rank's as
        positions in `rows`. Only with several ranks are any empty. `seeds` has one for each row."""
        return ranks.cut(self._order(rows, most, seeds), most) if len(rows) else []

    def unit_pieces(
        self, rows: np.ndarray, counts: np.ndarray, most: int, ranks: Ranks = ALONE
    ) -> list[np.ndarray]:
        """As `pieces`, but keeps units whole, and returns positions among the units. Unit i has the
        next `counts[i]` of `rows`."""
        most = max(1, most * len(counts) // max(1, len(rows)))
        return ranks.cut(np.arange(len(counts)), most) if len(rows) else []

    def autocast(self) -> torch.autocast:
        device = next(self.module.parameters()).device
        return torch.autocast(device.type, torch.bfloat16, enabled=self.bfloat16)
