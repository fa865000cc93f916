"""What the trainers read of a config: frozen, typed, and the same for every method.

A public config is flat, has only its own method's fields, and leaves at None what is chosen to suit
the data. Once the reader and the method have chosen, `resolve` turns it into these classes. A
field's default is what a method without that setting does. A field without a default must have
been chosen.
"""

import math
from dataclasses import MISSING, dataclass, fields
from typing import TYPE_CHECKING, Self, TypeVar

from .config import FROM_PYTHON, RunConfig

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

S = TypeVar("S", bound="DataclassInstance")


def resolve(kind: type[S], config: object) -> S:
    """Fills each field of the dataclass `kind` from the config's setting of the same name."""
    values = {}
    for field in fields(kind):
        if (value := getattr(config, field.name, None)) is not None:
            values[field.name] = value
        elif field.default is MISSING:
            raise TypeError(f"{field.name} is None: have the method complete the config first")
    return kind(**values)


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """How records are split, varied, weighted and scored."""

    unit: str | None = None
    exact_hold_out: bool = False  # a fixed number of records is held out, not each by chance
    augment: bool = False
    class_weights: tuple[str, ...] = ()
    no_calibration: bool = True
    feature_cache: str | None = None
    teacher_cache: str | None = None


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Which model is built, where it runs, and how much of a batch it takes at once."""

    model: str = ""  # a captioner that bridges two pretrained models has none
    device: str
    seed: int = 0
    bfloat16: bool = False
    shard: bool = False
    micro_batch_size: int = 512
    micro_batch_tokens: int = 0  # 0 where only the rows are limited
    out: str | None = None
    feature_cache: str | None = None
    # Pretrained models.
    finetune: str | None = None
    lora_rank: int = 0
    quantize: str | None = None
    pooling: str = "own"
    resolution: int = 0
    max_tokens: int = 0  # 0 until it is chosen
    # Split models.
    head_end: str | None = None
    encoder_end: str | None = None
    link_bits: float = 0
    defence: str = "none"
    strength: float = 0.0
    # Captioners and autoencoders.
    init: str = "random"
    tokenizer: str = ""
    decoder: str = ""
    encoder: str = ""
    language_model: str = ""

    @property
    def is_bridged(self) -> bool:
        """Whether only a bridge between a pretrained encoder and a language model is trained."""
        return bool(self.language_model) or self.encoder.startswith(("hf:", "timm:"))

    @property
    def has_own_encoder(self) -> bool:
        return bool(self.encoder) and not self.encoder.startswith(("hf:", "timm:"))

    @property
    def starts(self) -> list[str]:
        """The stored weights that the run starts from, beside those of `model`."""
        init = "" if self.init in ("synthetic", "random") else self.init
        names = init, self.encoder, self.language_model
        return [name for name in names if name and name != FROM_PYTHON]


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    """How many steps are taken, on how many examples each."""

    batch_size: int
    epochs: int = 0
    steps: int = 0  # in place of epochs

    def steps_per_epoch(self, size: int) -> int:
        return math.ceil(size / self.batch_size)

    def total_steps(self, size: int) -> int:
        return self.steps or self.epochs * self.steps_per_epoch(size)


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    optimizer: str = "adamw"
    lr: float
    momentum: float
    beta2: float
    weight_decay: float
    schedule: str = "linear"
    warmup: float
    horizon: float = 1.0

    def learning_rate(self, step: int, steps: int) -> float:
        rising = int(self.warmup * steps)
        if step < rising:
            return self.lr * (step + 1) / rising
        done = (step - rising) / (steps * self.horizon - rising)
        shapes = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.lr * shapes[self.schedule]


@dataclass(frozen=True, kw_only=True)
class PrivacySettings:
    """What a run promises. All of it but δ is known before the data is read."""

    is_private: bool = False  # it takes DP-SGD's step, and its preparation is noised
    wants_epsilon: bool = False  # it takes PD-SGD's step, with a bound
    delta: float | None = None
    accountant: str = "pld"
    other_people: bool = False
    public_teacher: bool = False
    simulate: float = 1.0
    noise_seed: int | None = None

    @property
    def has_guarantee(self) -> bool:
        return self.is_private or self.wants_epsilon


@dataclass(frozen=True, kw_only=True)
class NoiseSettings:
    """DP-SGD's budget and clip norm. One of `epsilon` and `noise_multiplier` is 0."""

    epsilon: float = 0.0
    noise_multiplier: float = 0.0
    delta: float
    noise: str = "independent"
    max_grad_norm: float


@dataclass(frozen=True)
class Settings:
    """All that a trainer of any method needs."""

    data: DataSettings
    model: ModelSettings
    batches: BatchSettings
    optimizer: OptimizerSettings
    privacy: PrivacySettings

    @classmethod
    def of(cls, config: RunConfig) -> Self:
        """`config` must have been through its method's `complete`."""
        return cls(
            resolve(DataSettings, config),
            resolve(ModelSettings, config),
            resolve(BatchSettings, config),
            resolve(OptimizerSettings, config),
            resolve(PrivacySettings, config),
        )
