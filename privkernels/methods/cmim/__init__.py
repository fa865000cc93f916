from dataclasses import dataclass
from typing import ClassVar, Literal

from ...training.config import TrainConfig, is_picture

FITTED = 0.99  # accuracy on the training set


@dataclass(kw_only=True)
class CMIMConfig(TrainConfig):
    """A teacher that resists distillation: each class's outputs are drawn to one point."""

    method: ClassVar[str] = "cmim"

    cmi_weight: float = 3.0
    """λ, the weight of the conditional mutual information beside cross-entropy."""
    beta: float = 1.0
    """β, the largest power (inverse temperature)."""
    powers: int = 50
    """N, the number of powers up to β."""
    omega: float = 25.0
    """ω, the sharpness of the maximum over the powers."""
    centroids: Literal["average", "balanced"] = "average"
    """How class centroids are estimated: by a moving average, or from a new sample at each step."""
    centroid_momentum: float = 0.9
    """The momentum of the centroids' moving average."""
    draws_per_class: int = 8
    """The number of examples of each class in that new sample."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("beta", "powers", "omega", "draws_per_class")
        self._require_non_negative("cmi_weight")
        if not 0 <= self.centroid_momentum <= 1:
            raise ValueError(f"centroid_momentum must be from 0 to 1, not {self.centroid_momentum}")

    def _default_model(self, shape: tuple[int, ...]) -> str | None:
        """The defence works only on examples that the teacher fits, and `cnn` fits too few."""
        return "convnet" if is_picture(shape) else None
