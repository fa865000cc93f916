"""Which units a step sees: Poisson draws from the secret stream, and the record of their use."""

import contextlib
import math
import warnings
import zlib
from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from ...ops.noise import NoiseStream
from ...runtime.ranks import ALONE, Ranks
from ..errors import PrivacyError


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


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The concatenation of range(start, start + count)."""
    return np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())


class Units:
    """The rows of each person. `ids` has one id for each row of the data set."""

    kind = "person"  # as the ledger calls them
    check_order: Callable[[], None] = staticmethod(lambda: None)  # of a user's data set

    def __init__(self, ids: Any, rows: int, rows_per_unit: int) -> None:
        self.codes, self._ids = _codes(ids), ids
        if len(self.codes) != rows:
            raise ValueError(f"units has {len(self.codes)} ids for the data set's {rows} rows")
        self.rows_per_unit = rows_per_unit
        self.sizes = np.bincount(self.codes)
        self._rows, self._starts = self.codes.argsort(kind="stable"), self.sizes.cumsum()
        self._starts -= self.sizes

    def __len__(self) -> int:
        return len(self.sizes)

    def fingerprint(self) -> int:
        return zlib.crc32(self.codes.tobytes())

    def names(self) -> int:
        """A checksum of who they are, in their order. The codes say only which rows go together."""
        firsts = self._rows[self._starts].tolist()
        ids = self._ids.tolist() if hasattr(self._ids, "tolist") else list(self._ids)
        named = (ids[row].item() if isinstance(ids[row], Tensor) else ids[row] for row in firsts)
        return zlib.crc32("\0".join(map(str, named)).encode(errors="replace"))

    def choose(self, units: np.ndarray, stream: NoiseStream) -> tuple[np.ndarray, np.ndarray]:
        """Up to `rows_per_unit` rows of each unit, without replacement, and their counts."""
        counts = np.minimum(self.sizes[units], self.rows_per_unit)
        order = counts.argsort(kind="stable")  # equal counts in a run are clipped together
        units, counts = units[order], counts[order]
        sizes = self.sizes[units]
        rows = self._rows[ranges(self._starts[units], sizes)]
        keys = stream._words(len(rows) + 1)[1:]
        shuffled = rows[np.lexsort((keys, np.repeat(np.arange(len(units)), sizes)))]
        return shuffled[ranges(sizes.cumsum() - sizes, counts)], counts


def changes(counts: np.ndarray) -> list[int]:
    """The places of the units that have another number of rows than the one before."""
    return (np.flatnonzero(np.diff(counts)) + 1).tolist()


def _codes(ids: Any) -> np.ndarray:
    """Numbers the ids from 0. Equal ids must meet: a person split in two is protected less."""
    if isinstance(ids, str | bytes | Mapping | Set) or not hasattr(ids, "__len__"):
        raise TypeError(f"units must be a sequence of one id for each row, not {ids!r:.40}")
    ids = ids.cpu().numpy() if isinstance(ids, Tensor) else ids
    if getattr(ids, "ndim", 1) != 1:
        raise ValueError(f"units must hold one id for each row, not an array of shape {ids.shape}")
    if isinstance(ids, np.ndarray) and ids.dtype.kind in "iuUS":
        distinct, codes = np.unique(ids, return_inverse=True)
        usual = ids.dtype.kind in "iu" and distinct.min(initial=0) >= 0
        return codes if usual else _by_spelling(distinct.tolist(), codes)
    numbers: dict[Any, int] = {}
    codes = np.empty(len(ids), np.int64)
    for row, unit in enumerate(ids):
        unit = unit.item() if isinstance(unit, Tensor) else unit  # tensors hash by identity
        if unit is None or not isinstance(unit, Hashable) or str(unit == unit) != "True":  # NaN, NA
            raise _no_id(row, unit)
        codes[row] = numbers.setdefault(unit, len(numbers))
    spellings = Counter(map(str, numbers))
    if len(spellings) < len(numbers):
        twice = spellings.most_common(1)[0][0]
        raise ValueError(f"units has the id {twice} both as text and as a number: use one type")
    return _by_spelling([*numbers], codes)


def _by_spelling(distinct: list[Any], codes: np.ndarray) -> np.ndarray:
    """Joins texts that differ only by case, spaces or leading zeros, and refuses those like NA,
    or like the -1 that pandas gives a missing id."""
    if not any(isinstance(u, str | bytes) or (isinstance(u, Real) and u < 0) for u in distinct):
        return codes
    from ...data.ids import NOBODY, number_units  # here, since it loads pyarrow

    people = number_units(u.decode("latin-1") if isinstance(u, bytes) else str(u) for u in distinct)
    if (nobody := people[codes] == NOBODY).any():
        raise _no_id(row := int(nobody.argmax()), distinct[codes[row]])
    # A run with correlated noise resumes only if its units keep their numbers.
    return codes if len(np.unique(people)) == len(people) else people[codes]


def _no_id(row: int, unit: object) -> ValueError:
    return ValueError(
        f"units has no usable id for row {row}: {unit!r:.40}. Such a row could belong to anyone, "
        "so leave it out of the data set."
    )


@dataclass(eq=False)
class Epoch:
    """One pass over a loader."""

    ended: bool = False  # or else it is under way, or the loop broke off
    stepped: bool = False


@dataclass(eq=False)
class Draw:
    """One step's batch, or this rank's share of it."""

    size: int  # in rows
    sampler: "Sampler | None" = None
    number: int = 0  # counted as the loop receives them
    stepped: bool = False
    turn: int = 0  # the step that it is meant for, where that matters
    bins: object = None  # from which it was taken
    epoch: Epoch = field(default_factory=Epoch)
    inspected: bool = False  # Python has seen something that it could skip the step for
    branched: bool = False  # and has decided something by it
    plain: list[tuple[Any, Any]] = field(default_factory=list)  # batches with no tensor, and tapes


class Records(Protocol):
    """Where a piece's rows came from."""

    collates_by_row: bool  # known to neither pad nor mix
    fetches_by_row: bool  # the data set, whatever the collator does
    revision: int  # counts the epochs at whose start their settings had changed
    generators: list[Any]  # that the data set and the collator hold

    def fetch(self, rows: np.ndarray) -> list[Any]: ...

    def collate(self, records: Sequence[Any]) -> Any:
        """Each call is `afresh`, unless one such context is around several."""

    def afresh(self) -> contextlib.AbstractContextManager[None]:
        """Within it, the collator has forgotten the latest batches."""


