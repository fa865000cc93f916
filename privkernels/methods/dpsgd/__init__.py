from dataclasses import dataclass
from typing import ClassVar

from ...training.config import AnyTaskConfig, PrivateConfig


@dataclass(kw_only=True)
class DPSGDConfig(PrivateConfig, AnyTaskConfig):
    """Differentially private training: Poisson batches, per-example clipping and Gaussian noise."""

    method: ClassVar[str] = "dpsgd"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shard and self.lora_rank:
            raise ValueError("give shard or lora_rank, not both")
