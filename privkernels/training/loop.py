"""The one training loop."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ..dp.sharding import local
from .method import Method
from .setup import make_optimizer


def fit(
    config: Any,
    task: Any,
    *,
    kind: Callable[..., Method] | None = None,
    steps: int | None = None,
) -> Method:
    """Trains `task`'s model in memory and in silence: a shadow model, a student, a trial.

    `config` leaves nothing to choose. `kind` replaces its method, and `steps` stops early.
    """
    method = (kind or config._method_class())(config, task, make_optimizer(config, task.module))
    method.quiet = True
    try:
        for _ in advance(method, range(min(method.steps, steps or method.steps))):
            pass
    finally:
        method.close()
    return method


def advance(method: Method, indices: range) -> Iterator[Tensor]:
    """Takes these steps, and yields their losses."""
    method.start_training()
    for index in indices:
        set_learning_rate(method, index)
        yield method.step(index)
    finite = all(local(p).isfinite().all() for p in method.task.module.parameters())
    if not method.ranks.table(finite).all():
        raise ValueError("training diverged, and the weights are not finite: lower lr")


def set_learning_rate(method: Method, step: int) -> None:
    for group in method.optimizer.param_groups:
        group["lr"] = learning_rate(method.config, step, method.steps)


def learning_rate(config: Any, step: int, steps: int) -> float:
    rising = int(config.warmup * steps)
    if step < rising:
        return config.lr * (step + 1) / rising
    done = (step - rising) / (steps * getattr(config, "horizon", 1) - rising)
    shapes = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * shapes[config.schedule]
