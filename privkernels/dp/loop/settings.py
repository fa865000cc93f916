"""Keeps figures of the training data out of the optimizer's settings."""

import sys
from collections import deque
from types import FrameType
from typing import Any

import numpy as np
from torch.optim.lr_scheduler import LRScheduler

from ..errors import PrivacyError

# Figures that lost their mark to float(), as np.mean's arguments do.
_unmarked: deque[float] = deque(maxlen=2**16)


def from_the_data(setting: str) -> PrivacyError:
    return PrivacyError(
        f"{setting} was set from the training data, without noise, so the weights would reveal "
        "more than ε says. Use a fixed schedule, or a loss on validation data.",
        section="optimizers",
    )


def loses_mark(value: float, caller: FrameType) -> None:
    """For `float(figure)`, which cannot return a marked number."""
    if _is_scheduler(caller):
        raise from_the_data("the learning rate")
    _unmarked.append(value)


def refuse_scheduler_on_totals() -> None:
    """As the optimizer's settings are looked up: refuses a scheduler whose metric is the sum or the
    mean of the first or the latest such figures."""
    frame: Any = sys._getframe(2) if _unmarked else None
    while frame and frame.f_globals.get("__name__") == LRScheduler.__module__:
        if isinstance(metric := frame.f_locals.get("metrics"), float):
            values, counts = np.array(_unmarked), np.arange(1, len(_unmarked) + 1)
            _unmarked.clear()
            sums = np.stack([values.cumsum(), values[::-1].cumsum()])
            if metric and np.isclose([sums, sums / counts], metric, rtol=1e-12, atol=0).any():
                raise from_the_data("the learning rate")
            return
        frame = frame.f_back


def _is_scheduler(frame: FrameType) -> bool:
    return isinstance(frame.f_locals.get("self"), LRScheduler)
