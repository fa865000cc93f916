"""Opacus's accountant classes, as views of the one ledger."""

import warnings
from collections.abc import Sequence
from typing import Any

from ...dp.accounting import Accountant
from ...dp.accounting.composition import _events, _quiet, checked_delta, unamplified
from ...dp.accounting.statement import statement
from ...dp.optimizer import DPOptimizer
from ...ops import _checks as check
from .sampling import same_rate


class IAccountant(Accountant):
    """Follows an optimizer through `get_optimizer_hook_fn`.

    `step()` and `history` make it a calculator instead, which takes its numbers on trust.
    """

    def __init__(self) -> None:
        super().__init__(self.mechanism())

    @classmethod
    def mechanism(cls) -> str:
        return "prv"

    def get_optimizer_hook_fn(self, sample_rate: float) -> "AccountingHook":
        """For `attach_step_hook`. Each step is charged at the rate at which it was really drawn;
        `sample_rate` only names the sampler of batches that carry no identity."""
        check.positive("sample_rate", sample_rate)
        return AccountingHook(self, sample_rate)

    def follow(self, optimizer: DPOptimizer) -> None:
        """Counts those of its steps that are not yet counted."""
        self.optimizers.add(optimizer)
        self.load_state_dict(optimizer._mechanism.accountant.state_dict())

    def _catch_up(self) -> None:
        self.check_models()
        for optimizer in list(self.optimizers):
            self.follow(optimizer)

    def get_epsilon(
        self, delta: float, *, eps_error: float | None = None, delta_error: float | None = None
    ) -> float:
        """An upper bound on ε. `eps_error` and `delta_error` are ignored: the grid adapts to ε."""
        self._catch_up()
        return super().get_epsilon(delta)

    def statement(self, delta: float = 1e-5) -> str:
        """The guarantee in plain words, with what it assumes."""
        self._catch_up()
        return statement(self, delta)


class PRVAccountant(IAccountant):
    """Composes privacy loss distributions, which is the tightest."""


class GaussianAccountant(IAccountant):
    """Gives PRVAccountant's bound. The central limit theorem's estimate can be below the truth."""

    def get_epsilon(self, delta: float, poisson: bool = True, **errors: Any) -> float:
        if not poisson:
            raise ValueError("only Poisson sampling is accounted for: leave out poisson=False")
        return super().get_epsilon(delta, **errors)


class RDPAccountant(IAccountant):
    """Composes Rényi divergences, at the orders `alphas` if they are given."""

    DEFAULT_ALPHAS = (*(tenths / 10 for tenths in range(11, 110)), *range(12, 64))

    @classmethod
    def mechanism(cls) -> str:
        return "rdp"

    def get_epsilon(  # type: ignore[override]
        self, delta: float, alphas: Sequence[float] | None = None
    ) -> float:
        if alphas is None:
            return super().get_epsilon(delta)
        return self.get_privacy_spent(delta=delta, alphas=alphas)[0]

    def get_privacy_spent(
        self, *, delta: float, alphas: Sequence[float] | None = None
    ) -> tuple[float, float]:
        """ε, and the order that gives it."""
        from dp_accounting.rdp import RdpAccountant

        self._catch_up()
        if not len(self):
            return 0.0, 0.0
        with _quiet():
            spent = RdpAccountant(alphas).compose(_events(unamplified(*self.parts())))
            epsilon, order = spent.get_epsilon_and_optimal_order(checked_delta("delta", delta))
        return float(epsilon), float(order)


class AccountingHook:
    """Copies the optimizer's own ledger, so no step is missed, counted twice or undercharged."""

    def __init__(self, accountant: IAccountant, sample_rate: float) -> None:
        self.accountant, self.sample_rate, self._warned = accountant, sample_rate, False

    def __call__(self, optimizer: DPOptimizer) -> None:
        self.accountant.follow(optimizer)
        history = optimizer._mechanism.accountant._history
        if history and not self._warned and not same_rate(history[-1][1], self.sample_rate):
            self._warned = True
            warnings.warn(
                f"the accountant was told sample_rate={self.sample_rate:g}, but this step is "
                f"charged at {history[-1][1]:g}, since that is how its batch was sampled",
                stacklevel=2,
            )


def create_accountant(mechanism: str) -> IAccountant:
    kinds = {
        "prv": PRVAccountant,
        "pld": PRVAccountant,
        "rdp": RDPAccountant,
        "gdp": GaussianAccountant,
    }
    check.one_of("mechanism", mechanism, tuple(kinds))
    return kinds[mechanism]()
