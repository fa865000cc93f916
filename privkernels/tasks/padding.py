"""Cuts a batch of texts into padded micro-batches, and refuses a model that sees the padding."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from ..dp.checks import tolerances
from ..dp.checks.arithmetic import true_float32
from ..dp.errors import PrivacyError
from ..runtime.ranks import Ranks
from ..runtime.snapshot import unchanged
from ..runtime.transfer import sent

# What one more pass through a model costs, in tokens. These are estimates, and are not tuned.
PASS_ON_CPU, PASS_ON_GPU = 128, 4096
# The made-up rows that test a model. The first has no padding at the lesser width.
TRIAL_LENGTHS, TRIAL_WIDTH = (8, 7, 6, 5), 64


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


def refuse_if_seen(module: nn.Module, outputs: Callable[[int], Tensor], longest: int) -> None:
    """Refuses a model whose outputs depend on the padding. `outputs(width)` runs it on made-up rows
    of TRIAL_LENGTHS, padded to that width.

    The longest text of a micro-batch sets the others' padding. A step's own check can miss what
    that does, since most micro-batches hold texts of one padded length.
    """
    if longest <= TRIAL_LENGTHS[0]:
        return
    with unchanged(module), torch.no_grad(), true_float32():
        module.eval()
        widths = TRIAL_LENGTHS[0], min(longest, TRIAL_WIDTH)
        narrow, wide = (outputs(width).double().flatten() for width in widths)
    half = any(p.dtype in (torch.bfloat16, torch.float16) for p in module.parameters())
    tolerance = tolerances.MOST_HALF_RESHAPED if half else tolerances.MOST_SINGLE
    if tolerances.change(narrow, wide, narrow.norm()) > tolerance:
        raise PrivacyError(
            "this model's output for a text changes with the padding after it, so one long text "
            "would change other people's gradients. Choose a model that masks its padding, such as "
            "BERT, or a causal language model. A classifier can also train with --finetune head."
        )


def refuse_if_looking_ahead(
    module: nn.Module, logits: Callable[[Tensor, Tensor], Tensor], longest: int
) -> None:
    """As `refuse_if_seen`, for a causal language model. `logits` takes ids and their mask."""
    device = next(module.parameters()).device

    def outputs(width: int) -> Tensor:
        mask = torch.arange(width) < torch.tensor(TRIAL_LENGTHS)[:, None]
        ids = (2 + torch.arange(width) % 3) * mask
        return logits(sent(ids, device), sent(mask.long(), device)).cpu()[mask]

    refuse_if_seen(module, outputs, longest)
