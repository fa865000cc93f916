"""Refuses gradients that do not come from the mechanism: those that the loop writes to `p.grad`,
and those that another model takes from a private batch."""

import sys
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import PrivacyError
from ..trees import set_class
from .tape.shared import outside
from .tape.statements import writes_grad


def _written() -> PrivacyError:
    return PrivacyError(
        "the loop writes to p.grad before step(), or would if p.grad existed, but step() "
        "replaces it with the noised gradient. Add a term on the weights to the loss, or change "
        "the noised gradient in a hook on the parameter or in optimizer.attach_step_hook."
    )


class _Awaiting(nn.Parameter):
    """A parameter between backward() and step(). It has no gradient then, so code that changes
    only the gradients that exist would be skipped in silence."""

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        code, line = (frame := sys._getframe(1)).f_code, frame.f_lineno
        clips_values = "clip_grad_value_" in code.co_qualname  # which fails on no gradients
        if (grad := super().grad) is None and (clips_values or writes_grad(code.co_filename, line)):
            raise _written()
        return grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        self.grad = value

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        twin: nn.Parameter = super().__deepcopy__(memo)
        twin.__class__ = nn.Parameter
        return twin


class GradGuard:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._awaiting: list[Tensor] = []
        self._assigned = False
        self.accept(parameters)

    def accept(self, parameters: Iterable[Tensor]) -> None:
        """Their present gradients are no writes of the loop's: they are from an earlier step."""
        grads = ((p, p.grad) for p in parameters)
        self._old = [(p, weakref.ref(grad), grad._version) for p, grad in grads if grad is not None]

    def drop_old(self) -> None:
        for p, old, version in self._old:
            if (grad := old()) is not None and p.grad is grad and grad._version == version:
                p.grad = None
        self._old = []

    def watch(self, parameters: list[Tensor]) -> None:
        self._awaiting = [p for p in parameters if type(p) is nn.Parameter]
        set_class(self._awaiting, _Awaiting)

    def pause(self) -> None:
        """Whenever the engine runs, its parameters are plain ones."""
        if self._awaiting:
            self._assigned |= not all(type(p) is _Awaiting for p in self._awaiting)
            set_class(self._awaiting, nn.Parameter)
            self._awaiting = []

    def reset(self) -> None:
        self.pause()
        self._assigned = False

    def check(self, parameters: list[Tensor]) -> None:
        """At the step."""
        self.pause()
        self.drop_old()
        assigned, self._assigned = self._assigned, False
        if assigned or any(p.grad is not None and p.grad.any() for p in parameters):
            raise _written()


class OtherLearners:
    """Refuses to let another model learn from the private batches while `private` is in use. It
    would hold them without noise, and may pass them on, as a GAN's generator does."""

    def __init__(self, private: Any) -> None:
        self._private = weakref.ref(private)
        self._grads = WeakIdKeyDictionary()
        self._watching = False

    def note(self, leaves: list[Tensor]) -> None:
        """A gradient that is only looked at is harmless, so it is their step that is refused."""
        if (private := self._private()) is None or private.paused:
            return
        for grad in (leaf.grad for leaf in leaves if isinstance(leaf, nn.Parameter)):
            if grad is not None:
                self._grads[grad] = True
        if self._grads and not self._watching:
            self._watching = True
            weakref.finalize(private, register_optimizer_step_pre_hook(self._refuse).remove)

    def _refuse(self, optimizer: Optimizer, *_: object) -> None:
        if not self._grads or getattr(self._private(), "paused", True):
            return
        for p in (p for group in optimizer.param_groups for p in group["params"]):
            if p.grad is not None and p.grad in self._grads and p.grad.any():
                raise outside(p)
