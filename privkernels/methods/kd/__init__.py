from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from ...training.config import TaughtConfig

if TYPE_CHECKING:
    from ...training.method import Method


@dataclass(kw_only=True)
class KDConfig(TaughtConfig):
    """Ordinary distillation by KD, DKD, DIST or OFA-KD: the baselines for PKD."""

    method: ClassVar[str] = "kd"

    loss: Literal["kd", "dkd", "dist", "ofa"] = "kd"
    ofa_exponent: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("ofa_exponent")

    def _method_class(self) -> "type[Method]":
        from .step import KD

        return KD
