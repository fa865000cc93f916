"""Refuses a mean whose divisor depends on the data: one example would rescale all the others.

These hold at every step, for counts that a replay cannot vary or that were equal in its batch.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import PrivacyError
from .ledger import Ledger
from .plan import Func

REMEDY = (
    "Compute one loss per example (reduction='none', each divided by its own count or weight) "
    "and take their mean."
)
DIVISIONS = {
    torch.div, torch.divide, torch.true_divide, Tensor.div, Tensor.div_, Tensor.divide,
    Tensor.true_divide, Tensor.__truediv__, Tensor.__itruediv__,
}  # fmt: skip
CLASS_LOSSES = {F.cross_entropy, F.nll_loss}
_WATCHED = DIVISIONS | CLASS_LOSSES


def forbid(result: Tensor, cause: str) -> None:
    """Raises only if a gradient comes this way: the value may be for logging."""

    def refuse(_: Tensor) -> None:
        raise PrivacyError(f"{cause}. {REMEDY}")

    result.register_hook(refuse)


def check_in_model(func: Func, args: Any, kwargs: Any, result: Any, ledger: Ledger) -> None:
    if func not in _WATCHED or result.ndim or not result.requires_grad or not ledger.rows:
        return
    if func in CLASS_LOSSES:
        check_targets(args[1], kwargs, result, ledger, ledger.rows)
    elif isinstance(args[-1], Tensor) and not args[-1].requires_grad:
        forbid(
            result,
            "the loss is divided by a tensor, which may count the batch's data "
            "(if it is a constant, make it a Python number)",
        )


def check_targets(target: Tensor, options: Any, result: Tensor, ledger: Ledger, rows: int) -> None:
    """Of cross_entropy or nll_loss."""
    if options["reduction"] != "mean" or target.is_floating_point() or not rows:
        return
    if options["weight"] is not None:
        forbid(result, "a mean with class weights divides by the batch's total weight")
    elif target.numel() % rows:
        forbid(result, "the loss is a mean over terms that the examples do not share equally")
    elif not target.is_cpu or (target == options["ignore_index"]).any():
        counts = (target != options["ignore_index"]).reshape(rows, -1).sum(1)
        cause = (
            "the loss divides by the batch's number of unmasked targets, which differs between "
            f"examples. {REMEDY}"
        )
        doubt = ((counts != counts[0]).any(), cause)
        result.register_hook(lambda _: ledger.doubts.append(doubt))


def settle(doubts: list[tuple[Tensor, str]]) -> None:
    for flag, cause in doubts:
        if flag:
            raise PrivacyError(cause)
