"""How many records each part of the data has: exactly, or as far as the noised count tells."""

import math

from ..data.statistics import FOR_UNITS, MOST_ROWS
from .preparation import FOR_THE_COUNT, PreparedData

Interval = list[int] | None


def _count_mu(prepared: PreparedData) -> float:
    """The μ of the noise in the count of units, or zero if the schema declared the size."""
    assert prepared.cost is not None
    described = (prepared.manifest.spent or {}).get("mu", 0.0)
    own = math.sqrt(max(0.0, prepared.cost.first**2 - described**2))
    return own if own > 1e-6 * described else described * math.sqrt(FOR_THE_COUNT)


def intervals(prepared: PreparedData, units: int, rows: int) -> dict[str, Interval]:
    """95% intervals for a part that is expected to have so many units and rows. They cover the
    count's noise and the chance of the split, and are None where those swamp it."""
    manifest, mu = prepared.manifest, _count_mu(prepared)
    if not mu:
        return {"examples": None} if manifest.unit and not manifest.rows else {}
    share, each = min(1, units / (manifest.size or units)), rows / units

    def around(count: int, noise: float, weight: float) -> Interval:
        reach = 1.96 * math.sqrt((share * noise) ** 2 + weight * count * (1 - share))
        return [math.floor(count - reach), math.ceil(count + reach)] if 3 * reach < count else None

    if not manifest.unit:
        return {"examples": around(rows, 1 / mu, 1)}
    # Where most units are near the cap on their rows, the count is that of the cap.
    noise = MOST_ROWS / mu / math.sqrt(1 - FOR_UNITS)
    return {
        "examples": around(rows, noise, 2 * each - 1) if each < MOST_ROWS / 2 else None,
        "units": around(units, 1 / mu / math.sqrt(FOR_UNITS), 1),
    }
