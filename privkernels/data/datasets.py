"""Data given in Python: a pair of arrays, or any Dataset."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from . import spill
from .examples import Examples, as_array, from_arrays

TARGETS = ("label", "labels", "y", "target", "caption", "captions")


def pair(item: Any, where: object) -> tuple[Any, Any]:
    if isinstance(item, Mapping) and len(item) == 2:
        first, second = sorted(item, key=lambda name: name in TARGETS)
        if second in TARGETS:
            return item[first], item[second]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise ValueError(
            f"each item of {where} must be a pair, or a dict of an input and one of "
            f"{', '.join(TARGETS)}, not a {type(item).__name__}"
        )
    return item[0], item[1]


def _items(dataset: Any, where: object) -> Iterator[Any]:
    if hasattr(dataset, "__iter__") and not isinstance(dataset, str | Mapping):
        return iter(dataset)
    if isinstance(dataset, str | Mapping) or not hasattr(dataset, "__len__"):
        raise ValueError(
            f"{where} must be arrays (x, y) or a Dataset, not {type(dataset).__name__}"
        )
    return (dataset[row] for row in range(len(dataset)))


def given(data: Any, where: object) -> Examples:
    """A Dataset is read once, so each record stays as it was first drawn."""
    if isinstance(data, tuple | list) and len(data) == 2:
        return from_arrays(data[0], data[1], where)
    if hasattr(data, "batch_sampler"):
        raise ValueError(f"{where} is a DataLoader: pass its dataset")
    items, labels = (pair(item, where) for item in _items(data, where)), []
    if (first := next(items, None)) is None:
        raise ValueError(f"{where} holds no examples")

    def inputs() -> Iterator[Any]:
        for x, y in (item for part in ([first], items) for item in part):
            labels.append(as_array(y).tolist())
            yield x

    if isinstance(first[0], str):
        return from_arrays(spill.Texts(inputs()), labels, where)
    like = as_array(first[0])
    if like.dtype.kind not in "biuf":
        raise ValueError(f"the inputs of {where} must be numbers or text, not {like.dtype}")
    rows = spill.Appender(like.dtype)
    for x in map(as_array, inputs()):
        if x.shape != like.shape or not np.can_cast(x.dtype, like.dtype, "same_kind"):
            raise ValueError(
                f"item {len(labels) - 1} of {where} is {x.dtype} {x.shape}, but the first is "
                f"{like.dtype} {like.shape}"
            )
        rows.add(x)
    return from_arrays(rows.finish((-1, *like.shape)), labels, where)