@dataclass(eq=False)
class Piece:
    """A draw, or a micro-batch of it. It holds whole units, each one's rows side by side."""

    draw: Draw
    rows: np.ndarray  # of the data set
    counts: np.ndarray  # of each unit's rows
    first: bool = True
    last: bool = True
    records: Records | None = None
    # Where we own the loss: that of these positions in the piece.
    again: Callable[[np.ndarray], Tensor] | None = None
    # Where the user gave it as a function: that of a batch with so many rows.
    loss: Callable[[Any, int], Tensor] | None = None

    @property
    def repeatable(self) -> bool:
        """Whether its loss can be computed again, and needs no record of the loop."""
        return bool(self.again or self.loss)


class Sampler:
    """Takes the batches that it is given, which earn no amplification.

    `views` is how often each row stands in a batch, and `expected` the units in a step.
    """

    amplifies = False
    trusted = False  # the loop that takes its batches is, where it cannot be checked
    # Hears of the tensors that got an ordinary gradient from one of its batches.
    on_plain_backward: Callable[[list[Tensor]], None] = staticmethod(lambda leaves: None)
    rate = 1.0
    units: Units | None = None
    least_pieces = 1  # of a draw on each rank
    length_of: Callable[[int], int] | None = None  # a row's; like ones then share a piece

    def __init__(self, expected: float = 1.0, *, views: int = 1, ranks: Ranks = ALONE) -> None:
        self.expected, self.views, self.ranks = expected, views, ranks
        self.announced: Piece | None = None  # the next loss's, from a loop that knows
        self.drawn = 0
        self.waiting: deque[Draw] = deque(maxlen=1024)  # handed out and not yet stepped on
        self.in_hand: Piece | None = None  # the latest that the loop has received
        self.most_rows = 0  # in any piece so far
        self.settled = 0  # the number of the last step's draw, if its identity was known

    def whole(self, rows: np.ndarray, counts: np.ndarray, most: int | None) -> list[Piece]:
        """A batch that is this rank's own, in pieces of at most `most` rows."""
        return self._pieces(rows, counts, most, ALONE)

    def _pieces(
        self, rows: np.ndarray, counts: np.ndarray, most: int | None, ranks: Ranks
    ) -> list[Piece]:
        if most is None and ranks.size == self.least_pieces == 1:
            return self.pieces([(rows, counts)])
        ends = np.concatenate([[0], counts.cumsum()])
        widest = self.units.rows_per_unit if self.units else 1
        order = np.arange(len(counts))
        if self.length_of and len(rows):
            lengths = np.array([*map(self.length_of, rows.tolist())])
            order = np.maximum.reduceat(lengths, ends[:-1]).argsort(kind="stable")
        parts = ranks.cut(order, most and max(1, most // widest), self.least_pieces)
        return self.pieces(
            [(rows[ranges(ends[part], counts[part])], counts[part]) for part in map(np.sort, parts)]
        )

    def pieces(self, parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[Piece]:
        """One draw, from each micro-batch's rows and their counts by unit."""
        draw = Draw(self.views * sum(len(rows) for rows, _ in parts), self)
        return [
            Piece(draw, rows.repeat(self.views), counts * self.views, i == 0, i == len(parts) - 1)
            for i, (rows, counts) in enumerate(parts)
        ]

    def begin_epoch(self) -> None:
        """Called as the loop starts on the loader."""

    def hand_out(self, piece: Piece) -> None:
        """Called as the loop receives a piece."""
        self.most_rows, self.in_hand = max(self.most_rows, len(piece.rows)), piece
        if piece.first:
            self.waiting.append(piece.draw)

    def check_public(self, expected: float) -> None:
        is_drawn = self.in_hand is not None and expected == self.in_hand.draw.size
        if self.amplifies and expected != self.expected and is_drawn:
            raise PrivacyError(
                "expected_batch_size was set to the size of the sampled batch, which must stay "
                "secret: leave it at the expected size"
            )

    def identify(self, rows: int) -> Piece | None:
        """The piece of a batch that carries no identity, where its rows' owners depend on it."""
        return self.announced

    def settle(self, draw: Draw | None, rows: int) -> bool:
        """Ends a step on `rows` rows, of `draw` if that is known. True if it was a fresh sample."""
        while self.waiting and self.waiting[0].stepped:
            self.waiting.popleft()
        return False

    def check_size(self, draw: Draw | None, rows: int) -> None:
        """Refuses a step that has already seen too many rows."""

    def next_empty(self) -> Draw | None:
        """The draw that a step with no backward pass is for, if there is one."""
        return None

    def take_skipped(self, current: Draw | None, *, stepping: bool) -> bool:
        """Whether a draw has missed its step, perhaps for its content. Those are then forgotten.

        `current` is the draw that the loop has begun a step on.
        """
        return False


class PoissonSampler(Sampler):
    """Takes each of `count` units independently with probability `rate`."""

    amplifies = True

    def __init__(
        self,
        count: int,
        rate: float,
        *,
        units: Units | None = None,
        views: int = 1,
        ranks: Ranks = ALONE,
    ) -> None:
        super().__init__(count * rate, views=views, ranks=ranks)
        self.count, self.rate, self.units = count, rate, units
        self.steps = int(1 / rate + 1e-6)  # an epoch's; rounding up would overspend a planned ε
        self.waiting = deque(maxlen=math.ceil(2 / rate) + 1024)
        self._unidentified: deque[Piece] = deque(maxlen=1024)
        self._passed = 0

    def _units(self, stream: NoiseStream) -> np.ndarray:
        return poisson_sample(self.count, self.rate, stream)

    def sample(self, stream: NoiseStream) -> tuple[np.ndarray, np.ndarray]:
        """The rows of one draw, and their counts by unit. Every rank gets the same."""
        drawn = self._units(stream)
        return self.units.choose(drawn, stream) if self.units else (drawn, np.ones_like(drawn))

    def draw(self, stream: NoiseStream, most: int | None) -> list[Piece]:
        """This rank's share of one draw, in pieces of at most `most` rows or of one unit."""
        return self._pieces(*self.sample(stream), most, self.ranks)

    def hand_out(self, piece: Piece) -> None:
        super().hand_out(piece)
        if piece.first:
            self.drawn += 1
            piece.draw.number = self.drawn
        if self.units and self.units.rows_per_unit > 1:
            self._unidentified.append(piece)

    def identify(self, rows: int) -> Piece | None:
        if not self.units or self.announced:
            return self.announced
        if self.units.rows_per_unit == 1:
            return None
        fitting = [p for p in self._unidentified if len(p.rows) == rows and not p.draw.stepped]
        # Micro-batches of one draw come in order. Draws may have been skipped or fetched ahead.
        firsts = list({piece.draw: piece for piece in reversed(fitting)}.values())
        if not firsts or any(not np.array_equal(p.counts, firsts[0].counts) for p in firsts):
            raise PrivacyError(
                f"cannot tell which unit each of these {rows} rows belongs to. Pass the model the "
                "whole batch from the private loader, and use one of that batch's tensors, such "
                "as its labels, in the model or the loss."
            )
        self._unidentified.remove(firsts[-1])
        return firsts[-1]

    def check_size(self, draw: Draw | None, rows: int) -> None:
        possible = [draw] if draw else self.waiting
        if possible and rows > max(each.size for each in possible):
            raise _wrong_size(rows, possible[-1])

    def _in_turn(self) -> list[Draw]:
        """The draws that a batch with no identity may be: the next two, or the last two. Among all
        the unused ones, another loader's batch would often find one of its size."""
        ahead = [draw for draw in self.waiting if draw.number > self._passed]
        return ahead[-2:] + ahead[:2]

    def settle(self, draw: Draw | None, rows: int) -> bool:
        self.settled = draw.number if draw else 0
        if draw is None:
            draw = next((each for each in self._in_turn() if each.size == rows), None)
        if draw is None and not rows:  # only a loop that is trusted gets here with a draw waiting
            draw = self.waiting[-1] if self.waiting else None
        elif draw is None and self.waiting and all(d.size != rows for d in self.waiting):
            raise _wrong_size(rows, self.waiting[-1])
        elif draw is None or draw.stepped or draw.sampler is not self:
            if self.units:
                raise PrivacyError(
                    "with units, every step needs a fresh batch from its own private data loader: "
                    "any other could hold many rows of one person"
                )
            warnings.warn(
                "this step's batch was not freshly sampled by its own private data loader, so it "
                "is charged without amplification by sampling, which makes ε larger",
                stacklevel=5,
            )
            return False
        elif rows != draw.size:
            raise _wrong_size(rows, draw)
        if draw:
            draw.stepped = draw.epoch.stepped = True
            self._passed = max(self._passed, draw.number)
            with contextlib.suppress(ValueError):
                self.waiting.remove(draw)
            while self._unidentified and self._unidentified[0].draw.number <= draw.number:
                self._unidentified.popleft()
        return True

    def next_empty(self) -> Draw | None:
        return next((draw for draw in self._in_turn() if not draw.size), None)

    def take_skipped(self, current: Draw | None, *, stepping: bool) -> bool:
        """A loop may look at a batch and start anew, or break off at a step that it set before."""

        def skipped(draw: Draw) -> bool:
            epoch = draw.epoch
            if not (stepping and current):
                return draw is not current and epoch.ended and draw.inspected
            return draw.number < current.number and (
                epoch is current.epoch
                or draw.branched
                or (epoch.ended and (draw.inspected or not epoch.stepped))
            )

        found = [draw for draw in self.waiting if skipped(draw)]
        for draw in found:
            self.waiting.remove(draw)
        return bool(found)


def _wrong_size(rows: int, draw: Draw) -> PrivacyError:
    return PrivacyError(
        f"the model saw {rows} rows in this step, but the Poisson batch had {draw.size}. Pass "
        "each sampled row through the model exactly once, in one loss (see BatchMemoryManager, "
        "batch_first and augmentation_multiplicity)."
    )
