import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from ...training.config import SplitModelConfig, is_picture

VARIANTS: dict[str, dict[str, float]] = {
    "link": {"link_bits": 768, "lambda_s": 1.0, "lambda_d": 0.0, "lambda_l": 0.0},
    "paper": {"link_bits": 0, "lambda_s": 0.0, "lambda_d": 0.1, "lambda_l": 0.05},
}


@dataclass(kw_only=True)
class InfoScissorsConfig(SplitModelConfig):
    """Split inference that limits what the server can learn of the inputs."""

    method: ClassVar[str] = "infoscissors"

    variant: Literal["link", "paper"] | None = None
    """paper trains the model's own first block on the published loss. link, our addition, puts a
    noisy link in its place. That is the default for images of 16 pixels or more, unless you give
    --lora-rank."""
    link_bits: float | None = None
    """The most that one message can tell the server about its image. By default 768."""
    lambda_s: float | None = None
    """Weight of the SSIM that a convolutional decoder reaches. By default 1, and 0 for paper."""
    lambda_d: float | None = None
    """Weight of the bound on what the head's output tells of the input: 0.1 for paper, else 0."""
    lambda_l: float | None = None
    """Weight of the bound on what the encoder's output tells of the label: 0.05 for paper, else
    0."""
    bound: Literal["pairs", "sampled"] = "pairs"
    """Where the bounds get their negative examples: `pairs` uses all pairs of the batch, and
    `sampled` one sample from the training set for each example."""
    reduction: Literal["mean", "sum"] = "mean"
    """How the input bound is reduced over the pixels."""
    variational_steps: int = 1
    """Updates of the variational models on each batch."""
    variational_lr: float = 3e-3
    """The learning rate of the variational models."""
    unclamped: bool = False
    """Keep lowering a bound whose estimate is negative, as published, which is unstable."""
    unstandardised: bool = False
    """Show the variational models raw features, as published, so that shrinking them fools them."""
    max_grad_norm: float | None = None
    """Clip the norm of each batch's gradient to this. It gives no privacy guarantee."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("variational_steps", "variational_lr", "max_grad_norm")
        self._require_non_negative("link_bits", "lambda_s")
        bits = self.link_bits
        if self.variant and bits is not None and (self.variant == "link") != bool(bits):
            raise ValueError(f"variant {self.variant} does not go with link_bits {bits}")
        if self.lora_rank and (self.variant == "link" or self.link_bits):
            raise ValueError("give a link or lora_rank, not both")

    def _for_split_model(self, link_bits: float) -> Self:
        if self.link_bits not in (None, link_bits):
            raise ValueError(f"the SplitModel has link_bits {link_bits:g}, not {self.link_bits:g}")
        return dataclasses.replace(self, link_bits=link_bits)

    def _for_examples(self, shape: tuple[int, ...]) -> Self:
        usual = is_picture(shape) and not self.lora_rank
        linked = usual if self.link_bits is None else self.link_bits
        variant: Any = self.variant or ("link" if linked else "paper")
        open_: Any = {k: v for k, v in VARIANTS[variant].items() if getattr(self, k) is None}
        return dataclasses.replace(self, variant=variant, **open_)
