"""Groups consecutive blocks into modules. A partition lists each module's last block."""

from torch import Tensor

THRESHOLDS = [step / 50 for step in range(1, 50)]
USUAL_COUNT = 4


def partition(cka: Tensor, threshold: float) -> list[int]:
    """A block opens a module when its mean 1 - CKA to the current one is over threshold."""
    ends, start = [], 0
    for block in range(1, len(cka)):
        if 1 - cka[block, start:block].mean() > threshold:
            ends.append(block - 1)
            start = block
    return [*ends, len(cka) - 1]


def usual_threshold(cka: Tensor) -> float:
    """The middle one of those that come closest to four modules."""
    misses = [abs(len(partition(cka, threshold)) - USUAL_COUNT) for threshold in THRESHOLDS]
    best = [value for value, miss in zip(THRESHOLDS, misses, strict=True) if miss == min(misses)]
    return best[len(best) // 2]


def partition_into(cka: Tensor, count: int) -> list[int]:
    """Cuts where neighbouring blocks differ most."""
    if count > len(cka):
        raise ValueError(f"{len(cka)} blocks cannot make {count} modules")
    return sorted([*cka.diagonal(1).argsort()[: count - 1].tolist(), len(cka) - 1])
