from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from ...training.config import PrivateConfig, TrainConfig

if TYPE_CHECKING:
    from ...training.method import Method


@dataclass(kw_only=True)
class DPSGDConfig(PrivateConfig, TrainConfig):
    """Differentially private training: Poisson batches, per-example clipping and Gaussian noise."""

    method: ClassVar[str] = "dpsgd"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shard and self.lora_rank:
            raise ValueError("give shard or lora_rank, not both")

    def _method_class(self) -> "type[Method]":
        from .step import DPSGD

        return DPSGD
