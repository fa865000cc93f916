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
    id_columns: Mapping[str, Cells] = {}  # a listing's that may say whose an image is

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get(self, row: int, side: int) -> Pair:
        """Safe in threads. The image is as good as the original down to `side` pixels."""

    @abstractmethod
    def fingerprint(self) -> str: ...

    @abstractmethod
    def hold_out(self, share: float, purpose: str) -> tuple["Pairs", "Pairs"]: ...

    def is_random(self) -> bool:
        """Whether a record is another each time that it is read."""
        return False

    def words(self, rows: np.ndarray) -> np.ndarray:
        """For scoring: a fixed word for each record, which no other record changes."""
        return rows.astype(np.uint64)

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        """Numbers that grow with the records' captions."""
        return np.zeros(len(rows))

    def problems(self, captioned: bool) -> list[tuple[str, str]]:
        """The name of each image that nothing can be learned from, and why."""
        return []
