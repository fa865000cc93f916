from dataclasses import dataclass
from typing import ClassVar

from ...training.config import TrainConfig


@dataclass(kw_only=True)
class HampConfig(TrainConfig):
    """A baseline against membership inference: soft labels, and answers that show only ranks."""

    method: ClassVar[str] = "hamp"

    entropy: float = 0.8
    """The soft labels' entropy, as a share of the most possible."""
    entropy_bonus: float = 0.01
    """Weight of the reward for uncertain predictions."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_non_negative("entropy_bonus")
        self._require_probability("entropy")
