from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ...training.config import StudentConfig

VARIANTS: dict[str, dict[str, Any]] = {
    "hinted": {
        "partition": "even", "pairing": "depth", "min_selected": 16, "order": "forward",
        "warmup_share": 0.0, "stage_share": 0.0, "hint_weight": 30.0, "heads": "zeros",
    },
    "paper": {
        "partition": "cka", "pairing": "cka", "min_selected": 1, "order": "forward",
        "warmup_share": 0.05, "stage_share": 0.4, "hint_weight": 0.0, "hint_share": 1.0,
        "heads": "fitted", "kd_weight": 1.0,
    },
}  # fmt: skip
OF_STAGES = (
    "one_to_one", "min_selected", "order", "stop_against", "stop_similarity", "patience", "heads",
    "stage_share", "cka_weight", "guidance",
)  # fmt: skip
# With those of the stages, these measure something on the data, which a private run would leak.
OF_PROBES = ("warmup_share", "distance_threshold", "probe_per_class", "keep", "keep_level")
PRIVATE = {
    "variant": "hinted", "partition": "even", "pairing": "depth", "hint_weight": 0.3,
    "kd_weight": 1.0,
}  # fmt: skip


@dataclass(kw_only=True)
class PKDConfig(StudentConfig):
    """Progressive distillation: a student learns module by module, from the teacher's."""

    method: ClassVar[str] = "pkd"

    variant: Literal["hinted", "paper"] | None = None
    """paper trains module by module, as published. hinted, our addition, has every module predict a
    teacher module's feature map, with no stages. It is the default unless a setting of the stages
    is given. The variant chooses the flags that you leave out."""
    hint_weight: float | None = None
    """For `hinted`, the weight of the squared error of the predicted feature maps."""
    hint_share: float | None = None
    """The share of the steps, from the first on, in which the hints count. By default the
    teacher's accuracy on the training data, kept between 0.3 and 0.7."""
    kd_weight: float | None = None
    """The weight of --loss beside cross-entropy. For `hinted` without privacy, by default the
    teacher's accuracy on the training data."""
    heads: Literal["fitted", "zeros"] | None = None
    """How a stage's temporary heads start. By default from a probe that is fitted to the module."""
    loss: Literal["kd", "dkd"] = "kd"
    """The loss between the student's logits and the teacher's."""
    teacher_blocks: tuple[str, ...] = ()
    """Layers whose outputs are compared, shallow to deep. By default they are found."""
    student_blocks: tuple[str, ...] = ()
    """The student's layers whose outputs are compared. By default they are found."""
    teacher_boundaries: tuple[str, ...] = ()
    """The block that ends each module, in place of CKA's choice."""
    student_boundaries: tuple[str, ...] = ()
    """The block that ends each of the student's modules, in place of CKA's choice."""
    partition: Literal["cka", "resolution", "even"] | None = None
    """How the teacher is cut into modules. `even` gives five modules of equal length."""
    pairing: Literal["cka", "depth"] | None = None
    """Pairs modules for the highest total CKA, or by their relative depth."""
    distance_threshold: float | None = None
    """The value of 1 - CKA at which a new module starts. By default one that gives about four
    modules."""
    probe_per_class: int = 25
    """Examples of each class that variances and CKA are measured on."""
    keep: Literal["variance", "fraction", "share"] = "variance"
    """Which of the teacher's features are compared: those whose variance exceeds --keep-level, that
    fraction with the highest variance, or the fewest that explain that share of the variance."""
    keep_level: float | None = None
    """The level for --keep. By default 1e-4, 0.25 or 0.99 for its three choices."""
    one_to_one: bool = False
    """As many student modules as the teacher has, all trained, paired in order."""
    min_selected: int | None = None
    """The fewest student modules that the search may choose."""
    order: Literal["forward", "reverse", "simultaneous"] | None = None
    """The order of the stages."""
    features: Literal["module", "last"] = "module"
    """What a student module learns from: its teacher module, or the teacher's last."""
    stop_against: Literal["module", "last"] = "module"
    """Which teacher features a student module's similarity is measured against."""
    stop_similarity: float = 0.9
    """The CKA that ends a stage."""
    patience: int = 3
    """Epochs without a gain in similarity that end a stage."""
    warmup_share: float | None = None
    """Share of the epochs in which the whole student trains before it is partitioned."""
    stage_share: float | None = None
    """The largest share of the epochs that all stages together may take."""
    cka_weight: float = 0.0
    """Weight of 1 - CKA between a student module and its teacher module, in the stages."""
    guidance: float = 0.0
    """The weight of the stages' losses in the final phase."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive(
            "distance_threshold", "probe_per_class", "keep_level", "min_selected", "patience",
            "stop_similarity",
        )  # fmt: skip
        self._require_non_negative(
            "cka_weight", "guidance", "hint_weight", "kd_weight", "warmup_share", "stage_share"
        )
        if self.hint_share is not None and not 0 < self.hint_share <= 1:
            raise ValueError(f"hint_share must be over 0 and at most 1, not {self.hint_share}")
        if self.is_private and (self.hint_share or 1) < 1:
            raise ValueError("a private student has its hints in every step: leave out hint_share")
        if (self.warmup_share or 0) + (self.stage_share or 0) >= 1:
            raise ValueError("warmup_share and stage_share must leave some of the epochs")
        if self.heads == "fitted" and self.warmup_share == 0:
            raise ValueError("heads can be fitted only after a warm-up: raise warmup_share")
        if self.keep != "variance" and (self.keep_level or 0) > 1:
            raise ValueError(f"keep_level must be at most 1 for keep={self.keep}")
        if self.is_private and (given := self._measuring_settings()):
            raise ValueError(
                f"{given[0]} = {getattr(self, given[0])} needs measurements of the data, which ε "
                "would not cover: leave it out, and a private student is cut and paired by depth"
            )

    def given(self, names: tuple[str, ...]) -> list[str]:
        """The settings among `names` that are not at their defaults."""
        return [name for name in names if getattr(self, name) != getattr(PKDConfig, name)]

    def _measuring_settings(self) -> list[str]:
        choices = ("variant", "partition", "pairing")
        found = [name for name in choices if getattr(self, name) in ("paper", "cka")]
        return found + self.given(OF_STAGES + OF_PROBES)

    def _default_model(self, shape: tuple[int, ...]) -> str | None:
        return {1: "mlp-2", 3: None if self.is_private else "resnet8"}.get(len(shape))
