"""DP-Cap, its synthetic pre-training, and the ViP baseline, which share models and data."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from ...training.config import FROM_PYTHON, PrivateConfig, VisionConfig


@dataclass(kw_only=True)
class SyntheticConfig(VisionConfig):
    """Masked-image pre-training on generated textures: a start for dpcap or vip."""

    method: ClassVar[str] = "synthetic"

    data: str = "textures"
    """The training images: `textures` or `textures:N` for N generated ones, or public images in any
    format that dpcap reads."""
    decoder: Literal["dpcap", "vip"] = "dpcap"
    """The method whose decoder is trained with the encoder."""


@dataclass(kw_only=True)
class PrivateVisionConfig(VisionConfig, PrivateConfig):
    usual_epsilon: ClassVar[float] = 8.0
    record: ClassVar[str] = "one image with all its captions"

    init: str = "synthetic"
    """The initial weights, which count as public: synthetic (a short pre-training, done first),
    random, a run folder, or a ViT of the encoder's shape as timm:NAME or hf:NAME."""
    init_steps: int = 150
    """The number of steps of the synthetic pre-training. For a long one, use `train synthetic`."""
    simulate: float = 1.0
    """Divide the batch size and the noise by this, to try settings cheaply (a TAN simulation). The
    run is then NOT private."""
    no_privacy: bool = False
    """Ordinary training of the same model, as a baseline."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("init_steps")
        if not 1 <= self.simulate < 1e9:
            raise ValueError(f"simulate must be at least 1 and under 1e9, not {self.simulate}")
        private = ("epsilon", "delta", "noise_multiplier", "noise_seed", "shard")
        given = [k for k in private if getattr(self, k) is not getattr(PrivateConfig, k)]
        given += [k for k in ("simulate", "augmentation_multiplicity") if getattr(self, k) > 1]
        given += ["noise"] if self.noise in ("correlated", "auto") else []
        if self.simulate > 1 and "noise" in given:
            raise ValueError("simulate shrinks Poisson batches, so it needs independent noise")
        if self.no_privacy and given:
            raise ValueError(f"give no_privacy or {given[0]}, not both")

    @property
    def is_private(self) -> bool:
        return not self.no_privacy and self.simulate == 1


@dataclass(kw_only=True)
class DPCapConfig(PrivateVisionConfig):
    """DP-Cap: learns image representations by captioning, with differential privacy."""

    method: ClassVar[str] = "dpcap"

    max_grad_norm: float = 1.0
    """The bound on one example's gradient."""
    tokenizer: str | None = None
    """bert, bytes, or any Hugging Face tokenizer's name or folder. By default bert for the
    published sizes, and for the others bytes, which needs no download."""
    max_tokens: int | None = None
    """Captions are cut to this many tokens, including the start and end tokens. By default 40, or
    65 for the tokenizer bytes."""
    encoder: str | None = None
    """A public image model, as timm:NAME or hf:NAME, which stays frozen. With this or
    --language-model, only a small bridge between the two is trained, which suits thousands of
    images. The other one is then hf:facebook/dinov2-small or hf:distilbert/distilgpt2. Or your own
    encoder, as MODULE:FUNCTION, which is trained with the decoder of --model, unless you give
    --language-model."""
    language_model: str | None = None
    """A public causal language model, as hf:NAME, to write the captions."""
    lora_rank: int = 0
    """Also train LoRA adapters of this rank in --language-model."""
    resolution: int | None = None
    """The side length at which --encoder sees images, if that is below its own. By default 224,
    or for an encoder that is trained, that of --model."""
    feature_cache: str | None = None
    """A folder for the features of --encoder, which other runs may share. They are as confidential
    as the data. By default RUN/private/features."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_non_negative("lora_rank")
        self._require_positive("resolution")
        encoder = self.encoder or ""
        if encoder and encoder != FROM_PYTHON and not {*":."} & {*encoder}:
            raise ValueError(
                f"encoder must be timm:NAME, hf:NAME or MODULE:FUNCTION, not {encoder}"
            )
        if self.language_model and not self.language_model.startswith("hf:"):
            raise ValueError(f"language_model must be hf:NAME, not {self.language_model}")
        bridged = self.language_model or encoder.startswith(("hf:", "timm:"))
        if encoder or bridged:
            names = ("model", "tokenizer", "augment", "shard") if bridged else ("shard",)
            given = [k for k in names if getattr(self, k)]
            if given := given + ["init"] * (self.init not in ("synthetic", "random")):
                raise ValueError(f"{given[0]} does not go with encoder or language_model")
        if not bridged and (
            given := [k for k in ("lora_rank", "feature_cache") if getattr(self, k)]
        ):
            raise ValueError(f"{given[0]} needs encoder timm:NAME or hf:NAME, or language_model")
        if self.max_tokens is not None and not 3 <= self.max_tokens <= 4096:
            raise ValueError(f"max_tokens must lie between 3 and 4096, not {self.max_tokens}")


@dataclass(kw_only=True)
class ViPConfig(PrivateVisionConfig):
    """ViP: a differentially private masked autoencoder, the baseline for dpcap."""

    method: ClassVar[str] = "vip"

    weight_decay: float = 0.005
    """The weight decay of AdamW, or the L2 penalty of SGD."""
    max_grad_norm: float = 0.1
    """The bound on one example's gradient."""
