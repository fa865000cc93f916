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
    """digits, a table (CSV, TSV, .xlsx, JSON Lines or Parquet), an .npz or .zip file, or a folder
    of images, IDX or CIFAR files."""
    test_data: str | None = None
    """Held-out data. Without it, the data's own test part, or else a share of its records."""
    validation: float = 0.0
    """Share of the training records to hold out as well, for tuning."""
    schema: str | None = None
    """A manifest of what is public about the data, such as its size, classes and ranges. What it
    lacks is learnt, in a private run with noise. `privkernels describe` drafts one."""
    columns: str | None = None
    """Names for the columns of a file that has no header, separated by commas."""
    sheet: str | None = None
    """The sheet to read, of a workbook that has several tables."""
    encoding: str | None = None
    """Of a text file that is not UTF-8, such as cp1252."""
    multiline: Literal["yes", "no"] | None = None
    """Whether a CSV file's quoted cells may hold line breaks, where its quotes leave a doubt."""
    model: str | None = None
    """table, linear, mlp, cnn, convnet, scattering, resnet18, resnet20, wrn-16-4, vit, words,
    hf:NAME, timm:NAME or MODULE:FUNCTION. Any setting left at None is chosen to suit the data."""
    epochs: int | None = None
    """Passes over the training data."""
    batch_size: int | None = None
    """Examples per step; under Poisson sampling, their expected number."""
    micro_batch_size: int | None = None
    """Most examples in memory at once, on each rank. By default what fits the device. It changes
    the result only of a loss that compares examples, as those of cmim, pkd and infoscissors do."""
    optimizer: Literal["sgd", "adamw"] | None = None
    """By default it suits the method and the model."""
    lr: float | None = None
    """The learning rate at its peak."""
    momentum: float = 0.9
    """SGD's, or AdamW's first beta."""
    weight_decay: float = 0.0
    """AdamW's decay of the weights, or SGD's L2 penalty."""
    schedule: Literal["constant", "cosine", "linear"] | None = None
    """linear, but constant for a private head on frozen features."""
    warmup: float = 0.0
    """Share of the steps over which the learning rate rises from zero."""
    augment: bool = False
    """Shift and mirror images at random."""
    seed: int = 0
    """Public randomness only: initial weights and, without privacy, the held-out split."""
    device: str | None = None
    """cpu, cuda or cuda:N. A GPU if there is one."""
    bfloat16: bool = False
    """Run the model under bfloat16 autocast."""
    out: str | None = None
    """The run folder. By default a new one under runs/."""
    resume: bool = False
    """Go on with the unfinished run in --out."""
    trust_code: bool = False
    """Import the model that the resumed run or a teacher's run names, though this machine has no
    record of training it."""
    checkpoint_minutes: float = 10.0
    """The longest time between checkpoints, if a step is shorter."""
    tensorboard: bool = False
    """Log the curves to RUN/private/tensorboard."""

    def __post_init__(self) -> None:
        self._require_positive("epochs", "batch_size", "micro_batch_size", "lr")
        for name in ("validation", "momentum", "warmup"):
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(
                    f"{name} must be at least 0 and under 1, not {getattr(self, name)}"
                )
        self._require_non_negative("weight_decay", "seed", "checkpoint_minutes")
        self._check_choices()
        for name, limit in LIMITS.items():
            if limit < (getattr(self, name, None) or 0) < math.inf:
                raise ValueError(f"{name} is {getattr(self, name)}, over the limit of {limit:,}")
        if self.resume and self.out is None:
            raise ValueError("resume needs out, the folder of the run to go on with")

    def _require_positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, not {value}")

    def _require_non_negative(self, *names: str) -> None:
        for name in names:
            if not 0 <= (getattr(self, name) or 0) < 2**62:
                raise ValueError(f"{name} must be at least 0, not {getattr(self, name)}")

    def _require_probability(self, name: str) -> None:
        if (value := getattr(self, name)) is not None and not 0 < value < 1:
            raise ValueError(f"{name} must lie between 0 and 1, not {value}")

    def _check_choices(self) -> None:
        """Holds every setting whose type lists its values to that list."""
        for entry in fields(self):
            kinds = [entry.type, *get_args(entry.type)]
            choices = [c for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]
            value = getattr(self, entry.name)
            if choices and value not in (*choices, entry.default):
                raise ValueError(f"{entry.name} must be one of {', '.join(choices)}, not {value}")


