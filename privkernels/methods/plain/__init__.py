from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from ...training.config import TrainConfig

if TYPE_CHECKING:
    from ...training.method import Method


@dataclass(kw_only=True)
class PlainConfig(TrainConfig):
    """Ordinary training, with no privacy: the baseline for every other method."""

    method: ClassVar[str] = "plain"

    label_smoothing: float = 0.0
    """Share of each label's weight that is spread over all classes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.label_smoothing < 1:
            raise ValueError(
                f"label_smoothing must be at least 0 and under 1, not {self.label_smoothing}"
            )

    def _method_class(self) -> "type[Method]":
        from .step import Plain

        return Plain
