"""Collates a batch afresh, for a replay."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....ops.noise import NoiseStream
from ...mechanism.sampling import Piece
from ...randomness.generators import SecretGenerators
from ...trees import map_leaves, tensors
from ..no_randomness import DisableRandomness
from ..sandbox import same
from ..tape.batches import leaves_of

SEEDS = 24  # tried on a random collator, which may mix only now and then


class Collation:
    """A piece's records, fetched once, and collated afresh for any positions in it."""

    def __init__(self, piece: Piece) -> None:
        assert piece.records is not None
        self._source, self._rows, self.seed = piece.records, piece.rows, 0
        self._records: dict[int, Any] = {}
        self.random = self.unrepeatable = False
        self.by_row = self._source.collates_by_row
        if self.by_row:
            return
        few = np.arange(min(8, len(piece.rows)))
        self._fetch(few)
        with self._seeded() as generators:
            self._source.collate([self._records[i] for i in few.tolist()])
            # Numbers from a seed that the collator sets are public, and go by the rows' places.
            self.random = generators.drawn() and not generators.reseeded()
        self.unrepeatable = not self._agree(few, few, len(few))
        half = len(few) // 2
        for self.seed in range(SEEDS if self.random else 0):  # noqa: B020
            if half and not self._agree(few, few % half, half):
                break

    @contextlib.contextmanager
    def _seeded(self) -> Iterator[SecretGenerators]:
        generators = SecretGenerators(NoiseStream(self.seed), self._source.generators)
        with generators, DisableRandomness(lambda: False, coins=True):
            yield generators

    def _fetch(self, positions: np.ndarray) -> None:
        missing = np.array(sorted({*positions.tolist()} - self._records.keys()), np.int64)
        if len(missing):
            with SecretGenerators(NoiseStream(len(self._records)), self._source.generators):
                fetched = self._source.fetch(self._rows[missing])
            self._records |= zip(missing.tolist(), fetched, strict=True)

    def batch(self, positions: np.ndarray) -> Any:
        self._fetch(positions)
        with contextlib.nullcontext() if self.by_row else self._seeded():
            return self._source.collate([self._records[i] for i in positions.tolist()])

    def exaggerated(self, positions: np.ndarray) -> Any:
        """A batch of made-up records, whose numbers lie far outside the real ones'."""
        self._fetch(positions)
        records = [self._records[i] for i in positions.tolist()]
        with self._seeded():
            return self._source.collate([map_leaves(_exaggerated, record) for record in records])

    def remembers(self) -> bool:
        """Whether one batch changes the next, as a running maximum would."""
        if self.by_row or self.unrepeatable:
            return False
        few = np.arange(min(4, len(self._rows)))
        with self._source.afresh():
            before = tensors(self.leaves(few))
            with contextlib.suppress(Exception):  # the user's code, on numbers that it may not take
                self.exaggerated(few)
            return not all(map(same, before, tensors(self.leaves(few))))

    def leaves(self, positions: np.ndarray) -> list[Any]:
        return [*map(_dense, leaves_of(self.batch(positions), len(positions)))]

    def _agree(self, a: np.ndarray, b: np.ndarray, rows: int) -> bool:
        return not self.moved(a, b, np.arange(rows))

    def moved(self, a: np.ndarray, b: np.ndarray, spared: np.ndarray) -> bool:
        """Whether the spared rows differ between two collations, as far as both reach."""
        for one, other in zip(self.leaves(a), self.leaves(b), strict=False):
            if not isinstance(one, Tensor):
                if _rows_differ(one, other, len(a), spared):
                    return True
            elif one.ndim == other.ndim and one.shape[:1] == other.shape[:1] == (len(a),):
                common = tuple(slice(size) for size in map(min, one.shape, other.shape))
                if not torch.equal(*(t[common][spared].nan_to_num() for t in (one, other))):
                    return True
        return False

    def mixes_on_the_side(self, a: np.ndarray, b: np.ndarray) -> bool:
        """Whether a spared row's numbers differ outside the tensors, where no replay looks."""
        spared = np.flatnonzero(a == b)
        pairs = list(zip(self.leaves(a), self.leaves(b), strict=False))
        sides = [pair for pair in pairs if not isinstance(pair[0], Tensor)]
        return (
            not (self.random or self.unrepeatable)
            and any(_rows_differ(*pair, len(a), spared) for pair in sides)
            and not any(  # which would mean that it has reordered the rows
                one.shape != other.shape
                or _rows_differ(one.double(), other.double(), len(a), spared)
                for one, other in pairs
                if isinstance(one, Tensor)
            )
        )

    def sizes(self, units: list[np.ndarray]) -> np.ndarray:
        """[units, tensors]: how many values each would have in a batch of its own like."""
        found = [
            [t.numel() / len(own) for t in tensors(self.leaves(np.tile(own, 2)))] for own in units
        ]
        return np.array(found) if len(set(map(len, found))) == 1 else np.zeros((len(units), 0))


def _exaggerated(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf * 64 if leaf.is_floating_point() else leaf
    floating = (
        isinstance(leaf, float | np.floating | np.ndarray) and np.asarray(leaf).dtype.kind == "f"
    )
    return leaf * 64 if floating else leaf


def _dense(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return torch.nested.to_padded_tensor(leaf, 0) if leaf.is_nested else leaf.to_dense()


def _rows_differ(one: Any, other: Any, rows: int, spared: np.ndarray) -> bool:
    one, other = np.asarray(one), np.asarray(other)
    if one.shape != other.shape or one.shape[:1] != (rows,):
        return False
    return not np.array_equal(one[spared], other[spared], equal_nan=one.dtype.kind == "f")
