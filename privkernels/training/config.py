"""Settings that every method shares. This imports no torch, so that --help is quick."""

import math
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, ClassVar, Literal, get_args, get_origin

if TYPE_CHECKING:
    from .method import Method


@dataclass(kw_only=True)
class TrainConfig:
    method: ClassVar[str]

    data: str = "digits"
    """digits, an .npz file, CSV or TSV texts, or a folder of images, IDX or CIFAR files."""
    test_data: str | None = None
    """Held-out data. Without it, the data's own test part, or else a fifth of its records."""
    validation: float = 0.0
    """Share of the training records to hold out as well, for tuning."""
    model: str | None = None
    """mlp, cnn, resnet18, resnet20, wrn-16-4, vit, words, hf:NAME, timm:NAME or MODULE:FUNCTION.
    This and every other setting left at None is chosen to suit the data's shape."""
    lora_rank: int = 0
    """Train low-rank adapters and the head of an hf: or timm: model, not all its weights."""
    epochs: int | None = None
    batch_size: int | None = None
    """Examples per step; under Poisson sampling, their expected number."""
    micro_batch_size: int | None = None
    """Most examples in memory at once. It does not change the result."""
    optimizer: Literal["sgd", "adamw"] | None = None
    lr: float | None = None
    """The learning rate at its peak."""
    momentum: float = 0.9
    weight_decay: float = 0.0
    schedule: Literal["constant", "cosine", "linear"] = "linear"
    warmup: float = 0.0
    """Share of the steps over which the learning rate rises from zero."""
    augment: bool = False
    """Shift and mirror images at random."""
    image_size: int = 32
    """Side that the images of a folder are resized to."""
    label: str = "label"
    """Column of labels in a CSV or TSV file."""
    text_column: str | None = None
    """Column of texts, if that is not obvious."""
    max_tokens: int = 128
    """Texts are cut to this length."""
    seed: int = 0
    """Public randomness only: initial weights and the held-out split."""
    device: str | None = None
    """cpu, cuda or cuda:N. A GPU if there is one."""
    bfloat16: bool = False
    """Run the model under bfloat16 autocast."""
    out: str | None = None
    """The run folder. By default a new one under runs/."""
    resume: bool = False
    """Go on with the unfinished run in --out."""

    def __post_init__(self) -> None:
        self._require_positive(
            "epochs", "batch_size", "micro_batch_size", "lr", "image_size", "max_tokens"
        )
        for name in ("validation", "momentum", "warmup"):
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(
                    f"{name} must be at least 0 and under 1, not {getattr(self, name)}"
                )
        self._require_non_negative("lora_rank", "weight_decay", "seed")
        self._check_choices()
        if self.resume and self.out is None:
            raise ValueError("resume needs out, the folder of the run to go on with")

    def _require_positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, not {value}")

    def _require_non_negative(self, *names: str) -> None:
        for name in names:
            if not 0 <= getattr(self, name) < 2**62:
                raise ValueError(f"{name} must be at least 0, not {getattr(self, name)}")

    def _check_choices(self) -> None:
        """Holds every setting whose type lists its values to that list."""
        for field in fields(self):
            kinds = [field.type, *get_args(field.type)]
            choices = [c for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]
            value = getattr(self, field.name)
            if choices and value not in (*choices, field.default):
                raise ValueError(f"{field.name} must be one of {', '.join(choices)}, not {value}")

    def _default_model(self, shape: tuple[int, ...]) -> str | None:
        """A method's own choice for examples of this shape."""
        return None

    def _method_class(self) -> "type[Method]":
        raise NotImplementedError


@dataclass(kw_only=True)
class TaughtConfig(TrainConfig):
    teacher: str | None = None
    """A run folder, or a model to train first, such as resnet20 or timm:NAME."""
    teacher_epochs: int | None = None
    """For a teacher that is trained first. By default as many as the student's."""
    temperature: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("teacher_epochs", "temperature")


@dataclass(kw_only=True)
class SplitModelConfig(TrainConfig):
    head_end: str | None = None
    """The device's last layer before the server. By default the end of the first block."""
    encoder_end: str | None = None
    """The server's last layer. By default the device keeps a deep model's last block."""
    devices: int = 1
    """Devices that share the records and train one server encoder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("devices")

    def _default_model(self, shape: tuple[int, ...]) -> str | None:
        return {1: "mlp-3", 3: "resnet8"}.get(len(shape))
