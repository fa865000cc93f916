"""Decodes micro-batches on worker threads, a bounded way ahead of the model."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image

from .. import pictures
from ..lazy import scrambled
from .base import Pair, Pairs

CACHE_BYTES = 2**28


class Decoded(NamedTuple):
    pixels: np.ndarray  # uint8 [B, 3, side, side]
    captions: list[str]  # empty where there is none
    readable: np.ndarray
    seeds: np.ndarray  # each row's uint64 seed
    names: list[str]
    rows: np.ndarray


def uniforms(seeds: np.ndarray, count: int, purpose: int) -> np.ndarray:
    """[len(seeds), count] uniform numbers in [0, 1). Each row depends only on `purpose` and on its
    own seed in `seeds`."""
    steps = np.arange(purpose << 32, (purpose << 32) + count, dtype=np.uint64)
    spread = scrambled(seeds[:, None] + steps * np.uint64(0x9E3779B97F4A7C15))
    return (spread >> np.uint64(11)) * 2.0**-53


def _cropped(image: Image.Image, side: int, chance: np.ndarray) -> np.ndarray:
    """A random crop with at least a fifth of the area and an aspect from 3:4 to 4:3, mirrored half
    the time. `chance` holds its uniform numbers."""
    area = (0.2 + 0.8 * chance[0]) * image.width * image.height
    aspect = (4 / 3) ** (2 * chance[1] - 1)
    width = min(image.width, math.sqrt(area * aspect))
    height = min(image.height, math.sqrt(area / aspect))
    left, top = chance[2] * (image.width - width), chance[3] * (image.height - height)
    box = left, top, min(image.width, left + width), min(image.height, top + height)
    crop = image.resize((side, side), Image.Resampling.BICUBIC, box)
    pixels = np.asarray(crop).transpose(2, 0, 1)
    return pixels[..., ::-1] if chance[4] < 0.5 else pixels


class Loader:
    def __init__(self, pairs: Pairs, side: int, workers: int, augment: bool) -> None:
        self.pairs, self._side, self._workers, self._augment = pairs, side, workers, augment
        self._cache: dict[int, tuple[np.ndarray, Pair]] = {}
        self._keeps = len(pairs) * 3 * side**2 <= CACHE_BYTES

    def _example(self, row: int, chance: np.ndarray | None) -> tuple[np.ndarray, Pair]:
        """A record's pixels, which are empty if the image cannot be read, and its captions and
        name."""
        if chance is None and row in self._cache:
            return self._cache[row]
        pair = self.pairs.get(row, self._side if chance is None else 2 * self._side)
        if pair.image is None:
            return np.zeros((0,), np.uint8), pair
        if chance is not None:
            return _cropped(pair.image, self._side, chance), pair
        example = pictures.square(pair.image, self._side), pair._replace(image=None)
        if self._keeps:
            self._cache[row] = example
        return example

    def load(self, rows: np.ndarray, seeds: np.ndarray | None = None) -> Decoded:
        """`seeds` has a seed for each row, which picks its caption and its crop. Without it, each
        row gets a fixed caption and a centre crop."""
        augment = self._augment and seeds is not None
        seeds = rows.astype(np.uint64) if seeds is None else seeds
        pixels, captions, names = np.zeros((len(rows), 3, self._side, self._side), np.uint8), [], []
        readable = np.zeros(len(rows), bool)
        for i, (row, chance) in enumerate(zip(rows.tolist(), uniforms(seeds, 6, 0), strict=True)):
            image, (_, texts, name) = self._example(row, chance if augment else None)
            if image.size:
                pixels[i], readable[i] = image, True
            captions.append(texts[int(chance[5] * len(texts))] if texts else "")
            names.append(name)
        return Decoded(pixels, captions, readable, seeds, names, rows)

    def captions(self, row: int) -> Sequence[str]:
        return self._example(row, None)[1].captions

    def ahead(self, jobs: Iterable[tuple[np.ndarray, np.ndarray | None]]) -> Iterator[Decoded]:
        if not self._workers:
            yield from (self.load(*job) for job in jobs)
            return
        pending: deque[Future[Decoded]] = deque()
        with ThreadPoolExecutor(self._workers) as pool:
            for job in jobs:
                pending.append(pool.submit(self.load, *job))
                if len(pending) > self._workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
