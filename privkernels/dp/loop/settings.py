"""Keeps figures of the training data, and the batches' sizes, out of the optimizer's settings."""

import gc
import sys
from collections import deque
from collections.abc import Callable
from fractions import Fraction
from types import FrameType
from typing import Any

import numpy as np
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..errors import PrivacyError

# Figures that lost their mark to float(), as np.mean's arguments do.
_unmarked: deque[float] = deque(maxlen=2**16)


def from_the_data(setting: str) -> PrivacyError:
    return PrivacyError(
        f"{setting} was set from the training data, without noise, so the weights would reveal "
        "more than ε says. Use a fixed schedule, or this model's loss on validation data.",
        section="optimizers",
    )


def within_a_batch() -> PrivacyError:
    return PrivacyError(
        "a scheduler stepped between two micro-batches, so it counts them, and their number shows "
        "the batch's secret size. Step it once an epoch, or once a batch with "
        "optimizer.attach_step_hook(lambda _: scheduler.step()), or use pk.PrivateStep.",
        section="optimizers",
    )


def loses_mark(value: float, caller: FrameType) -> None:
    """For `float(figure)`, which cannot return a marked number."""
    if caller.f_code.co_name == "step" and isinstance(caller.f_locals.get("self"), LRScheduler):
        raise from_the_data("the learning rate")
    _unmarked.append(value)


class Schedules:
    """Watches one optimizer's schedulers. Many ways of adding up losses lose their marks, so a
    scheduler that takes a metric also needs the model to have been evaluated."""

    def __init__(self, trusted: Callable[[], bool]) -> None:
        self._trusted = trusted
        self._rates: list[Any] = []
        self._has_plateau: bool | None = None
        self.evaluated = True  # since the last step

    def on_lookup(self, *, mid_batch: bool) -> None:
        """As the optimizer's groups are looked up, which a scheduler does in every step."""
        frame: FrameType | None = sys._getframe(2)
        while frame and frame.f_globals.get("__name__") == LRScheduler.__module__:
            if frame.f_code.co_name == "step":
                if mid_batch:
                    raise within_a_batch()
                metric = frame.f_locals.get("metrics")
                if metric is not None and (self._lacks_evaluation() or _is_total(metric)):
                    raise from_the_data("the learning rate")
            frame = frame.f_back

    def on_step(self, optimizer: Optimizer, *, mid_batch: bool) -> None:
        """For schedulers of the wrapped `optimizer`, and those that are written by hand."""
        groups = optimizer.param_groups
        rates = [group["lr"] for group in groups if isinstance(group.get("lr"), float)]
        changed = any(a != b for a, b in zip(rates, self._rates, strict=False))
        if changed and mid_batch:
            raise within_a_batch()
        if changed and self._lacks_evaluation() and self._plateau(optimizer):
            raise from_the_data("the learning rate")
        self._rates, self.evaluated = rates, False

    def _lacks_evaluation(self) -> bool:
        return not (self.evaluated or self._trusted())

    def _plateau(self, optimizer: Optimizer) -> bool:
        if self._has_plateau is None:  # asked once, since it walks all objects
            self._has_plateau = any(
                type(each) is ReduceLROnPlateau or (type(each) is dict and "num_bad_epochs" in each)
                for each in gc.get_referrers(optimizer)  # the scheduler, or its attributes
            )
        return self._has_plateau


def _is_total(metric: object) -> bool:
    """Whether it is the sum or the mean of the first or the latest figures that lost their mark."""
    if not (isinstance(metric, float) and _unmarked and np.isfinite(metric)):
        return False
    values, counts = np.array(_unmarked), np.arange(1, len(_unmarked) + 1)
    _unmarked.clear()
    if np.isclose(float(Fraction(metric).limit_denominator(1000)), metric, rtol=1e-7, atol=0):
        return False  # two accuracies are often equal
    sums = np.stack([values.cumsum(), values[::-1].cumsum()])
    return bool(np.isclose([sums, sums / counts], metric, rtol=1e-12, atol=0).any())
