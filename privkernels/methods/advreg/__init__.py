from dataclasses import dataclass
from typing import ClassVar

from ...training.config import TrainConfig


@dataclass(kw_only=True)
class AdvRegConfig(TrainConfig):
    """A baseline against membership inference: training against a learned attacker."""

    method: ClassVar[str] = "advreg"

    adversary_weight: float = 3.0
    """Weight of the attacker's gain in the loss."""
    reference_share: float = 0.2
    """Share of the training records that serve only as the attacker's non-members."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("adversary_weight")
        self._require_probability("reference_share")
