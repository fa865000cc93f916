"""What a rule knows of the call in which a parameter meets the batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .layout import Layout
from .ledger import Ledger, Source
from .plan import Func, Step

Splitter = Callable[[Tensor], Tensor]


class Call:
    """A rule's backward closure must not keep this: it holds the call's activations."""

    def __init__(
        self,
        func: Func,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        step: Step,
        sources: dict[int, Source],
        ledger: Ledger,
    ) -> None:
        self.func, self.args, self.kwargs, self.tensors = func, args, kwargs, tensors
        self.step, self.ledger, self._sources = step, ledger, sources
        self._layouts = {id(t): slot.layout for t, slot in zip(tensors, step.inputs, strict=True)}
        assert step.outputs[0].layout is not None
        self.output_layout: Layout = step.outputs[0].layout
        self.output_shape = step.outputs[0].shape_at(ledger.rows)

    def source(self, value: Any) -> Source | None:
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
        return partial(self.output_layout.split, examples=self.ledger.rows)

    def run(
        self, replace: Callable[[Source], Tensor] = lambda source: source.tensor.detach()
    ) -> Any:
        """The call itself. With detached weights autograd skips their ordinary gradient."""

        def substitute(value: Any) -> Any:
            source = self._sources.get(id(value))
            return value if source is None else replace(source)

        return self.func(
            *map(substitute, self.args), **{k: substitute(v) for k, v in self.kwargs.items()}
        )

    def tap(self, on_grad: Callable[..., None], data: Tensor, saved: Tensor | None) -> Tensor:
        """Runs a call that has the form of `has_form(data, ...)`, and taps its result."""
        if saved is None:  # only a bias is trained, and the data's gradient does not depend on it
            return self.ledger.tap(self.run(), on_grad, None)
        func, ledger, layout, sources = self.func, self.ledger, self.output_layout, self._sources
        given = [*self.args, *self.kwargs.values()]
        places = [i for i, value in enumerate(given) if value is data or id(value) in sources]
        kinds = [sources.get(id(given[i])) for i in places]
        others = [None if i in places else value for i, value in enumerate(given)]
        count, names = len(self.args), list(self.kwargs)

        def one_row(*own: Tensor) -> Tensor:
            values = others.copy()
            for place, tensor in zip(places, own, strict=True):
                values[place] = tensor
            return func(*values[:count], **dict(zip(names, values[count:], strict=True)))

        def again(data: Tensor) -> Tensor:
            dtype = next(source.tensor.dtype for source in kinds if source)
            rows = layout.split(data.to(dtype), ledger.rows)
            own = [
                ledger.copies(source, "gradient penalty") if source else rows for source in kinds
            ]
            return layout.join(torch.vmap(one_row)(*own))

        return ledger.tap(self.run(), on_grad, saved, again=(data, again))

    def spread(self, source: Source) -> Tensor:
        """The source with a batch axis, ready to broadcast against the output."""
        slot, axis = self.step.outputs[0], self.output_layout.axis
        copies = self.ledger.copies(source, "broadcast")
        shape = [1] * (len(slot.shape) - source.tensor.ndim) + list(source.tensor.shape)
        copies = copies.view(len(copies), *shape)
        shape[axis] = slot.shape[axis]
        return self.output_layout.join(copies.expand(-1, *shape))
