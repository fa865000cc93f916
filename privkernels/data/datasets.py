"""Data given in Python: a pair of arrays, or any Dataset."""

import contextlib
import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..runtime.rewind import rewinder
from . import spill
from .arrays import as_array, as_inputs, from_arrays
from .examples import digests
from .lazy import Lazy
from .source import Arrays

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


@contextlib.contextmanager
def _own_randomness() -> Iterator[None]:
    rewind = rewinder()
    try:
        yield
    finally:
        rewind()


def _seeded_item(dataset: Any, row: int, seed: int, where: object) -> tuple[Any, Any]:
    """Reads an item after seeding the global generators. Its random augmentation is then the same
    when a step is replayed, however the batch is split."""
    random.seed(seed)
    np.random.seed((seed ^ seed >> 32) % 2**32)
    torch.default_generator.manual_seed(seed)
    return pair(dataset[row], where)


def _checked(items: Iterator[Any], like: np.ndarray, where: object) -> Iterator[np.ndarray]:
    for row, x in enumerate(map(as_array, items)):
        rescaled = x.ndim > 1 and (x.dtype.kind == "f") != (like.dtype.kind == "f")  # as pixels are
        if x.shape != like.shape or rescaled or not np.can_cast(x.dtype, like.dtype, "same_kind"):
            raise ValueError(
                f"item {row} of {where} is {x.dtype} {x.shape}, but the first is "
                f"{like.dtype} {like.shape}"
            )
        yield x.astype(like.dtype, copy=False)


def given(data: Any, where: object, ids: Any = None, *, once: bool = False) -> Arrays:
    """Reads arrays (x, y) or a Dataset. An indexable Dataset of arrays is read again for every
    batch, so that its augmentation varies, unless `once` is set. Its labels always come from the
    first pass."""
    if isinstance(data, tuple | list) and len(data) == 2:
        return from_arrays(data[0], data[1], where, ids)
    if hasattr(data, "batch_sampler"):
        raise ValueError(f"{where} is a DataLoader: pass its dataset")
    streamed = isinstance(data, torch.utils.data.IterableDataset) or not hasattr(data, "__len__")
    if isinstance(data, str | Mapping) or (streamed and not hasattr(data, "__iter__")):
        raise ValueError(f"{where} must be arrays (x, y) or a Dataset, not {type(data).__name__}")
    streamed = streamed or not hasattr(data, "__getitem__")
    labels: list[Any] = []

    def inputs() -> Iterator[Any]:
        drawn = (_seeded_item(data, row, row, where) for row in range(0 if streamed else len(data)))
        for x, y in (pair(item, where) for item in data) if streamed else drawn:
            labels.append(as_array(y).tolist())
            yield x

    with _own_randomness():
        if (first := next(rest := inputs(), None)) is None:
            raise ValueError(f"{where} holds no examples")
        items, like = itertools.chain([first], rest), as_array(first)
        if isinstance(first, str):
            return from_arrays(spill.Texts(items), labels, where, ids)
        if like.dtype.kind not in "biuf":
            raise ValueError(f"the inputs of {where} must be numbers or text, not {like.dtype}")
        if streamed or once:
            rows = spill.Appender(like.dtype)
            for x in _checked(items, like, where):
                rows.add(x)
            return from_arrays(rows.finish((-1, *like.shape)), labels, where, ids)
        found = digests(x.tobytes() for x in _checked(items, like, where))

    def fetch(rows: np.ndarray, seeds: np.ndarray | None) -> np.ndarray:
        if not len(rows):
            return example[:0]
        pairs = zip(
            rows.tolist(), [0] * len(rows) if seeds is None else seeds.tolist(), strict=True
        )
        with _own_randomness():
            drawn = [as_array(_seeded_item(data, row, seed, where)[0]) for row, seed in pairs]
        return as_inputs(np.stack(drawn).astype(like.dtype, copy=False), where)

    example = as_inputs(like[None], where)
    lazy = Lazy(fetch, example.shape[1:], example.dtype, found, random=True, dataset=data)
    return from_arrays(lazy, labels, where, ids)
