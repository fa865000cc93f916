"""What the checks have shown of one kind of trace, and so whether another is due."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .trace import Origin, Trace

if TYPE_CHECKING:
    pass

FEW = 8  # units that are enough for a small replay
MOST_FAILURES = 3  # replays that did not run, before a trace is given up on
MOST_CHECKS = 12  # of one trace, beside the secret ones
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
    checks: int = 0
    failures: int = 0
    blanks: int = 0
    size_tries: int = 0

    def covers(self, trace: Trace, origin: Origin) -> bool:
        if self.size_matters:
            return False
        if self.failures >= MOST_FAILURES or self.checks >= MOST_CHECKS:
            return True
        if any(node.heard and node.key in self.silent for node in trace.nodes):
            return False
        if FEW * self.units < len(origin.counts):
            return self.blanks >= MOST_BLANKS
        extent = trace.extent(len(origin.owners), self.varied) if origin.carried else {}
        return all(values & self.seen[part] for part, values in extent.items())

    def covers_unseen(self, units: int) -> bool:
        """Whether it covers a pass with the shapes of a covered one, to which nobody listens."""
        if self.failures >= MOST_FAILURES or self.checks >= MOST_CHECKS:
            return True
        return not self.silent and (FEW * self.units >= units or self.blanks >= MOST_BLANKS)
