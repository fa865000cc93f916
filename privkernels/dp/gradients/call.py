"""What a rule knows of the call in which a parameter meets the batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from .collector import Collector, Weight
from .layout import Layout
from .plan import Func, Step
from .shortcut import OnGrad, Shortcut

Splitter = Callable[[Tensor], Tensor]


class Call:
    """A rule's backward closure must not keep this: it holds the call's activations."""

    shortcut: Shortcut | None = None  # for the same call in later steps

    def __init__(
        self,
        func: Func,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        step: Step,
        sources: dict[int, Weight],
        collector: Collector,
    ) -> None:
        self.func, self.args, self.kwargs, self.tensors = func, args, kwargs, tensors
        self.step, self.collector, self._sources = step, collector, sources
        self._layouts = {id(t): slot.layout for t, slot in zip(tensors, step.inputs, strict=True)}
        assert step.outputs[0].layout is not None
        self.output_layout: Layout = step.outputs[0].layout
        self.output_shape = step.outputs[0].shape_at(collector.rows)

    def source(self, value: Any) -> Weight | None:
        return self._sources.get(id(value))

    def layout(self, value: Any) -> Layout | None:
        return self._layouts.get(id(value))

    def has_form(self, data: Any, *weights: Any, axes: int = 1) -> bool:
        """Whether only `data` has examples, in its first `axes` dimensions as in the output."""
        layout = self.layout(data)
        shared = all(self.layout(weight) is None for weight in weights)
        return shared and layout is not None and layout == self.output_layout and layout.axis < axes

    def splitter(self) -> Splitter:
        """Layout.split, for tensors laid out like the output."""
        return partial(self.output_layout.split, examples=self.collector.rows)

    def run(
        self, replace: Callable[[Weight], Tensor] = lambda source: source.tensor.detach()
    ) -> Any:
        """The call itself. With detached weights autograd skips their ordinary gradient."""

        def substitute(value: Any) -> Any:
            source = self._sources.get(id(value))
            return value if source is None else replace(source)

        return self.func(
            *map(substitute, self.args), **{k: substitute(v) for k, v in self.kwargs.items()}
        )

    def tap(self, on_grad: Callable[..., None], data: Tensor, saved: Tensor | None) -> Tensor:
        """Runs a call that has the form of `has_form(data, ...)`, and taps its result. The backward
        pass calls on_grad(its gradient, saved)."""
        shortcut = self._shortcut(lambda _, *tensors: on_grad(*tensors), data, saved)
        return shortcut.run(self.collector, data, saved)

    def repeatable(self, on_grad: OnGrad, data: Tensor, saved: Tensor | None) -> Tensor:
        """The same for on_grad(collector, gradient, saved) that holds for every batch."""
        shortcut = self._shortcut(on_grad, data, saved)
        if (saved is None or saved is data) and shortcut.lasts:
            self.shortcut = shortcut
        return shortcut.run(self.collector, data, saved)

    def _shortcut(self, on_grad: OnGrad, data: Tensor, saved: Tensor | None) -> Shortcut:
        slot = next(s for t, s in zip(self.tensors, self.step.inputs, strict=True) if t is data)
        slots = slot, self.step.outputs[0]
        shortcut = Shortcut(self.func, self.args, self.kwargs, data, slots, self._sources, on_grad)
        shortcut.saves = saved is not None
        return shortcut

    def spread(self, source: Weight) -> Tensor:
        """The source with a batch axis, ready to broadcast against the output."""
        slot, axis = self.step.outputs[0], self.output_layout.axis
        copies = self.collector.copies(source, "broadcast")
        shape = [1] * (len(slot.shape) - source.tensor.ndim) + list(source.tensor.shape)
        copies = copies.view(len(copies), *shape)
        shape[axis] = slot.shape[axis]
        return self.output_layout.join(copies.expand(-1, *shape))
