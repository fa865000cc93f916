"""The units of one pack, on the host and on the model's device."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ...models.packing import Pack
from ...runtime.transfer import sent
from .batches import Rows
from .terms import Segments


@dataclass(frozen=True)
class UnitRows:
    rows: Rows  # equally many for each record
    counts: np.ndarray  # of each unit's records
    records: np.ndarray  # their numbers in the step


@dataclass(frozen=True)
class PackedUnits:
    pack: Pack
    segments: Segments
    means: Tensor  # one over each unit's number of records
    records: np.ndarray

    @classmethod
    def of(cls, units: UnitRows, device: torch.device, places: int = 0) -> Self:
        """Units with no tokens follow, until there are as many as `places`."""
        pack, spare = Pack.of(units.rows, device), (0, max(0, places - len(units.counts)))
        rows = units.counts * (len(units.rows) // len(units.records))
        lengths = np.pad(np.add.reduceat(pack.lengths, rows.cumsum() - rows), spare)
        means = sent(torch.from_numpy(np.pad(1 / units.counts, spare)), device)
        return cls(pack, Segments.of(lengths, device), means, units.records)

    def tensors(self) -> list[Tensor]:
        pack, segments = self.pack, self.segments
        rows = pack.ids, pack.positions, pack.targets, pack.rows, pack.offsets, pack.labelled
        return [*rows, segments.offsets, segments.owners, self.means]

    def without_lengths(self, longest: int) -> Self:
        """For a CUDA graph, in which only the device may know where a row ends."""
        pack = replace(self.pack, host_lengths=None, longest=longest)
        return replace(self, pack=pack, segments=replace(self.segments, ends=None))
