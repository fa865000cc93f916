"""The tune commands: a method's settings, and the ranges to search."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ..methods import DPCapConfig, DPSGDConfig, PDSGDConfig
from ..methods.dpsgd import FACTORS, SHARE


def _arguments(command: Any, kind: Any) -> dict[str, Any]:
    options = dict(vars(command))
    shared = {field.name: options.pop(field.name) for field in dataclasses.fields(kind)}
    return {"config": kind(**shared), **options}


@dataclass(kw_only=True)
class TuneDPSGD(DPSGDConfig):
    """Searches DP-SGD's learning rate and trains with the best, all within --epsilon."""

    factors: tuple[float, ...] = FACTORS
    """The learning rates to try, as multiples of the one that `train dpsgd` would choose."""
    share: float = SHARE
    """The share of the budget to spend on the search. At 0.2 the final run has 12% more noise."""

    def run(self) -> dict[str, Any]:
        from ..methods.dpsgd.search import tune_dpsgd

        return tune_dpsgd(**_arguments(self, DPSGDConfig))


@dataclass(kw_only=True)
class TunePDSGD(PDSGDConfig):
    """Searches PD-SGD's σ, then its γ and threshold, on a validation split."""

    sigmas: tuple[float, ...] = ()
    """The values of σ to try. By default from half to four times --sigma."""
    gammas: tuple[float, ...] = ()
    """The values of γ to try. By default fractions of the largest γ that a trial with an adaptive γ
    reaches at each σ."""
    thresholds: tuple[int, ...] = (2, 4)
    """The thresholds to try."""
    tolerance: float = 0.03
    """The validation accuracy that may be given up."""
    trial_attempts: int = 200
    """The number of attempts in the trial that drops settings which reject everything or
    nothing."""

    def run(self) -> dict[str, Any]:
        from ..methods.pdsgd.search import tune_pdsgd

        return tune_pdsgd(**_arguments(self, PDSGDConfig))


@dataclass(kw_only=True)
class TuneDPCap(DPCapConfig):
    """Searches DP-Cap's settings by TAN simulation, which is not private."""

    simulate: float = 8.0
    """Each trial's batch and noise are those of the private run, divided by this."""
    lrs: tuple[float, ...] = ()
    """The learning rates to try. By default half, once and twice --lr."""
    step_counts: tuple[int, ...] = ()
    """The numbers of steps to try."""
    batch_sizes: tuple[int, ...] = ()
    """The batch sizes of the private run to try."""

    def run(self) -> dict[str, Any]:
        from ..methods.dpcap.search import tune_dpcap

        return tune_dpcap(**_arguments(self, DPCapConfig))
