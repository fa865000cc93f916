"""Images with captions, by record. One record is one image, however many captions it has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL.Image import Image as Picture

from ..examples import Problem
from ..tables.cells import Cells


class Pair(NamedTuple):
    image: Picture | None  # None if it cannot be read
    captions: Sequence[str]
    name: str


class Pairs(ABC):
    generated = False
    malformed: Sequence[Problem] = ()  # lines of a listing that name no record
    id_columns: Mapping[str, Cells] = {}  # a listing's columns that may identify people

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get(self, row: int, side: int) -> Pair:
        """Reads one record, and is thread-safe. The image may be scaled down, but not below `side`
        pixels."""

    @abstractmethod
    def fingerprint(self) -> str: ...

    @abstractmethod
    def hold_out(self, share: float, purpose: str) -> tuple["Pairs", "Pairs"]: ...

    def is_random(self) -> bool:
        """Whether reading a record twice gives different results, as under random transforms."""
        return False

    def seeds(self, rows: np.ndarray) -> np.ndarray:
        """A fixed seed for each record, for scoring. No other record affects it."""
        return rows.astype(np.uint64)

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        """A proxy for the length of each record's captions, to sort by."""
        return np.zeros(len(rows))

    def problems(self, captioned: bool) -> list[tuple[str, str]]:
        """The name of each image that nothing can be learned from, and why."""
        return []
