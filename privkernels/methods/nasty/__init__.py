from dataclasses import dataclass
from typing import ClassVar

from ...training.config import DistillationConfig


@dataclass(kw_only=True)
class NastyConfig(DistillationConfig):
    """A baseline against distillation: soft outputs that stray from an ordinary model's."""

    method: ClassVar[str] = "nasty"

    divergence_weight: float = 0.005
    """The weight of the reward for diverging from --teacher, which by default is the same model
    trained normally."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("divergence_weight")
