"""Settings that every method shares. This imports no torch, so that --help is quick."""

import math
from dataclasses import dataclass, field, fields
from typing import ClassVar, Literal, Self, get_args, get_origin

FROM_PYTHON = "(given in Python)"
LORA_RANK = 8
# Beyond these a setting is a mistake, which would otherwise show only when time or memory ran out.
LIMITS = {
    "epochs": 10**6, "steps": 10**9, "image_size": 4096, "max_tokens": 2**20, "lora_rank": 4096,
    "augmentation_multiplicity": 1024, "rows_per_unit": 10**6, "noise_multiplier": 1e9,
    "epsilon": 1e6, "max_grad_norm": 1e30, "lr": 1e30, "devices": 4096, "powers": 10**4,
    "submodels": 10**4, "teacher_epochs": 10**6, "resolution": 4096,
}  # fmt: skip


def is_picture(shape: tuple[int, ...]) -> bool:
    """Large enough for the defaults that were measured on photographs."""
    return len(shape) == 3 and min(shape[1:]) >= 16


def usual_delta(units: int) -> float:
    return 1e-5 if units < 100_000 else 0.5 / units


@dataclass(kw_only=True)
class RunConfig:
    method: ClassVar[str]
    beta2: ClassVar[float] = 0.999  # AdamW's

    data: str = "digits"
    """The training data: a table (text, JSON, Parquet or a workbook), an .npz or .zip file, a
    folder of images, IDX or CIFAR files, or `digits` for the built-in digits."""
    test_data: str | None = None
    """The test data. By default the run uses the data's own test part, or holds out a share of its
    records."""
    validation: float = 0.0
    """The share of the training records to hold out for tuning."""
    schema: str | None = None
    """A file that declares what is public about the data, such as its size, classes and ranges. The
    run learns whatever is missing, with noise if it is private. `privkernels describe` drafts such
    a file."""
    columns: str | None = None
    """Names for the columns of a file that has no header, separated by commas."""
    sheet: str | None = None
    """The sheet to read, if the workbook has several tables."""
    encoding: str | None = None
    """The encoding of a text file that is not UTF-8, such as cp1252."""
    multiline: Literal["yes", "no"] | None = None
    """Whether quoted cells of a CSV file may contain line breaks, if that is ambiguous."""
    model: str | None = None
    """The model: table, linear, mlp, cnn, convnet, scattering, resnet18, resnet20, wrn-16-4, vit,
    words, hf:NAME, timm:NAME or MODULE:FUNCTION. By default one that suits the data."""
    epochs: int | None = None
    """The number of passes over the training data."""
    batch_size: int | None = None
    """The number of examples in a step. With Poisson sampling, this is the average."""
    micro_batch_size: int | None = None
    """The most examples that each process holds in memory at once. By default as many as fit. This
    changes the result only if the loss compares examples, as in cmim, pkd and infoscissors."""
    optimizer: Literal["sgd", "adamw"] | None = None
    """The optimizer. By default one that suits the method and the model."""
    lr: float | None = None
    """The peak learning rate."""
    momentum: float = 0.9
    """The momentum of SGD, or the first beta of AdamW."""
    weight_decay: float = 0.0
    """The weight decay of AdamW, or the L2 penalty of SGD."""
    schedule: Literal["constant", "cosine", "linear"] | None = None
    """The learning rate schedule. By default linear, or constant when only a head is trained
    privately."""
    warmup: float = 0.0
    """The share of the steps over which the learning rate rises from zero."""
    augment: bool = False
    """Shift and mirror images at random."""
    seed: int = 0
    """Seeds the initial weights and, in a run without privacy, the held-out split. It never seeds
    the privacy noise."""
    device: str | None = None
    """cpu, cuda or cuda:N. By default a GPU if there is one."""
    bfloat16: bool = False
    """Run the model under bfloat16 autocast."""
    out: str | None = None
    """The folder for the model and its report. By default a new folder under runs/."""
    resume: bool = False
    """Continue the unfinished run in --out."""
    trust_code: bool = False
    """Allow importing the model code that a resumed run or a teacher's run names, even though this
    machine has no record of training it."""
    checkpoint_minutes: float = 10.0
    """The minutes after which a checkpoint is written at the end of the current step."""
    tensorboard: bool = False
    """Log the curves to RUN/private/tensorboard."""

    def __post_init__(self) -> None:
        self._require_positive("epochs", "batch_size", "micro_batch_size", "lr")
        self._require_share("validation", "momentum", "warmup")
        self._require_non_negative("weight_decay", "seed", "checkpoint_minutes")
        self._check_choices()
        for name, limit in LIMITS.items():
            if limit < (getattr(self, name, None) or 0) < math.inf:
                raise ValueError(f"{name} is {getattr(self, name)}, over the limit of {limit:,}")
        if self.resume and self.out is None:
            raise ValueError("resume needs out, the folder of the run to continue")

    def _require_positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, not {value}")

    def _require_non_negative(self, *names: str) -> None:
        for name in names:
            if not 0 <= (value := getattr(self, name) or 0) < 2**62:
                raise ValueError(f"{name} must be at least 0 and under 2**62, not {value}")

    def _require_share(self, *names: str) -> None:
        for name in names:
            if not 0 <= (value := getattr(self, name)) < 1:
                raise ValueError(f"{name} must be at least 0 and under 1, not {value}")

    def _require_probability(self, name: str) -> None:
        if (value := getattr(self, name)) is not None and not 0 < value < 1:
            raise ValueError(f"{name} must lie between 0 and 1, not {value}")

    def _check_choices(self) -> None:
        """Checks each setting whose type is a Literal against the values that it lists."""
        for entry in fields(self):
            kinds = [entry.type, *get_args(entry.type)]
            choices = [c for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]
            value = getattr(self, entry.name)
            if choices and value not in (*choices, entry.default):
                raise ValueError(f"{entry.name} must be one of {', '.join(choices)}, not {value}")


