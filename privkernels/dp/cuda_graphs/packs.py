"""The graph from a language model's pack to its clipped sum, for any rows that fill its shape."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...ops._dispatch import full_precision
from ...ops._gpu.capture import GraphRecorder
from ...ops.tokens import IGNORED
from ...runtime import torch_internals
from ...runtime.capturable import refuse_obstacles
from ..checks import tolerances
from ..gradients.units import Gradients
from ..mechanism.gaussian import Mechanism
from ..mechanism.static_sums import StaticSums
from ..packed.model import PackedModel, Reduce
from ..packed.units import PackedUnits, UnitRows
from .micro_batch import padded_size


class PackShape(NamedTuple):
    tokens: int
    rows: int  # and units, of which the last may be empty
    longest: int  # no row has more tokens

    @classmethod
    def around(cls, units: UnitRows) -> "PackShape":
        """One of a few, with room for filler rows that are no longer than the longest real one."""
        lengths = [row.shape[1] for row in units.rows]
        rows = 1 << len(lengths).bit_length()
        while True:
            fillers = rows - len(lengths)
            tokens = padded_size(sum(lengths) + fillers, 1)
            if tokens - sum(lengths) <= fillers * max(lengths):
                return cls(tokens, rows, 1 << (max(lengths) - 1).bit_length())
            rows *= 2

    def filled(self, units: UnitRows, device: torch.device) -> PackedUnits:
        """A filler is a unit of its own. It has no label, and so no gradient."""
        missing = self.tokens - sum(row.shape[1] for row in units.rows)
        blank = np.stack([np.zeros(missing, np.int64), np.full(missing, IGNORED)])
        fillers = np.array_split(blank, self.rows - len(units.rows), 1)
        counts = np.r_[units.counts, np.ones(len(fillers), np.int64)]
        whole = UnitRows([*units.rows, *fillers], counts, np.arange(self.rows))
        return PackedUnits.of(whole, device, places=self.rows)


class PackGraph:
    """Its records have one row each. The sums stay as they are while it is made."""

    def __init__(
        self,
        mechanism: Mechanism,
        model: PackedModel,
        sums: StaticSums,
        recorder: GraphRecorder,
        reduce: Reduce,
        units: UnitRows,
    ) -> None:
        self._mechanism, self._model, self._sums, self._reduce = mechanism, model, sums, reduce
        self._shape, self._device = PackShape.around(units), model.model.device
        filled = self._shape.filled(units, self._device)
        self._static = filled.without_lengths(self._shape.longest)
        with sums.unchanged(), mechanism.randomness:
            refuse_obstacles(lambda: self._work(self._static), self._device)
            self._replay = recorder.record(lambda: self._work(self._static))
            self._check(replace(units, rows=units.rows[::-1], counts=units.counts[::-1]))

    def __call__(self, units: UnitRows) -> Tensor:
        """Adds them to the mechanism's step, and returns the sum of their records' losses."""
        with self._mechanism.randomness:
            total = self._replayed(units)
        self._mechanism.add(Gradients([], np.arange(len(units.counts))))
        return total

    def _replayed(self, units: UnitRows) -> Tensor:
        filled = self._shape.filled(units, self._device)
        torch_internals.foreach_copy_(self._static.tensors(), filled.tensors())
        return self._replay()

    def _work(self, packed: PackedUnits) -> Tensor:
        gradients, total = self._model.gradients(packed, self._reduce)
        with torch.no_grad(), full_precision():
            self._mechanism.add_to(self._sums.totals, gradients)
        return total

    def _check(self, others: UnitRows) -> None:
        """A row's end that the graph has kept from its capture would mix units in other packs."""
        eager, replayed = self._sums.of_each(
            lambda: self._work(self._shape.filled(others, self._device)),
            lambda: self._replayed(others),
        )
        if not tolerances.change(eager, replayed, eager.norm()) <= tolerances.GRAPH:
            raise RuntimeError("the graph gives other gradients on rows of other lengths")
