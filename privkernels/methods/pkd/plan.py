"""From the blocks' similarities to modules, and to the pairs that are trained."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...similarity.boundaries import partition, partition_into, usual_threshold

MOST_MODULES = 16  # the search visits 2ⁿ vectors


def named_ends(blocks: list[str], boundaries: Sequence[str], whose: str) -> list[int]:
    if unknown := [name for name in boundaries if name not in blocks]:
        raise ValueError(
            f"{whose}_boundaries names {unknown[0]}, but the blocks are {', '.join(blocks)}"
        )
    return sorted({*map(blocks.index, boundaries), len(blocks) - 1})


def by_resolution(sizes: Sequence[Any]) -> list[int]:
    return [i for i, size in enumerate(sizes) if i + 1 == len(sizes) or sizes[i + 1] != size]


def by_cka(cka: Tensor, threshold: float | None, count: int | None = None) -> list[int]:
    if count is not None:
        return partition_into(cka, count)
    return partition(cka, threshold or usual_threshold(cka))


def select(cka: Tensor, fewest: int) -> list[int]:
    """Of all choices but none and all, the modules with the largest mean distance between
    consecutive ones. Ties go to more modules, then to deeper ones."""
    count, distance = len(cka), (1 - cka).tolist()
    if count > MOST_MODULES:
        raise ValueError(
            f"{count} student modules are too many to search: raise distance_threshold"
        )
    if fewest >= count:
        return list(range(count))

    def merit(chosen: tuple[int, ...]) -> tuple[Any, ...]:
        gaps = [distance[a][b] for a, b in itertools.pairwise(chosen)]
        return round(sum(gaps) / max(1, len(gaps)), 9), len(chosen), chosen[::-1]

    sizes = range(fewest, count)
    return list(max((c for k in sizes for c in itertools.combinations(range(count), k)), key=merit))


def assign(cka: Tensor) -> list[int]:
    """A teacher module (column) for each student module (row), in order of depth and with the
    highest total CKA. One is used twice only if there are too few."""
    rows, columns = cka.shape
    gap = int(columns >= rows)
    best: dict[int, tuple[float, list[int]]] = {-1: (0.0, [])}  # by the last column taken
    for row in cka.tolist():
        best = {
            column: max(reachable)
            for column in range(columns)
            if (
                reachable := [
                    (total + row[column], [*path, column])
                    for last, (total, path) in best.items()
                    if last + gap <= column
                ]
            )
        }
    return max(best.values())[1]


def evenly(blocks: int, modules: int = 5) -> list[int]:
    return sorted({round(i * (blocks - 1) / (modules - 1)) for i in range(modules)})


def by_depth(picked: list[int], modules: int, teachers: int) -> list[int]:
    """For each picked one of the student's `modules`, the first teacher module that ends at least
    as deep. Shallower hints hold a student back, since they say little of the classes."""
    return [math.ceil((module + 1) * teachers / modules) - 1 for module in picked]
