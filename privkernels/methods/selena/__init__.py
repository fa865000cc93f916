from dataclasses import dataclass
from typing import ClassVar

from ...training.config import TrainConfig


@dataclass(kw_only=True)
class SelenaConfig(TrainConfig):
    """A baseline against membership inference: labels from models that never saw the record."""

    method: ClassVar[str] = "selena"

    submodels: int = 25
    """Models that are trained on parts of the data."""
    left_out: int = 10
    """Sub-models that each record is withheld from, and then labelled by."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.left_out < self.submodels:
            raise ValueError(f"left_out must be from 1 to submodels - 1, not {self.left_out}")
