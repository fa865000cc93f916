from dataclasses import dataclass
from typing import ClassVar, Literal

from ...training.config import TaughtConfig


@dataclass(kw_only=True)
class PKDConfig(TaughtConfig):
    """Progressive distillation: a student learns module by module, from the teacher's."""

    method: ClassVar[str] = "pkd"

    loss: Literal["kd", "dkd"] = "kd"
    teacher_blocks: tuple[str, ...] = ()
    """Layers whose outputs are compared, shallow to deep. By default they are found."""
    student_blocks: tuple[str, ...] = ()
    teacher_boundaries: tuple[str, ...] = ()
    """The block that ends each module, in place of CKA's choice."""
    student_boundaries: tuple[str, ...] = ()
    partition: Literal["cka", "resolution"] = "cka"
    """What cuts the teacher into modules."""
    distance_threshold: float | None = None
    """The 1 - CKA that opens a module. By default one that gives about four."""
    probe_per_class: int = 25
    """Examples of each class that variances and CKA are measured on."""
    keep: Literal["variance", "fraction", "share"] = "variance"
    """Teacher features that count: over a variance, the top fraction, or a share of variance."""
    keep_level: float | None = None
    """1e-4, 0.25 or 0.99 for those three."""
    one_to_one: bool = False
    """As many student modules as the teacher has, all trained, paired in order."""
    min_selected: int = 1
    """The fewest student modules that the search may choose."""
    order: Literal["forward", "reverse", "simultaneous"] = "forward"
    features: Literal["module", "last"] = "module"
    """What a student module learns from: its teacher module, or the teacher's last."""
    stop_against: Literal["module", "last"] = "module"
    """Which of those its similarity is measured to."""
    stop_similarity: float = 0.9
    patience: int = 3
    """Epochs without a gain in similarity that end a stage."""
    warmup_share: float = 0.05
    """Share of the epochs in which the whole student trains before it is partitioned."""
    stage_share: float = 0.1
    """The most that all stages together may take of the epochs."""
    cka_weight: float = 0.0
    """Weight of 1 - CKA between a student module and its teacher module, in the stages."""
    guidance: float = 0.0
    """Weight with which the stages' losses go on in the final phase."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive(
            "distance_threshold", "probe_per_class", "keep_level", "min_selected", "patience",
            "stop_similarity", "warmup_share", "stage_share",
        )  # fmt: skip
        self._require_non_negative("cka_weight", "guidance")
        if self.warmup_share + self.stage_share >= 1:
            raise ValueError("warmup_share and stage_share must leave some of the epochs")
        if self.keep != "variance" and (self.keep_level or 0) > 1:
            raise ValueError(f"keep_level must be at most 1 for keep={self.keep}")

    def _default_model(self, shape: tuple[int, ...]) -> str | None:
        return {1: "mlp-2", 3: "resnet8"}.get(len(shape))
