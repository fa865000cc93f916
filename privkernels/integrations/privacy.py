"""What a private run in another library's trainer is to guarantee."""

from dataclasses import KW_ONLY, dataclass

from ..dp.accounting.ledger import accountant_name
from ..dp.accounting.planning import NOISES
from ..ops import _checks as check


@dataclass(frozen=True)
class Privacy:
    """The settings of `private` trainers and of Lightning's `PrivacyCallback`.

    The numbers of rows and units count as public, and so does all evaluation data.

    Args:
        epsilon: The budget of the whole run. Give this or `noise_multiplier`.
        delta: The chance that the bound fails. Keep it well under 1 / units.
        noise_multiplier: The noise's standard deviation divided by the clip norm. Give this or
            `epsilon`.
        max_grad_norm: The bound on one unit's gradient.
        unit: The column that identifies the person behind each row, to protect all of a person's
            rows together. The batch size then counts units.
        rows_per_unit: The most rows that one unit contributes to a step. They are chosen at random.
        other_people: The model's earlier private steps were on other people's data, so their ε
            does not count.
        trust_loop: Continue where your loss cannot be checked. You declare that no row's loss
            depends on another row, and the privacy statement records that.
        noise: "independent", as in DP-SGD; "correlated", which cancels most of the earlier steps'
            noise; or "auto", which picks by the predicted error.
        accountant: "pld" or "rdp".
        noise_seed: Seeds the noise, for tests. The run is then not private.

    Raises:
        ValueError: A setting is out of range, or both or neither of the two budgets is given.
    """

    epsilon: float | None = None
    delta: float = 1e-5
    _: KW_ONLY
    noise_multiplier: float | None = None
    max_grad_norm: float = 1.0
    unit: str | None = None
    rows_per_unit: int = 1
    other_people: bool = False
    trust_loop: bool = False
    noise: str = "independent"
    accountant: str = "pld"
    noise_seed: int | None = None

    def __post_init__(self) -> None:
        if (self.epsilon is None) == (self.noise_multiplier is None):
            raise ValueError("give either epsilon or noise_multiplier")
        if self.epsilon is not None:
            check.positive("epsilon", check.number("epsilon", self.epsilon))
        if self.noise_multiplier is not None:
            check.non_negative("noise_multiplier", self.noise_multiplier)
        if not 0 < check.number("delta", self.delta) < 1:
            raise ValueError(f"delta must lie between 0 and 1, not {self.delta}")
        check.positive("max_grad_norm", self.max_grad_norm)
        if self.unit is not None and not isinstance(self.unit, str):
            raise TypeError(f"unit must be a column's name, not a {type(self.unit).__name__}")
        if self.unit is None and self.rows_per_unit != 1:
            raise ValueError(
                "rows_per_unit needs unit: the column that identifies the person behind each row"
            )
        check.one_of("noise", self.noise, NOISES)
        accountant_name(self.accountant)

    def published(self) -> dict[str, object]:
        """The settings that go into privacy.json."""
        names = "delta", "rows_per_unit", "max_grad_norm", "accountant"
        return {"unit": self.unit or "row", **{name: getattr(self, name) for name in names}}
