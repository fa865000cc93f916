"""Counts attempts by the optimizer that made them, so that merging states never loses any."""

import copy
from collections.abc import Mapping
from typing import Any, TypedDict

UNNAMED = "unnamed"  # the maker of attempts that a state counts but does not attribute


class Tally(TypedDict):
    attempted: int
    accepted: int
    settings: dict[str, Any]  # those that the bound depends on


Tallies = dict[str, Tally]


def totals(tallies: Tallies) -> tuple[int, int]:
    """The attempts made, and those accepted."""
    values = tallies.values()
    return sum(t["attempted"] for t in values), sum(t["accepted"] for t in values)


def completed(
    tallies: Tallies, name: str, attempted: int, accepted: int, settings: Mapping[str, Any]
) -> Tallies:
    """A copy in which `name` has made whatever the others leave of these totals."""
    result = copy.deepcopy(tallies)
    known, known_accepted = totals(tallies)
    if attempted > known:
        own = result.setdefault(name, Tally(attempted=0, accepted=0, settings=dict(settings)))
        own["attempted"] += attempted - known
        own["accepted"] += accepted - known_accepted
    return result


def merged(first: Tallies, second: Tallies) -> Tallies:
    """Each maker's later count. A setting on which two of its tallies differ becomes None."""
    result = first | second
    for name in first.keys() & second.keys():
        a, b = first[name], second[name]
        agreed = {k: v if b["settings"].get(k) == v else None for k, v in a["settings"].items()}
        later = max(a, b, key=lambda t: (t["attempted"], t["accepted"]))
        result[name] = Tally(
            attempted=later["attempted"], accepted=later["accepted"], settings=agreed
        )
    return result
