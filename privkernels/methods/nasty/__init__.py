from dataclasses import dataclass
from typing import ClassVar

from ...training.config import DistillationConfig


@dataclass(kw_only=True)
class NastyConfig(DistillationConfig):
    """A baseline against distillation: soft outputs that stray from an ordinary model's."""

    method: ClassVar[str] = "nasty"

    divergence_weight: float = 0.005
    """Reward for the divergence from --teacher, by default this model trained plainly."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("divergence_weight")
