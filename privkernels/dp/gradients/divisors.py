"""Refuses a mean whose divisor depends on the data: one example would rescale all the others.

These hold at every step, for counts that a replay cannot vary or that were equal in its batch.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import PrivacyError
from .collector import Collector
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


def check_in_model(func: Func, args: Any, kwargs: Any, result: Any, collector: Collector) -> bool:
    """Returns whether the call was one to check."""
    if func not in _WATCHED or result.ndim or not result.requires_grad or not collector.rows:
        return False
    if func in CLASS_LOSSES:
        check_targets(args[1], kwargs, result, collector, collector.rows)
    elif isinstance(args[-1], Tensor) and not args[-1].requires_grad:
        forbid(
            result,
            "the loss is divided by a tensor, which may count the batch's data "
            "(if it is a constant, make it a Python number)",
        )
    return True


def check_targets(
    target: Tensor, options: Any, result: Tensor, collector: Collector, rows: int
) -> None:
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
        unequal = (counts != counts[0]).any()

        def doubt(grad: Tensor) -> Tensor:
            collector.doubts.append((unequal, cause))
            # A GPU's refusal comes late (see Doubts), so until then this term teaches nothing.
            return grad if unequal.is_cpu else torch.where(unequal, 0, grad)

        result.register_hook(doubt)


def settle(doubts: list[tuple[Tensor, str]]) -> None:
    """Waits for each flag, and raises the first that is set."""
    for flag, cause in doubts:
        if flag:
            raise PrivacyError(cause)


class Doubts:
    """Refusals whose flags are on a GPU, raised without stalling it.

    A flag has already zeroed its term's gradient, so the step may go on. It stays set on the
    device, and is copied to pinned memory that the host looks at. A CUDA graph replays both.
    """

    def __init__(self) -> None:
        self._flags: dict[tuple[str, torch.device], tuple[Tensor, Tensor]] = {}

    def add(self, doubts: list[tuple[Tensor, str]]) -> None:
        settle([doubt for doubt in doubts if doubt[0].is_cpu])
        for flag, cause in (doubt for doubt in doubts if not doubt[0].is_cpu):
            if (cause, flag.device) not in self._flags:
                copy = torch.zeros((), dtype=torch.bool, device="cpu").pin_memory()
                self._flags[cause, flag.device] = torch.zeros_like(flag), copy
            held, copy = self._flags[cause, flag.device]
            copy.copy_(held.logical_or_(flag), non_blocking=True)

    def check(self, *, wait: bool = False) -> None:
        """Raises, once, a refusal that has arrived; with `wait`, also one that is on its way."""
        for (cause, _), (held, copy) in self._flags.items():
            if held if wait else copy:
                copy.copy_(held.zero_())  # blocks, so that no earlier copy lands afterwards
                raise PrivacyError(f"in this step or a recent one, {cause}")
