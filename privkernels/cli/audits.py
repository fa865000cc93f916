"""The audit commands."""

from dataclasses import dataclass
from typing import Any, Literal

from .runs import OnModel, OnRun


@dataclass
class AuditMembership(OnModel):
    """Whether a model's answers tell who was in its training data."""

    shadows: int = 8
    """Shadow models to train by the run's recipe. With 0, only two attacks run."""
    canaries: int = 1_000_000
    """For a DP-SGD run, the canaries that its mechanism is tested on. 0 skips that."""
    cache: str | None = None
    """Folder for the shadow models' outputs, which runs on the same records can share."""
    seed: int = 0
    """Fixes the random choices."""
    device: str | None = None
    """cpu, cuda or cuda:N."""

    def run(self) -> dict[str, Any]:
        from ..audit.membership import audit_membership

        return audit_membership(self.folder, **self._options())


@dataclass
class AuditDistillation(OnModel):
    """Whether a student learns more from a teacher's answers than from labels alone."""

    student: str | None = None
    """Its model. By default the small one for the data's shape."""
    protocol: Literal["paper", "less-data", "both"] | None = None
    """The students get the teacher's labelled set, or an eighth of it. By default both."""
    queries: str | None = None
    """Other data for the students to learn from."""
    unlabelled: bool = False
    """Ignore the queries' labels, and use the teacher's top answers for them."""
    defence: Literal["none", "stingy", "reverse-sigmoid"] = "none"
    """Rewrites the teacher's answers."""
    attacks: tuple[str, ...] = ()
    """Of kd_T, kd_views, dkd, dist, averaging, knockoff, markov and high_temperature. By default
    all."""
    temperatures: tuple[float, ...] = (1, 4, 16)
    """The T of the kd attacks."""
    smoothing: float = 0.1
    """The baseline's label smoothing."""
    seeds: int = 3
    """Students for each attack."""
    epochs: int | None = None
    """Passes over the training data."""
    batch_size: int | None = None
    """Examples in a step."""
    lr: float | None = None
    """The learning rate at its peak."""
    cache: str | None = None
    """Folder for the students' accuracies, which audits can share."""
    device: str | None = None
    """cpu, cuda or cuda:N."""

    def run(self) -> dict[str, Any]:
        from ..audit.distillation import audit_distillation

        return audit_distillation(self.folder, **self._options())


@dataclass
class AuditInversion(OnModel):
    """What the server of a split model can learn of inputs and predictions."""

    samples: tuple[int, ...] = ()
    """Sizes of the attacker's data beside 40. By default up to half the training set."""
    victims: int = 64
    """Held-out images to reconstruct."""
    steps: int = 500
    """Optimisation steps of each attacker."""
    passive_only: bool = False
    """Leave out the active attacker, which needs the run trained once more."""
    no_device_only: bool = False
    """Leave out the six small models that show what the device could do alone."""
    head_end: str | None = None
    """Where to cut a run that was not trained split."""
    encoder_end: str | None = None
    """The second cut."""
    seed: int = 0
    """Fixes the random choices."""
    device: str | None = None
    """cpu, cuda or cuda:N."""

    def run(self) -> dict[str, Any]:
        from ..audit.inversion import audit_inversion

        return audit_inversion(self.folder, **self._options())


@dataclass
class AuditExtraction(OnRun):
    """Whether a language model gives away planted secrets, with and without privacy."""

    repeats: tuple[int, ...] = (1, 4, 16)
    """How often a secret is planted."""
    canaries: int = 4
    """Secrets for each of those numbers, and controls that are never planted."""
    digits: int = 6
    """Of a secret."""
    references: int = 255
    """Other secrets that each is ranked among."""
    share: float = 1.0
    """Of the run's units to train on, to save time."""
    epsilon: float | None = None
    """For the private model. By default the run's, or 8."""
    seed: int = 0
    """Fixes the random choices."""
    device: str | None = None
    """cpu, cuda or cuda:N."""

    def run(self) -> dict[str, Any]:
        from ..audit.extraction import audit_extraction

        return audit_extraction(self.folder, **self._options())


@dataclass
class AuditDeniability(OnModel):
    """Replays a PD-SGD run and checks its record of alternative batches."""

    def run(self) -> dict[str, Any]:
        from ..methods.pdsgd.replay import audit_deniability

        return audit_deniability(self.folder, **self._options())

    @staticmethod
    def failed(result: dict[str, Any]) -> bool:
        return not result["verified"]
