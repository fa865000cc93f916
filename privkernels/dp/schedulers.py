"""Schedules for the noise multiplier and the clip norm. The accountant follows the former."""

from collections.abc import Callable, Mapping
from typing import Any

from .checks.tape.settings import within_a_batch
from .optimizer import DPOptimizer


class _Scheduler:
    _attribute: str

    def __init__(
        self, optimizer: DPOptimizer, factor: Callable[[int], float], last_epoch: int
    ) -> None:
        if not isinstance(optimizer, DPOptimizer):
            raise TypeError("optimizer must be the one that make_private returned")
        self.optimizer, self._factor = optimizer, factor
        self.last_epoch = last_epoch
        self._initial = getattr(optimizer, self._attribute)
        self.step()

    def step(self) -> None:
        mechanism = getattr(self.optimizer, "_mechanism", None)
        if mechanism and mechanism.mid_batch:
            raise within_a_batch()
        self.last_epoch += 1
        setattr(self.optimizer, self._attribute, self._initial * self._factor(self.last_epoch))

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "initial": self._initial}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.last_epoch, self._initial = state_dict["last_epoch"] - 1, state_dict["initial"]
        self.step()


class _Exponential(_Scheduler):
    def __init__(self, optimizer: DPOptimizer, *, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, lambda epoch: gamma**epoch, last_epoch)


class _Step(_Scheduler):
    def __init__(
        self, optimizer: DPOptimizer, *, step_size: int, gamma: float, last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, lambda epoch: gamma ** (epoch // step_size), last_epoch)


class ExponentialNoise(_Exponential):
    """Multiplies the noise multiplier by `gamma` at every step().

    Args:
        optimizer: The private optimizer. Each step is charged at the values that it used, so the
            schedule must not depend on the private data.
        gamma: The factor.
        last_epoch: The last epoch that was done, when resuming.
    """

    _attribute = "noise_multiplier"


class ExponentialGradClip(_Exponential):
    """Multiplies the clip norm by `gamma` at every step().

    Args:
        optimizer: The private optimizer. Each step is charged at the values that it used, so the
            schedule must not depend on the private data.
        gamma: The factor.
        last_epoch: The last epoch that was done, when resuming.
    """

    _attribute = "max_grad_norm"


class StepNoise(_Step):
    """Multiplies the noise multiplier by `gamma` at every `step_size`-th step().

    Args:
        optimizer: The private optimizer. Each step is charged at the values that it used, so the
            schedule must not depend on the private data.
        step_size: Steps between two changes.
        gamma: The factor.
        last_epoch: The last epoch that was done, when resuming.
    """

    _attribute = "noise_multiplier"


class StepGradClip(_Step):
    """Multiplies the clip norm by `gamma` at every `step_size`-th step().

    Args:
        optimizer: The private optimizer. Each step is charged at the values that it used, so the
            schedule must not depend on the private data.
        step_size: Steps between two changes.
        gamma: The factor.
        last_epoch: The last epoch that was done, when resuming.
    """

    _attribute = "max_grad_norm"


class LambdaNoise(_Scheduler):
    """Sets the noise multiplier to its first value times noise_lambda(epoch).

    Args:
        optimizer: The private optimizer. Each step is charged at the values that it used, so the
            schedule must not depend on the private data.
        noise_lambda: From the epoch to the factor.
        last_epoch: The last epoch that was done, when resuming.
    """

    _attribute = "noise_multiplier"

    def __init__(
        self, optimizer: DPOptimizer, *, noise_lambda: Callable[[int], float], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, noise_lambda, last_epoch)


class LambdaGradClip(_Scheduler):
    """Sets the clip norm to its first value times scheduler_function(epoch).

    Args:
        optimizer: The private optimizer. Each step is charged at the values that it used, so the
            schedule must not depend on the private data.
        scheduler_function: From the epoch to the factor.
        last_epoch: The last epoch that was done, when resuming.
    """

    _attribute = "max_grad_norm"

    def __init__(
        self,
        optimizer: DPOptimizer,
        *,
        scheduler_function: Callable[[int], float],
        last_epoch: int = -1,
    ) -> None:
        super().__init__(optimizer, scheduler_function, last_epoch)
