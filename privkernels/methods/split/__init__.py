from dataclasses import dataclass
from typing import ClassVar, Literal

from ...training.config import SplitModelConfig


@dataclass(kw_only=True)
class SplitConfig(SplitModelConfig):
    """Split training, undefended or with one of the baselines for InfoScissors."""

    method: ClassVar[str] = "split"

    defence: Literal["none", "noise", "laplace", "compression", "ppdl", "mid"] = "none"
    """How the device degrades the features that it sends to the server."""
    strength: float | None = None
    """The noise's scale (noise, laplace), the share withheld (compression, ppdl), or the weight
    of the bottleneck (mid)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("strength")
        if self.defence == "none" and self.strength is not None:
            raise ValueError("strength needs a defence")
        if self.defence in ("compression", "ppdl") and (self.strength or 0) >= 1:
            raise ValueError(f"strength must be under 1 for {self.defence}, not {self.strength}")
