from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Literal

from ...training.config import TrainConfig

if TYPE_CHECKING:
    from ...training.method import Method


@dataclass(kw_only=True)
class DPSGDConfig(TrainConfig):
    """Differentially private training: Poisson batches, per-example clipping and Gaussian noise."""

    method: ClassVar[str] = "dpsgd"

    epsilon: float | None = None
    """The privacy budget, which sets the noise. 3 unless --noise-multiplier is given."""
    delta: float | None = None
    """1e-5, or 1 / (2 records) for 100,000 records and more."""
    noise_multiplier: float | None = None
    """The noise's standard deviation over the clip norm, in place of --epsilon."""
    max_grad_norm: float = 0.1
    """The bound on one example's gradient."""
    clipping: Literal["flat", "automatic"] = "flat"
    accountant: Literal["pld", "rdp"] = "pld"
    augmentation_multiplicity: int = 1
    """Views of each image whose gradients are averaged before clipping. Needs --augment."""
    noise_seed: int | None = field(default=None, repr=False)
    """Fixes the secret key, for tests. The run is then NOT private."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive(
            "epsilon", "noise_multiplier", "max_grad_norm", "augmentation_multiplicity"
        )
        if self.delta is not None and not 0 < self.delta < 1:
            raise ValueError(f"delta must lie between 0 and 1, not {self.delta}")
        if self.epsilon is not None and self.noise_multiplier is not None:
            raise ValueError("give epsilon or noise_multiplier, not both")
        if self.augmentation_multiplicity > 1 and not self.augment:
            raise ValueError("augmentation_multiplicity needs augment")

    def _method_class(self) -> "type[Method]":
        from .step import DPSGD

        return DPSGD