@dataclass(kw_only=True)
class TrainConfig(RunConfig):
    """For the methods that learn from labels."""

    any_task: ClassVar[bool] = False  # or it takes classes alone
    learns_columns: ClassVar[bool] = True  # or it reads a table by fixed rules

    task: Literal["classify", "multilabel", "regress", "language"] | None = None
    """Whether a label is a class, a set of tags or a number, or a language model learns from chats
    or texts. By default what the labels suggest, and language for such a model without labels."""
    unit: str | None = None
    """The column that says whose a row is. A private run then protects that person, and every run
    keeps a person's rows on one side of a split. It is never a feature."""
    lora_rank: int | None = None
    """Train low-rank adapters of an hf: or timm: model, and a classifier's head. 0 trains all the
    weights. By default 8 for language, and otherwise 0."""
    image_size: int | None = None
    """Side that images are resized to. By default arrays keep theirs, and a folder's get 32, or
    128 for a pretrained model."""
    resolution: int | None = None
    """Side at which the model sees images, or 0 for no change of its own. By default --image-size,
    or else for timm: four times the images' side and for hf: six times, up to 224."""
    label: str = "label"
    """A table's column of labels; for multilabel, one of tags, or several columns, as in a,b,c."""
    text_column: str | None = None
    """Read only this column of a table, as texts."""
    decimal: Literal["point", "comma"] | None = None
    """A table's decimal mark, where its numbers leave a doubt."""
    dates: Literal["day-first", "month-first"] | None = None
    """How to read 01/02/2024, where a table's other dates do not show it."""
    max_tokens: int | None = None
    """A classifier's texts are cut to this length, by default 128. For language a longer record is
    left out; by default 1,024, or the model's limit if that is lower."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("image_size", "max_tokens")
        self._require_non_negative("lora_rank", "resolution")

    def _default_model(self, shape: tuple[int, ...]) -> str | None:
        """A method's own choice for examples of this shape."""
        return None

    def _for_examples(self, shape: tuple[int, ...]) -> Self:
        """With the method's choices that shape the model, once that has a name."""
        return self

    def _default_finetune(self, units: int) -> str | None:
        """A method's own choice for a model with features to freeze, where no setting decides."""
        return None


