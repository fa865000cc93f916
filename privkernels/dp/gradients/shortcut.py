"""A call whose rule is known, repeated in later steps without asking the plan or the rule."""

from collections.abc import Callable
from operator import is_
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import torch_internals
from .collector import Collector, Weight
from .layout import Slot
from .plan import Func

OnGrad = Callable[..., None]  # takes the collector, the output's gradient, and the data or None
# Autocast gives these their data in half precision.
PRODUCTS = {F.linear, torch.addmm, Tensor.addmm, torch.matmul, Tensor.matmul, Tensor.__matmul__}


def _as_autocast_would(data: Tensor) -> Tensor:
    device = data.device.type
    narrow = data.dtype is torch.float32 and torch.is_autocast_enabled(device)
    return data.to(torch.get_autocast_dtype(device)) if narrow else data


class Shortcut:
    """`func` on one tensor of data, with weights and settings that have no examples in them."""

    def __init__(
        self,
        func: Func,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        data: Tensor,
        slots: tuple[Slot, Slot],
        sources: dict[int, Weight],
        on_grad: OnGrad,
    ) -> None:
        """`slots` are the data's and the output's."""
        self.func, self._count, self._names = func, len(args), tuple(kwargs)
        given = [*args, *kwargs.values()]
        self._place = next(i for i, value in enumerate(given) if value is data)
        self._weights = [(i, sources[id(v)]) for i, v in enumerate(given) if id(v) in sources]
        given[self._place] = None
        self._given, self._slots, self.on_grad = given, slots, on_grad
        self._shapes: dict[int, tuple[int, ...]] = {}  # of the data, by the batch size
        self.saves = True  # the data, which a bias alone does not need
        self.narrows = func in PRODUCTS

    @property
    def lasts(self) -> bool:
        """Whether the same objects will still mean the same call."""
        return all(
            isinstance(value, torch.nn.Parameter) or not isinstance(value, Tensor | list)
            for value in self._given
        )

    @property
    def first_weight(self) -> Tensor:
        return self._weights[0][1].tensor

    def data(self, func: Func, args: Any, kwargs: Any) -> Any:
        """The data of another call, if the rest of it is this one."""
        if func is not self.func or len(args) != self._count or tuple(kwargs) != self._names:
            return None
        given = [*args, *kwargs.values()]
        data, given[self._place] = given[self._place], None
        return data if all(map(is_, given, self._given)) else None

    def fits(self, data: Tensor, rows: int) -> bool:
        if rows not in self._shapes:
            self._shapes[rows] = self._slots[0].shape_at(rows)
        return data.shape == self._shapes[rows]

    def run(self, collector: Collector, data: Tensor, saved: Tensor | None) -> Tensor:
        """With detached weights, so that autograd skips their ordinary gradient."""
        if self.narrows and saved is data and torch_internals.is_any_autocast_enabled():
            data = saved = _as_autocast_would(data)  # once, for the call and for its rule
        given = self._given.copy()
        given[self._place] = data
        for place, source in self._weights:
            given[place] = source.tensor.detach()
        return collector.tap_call(self._call(given), self, data, saved)

    def _call(self, given: list[Any]) -> Tensor:
        if not self._names:
            return self.func(*given)
        named = dict(zip(self._names, given[self._count :], strict=True))
        return self.func(*given[: self._count], **named)

    def again(self, collector: Collector, data: Tensor) -> Tensor:
        """The output, with a gradient for each row's own view of the weights."""

        def one_row(row: Tensor, *weights: Tensor) -> Tensor:
            given = self._given.copy()
            given[self._place] = row
            for (place, _), weight in zip(self._weights, weights, strict=True):
                given[place] = weight
            return self._call(given)

        layout = self._slots[1].layout
        assert layout is not None
        rows = layout.split(data.to(self.first_weight.dtype), collector.rows)
        copies = [collector.copies(source, "gradient penalty") for _, source in self._weights]
        return layout.join(torch.vmap(one_row)(rows, *copies))
