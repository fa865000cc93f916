from dataclasses import dataclass
from typing import ClassVar

from ...training.config import AnyTaskConfig


@dataclass(kw_only=True)
class PlainConfig(AnyTaskConfig):
    """Ordinary training, with no privacy: the baseline for every other method."""

    method: ClassVar[str] = "plain"

    label_smoothing: float = 0.0
    """Share of each label's weight that is spread over all classes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_share("label_smoothing")