@dataclass(kw_only=True)
class TrainConfig(RunConfig):
    """For the methods that learn from labels."""

    any_task: ClassVar[bool] = False  # False if the method only classifies
    learns_columns: ClassVar[bool] = True  # False if it reads a table by fixed rules

    task: Literal["classify", "multilabel", "regress", "language"] | None = None
    """What to predict: a class, a set of tags, a number, or the text of chats and documents. By
    default the labels decide, and a language model without labels learns the text."""
    unit: str | None = None
    """The column that identifies the person behind each row. A private run then protects each
    person with all their rows. A person's rows stay on one side of any split, and the column is
    never used as a feature."""
    lora_rank: int | None = None
    """The rank of the LoRA adapters for an hf: or timm: model. A classifier's head is trained too.
    0 trains all the weights. By default 8 for language models, and otherwise 0."""
    image_size: int | None = None
    """The side length to resize images to. By default arrays keep their size, and images in a
    folder get 32, or 128 for a pretrained model."""
    resolution: int | None = None
    """The side length at which the model sees images, or 0 to leave them as they are. By default
    --image-size if that is given. Otherwise images are enlarged four times for timm: and six times
    for hf:, up to 224."""
    label: str = "label"
    """The column to predict. For multilabel, name one column of tags, or several columns as in
    a,b,c."""
    text_column: str | None = None
    """Read only this column of a table, and treat it as text."""
    decimal: Literal["point", "comma"] | None = None
    """The table's decimal mark, if its numbers are ambiguous."""
    dates: Literal["day-first", "month-first"] | None = None
    """How to read a date such as 01/02/2024, if the table's other dates do not settle it."""
    max_tokens: int | None = None
    """The most tokens in a text. A classifier cuts longer texts, by default at 128. A language
    model leaves longer records out, by default at 1,024 or at the model's own limit if that is
    lower."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("image_size", "max_tokens")
        self._require_non_negative("lora_rank", "resolution")

    def _default_model(self, shape: tuple[int, ...]) -> str | None:
        """A method's own choice for examples of this shape."""
        return None

    def _for_examples(self, shape: tuple[int, ...]) -> Self:
        """Fills in the method's defaults that affect the architecture, once the model is chosen."""
        return self

    def _for_split_model(self, link_bits: float) -> Self:
        """Adapts the config to a SplitModel that was given in Python. 0 means that it has no
        link."""
        return self

    def _default_finetune(self, units: int) -> str | None:
        """The method's default for `finetune`, for a pretrained model and this many units."""
        return None


