"""Labelled examples, and splitting them."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from . import spill
from .lazy import Lazy, scrambled
from .manifest import Label

BLANK = -100  # the label of a placeholder record


class Problem(NamedTuple):
    """A record that cannot be used for training: where it is, and why."""

    place: str
    cause: str
    row: int = -1

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}"


def check_framing(where: object, unreadable: Sequence[Problem], records: int) -> None:
    """Refuses data with no records, or with over a tenth unreadable, since the file is then
    probably being misread."""
    if len(unreadable) > records / 9:
        raise ValueError(
            f"{unreadable[0]} ({len(unreadable)} such records, {records} readable). That is too "
            "many to leave out, so correct the file or how it is read"
        )
    if not records:
        raise ValueError(f"{where} holds no examples")


class UnitCodes(NamedTuple):
    codes: np.ndarray
    size: int

    @classmethod
    def of(cls, ids: np.ndarray) -> "UnitCodes":
        distinct, codes = np.unique(ids, return_inverse=True)
        return cls(codes, len(distinct))


def digests(contents: Iterable[bytes], key: bytes = b"") -> np.ndarray:
    found = (hashlib.blake2b(content, key=key, digest_size=8).digest() for content in contents)
    return np.frombuffer(b"".join(found), "<u8")


def _as_bytes(x: str | np.ndarray) -> bytes:
    return x.encode(errors="replace") if isinstance(x, str) else x.tobytes()


def _told_apart(keys: np.ndarray) -> np.ndarray:
    """Rehashes the nth copy of each key with n, so that all keys differ. Adding a record still adds
    one key and changes no other, since equal records are interchangeable."""
    order = keys.argsort(kind="stable")
    numbers = np.empty(len(keys), np.uint64)
    numbers[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
    return np.where(numbers > 0, scrambled(keys ^ scrambled(numbers)), keys)


@dataclass
class Examples:
    """x is texts [N], vectors [N, d] or images [N, C, H, W]. y is indices into `classes` [N],
    numbers [N] or flags [N, tags]."""

    x: Any
    y: np.ndarray
    classes: list[Label] | None = None
    units: np.ndarray | None = None  # a digest of each row's id
    problems: list[Problem] = field(default_factory=list)
    copies_apart: bool = False  # equal records may fall on different sides of a split

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: np.ndarray) -> "Examples":
        units = None if self.units is None else self.units[rows]
        return dataclasses.replace(self, x=spill.take(self.x, rows), y=self.y[rows], units=units)

    def followed_by(self, other: "Examples") -> "Examples":
        units = None
        if self.units is not None and other.units is not None:
            units = np.r_[self.units, other.units]
        x = spill.concatenate([self.x, other.x])
        return Examples(
            x, np.concatenate([self.y, other.y]), self.classes, units, [], self.copies_apart
        )

    @property
    def kind(self) -> str:
        return {1: "text", 4: "image"}.get(self.x.ndim, "vector")

    def _records(self) -> Iterator[bytes]:
        inputs = self.x
        if isinstance(inputs, Lazy):
            inputs = (x for part in spill.chunks(self.x) for x in self.x[part])
        for x, y in zip(inputs, self.y.tolist(), strict=True):
            label = f"{self.classes[y] if self.classes and y != BLANK else y!r}:".encode()
            yield label + _as_bytes(x)

    def _digests(self) -> np.ndarray:
        labels = self.y.astype(np.float64).reshape(len(self), -1).view(np.uint64)
        total = self.x.digests
        for column in labels.T:
            total = scrambled(total ^ scrambled(column))
        return total

    def digests(self, *, same_draw: bool = False) -> np.ndarray:
        """A hash of each record's input and label. With `same_draw`, a Dataset is read again with
        one seed for all its items, so that equal items stay equal under random transforms."""
        if isinstance(self.x, Lazy) and not (same_draw and self.x.random):
            return self._digests()
        return digests(self._records())

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for record in [self._digests().tobytes()] if isinstance(self.x, Lazy) else self._records():
            digest.update(len(record).to_bytes(8, "little") + record)
        digest.update(b"" if self.units is None else self.units.tobytes())
        return digest.hexdigest()

    def input_digests(self) -> np.ndarray:
        """A hash of each input, without its label. A file, an array and a Dataset whose items need
        no conversion all give the same hashes."""
        if isinstance(self.x, Lazy):
            return self.x.digests
        return digests(map(_as_bytes, self.x))

    def hashes(self, purpose: str) -> np.ndarray:
        """A pseudo-random number in [0, 1] for each record. It depends only on `purpose` and on the
        record's own unit or content."""
        salt = hashlib.sha256(purpose.encode()).digest()
        if self.units is None and not isinstance(self.x, Lazy):
            keys = digests(self._records(), salt)
        else:
            keys = self._digests() if self.units is None else self.units
            for part in np.frombuffer(salt, "<u8"):
                keys = scrambled(keys ^ part)
        return (_told_apart(keys) if self.copies_apart and self.units is None else keys) / 2.0**64

    def hold_out(self, share: float, purpose: str) -> tuple["Examples", "Examples"]:
        """Splits into (kept, held out) by each record's hash. Splitting by position would let one
        added record move many others."""
        held = self.hashes(purpose) < share
        return self[~held], self[held]

    def hold_out_exactly(self, count: int, purpose: str) -> tuple["Examples", "Examples"]:
        """The `count` records of lowest hash. If one record is replaced by another, both parts keep
        their size, and at most one record of each changes."""
        held = np.zeros(len(self), bool)
        held[self.hashes(purpose).argsort(kind="stable")[:count]] = True
        return self[~held], self[held]

    def with_blanks(self, count: int) -> "Examples":
        """Appends `count` placeholder records, whose label cross-entropy ignores."""
        if not count:
            return self
        if isinstance(self.x, Lazy):
            x = self.x.padded(count)
        elif self.kind == "text":
            x = spill.concatenate([self.x, [""] * count])
        else:
            x = spill.concatenate([self.x, np.zeros((count, *self.x.shape[1:]), self.x.dtype)])
        return dataclasses.replace(self, x=x, y=np.r_[self.y, np.full(count, BLANK)])
