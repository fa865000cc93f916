"""Takes over whatever torch.compile is asked to run during a call of a private model.

Importing this does not import dynamo.
"""

import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch._C._dynamo import eval_frame

from ..loop.tape import Tracked
from ..per_example.trees import tensors
from .frames import count_as_compiled, current_recorder, with_frame

if TYPE_CHECKING:
    from ..private_model import PrivateModel

OLDEST_TORCH = "2.14"


def _too_old() -> str | None:
    old = torch.__version__ < OLDEST_TORCH
    return f"a private model needs torch {OLDEST_TORCH} or later for it" if old else None


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside a wrapper such as torch.compile's."""
    inner = getattr(module, "_orig_mod", module)
    if "dynamo_ctx" in vars(module) and (reason := _too_old()):
        # There dynamo may trace the class's forward, and go past the private one.
        module.forward = inner.__call__
        name = type(inner).__name__
        warnings.warn(f"{name} trains without torch.compile: {reason}", stacklevel=4)
    return inner


class Compiler:
    """Of one private model. A `callback` is dynamo's, and stands for a call of torch.compile."""

    def __init__(self, model: "PrivateModel") -> None:
        self._model = model
        self.asked = self.used = False  # in the latest call: a part was to be compiled, and was
        self.given_up = False
        self._untracked: list[torch.Tensor] = []

    def install(self) -> Any:
        """Every compiled function asks dynamo's stance for its callback, and now asks us.

        Returns what `uninstall` needs.
        """
        dynamo: Any = sys.modules.get("torch._dynamo.eval_frame")
        if dynamo is None or getattr(dynamo._callback_from_stance, "__module__", "") == __name__:
            return None
        stance = dynamo._callback_from_stance

        def instead(callback: Any) -> Any:
            if not (callback and stance(callback)):
                return None
            caller = sys._getframe(1).f_locals  # the compiled function's wrapper
            return self._own(callback, (caller.get("args"), caller.get("kwargs")))

        dynamo._callback_from_stance = instead
        return dynamo, stance

    def uninstall(self, installed: Any) -> None:
        self.track_again()
        if installed:
            installed[0]._callback_from_stance = installed[1]

    def track_again(self) -> None:
        while self._untracked:
            self._untracked.pop().__class__ = Tracked

    def compiled(self, forward: Callable[..., Any], callback: Any) -> Callable[..., Any]:
        """`forward`, for a model that was called from compiled code."""

        def run(*args: Any, **kwargs: Any) -> Any:
            function = with_frame(forward)
            before = eval_frame.set_eval_frame(self._own(callback, (args, kwargs)))
            try:
                return function(*args, **kwargs)
            finally:
                eval_frame.set_eval_frame(before)

        return run

    def give_up(self, reason: str) -> None:
        self.given_up, self.used = True, False
        name = type(self._model.module).__name__
        warnings.warn(f"{name} trains without torch.compile: {reason}", stacklevel=2)

    def _own(self, callback: Any, arguments: Any) -> Any:
        """The callback to use in its place. Without a recorder, as in a probe, there is none."""
        self.asked = True
        count_as_compiled()
        recorder = None if self.given_up else current_recorder()
        if recorder is None or (self._model.loop.check.replaying and recorder.ledger.rows == 1):
            return None
        if reason := _too_old():
            return self.give_up(reason)
        from .backend import Callback, obstacle

        if reason := obstacle(callback, recorder):
            return self.give_up(reason)
        # Dynamo would compile once more for their class, when a checkpoint runs again.
        tracked: list[Any] = [tensor for tensor in tensors(arguments) if type(tensor) is Tracked]
        with torch._C.DisableTorchFunction():
            recorder.screen(tracked)
        for tensor in tracked:
            tensor.__class__ = torch.Tensor
        self._untracked += tracked
        self.used = True
        return Callback.standing_for(callback)