@dataclass(kw_only=True)
class LanguageConfig(TrainConfig):
    """For the methods that also fine-tune language models."""

    micro_batch_tokens: int | None = None
    """For pretrained text models, the most tokens in memory at once. By default what fits."""
    quantize: Literal["nf4"] | None = None
    """Keep a language model's frozen weights in 4 bits and train LoRA adapters, as QLoRA does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("micro_batch_tokens")


@dataclass(kw_only=True)
class AnyTaskConfig(LanguageConfig):
    any_task: ClassVar[bool] = True

    class_weights: tuple[str, ...] = ()
    """Either `balanced`, or weights such as sick=10. Weights raise recall, at the cost of less
    accurate probabilities."""
    no_calibration: bool = False
    """Keep the model's raw probabilities. By default they are calibrated with a temperature that is
    fitted on held-out data."""
    finetune: Literal["head", "lora", "full"] | None = None
    """Which part of a pretrained or scattering model to train: a linear head on frozen features,
    LoRA adapters, or all of it. A private run chooses from the data's size and ε, unless you give
    --lr, --optimizer, --lora-rank, --augment or --shard."""
    pooling: Literal["mean", "own"] | None = None
    """How a BERT-like classifier pools its tokens: `mean` averages them in the last block, and
    `own` keeps the model's pooling. By default `mean`, unless all weights are trained or
    --lora-rank is given without --finetune."""
    feature_cache: str | None = None
    """A folder for a pretrained model's frozen features, which other runs may share. They are as
    confidential as the data. By default RUN/private/features."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (
            self.finetune
            and self.lora_rank is not None
            and (self.finetune == "lora") != bool(self.lora_rank)
        ):
            raise ValueError(
                f"finetune {self.finetune} does not go with lora_rank {self.lora_rank}"
            )
        if self.finetune == "head" and self.augment:
            raise ValueError(
                "finetune head computes each example's features once: leave out augment"
            )


@dataclass(kw_only=True)
class PrivateConfig(RunConfig):
    """For the methods that take DP-SGD's step."""

    usual_epsilon: ClassVar[float] = 3.0
    record: ClassVar[str] = "one record"

    epsilon: float | None = None
    """The privacy budget ε. Smaller is more private and needs more noise. It includes any ε that
    the initial weights have already spent. By default 3 for labelled data, and otherwise 8."""
    delta: float | None = None
    """δ, roughly the chance that the bound ε fails. By default 1e-5, or 1 / (2N) for N ≥ 100,000
    records."""
    noise_multiplier: float | None = None
    """The noise's standard deviation divided by the clip norm. Give this or --epsilon."""
    noise: Literal["independent", "correlated", "auto"] | None = None
    """`independent` is standard DP-SGD. `correlated` cancels most of the earlier steps' noise,
    which helps with few epochs of many steps. `auto` picks the lower predicted error. The default
    is `auto` for SGD from scratch on over 10,000 units with up to 5 epochs of 32 steps or more, and
    otherwise `independent`."""
    average: float | None = None
    """The share of the last steps whose weights are averaged for the final model."""
    max_grad_norm: float | None = None
    """The clip norm, which bounds the gradient of one row or person. By default 1.5 for a table,
    and otherwise 0.1."""
    rows_per_unit: int = 8
    """With --unit, the most rows of a person whose gradients are averaged in one step."""
    clipping: Literal["flat", "automatic"] = "flat"
    """`flat` scales down the gradients that exceed the clip norm, and `automatic` normalises every
    gradient."""
    accountant: Literal["pld", "rdp"] = "pld"
    """How ε is computed. `pld` gives the tighter bound."""
    augmentation_multiplicity: int = 1
    """The number of augmented views of each image, whose gradients are averaged before clipping.
    Needs --augment."""
    other_people: bool = False
    """Declare that the initial weights were trained privately on other people's data, so that their
    ε does not count."""
    shard: bool = False
    """Under torchrun, spread the weights and the optimizer's state over the ranks with FSDP2."""
    noise_seed: int | None = field(default=None, repr=False)
    """Seeds the privacy noise, for tests. The run is then NOT private."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive(
            "epsilon",
            "noise_multiplier",
            "max_grad_norm",
            "augmentation_multiplicity",
            "rows_per_unit",
        )
        self._require_probability("delta")
        if not 0 <= (self.average or 0) <= 1:
            raise ValueError(f"average must lie between 0 and 1, not {self.average}")
        if self.epsilon is not None and self.noise_multiplier is not None:
            raise ValueError("give epsilon or noise_multiplier, not both")
        if self.augmentation_multiplicity > 1 and not self.augment:
            raise ValueError("augmentation_multiplicity needs augment")

    @property
    def is_private(self) -> bool:
        """Whether the run takes private steps. It stays True under `noise_seed`."""
        return True

    def delta_for(self, units: int) -> float:
        return self.delta or usual_delta(units)


@dataclass(kw_only=True)
class PrivateTrainConfig(PrivateConfig, TrainConfig):
    """For the methods that take DP-SGD's step and learn from labels."""


