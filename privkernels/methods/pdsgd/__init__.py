from dataclasses import dataclass, field
from typing import ClassVar, Literal

from ...training.config import LanguageConfig


@dataclass(kw_only=True)
class PDSGDConfig(LanguageConfig):
    """Plausibly deniable training: a noised gradient is used only if other batches explain it."""

    method: ClassVar[str] = "pdsgd"
    learns_columns: ClassVar[bool] = False  # its ε would not cover learning their statistics

    sigma: float | None = None
    """The noise's standard deviation on each coordinate of a batch's mean gradient."""
    gamma: float | None = None
    """Two batches are similar if the log of their likelihood ratio is at most this in size."""
    target_rejection: float | None = None
    """Moves gamma after each attempt, towards this rejection rate. 0.3 unless --gamma is given."""
    threshold: int = 3
    """The number of similar batches that a step needs, including the batch that gave the gradient.
    At 1 nothing is tested."""
    counting: Literal["simple", "bins", "clique"] = "clique"
    """How similar batches are counted. simple gives no ε."""
    candidates: int | None = None
    """The most batches whose gradients one attempt computes, including the batch that it trains
    on."""
    threshold_epsilon: float | None = None
    """Randomises the threshold with geometric noise of this rate. Needed for an ε."""
    ceiling: float = 1.0
    """An upper limit on the chance that a step is accepted. It must be under 1 for the run to have
    an ε."""
    delta: float | None = None
    """The whole run's δ, where there is an ε: 1e-5, or 1 / (2 records) for 100,000 and more."""
    other_people: bool = False
    """Declare that the initial weights were trained privately on other people's data, so that this
    run can still have an ε."""
    group: int | None = None
    """The number of batches whose gradients are computed in one pass. 1 streams them, in the least
    memory. On a GPU, by default as many as fit."""
    sketch_rank: int = 0
    """Tests low-rank sketches of the gradients, to save memory. No ε is then claimed."""
    record: bool = False
    """Keeps each accepted step's alternative batches, for `privkernels audit deniability`."""
    hold_out: Literal["exact", "by-chance"] | None = None
    """How test records are held out. `exact`, the default, holds out a fixed number, as the bound
    on ε assumes. `by-chance` decides for each record, as the other methods do, and gives no ε."""
    noise_seed: int | None = field(default=None, repr=False)
    """Seeds the privacy noise, for tests. The run is then NOT private."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("sigma", "gamma", "threshold", "candidates", "group")
        if self.gamma is None and (self.threshold_epsilon or self.ceiling < 1):
            raise ValueError("threshold_epsilon and ceiling need a fixed gamma")
        self._require_probability("delta")

    @property
    def exact_hold_out(self) -> bool:
        return self.hold_out != "by-chance"

    @property
    def wants_epsilon(self) -> bool:
        """Whether the settings ask for an ε. If so, no record may affect how the others are
        parsed."""
        return bool(self.threshold_epsilon) and self.ceiling < 1
