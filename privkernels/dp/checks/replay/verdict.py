"""What the checks have shown of one kind of trace, and so whether another is due."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from ...mechanism.origin import Origin
from ..tape.trace import Trace

FEW = 8  # units that are enough for a small replay
MOST_FAILURES = 3  # checks in a row that were inconclusive, before a trace is given up on
MOST_TRIES = 12  # at removing units
REACH = 1.25  # a length that was checked vouches for those within this factor of it
MOST_BLANKS = 64  # checks on which every gradient was zero


@dataclass
class Verdict:
    reduction: str
    sized: bool = False  # removing units has been tried
    resizable: bool = False  # and its replays ran
    size_matters: bool = False
    units: int = 0  # the most in a check that proved something
    silent: set[Hashable] = field(default_factory=set)  # nodes that no gradient has come through
    seen: defaultdict[Hashable, set[Any]] = field(default_factory=lambda: defaultdict(set))
    varied: set[Hashable] = field(default_factory=set)  # parts of the extent that do not matter
    lengths: dict[Hashable, tuple[float, float]] = field(default_factory=dict)  # their range
    failures: int = 0
    blanks: int = 0
    size_tries: int = 0

    def covers(self, trace: Trace, origin: Origin) -> bool:
        if self.size_matters:
            return False
        if self.failures >= MOST_FAILURES:
            return True
        if any(node.heard and node.key in self.silent for node in trace.nodes):
            return False
        if FEW * self.units < len(origin.counts):
            return self.blanks >= MOST_BLANKS
        if not (origin.carried or (origin.piece and origin.piece.loss)):
            return True
        lengths = trace.lengths()
        return all(self._vouches(part, length) for part, length in lengths.items()) and all(
            values & self.seen[part]
            for part, values in trace.extent(len(origin.owners), self.varied).items()
        )

    def _vouches(self, part: Hashable, length: float) -> bool:
        """Padding whose effect hides in the rounding at one length may show at another."""
        least, most = self.lengths.get(part, (length, length))
        return least / REACH <= length <= most * REACH

    def note_lengths(self, lengths: dict[Hashable, float]) -> None:
        for part, length in lengths.items():
            least, most = self.lengths.get(part, (length, length))
            self.lengths[part] = min(least, length), max(most, length)

    def covers_unseen(self, units: int) -> bool:
        """Whether it covers a pass with the shapes of a covered one, to which nobody listens."""
        if self.failures >= MOST_FAILURES:
            return True
        return not self.silent and (FEW * self.units >= units or self.blanks >= MOST_BLANKS)
