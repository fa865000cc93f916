"""Follows whose each token is, once a model has gathered tokens from across the batch.

A gather from a tensor with a batch axis starts a route, and operations that go token by token
carry it on. Any other operation ends it. The probe checks the result where a weight is met.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...runtime import torch_internals
from ..trees import operands
from .interceptor import FIRST_ONLY, mutates
from .layout import Slot
from .plan import Func, Gather, name_of
from .recurrent import LAYERS

_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_RESHAPES |= {"view_as", "reshape_as"}
_SPLITS = {"split", "split_with_sizes", "chunk", "tensor_split"}
_JOINS = {"cat", "concat", "concatenate"}
_ALONG_FEATURES = {
    "to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "contiguous",
    "clone", "detach", "requires_grad", "dropout", "relu", "relu6", "gelu", "silu", "mish", "elu",
    "selu", "celu", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "softplus", "glu",
    "log_sigmoid", "softmax", "log_softmax", "normalize", "layer_norm", "rms_norm", "sum", "mean",
    "var", "std", "norm", "linear", "matmul", "mm", "addmm", "grouped_mm", "grouped_mm_fallback",
    "embedding", "stack", "unbind", "masked_fill", *_SPLITS, *_JOINS,
}  # fmt: skip
_OPERATORS = {"truediv": "div", "floordiv": "div", "floor_divide": "div", "mod": "remainder"}


class Route:
    """`owners` has the example of each token, in the shape of a tensor's leading axes."""

    def __init__(self, owners: Tensor, rows: int) -> None:
        self.owners, self.rows = owners, rows

    def fits(self, tensor: Tensor) -> bool:
        return tensor.shape[: self.owners.ndim] == self.owners.shape

    def over(self, tensor: Tensor, axes: int) -> Tensor:
        """The owners along at least `axes` of the tensor's."""
        more = max(0, axes - self.owners.ndim)
        owners = self.owners.view(*self.owners.shape, *[1] * more)
        return owners.expand(tensor.shape[: owners.ndim])

    @functools.cached_property
    def _places(self) -> tuple[Tensor, int]:
        owners = self.owners.flatten()
        ranks = ranks_within(owners)
        width = int(ranks.max()) + 1 if len(ranks) else 1
        return owners * width + ranks, width

    def by_example(self, tensor: Tensor) -> Tensor:
        """[examples, the most tokens that one has, ...], filled up with zeros."""
        places, width = self._places
        tokens = tensor.flatten(0, self.owners.ndim - 1)
        filled = tokens.new_zeros(self.rows * width, *tokens.shape[1:])
        return filled.index_copy_(0, places, tokens).unflatten(0, (self.rows, width))

    def reshaped(self, tensor: Tensor) -> "Route | None":
        if self.fits(tensor):
            return self
        count = self.owners.numel()
        for axes in range(1, tensor.ndim + 1):
            size = math.prod(tensor.shape[:axes])
            if size % count == 0 if count else size == 0:
                owners = self.owners.reshape(count, 1).expand(count, size // max(count, 1))
                return Route(owners.reshape(tensor.shape[:axes]), self.rows)
        return None


def ranks_within(groups: Tensor) -> Tensor:
    """For each entry, how many before it are equal to it."""
    ordered, order = groups.sort(stable=True)
    ranks = torch.arange(len(order), device=order.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(order).index_copy_(0, order, ranks)


@functools.cache
def _name(func: Func) -> str:
    return name_of(func).partition(".")[0].strip("_")


@functools.cache
def _is_pointwise(func: Func) -> bool:
    name = _name(func)
    operator = name_of(func).startswith("__") and name[:1] in ("r", "i")
    for each in (name, name[1:]) if operator else (name,):
        op = getattr(torch.ops.aten, _OPERATORS.get(each, each), None)
        overloads = op.overloads() if hasattr(op, "overloads") else ()  # type: ignore[union-attr]
        if any(torch.Tag.pointwise in getattr(op, overload).tags for overload in overloads):
            return True
    return False


def _argument(args: Any, kwargs: Any, place: int, name: str, default: Any = None) -> Any:
    return args[place] if len(args) > place else kwargs.get(name, default)


def _width(entry: Any) -> int:
    """How many axes an entry of an index takes."""
    if isinstance(entry, Tensor) and entry.dtype == torch.bool:
        return entry.ndim
    return 0 if entry is None or entry is ... or isinstance(entry, bool) else 1


def index_of(func: Func, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
    """The call as an index into its first argument, with no ellipsis, if it is one."""
    if not args or not isinstance(tensor := args[0], Tensor) or not tensor.ndim:
        return None
    name, everything = _name(func), slice(None)
    if name == "getitem":
        entries = args[1] if isinstance(args[1], tuple) else (args[1],)
        if not all(e is None or e is ... or isinstance(e, int | slice | Tensor) for e in entries):
            return None
        rest = [everything] * (tensor.ndim - sum(map(_width, entries)))
        return tuple(each for entry in entries for each in (rest if entry is ... else [entry]))
    if name in ("index_select", "gather"):
        axis, ids = (
            _argument(args, kwargs, 1, "dim") % tensor.ndim,
            _argument(args, kwargs, 2, "index"),
        )
        if name == "index_select":
            return (*[everything] * axis, ids)
        if not axis and ids.ndim > 1 and not any(ids.stride()[1:]):  # whole rows
            return (ids[(everything, *[0] * (ids.ndim - 1))],)
    return None


def _gathered_axes(index: Sequence[Any]) -> Iterator[int]:
    axis = 0
    for entry in index:
        if isinstance(entry, Tensor) and entry.ndim:
            yield from range(axis, axis + _width(entry))
        axis += _width(entry)


def gather_of(func: Func, args: Any, kwargs: Any) -> Gather | None:
    """What kind of gather from its first argument the call is, if any."""
    name = _name(func)
    axes: tuple[int, ...] = ()
    if name == "pack_padded_sequence":
        axes = (0 if args[2] else 1,)
    elif name == "sort" and args and args[0].ndim == 1:
        axes = (0,)
    elif index := index_of(func, args, kwargs):
        axes = tuple(_gathered_axes(index))
    return Gather(name, axes, args[0].dtype) if axes and args[0].dtype != torch.bool else None


class Routes:
    """Of one call of the model. `gathers` has the tensors from which the plan saw it gather."""

    def __init__(self, gathers: dict[Gather, list[Slot]], rows: int) -> None:
        self.gathers, self._rows = gathers, rows
        self._routes = WeakIdKeyDictionary()

    def of(self, value: Any) -> Route | None:
        route = self._routes.get(value) if isinstance(value, Tensor) else None
        return route if route and route.fits(value) else None

    def follow(self, func: Func, args: Any, kwargs: Any, result: Any) -> None:
        outputs = operands(result)
        if outputs:
            with torch_internals.no_torch_function():
                routes = self._carried(func, args, kwargs, outputs)
            for output, route in zip(outputs, routes, strict=False):
                if route and route.owners.device != output.device:
                    route = self._new(route.owners.to(output.device))
                if route and route.fits(output):
                    self._routes[output] = route
            if any(routes):
                return
        if args and isinstance(args[0], Tensor) and mutates(func):
            self._routes.pop(args[0], None)

    def _new(self, owners: Tensor) -> Route | None:
        return Route(owners, self._rows) if owners.ndim else None

    def _start(self, gather: Gather, tensor: Tensor) -> Route | None:
        slots = self.gathers.get(gather, ())
        layouts = {slot.layout for slot in slots if slot.shape_at(self._rows) == tensor.shape}
        layout = layouts.pop() if len(layouts) == 1 else None
        if not layout or layout.axis not in gather.axes:
            return None
        size = tensor.shape[layout.axis]
        owners = torch.arange(size, device=tensor.device) // (size // layout.outer // self._rows)
        return self._new((owners % self._rows).expand(tensor.shape[: layout.axis + 1]))

    def _carried(
        self, func: Func, args: Any, kwargs: Any, outputs: list[Tensor]
    ) -> Sequence[Route | None]:
        name, route = _name(func), self.of(args[0]) if args else None
        if not route and (gather := gather_of(func, args, kwargs)):
            route = self._start(gather, args[0])
        if (index := index_of(func, args, kwargs)) is not None:
            return [self._indexed(route, args[0], index) if route else self._looked_up(index)]
        if route and name in _RESHAPES:
            return [route.reshaped(outputs[0])]
        if route and name == "sort" and args[0].ndim == 1:
            return [self._new(route.owners[outputs[1]])] * 2
        if route and name == "pack_padded_sequence":
            return [self._new(func(route.over(args[0], 2), *args[1:])[0])]
        if route and name == "pad_packed_sequence":
            first = route.owners[: int(args[1][0])]  # every sequence has a first step
            return [self._new(first if args[2] else first.expand(outputs[0].shape[:2]))]
        if route and func in LAYERS and args[0].ndim == 2:
            first = route.owners[: outputs[1].shape[1]]
            return [route, *[self._new(first.expand(outputs[1].shape[:2]))] * 2]
        if route and name in _SPLITS and not _argument(args, kwargs, 2, "dim", 0) % args[0].ndim:
            return [*map(self._new, route.owners.split([len(part) for part in outputs]))]
        if name in _JOINS and args and not _argument(args, kwargs, 1, "dim", 0) % outputs[0].ndim:
            parts = [route.owners for route in map(self.of, args[0]) if route]
            whole = len(parts) == len(args[0]) and len({part.ndim for part in parts}) == 1
            return [self._new(torch.cat(parts))] if whole else []
        given = operands(*(args[:1] if func in FIRST_ONLY else (*args, *kwargs.values())))
        if name not in _ALONG_FEATURES:
            if not _is_pointwise(func) or (name == "where" and len(given) == 1):
                return []
            given = [tensor for tensor in given if tensor.ndim == outputs[0].ndim]
        fitting = (route for route in map(self.of, given) if route and route.fits(outputs[0]))
        return [next(fitting, None)] * len(outputs)

    def _looked_up(self, index: tuple[Any, ...]) -> Route | None:
        return (
            self.of(index[0]) if index and index[0] is not None and _width(index[0]) == 1 else None
        )

    def _indexed(self, route: Route, tensor: Tensor, index: tuple[Any, ...]) -> Route | None:
        axes = max([route.owners.ndim, *(1 + axis for axis in _gathered_axes(index))])
        leading: list[Any] = []  # the entries that bear on the owners
        for entry in index:
            if sum(_width(each) for each in leading) < axes:
                leading.append(entry)
        if all(isinstance(entry, slice) and entry == slice(None) for entry in leading):
            return route
        return self._new(route.over(tensor, axes)[tuple(leading)])
