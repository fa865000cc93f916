from dataclasses import dataclass
from typing import ClassVar, Literal

from ...training.config import SplitModelConfig


@dataclass(kw_only=True)
class InfoScissorsConfig(SplitModelConfig):
    """Split inference that keeps inputs and predictions from the server, by mutual information."""

    method: ClassVar[str] = "infoscissors"

    lambda_d: float = 0.1
    """Weight of the bound on what the head's output tells of the input."""
    lambda_l: float = 0.05
    """Weight of the bound on what the encoder's output tells of the label."""
    bound: Literal["pairs", "sampled"] = "pairs"
    """Negatives are all pairs of the batch, or one draw from the training set for each example."""
    reduction: Literal["mean", "sum"] = "mean"
    """Of the input bound, over the pixels."""
    variational_steps: int = 1
    """Updates of the two variational models on each batch."""
    variational_lr: float = 3e-3
    unclamped: bool = False
    """Go on lowering a bound whose estimate is negative, which is unstable."""
    max_grad_norm: float | None = None
    """Clips each batch's gradient."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("variational_steps", "variational_lr", "max_grad_norm")
