"""The public calculators of ε and of the noise, for DP-SGD with independent noise."""

import math

from ...ops import _checks as check
from .composition import calibrate, checked_delta, checked_probability, epsilon_of
from .ledger import accountant_name, checked_steps


def get_epsilon(
    *,
    noise_multiplier: float,
    sample_rate: float,
    steps: int,
    delta: float,
    accountant: str = "pld",
) -> float:
    """ε after `steps` of DP-SGD with Poisson sampling, for adding or removing one record.

    Args:
        noise_multiplier: The noise's standard deviation divided by the clip norm.
        sample_rate: The chance that a step uses a given unit, which is the expected batch size
            divided by the number of units.
        steps: The number of steps.
        delta: The δ at which ε is wanted.
        accountant: "pld", or the looser "rdp".

    Returns:
        An upper bound on ε.

    Raises:
        ValueError: An argument is out of range.
    """
    check.non_negative("noise_multiplier", noise_multiplier)
    entry = (
        noise_multiplier,
        checked_probability("sample_rate", sample_rate, allow_one=True),
        checked_steps(steps),
    )
    return epsilon_of((entry,), checked_delta("delta", delta), accountant_name(accountant))


def check_target(epsilon: float, delta: float, tolerance: float | None = None) -> float:
    """Returns the share of ε by which a run may fall short of it."""
    check.positive("target_epsilon", epsilon)
    checked_delta("target_delta", delta)
    if tolerance is None:
        return 1e-3
    check.positive("epsilon_tolerance", tolerance)
    return min(1e-3, tolerance / epsilon)


def get_noise_multiplier(
    *,
    target_epsilon: float,
    target_delta: float,
    sample_rate: float,
    epochs: float | None = None,
    steps: int | None = None,
    accountant: str = "pld",
    epsilon_tolerance: float | None = None,
) -> float:
    """The noise multiplier whose ε is at most the target, and within 0.1% of it.

    Args:
        target_epsilon: The budget, for adding or removing one unit under Poisson sampling.
        target_delta: Its δ.
        sample_rate: The chance that a step uses a given unit, which is the expected batch size
            divided by the number of units.
        epochs: Give this or `steps`.
        steps: The number of steps.
        accountant: "pld", or the looser "rdp".
        epsilon_tolerance: The most by which ε may fall short of the target, if that is under 0.1%.

    Returns:
        The noise's standard deviation divided by the clip norm.

    Raises:
        ValueError: An argument is out of range, or no noise reaches the target.
    """
    slack = check_target(target_epsilon, target_delta, epsilon_tolerance)
    checked_probability("sample_rate", sample_rate, allow_one=True)
    if (epochs is None) == (steps is None):
        raise ValueError("give either epochs or steps")
    count = math.ceil(epochs / sample_rate - 1e-9) if epochs is not None else steps or 0
    check.positive("steps" if epochs is None else "epochs", count)

    def spent(sigma: float) -> float:
        return epsilon_of(((sigma, float(sample_rate), count),), target_delta, kind)

    kind, count = accountant_name(accountant), checked_steps(count)
    return calibrate(spent, target_epsilon, slack)