@dataclass(kw_only=True)
class DistillationConfig(TrainConfig):
    teacher: str | None = None
    """A run folder, or a model to train first, such as resnet20 or timm:NAME."""
    teacher_epochs: int | None = None
    """The epochs of a teacher that is trained first. By default as many as the student's."""
    temperature: float | None = None
    """The temperature that softens both models' outputs. By default 4, or 1 for dist and ofa."""
    teacher_cache: str | None = None
    """A folder for the teacher's outputs on the training data, which its other students may share.
    They are as confidential as the data."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("teacher_epochs", "temperature")


@dataclass(kw_only=True)
class StudentConfig(PrivateTrainConfig, DistillationConfig):
    """For the methods that distil without privacy, or with DP-SGD's step if they have a budget."""

    epsilon: float | None = None
    """Train the student privately, with this budget. It includes what a private teacher and the
    initial weights have spent. Without it or --noise-multiplier, the run is NOT private."""
    public_teacher: bool = False
    """Declare that the teacher was not trained on the people in this data, so that it costs no ε.
    The privacy statement records that. Without it, a private student needs a private teacher."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shard:
            raise ValueError("a student cannot be sharded: leave out shard")
        if self.is_private and self.teacher_epochs:
            raise ValueError("a private run trains no teacher: leave out teacher_epochs")
        if not self.is_private and (given := self._privacy_settings()):
            raise ValueError(f"{given[0]} is for a private student: give epsilon too")

    def _privacy_settings(self) -> list[str]:
        """The privacy settings that are not at their defaults. `noise_seed` does not count, since
        audits set it on every config."""
        shared = {"noise_seed", *(entry.name for entry in fields(RunConfig))}
        names = [entry.name for entry in fields(PrivateConfig) if entry.name not in shared]
        values = {name: getattr(self, name) for name in (*names, "public_teacher")}
        unset = {(name, getattr(StudentConfig, name)) for name in values}
        unset |= {("noise", "independent"), ("average", 0.0)}  # as older runs are read
        return [name for name, value in values.items() if (name, value) not in unset]

    @property
    def is_private(self) -> bool:
        return bool(self.epsilon or self.noise_multiplier)


@dataclass(kw_only=True)
class SplitModelConfig(TrainConfig):
    head_end: str | None = None
    """The device's last layer before the server. By default the end of the first block."""
    encoder_end: str | None = None
    """The server's last layer. By default the device keeps a deep model's last block."""
    devices: int = 1
    """The number of devices that share the records and train one server encoder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("devices")

    def _default_model(self, shape: tuple[int, ...]) -> str | None:
        if is_picture(shape) and not (self.head_end or self.encoder_end):
            return "convnet"
        return {1: "mlp-3", 3: "resnet8"}.get(len(shape))


@dataclass(kw_only=True)
class VisionConfig(RunConfig):
    beta2: ClassVar[float] = 0.95

    data: str = "scenes"
    """The training data: WebDataset shards (a file, a folder or a pattern), COCO JSON, or a CSV,
    TSV or JSON Lines file beside its images. `scenes` and `textures` are generated, and `scenes:N`
    has N images."""
    images: str | None = None
    """The folder of the images that a file lists, if it is not beside that file."""
    test_share: float = 0.1
    """The share of the images to hold out, if there is no --test-data."""
    model: Literal["micro", "mini", "tiny", "small", "base", "large"] | None = None
    """The model's size. micro and mini suit two CPU cores, and the others are the published
    sizes."""
    steps: int | None = None
    """The number of steps. Give this or --epochs."""
    weight_decay: float = 0.05
    """The weight decay of AdamW, or the L2 penalty of SGD."""
    warmup: float = 0.1
    """The share of the steps over which the learning rate rises from zero."""
    horizon: float = 1.0
    """Stretch the learning rate schedule over this multiple of the steps. Above 1, the run ends
    before the rate reaches zero."""
    augment: bool = False
    """Crop, resize and mirror images at random."""
    workers: int | None = None
    """The number of threads that decode images. By default one for each core that the model leaves
    free."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("steps")
        self._require_probability("test_share")
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        if not 1 <= self.horizon < 1e6:
            raise ValueError(f"horizon must be at least 1 and under 1e6, not {self.horizon}")
        if not 0 <= (self.workers or 0) <= 1024:
            raise ValueError(f"workers must lie between 0 and 1024, not {self.workers}")
