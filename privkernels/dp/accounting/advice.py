"""What the public sizes of a fine-tuning run say about its chances, before it starts."""

import math

from .correlation import Plan

# Of noise on a step's mean gradient, in clip norms.
MOST_NOISE = 0.02
FEWEST_STEPS = 30


def language_lr(*, adapters: bool) -> float:
    """AdamW's. Noise shortens its steps, so this is several times the rate without privacy."""
    return 5e-3 if adapters else 3e-4


def _sigma_like(plan: Plan, rate: float, steps: int) -> float:
    """For about the same ε: by the central limit theorem that goes by q²T(exp(1/σ²) - 1)."""
    spent = plan.rate**2 * plan.steps * math.expm1(min(plan.sigma**-2, 50))
    return math.log1p(spent / (rate**2 * steps)) ** -0.5


def about_noise(plan: Plan, units: int, lr: float | None) -> str | None:
    """A better batch size, with the learning rate `lr`, if this plan's steps are mostly noise."""
    batch = plan.rate * units
    if plan.correlation or not plan.steps or plan.sigma <= MOST_NOISE * batch:
        return None
    for power in range(int(math.log2(max(1, batch))) + 1, units.bit_length() + 1):
        size = min(2**power, units)
        steps = max(FEWEST_STEPS, round(plan.steps * batch / size))
        if (noise := _sigma_like(plan, size / units, steps) / size) <= MOST_NOISE:
            break
    start = (
        f"With {units:,} units in batches of {batch:.0f}, each step is mostly noise: "
        f"{plan.sigma / batch:.2g} clip norms on every weight, where {MOST_NOISE:g} or less learns "
        "well."
    )
    if noise > 0.9 * plan.sigma / batch:
        return f"{start} Only more units or a larger ε would lower that."
    rate = f" and a learning rate of {lr:g}" if lr else ""
    limit = "" if noise <= MOST_NOISE else " Only more units or a larger ε would lower it further."
    return (
        f"{start} For about the same ε, a batch size of {size} for {steps} steps{rate} would give "
        f"{noise:.2g}.{limit}"
    )
