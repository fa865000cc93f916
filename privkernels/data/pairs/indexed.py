"""Random access to stored images, grouped by their content."""

import hashlib
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL.Image import Image as Picture

from .. import pictures, spill
from ..lazy import scrambled
from .base import Pair, Pairs

# What is known of an entry without reading it.
SUMMARY = np.dtype([("image", "<u8"), ("captions", "<u8"), ("readable", "?"), ("length", "<u4")])


@dataclass
class ImageEntry:
    """An image as one place lists it. The same image may be listed again elsewhere."""

    name: str
    content: "bytes | Picture | OSError"
    captions: Sequence[str]

    def image(self, side: int) -> Picture:
        if isinstance(self.content, OSError):
            raise ValueError(self.content.strerror or str(self.content))
        if isinstance(self.content, bytes):
            return pictures.decode(self.content, side)
        return self.content

    def summary(self) -> tuple[int, int, bool, int]:
        try:
            self.image(1)
            readable = True
        except ValueError:
            readable = False
        content = (
            self.name.encode(errors="replace")
            if isinstance(self.content, OSError)
            else self.content
        )
        image = content if isinstance(content, bytes) else content.tobytes()
        return (
            _digest(image),
            sum(_digest(ascii(c).encode()) for c in self.captions) % 2**64,
            readable,
            max(map(len, self.captions), default=0),
        )


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def summarise(entry: Callable[[int], ImageEntry], count: int, workers: int) -> np.ndarray:
    """Decodes every image once, so that a bad one is known before training."""
    summaries = spill.Appender(SUMMARY)
    with ThreadPoolExecutor(max(1, workers)) as pool:
        for start in range(0, count, 1024):
            rows = range(start, min(count, start + 1024))
            found = (pool.map if workers else map)(lambda row: entry(row).summary(), rows)
            summaries.add(np.array(list(found), SUMMARY))
    return summaries.finish()


def cleaned(captions: Any) -> list[str]:
    """The non-empty captions in a text, a list or a dict, with their white space normalised."""
    if isinstance(captions, dict):
        keys = {key.lower(): key for key in captions}
        names = ("captions", "caption", "text", "txt", "sentences", "raw", "comment")
        return next((cleaned(captions[keys[name]]) for name in names if name in keys), [])
    if isinstance(captions, list | tuple):
        return [text for caption in captions for text in cleaned(caption)]
    text = "" if captions is None else " ".join(str(captions).split())
    return [text] if text else []


@dataclass
class Indexed(Pairs):
    """Records are ordered by their images' digests, so neither a file's format nor its order
    matters."""

    entry: Callable[[int], ImageEntry]
    summaries: np.ndarray
    order: np.ndarray  # of the entries
    spans: np.ndarray  # [records, 2] in `order`
    _lost: set[str]

    @classmethod
    def of(
        cls, entry: Callable[[int], ImageEntry], summaries: np.ndarray, where: object
    ) -> "Indexed":
        if not summaries["readable"].any():
            example = f", such as {entry(0).name}" if len(summaries) else ""
            raise ValueError(f"{where} has no readable image among its {len(summaries)}{example}")
        order = np.lexsort((summaries["captions"], summaries["image"]))
        digests = summaries["image"][order]
        bounds = np.flatnonzero(np.r_[True, digests[1:] != digests[:-1], True])
        return cls(entry, summaries, order, np.stack([bounds[:-1], bounds[1:]], 1), set())

    def __len__(self) -> int:
        return len(self.spans)

    def _first(self) -> np.ndarray:
        return self.order[self.spans[:, 0]]

    def _totals(self, name: str) -> np.ndarray:
        sums = np.r_[np.uint64(0), self.summaries[name][self.order].cumsum(dtype=np.uint64)]
        return sums[self.spans[:, 1]] - sums[self.spans[:, 0]]

    def get(self, row: int, side: int) -> Pair:
        numbers = self.order[slice(*self.spans[row])].tolist()
        entries: Iterable[ImageEntry] = map(self.entry, numbers)
        first, image = next(iter(entries)), None
        captions = sorted(
            {c for entry in itertools.chain([first], entries) for c in entry.captions}
        )
        try:
            image = first.image(side) if self.summaries["readable"][numbers[0]] else None
        except ValueError as error:
            if first.name not in self._lost:
                self._lost.add(first.name)
                print(f"{first.name} can no longer be read: {error}", file=sys.stderr)
        return Pair(image, captions, first.name)

    def is_random(self) -> bool:
        numbers = np.linspace(0, len(self.summaries) - 1, 64).astype(int).tolist()
        return any(self.entry(n).summary() != self.summaries[n].item() for n in numbers)

    def seeds(self, rows: np.ndarray) -> np.ndarray:
        return self.summaries["image"][self.order[self.spans[rows, 0]]]

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self.summaries["length"][self.order[self.spans[rows, 0]]]

    def fingerprint(self) -> str:
        images, captions = self.summaries["image"][self._first()], self._totals("captions")
        return hashlib.sha256(images.tobytes() + captions.tobytes()).hexdigest()

    def hold_out(self, share: float, purpose: str) -> tuple[Pairs, Pairs]:
        salted = self.summaries["image"][self._first()] ^ np.uint64(_digest(purpose.encode()))
        held = scrambled(salted) / 2.0**64 < share
        return replace(self, spans=self.spans[~held]), replace(self, spans=self.spans[held])

    def problems(self, captioned: bool) -> list[tuple[str, str]]:
        usable = self.summaries["readable"][self._first()]
        if captioned:
            usable &= self._totals("length") > 0
        found = []
        for entry in map(self.entry, self._first()[~usable].tolist()):
            try:
                entry.image(1)
                found.append((entry.name, "it has no caption"))
            except ValueError as error:
                found.append((entry.name, str(error)))
        return found
