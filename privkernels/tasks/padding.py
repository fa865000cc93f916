"""Cuts a batch of texts into padded micro-batches."""

import numpy as np
import torch

from ..runtime.ranks import Ranks

# About as many tokens as take the time that one more pass through a model costs.
PASS_ON_CPU, PASS_ON_GPU = 128, 4096


def by_width(
    widths: np.ndarray,
    counts: np.ndarray,
    most_rows: int,
    most_tokens: int,
    device: torch.device,
    ranks: Ranks,
) -> list[np.ndarray]:
    """This rank's micro-batches, as places among units that have `counts` of the rows each.

    Rows of like padded length (`widths`) go together. A micro-batch ends when it is full, or when
    padding the rows that would fill it costs more than another pass.
    """
    if not len(widths):
        return []
    most_rows, left = min(most_rows, -(-len(widths) // ranks.size)), len(widths)
    unit_widths = np.maximum.reduceat(widths, counts.cumsum() - counts)
    one_pass = PASS_ON_CPU if device.type == "cpu" else PASS_ON_GPU
    parts: list[list[int]] = []
    room = width = 0
    for unit in (-unit_widths).argsort(kind="stable").tolist():
        padding = min(room, left) * (width - unit_widths[unit])
        if counts[unit] > room or padding > one_pass:
            parts.append([])
            width = unit_widths[unit]
            room = min(most_rows, most_tokens // width)
        parts[-1].append(unit)
        room, left = room - counts[unit], left - counts[unit]
    parts += [[]] * (-len(parts) % ranks.size)
    # Back in the draw's order, in which units with equally many rows are clipped together.
    return [np.array(sorted(part), np.int64) for part in parts[ranks.rank :: ranks.size]]
