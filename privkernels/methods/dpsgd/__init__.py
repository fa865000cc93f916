from dataclasses import dataclass
from typing import ClassVar

from ...training.config import AnyTaskConfig, PrivateTrainConfig, is_picture

# In units × ε. At 144,000 on SST-2, LoRA only ties with the head: docs/accuracy.md.
ENOUGH_FOR_LORA = 1_000_000
FACTORS, SHARE = (0.04, 0.2, 1.0, 5.0, 25.0), 0.2  # a search's rates, and its part of the budget


@dataclass(kw_only=True)
class DPSGDConfig(PrivateTrainConfig, AnyTaskConfig):
    """Differentially private training: Poisson batches, per-example clipping and Gaussian noise."""

    method: ClassVar[str] = "dpsgd"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shard and self.lora_rank:
            raise ValueError("give shard or lora_rank, not both")
        if self.shard and self.finetune in ("head", "lora"):
            raise ValueError(f"give shard or finetune {self.finetune}, not both")

    @property
    def _trains_all(self) -> bool:
        """Whether the settings imply full fine-tuning. A learning rate or an optimizer that is
        given without --finetune is taken to be meant for that."""
        given = self.lr or self.optimizer or self.augment or self.shard
        return self.finetune != "head" and bool(given or self.finetune)

    def _default_model(self, shape: tuple[int, ...]) -> str | None:
        fits = is_picture(shape) and shape[0] <= 4
        return "scattering" if fits and (self.finetune == "head" or not self._trains_all) else None

    def _default_finetune(self, units: int) -> str | None:
        if self._trains_all:
            return None
        return "lora" if units * (self.epsilon or self.usual_epsilon) >= ENOUGH_FOR_LORA else "head"
