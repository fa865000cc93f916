"""Finds each parameter-consuming call's batch axes, from how its tensors grow with the batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ....runtime import torch_internals
from ...gradients.interceptor import Interceptor, mutates, results, weights_of
from ...gradients.layout import slot_from_growth
from ...gradients.plan import Func, Gather, Key, Step, name_of
from ...gradients.precision import HALVES
from ...gradients.routes import gather_of


class Shapes(NamedTuple):
    func: Func
    inputs: list[torch.Size]
    outputs: list[torch.Size]


class Tracer(Interceptor):
    """Logs every call downstream of a parameter. Given the log of a batch of two, a run on a batch
    of three follows it call for call, and so knows at once which results have met the batch."""

    def __init__(self, parameters: list[Tensor], earlier: list[Shapes] | None = None) -> None:
        super().__init__(weights_of(parameters))
        self.log: list[Shapes] = []
        self.steps: dict[Key, list[Step]] = {}
        self.gathers: list[tuple[Gather, torch.Size]] = []
        self.lost: str | None = None
        self.half_precision = False
        self._earlier = earlier
        self._downstream = WeakIdKeyDictionary(dict.fromkeys(parameters, True))

    def __torch_function__(
        self, func: Func, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        self.half_precision |= any(t.dtype in HALVES for t in results(func, args, result))
        return result

    def other(self, func: Func, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        self.gathering(func, args, kwargs)
        if any(tensor in self._downstream for tensor in tensors):
            return self._trace((func, ()), args, kwargs, tensors)
        return func(*args, **kwargs)

    def consume(self, key: Key, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        self.gathering(key[0], args, kwargs)
        if torch_internals.are_transforms_active():
            self.lost = "it uses a parameter inside a torch.func transform"
        return self._trace(key, args, kwargs, tensors)

    def gathering(self, func: Func, args: Any, kwargs: Any) -> None:
        if gather := gather_of(func, args, kwargs):
            self.gathers.append((gather, args[0].shape))

    def _trace(self, key: Key, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        before = [tensor.shape for tensor in tensors]
        result = key[0](*args, **kwargs)
        self.note(key, args, tensors, before, result)
        return result

    def note(
        self, key: Key, args: Any, tensors: list[Tensor], before: list[torch.Size], result: Any
    ) -> None:
        func = key[0]
        outputs = results(func, args, result)
        if torch.is_grad_enabled():
            differentiable = any(t.requires_grad for t in outputs)
        else:  # as inside a reentrant checkpoint, whose second run will have gradients
            differentiable = any(t.is_floating_point() for t in outputs) and not _detaches(func)
        unchanged = not mutates(func) and all(any(t is i for i in tensors) for t in outputs)
        if not differentiable or unchanged:
            return
        self.log.append(Shapes(func, before, [tensor.shape for tensor in outputs]))
        for tensor in outputs:
            self._downstream[tensor] = True
        if self._earlier is not None and self.lost is None:
            self._compare(key, outputs)

    def _compare(self, key: Key, outputs: list[Tensor]) -> None:
        assert self._earlier is not None
        now, name = self.log[-1], name_of(key[0])
        then = self._earlier[len(self.log) - 1] if len(self.log) <= len(self._earlier) else None
        if then is None or (then.func, *map(len, then[1:])) != (now.func, *map(len, now[1:])):
            self.lost = "the operations that it runs depend on the batch size"
            return
        if not key[1]:
            return
        inputs = tuple(map(slot_from_growth, then.inputs, now.inputs))
        step: Any = Step(inputs, tuple(map(slot_from_growth, then.outputs, now.outputs)))  # type: ignore[arg-type]
        if None in step.inputs + step.outputs or not _keeps_examples(step):
            self.lost = f"the batch axis is lost at {name}"
            return
        if step not in self.steps.setdefault(key, []):
            self.steps[key].append(step)
        if not step.meets_batch:
            self.follow(outputs, key)


def _keeps_examples(step: Step) -> bool:
    if step.meets_batch:
        return all(slot.layout for slot in step.outputs)
    return not any(slot.layout for slot in step.inputs + step.outputs)


def _detaches(func: Func) -> bool:
    name = name_of(func)
    return (
        name.startswith(("detach", "new_"))
        or name.endswith("_like")
        or func == vars(torch_internals.TensorBase)["data"].__get__
    )
