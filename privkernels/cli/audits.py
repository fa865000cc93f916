"""The audit commands."""

from dataclasses import dataclass
from typing import Any, Literal

from .runs import OnModel, OnRun


@dataclass
class AuditMembership(OnModel):
    """Tests whether a model's outputs reveal who was in its training data."""

    shadows: int = 8
    """The number of shadow models to train with the run's settings. With 0, only two attacks
    run."""
    canaries: int = 1_000_000
    """The number of made-up units (canaries) on which a DP-SGD run's mechanism is tested. 0 skips
    that test."""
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
    """Tests whether a student learns more from a teacher's outputs than from labels alone."""

    student: str | None = None
    """The student's model. By default the small one for the data's shape."""
    protocol: Literal["paper", "less-data", "both"] | None = None
    """`paper` gives the students the teacher's labelled data, and `less-data` an eighth of it. By
    default both."""
    queries: str | None = None
    """Other data for the students to learn from."""
    unlabelled: bool = False
    """Ignore the queries' labels, and use the teacher's top answers for them."""
    defence: Literal["none", "stingy", "reverse-sigmoid"] = "none"
    """A defence that changes the teacher's outputs before the students see them."""
    attacks: tuple[str, ...] = ()
    """The attacks to run, from kd_T, kd_views, dkd, dist, averaging, knockoff, markov and
    high_temperature. By default all."""
    temperatures: tuple[float, ...] = (1, 4, 16)
    """The temperatures T of the kd_T attacks."""
    smoothing: float = 0.1
    """The baseline's label smoothing."""
    seeds: int = 3
    """The number of students to train for each attack."""
    epochs: int | None = None
    """The number of passes over the training data."""
    batch_size: int | None = None
    """The number of examples in a step."""
    lr: float | None = None
    """The peak learning rate."""
    cache: str | None = None
    """Folder for the students' accuracies, which audits can share."""
    device: str | None = None
    """cpu, cuda or cuda:N."""

    def run(self) -> dict[str, Any]:
        from ..audit.distillation import audit_distillation

        return audit_distillation(self.folder, **self._options())


@dataclass
class AuditInversion(OnModel):
    """Tests what the server of a split model can learn about inputs and predictions."""

    samples: tuple[int, ...] = ()
    """The sizes of the attacker's data to try, in addition to 40. By default up to half the
    training set."""
    victims: int = 64
    """The number of held-out images to reconstruct."""
    steps: int = 500
    """Optimisation steps of each attacker."""
    passive_only: bool = False
    """Leave out the active attacker, which needs the run trained once more."""
    no_device_only: bool = False
    """Leave out the six small models that show what the device could do alone."""
    head_end: str | None = None
    """The device's last layer before the server, for a run that was not trained as a split
    model."""
    encoder_end: str | None = None
    """The server's last layer, for a run that was not trained as a split model."""
    seed: int = 0
    """Fixes the random choices."""
    device: str | None = None
    """cpu, cuda or cuda:N."""

    def run(self) -> dict[str, Any]:
        from ..audit.inversion import audit_inversion

        return audit_inversion(self.folder, **self._options())


@dataclass
class AuditExtraction(OnRun):
    """Tests whether a language model reveals planted secrets, with and without privacy."""

    repeats: tuple[int, ...] = (1, 4, 16)
    """How often a secret is planted."""
    canaries: int = 4
    """The number of secrets for each value of --repeats, and of controls that are never planted."""
    digits: int = 6
    """The number of digits in a secret."""
    references: int = 255
    """The number of other candidates that each secret is ranked against."""
    share: float = 1.0
    """The share of the run's units to train on. A smaller share saves time."""
    epsilon: float | None = None
    """The budget of the private model. By default the run's, or 8."""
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
