from dataclasses import dataclass
from typing import ClassVar, Literal

from ...training.config import StudentConfig


@dataclass(kw_only=True)
class KDConfig(StudentConfig):
    """Ordinary distillation by KD, DKD, DIST or OFA-KD: the baselines for PKD."""

    method: ClassVar[str] = "kd"

    loss: Literal["kd", "dkd", "dist", "ofa"] = "kd"
    """The distillation loss."""
    ofa_exponent: float = 1.0
    """For --loss ofa. A value above 1 gives the true class more weight."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("ofa_exponent")
        if self.is_private and self.loss == "dist":
            raise ValueError("dist compares examples: with epsilon, use the loss kd, dkd or ofa")