@dataclass(kw_only=True)
class AnyTaskConfig(TrainConfig):
    any_task: ClassVar[bool] = True

    class_weights: tuple[str, ...] = ()
    """balanced, or weights such as sick=10. They trade calibrated probabilities for recall."""
    no_calibration: bool = False
    """Leave the probabilities as the model gives them, with no temperature from held-out data."""
    micro_batch_tokens: int | None = None
    """For language, the most tokens in memory at once. By default what fits the device."""
    finetune: Literal["head", "lora", "full"] | None = None
    """What is trained of a pretrained or scattering model: a linear head on frozen features,
    adapters or all of it. A private run chooses by its size and ε, unless --lr, --optimizer,
    --lora-rank, --augment or --shard is given."""
    pooling: Literal["mean", "own"] | None = None
    """mean has a BERT-like classifier's last block average its tokens, and own leaves its way. By
    default mean, unless all is trained or --lora-rank stands without --finetune."""
    feature_cache: str | None = None
    """A folder for a pretrained model's frozen features, which other runs may share. They are as
    confidential as the data. By default RUN/private/features."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("micro_batch_tokens")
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
    """The privacy budget, which sets the noise. It includes what the initial weights have spent.
    Unless --noise-multiplier is given, 3 for labelled data and 8 otherwise."""
    delta: float | None = None
    """1e-5, or 1 / (2 records) for 100,000 records and more."""
    noise_multiplier: float | None = None
    """The noise's standard deviation over the clip norm, in place of --epsilon."""
    noise: Literal["independent", "correlated", "auto"] | None = None
    """independent is DP-SGD's. correlated takes back most of the earlier steps' noise, which pays
    with few epochs of many steps. auto picks by the predicted error, and is the default for SGD
    from scratch on over 10,000 units, with up to 5 epochs of 32 steps or more."""
    average: float | None = None
    """Share of the last steps whose weights are averaged for the final model."""
    max_grad_norm: float | None = None
    """The bound on one unit's gradient: 1.5 for a table, and otherwise 0.1."""
    rows_per_unit: int = 8
    """With --unit, the most rows of a person whose gradients are averaged in one step."""
    clipping: Literal["flat", "automatic"] = "flat"
    """flat scales down the gradients over the bound, and automatic normalises all of them."""
    accountant: Literal["pld", "rdp"] = "pld"
    """pld gives the tighter ε."""
    augmentation_multiplicity: int = 1
    """Views of each image whose gradients are averaged before clipping. Needs --augment."""
    other_people: bool = False
    """The initial weights' private training was on other people's data, so its ε is left out."""
    shard: bool = False
    """Under torchrun, spread the weights and the optimizer's state over the ranks with FSDP2."""
    noise_seed: int | None = field(default=None, repr=False)
    """Fixes the secret key, for tests. The run is then NOT private."""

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
        """But for a seed."""
        return True

    def delta_for(self, units: int) -> float:
        return self.delta or usual_delta(units)


@dataclass(kw_only=True)
class DistillationConfig(TrainConfig):
    teacher: str | None = None
    """A run folder, or a model to train first, such as resnet20 or timm:NAME."""
    teacher_epochs: int | None = None
    """For a teacher that is trained first. By default as many as the student's."""
    temperature: float | None = None
    """Softens both models' answers. By default 4, or 1 for dist and ofa."""
    teacher_cache: str | None = None
    """A folder for the teacher's outputs on the training data, which its other students may share.
    They are as confidential as the data."""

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
        if is_picture(shape) and not (self.head_end or self.encoder_end):
            return "convnet"
        return {1: "mlp-3", 3: "resnet8"}.get(len(shape))


@dataclass(kw_only=True)
class VisionConfig(RunConfig):
    beta2: ClassVar[float] = 0.95

    data: str = "scenes"
    """WebDataset shards (a file, a folder or a pattern), COCO JSON, a CSV, TSV or JSON Lines file
    beside its images, or the generated scenes or textures; scenes:N has N of them."""
    images: str | None = None
    """The folder of the images that a file lists, if it is not beside that file."""
    test_share: float = 0.1
    """Share of the images to hold out, without --test-data."""
    model: Literal["micro", "mini", "tiny", "small", "base", "large"] | None = None
    """micro and mini suit two cores; the others are the published sizes."""
    steps: int | None = None
    """In place of --epochs."""
    weight_decay: float = 0.05
    """AdamW's decay of the weights, or SGD's L2 penalty."""
    warmup: float = 0.1
    """Share of the steps over which the learning rate rises from zero."""
    horizon: float = 1.0
    """The learning rate would reach zero after this many times the steps."""
    augment: bool = False
    """Crop, resize and mirror images at random."""
    workers: int | None = None
    """Threads that decode images. By default the cores that the model leaves free."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("steps")
        self._require_probability("test_share")
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        if not 1 <= self.horizon < 1e6:
            raise ValueError(f"horizon must be at least 1, not {self.horizon}")
        if not 0 <= (self.workers or 0) <= 1024:
            raise ValueError(f"workers must lie between 0 and 1024, not {self.workers}")
