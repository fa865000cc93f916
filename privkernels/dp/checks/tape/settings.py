"""Keeps figures of the training data, and the batches' sizes, out of the optimizer's settings."""

import gc
import sys
import weakref
from collections import deque
from collections.abc import Callable
from fractions import Fraction
from types import FrameType
from typing import Any

import numpy as np
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ...errors import PrivacyError

# Figures that lost their mark to float(), as np.mean's arguments do.
_unmarked: deque[float] = deque(maxlen=2**16)


def from_the_data(setting: str) -> PrivacyError:
    return PrivacyError(
        f"{setting} was set from the training data, without noise, so the weights would reveal "
        "more than ε says. Use a fixed schedule, or this model's loss on validation data."
    )


def _not_evaluated() -> PrivacyError:
    return PrivacyError(
        f"{from_the_data('the learning rate').args[0]} If the metric is a validation figure of "
        "another model, such as an average of this one, pass trust_loop=True."
    )


def within_a_batch() -> PrivacyError:
    return PrivacyError(
        "a scheduler stepped between two micro-batches, so it counts them, and their number shows "
        "the batch's secret size. Step it once an epoch, or once a batch with "
        "optimizer.attach_step_hook(lambda _: scheduler.step()), or use pk.PrivateStep."
    )


def loses_mark(value: float, caller: FrameType) -> None:
    """For `float(figure)`, which cannot return a marked number."""
    if caller.f_code.co_name == "step" and isinstance(caller.f_locals.get("self"), LRScheduler):
        raise from_the_data("the learning rate")
    _unmarked.append(value)


class Schedules:
    """Watches one optimizer's schedulers. Many ways of adding up losses lose their marks, so a
    scheduler that takes a metric also needs the model to have been evaluated since its last one."""

    def __init__(self, trusted: Callable[[], bool]) -> None:
        self._trusted = trusted
        self._rates: list[Any] = []
        self._plateaus: list[weakref.ref[ReduceLROnPlateau]] | None = None
        self.evaluated = False  # since the last step
        self._evaluated_earlier = self._took_metric = False

    def on_lookup(self, *, mid_batch: bool) -> None:
        """As the optimizer's groups are looked up, which a scheduler does in every step."""
        frame: FrameType | None = sys._getframe(2)
        while frame and frame.f_globals.get("__name__") == LRScheduler.__module__:
            if frame.f_code.co_name == "step":
                if mid_batch:
                    raise within_a_batch()
                if (metric := frame.f_locals.get("metrics")) is not None:
                    if self._lacks_evaluation():
                        raise _not_evaluated()
                    if _is_total(metric):
                        raise from_the_data("the learning rate")
                    self._took_metric = True
            frame = frame.f_back

    def on_step(self, optimizer: Optimizer, *, mid_batch: bool) -> None:
        """For schedulers of the wrapped `optimizer`, and those that are written by hand."""
        groups = optimizer.param_groups
        rates = [group["lr"] for group in groups if isinstance(group.get("lr"), float)]
        changed = any(a != b for a, b in zip(rates, self._rates, strict=False))
        if changed and mid_batch:
            raise within_a_batch()
        if changed and self._lacks_evaluation() and self._set_by_plateau(optimizer, rates):
            raise _not_evaluated()
        used = changed or self._took_metric
        self._evaluated_earlier = self.evaluated or (self._evaluated_earlier and not used)
        self._rates, self.evaluated, self._took_metric = rates, False, False

    def _lacks_evaluation(self) -> bool:
        return not (self.evaluated or self._evaluated_earlier or self._trusted())

    def _set_by_plateau(self, optimizer: Optimizer, rates: list[float]) -> bool:
        if self._plateaus is None:  # asked once, since it walks all objects
            holders = [each for each in gc.get_referrers(optimizer) if type(each) is dict]
            found = gc.get_referrers(optimizer, *holders)
            self._plateaus = [weakref.ref(own) for own in found if type(own) is ReduceLROnPlateau]
        schedulers = filter(None, (reference() for reference in self._plateaus))
        return any(own.last_epoch > 0 and own.get_last_lr() == rates for own in schedulers)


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
