"""The Python values by which a model or a collator could choose what to do."""

import contextlib
import dis
import functools
import inspect
import math
import sys
import types
from argparse import Namespace
from collections import deque
from collections.abc import Hashable, Iterable
from itertools import chain
from operator import call, is_, itemgetter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .randomness.holders import LONGEST_CONTAINER, is_library, is_users

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Of a module's own tables. The others hold hooks that no pass runs.
_UNUSED = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules", "training", *_HOOKS}
FEW_SETTINGS = 8  # a longer list of numbers is a log
MOST_RESTORED = 2**16  # items of one container or tensor


def magnitude(number: Any) -> Hashable:
    """A check says nothing of a term whose weight was tiny, as in a warm-up or under mixup."""
    return "magnitude", math.frexp(number)[1] // 3 if number else None


def _is_ours(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("privkernels.")


def _shared_tables() -> list[dict[Any, object]]:
    """Of the functions that any model's pass may look up outside the model."""
    tables = [vars(nn.modules.module)[f"_global{name}"] for name in _HOOKS]
    if modeling := sys.modules.get("transformers.modeling_utils"):
        attention = modeling.ALL_ATTENTION_FUNCTIONS
        tables += attention._global_mapping, attention._local_mapping
    return tables


class PythonState:
    """A snapshot of what `root` leads to: modules' attributes and classes, containers, settings,
    the user's own objects, and the variables that the user's own functions read.

    The values of the tensors `may_change` are not part of it, nor is `training` without `modes`.
    """

    def __init__(
        self, root: object, may_change: Iterable[Tensor] = (), *, modes: bool = True
    ) -> None:
        self._unused = _UNUSED if modes else _UNUSED | {"training"}
        self._views: list[Any] = []  # of small dictionaries' values
        self._sized: list[Any] = []  # dictionaries whose length is followed
        self._sequences: list[Any] = []  # lists, sets and queues
        self._containers: list[Any] = []  # those of them that are small, and classes
        self._modules: list[nn.Module] = []
        self._attributes: list[dict[str, Any]] = []  # of those
        self._getters: list[itemgetter[Any]] = []  # of the attributes that a pass may use
        self._names: list[tuple[Any, str]] = []
        self._slots: list[tuple[object, str]] = []
        self._cells: list[types.CellType] = []
        self._tensors: list[Tensor] = []
        self._arrays: list[np.ndarray] = []
        self._read: dict[int, tuple[int, Hashable]] = {}  # single numbers' versions and magnitudes
        self.has_users_code = False
        seen: dict[int, object] = {id(tensor): tensor for tensor in may_change}
        self._tables = _shared_tables() if isinstance(root, nn.Module) else []
        pending = [root, *self._shared_functions()]
        while pending:
            if id(value := pending.pop()) not in seen:
                seen[id(value)] = value
                pending += self._follow(value)
        self._values, self._counts = self._current_values(), self._current_counts()
        self.accept_logs()

    def holds(self) -> bool:
        try:
            values = self._current_values()
        except KeyError:  # an attribute was deleted
            return False
        items, lengths = self._current_items()
        same = identical(values, self._values) and identical(items, self._items)
        return same and lengths == self._lengths and self._current_counts() == self._counts

    def accept_logs(self) -> None:
        """Takes its lists as they are now, as after a pass whose hooks have added to them."""
        self._items, self._lengths = self._current_items()

    def magnitudes(self) -> Hashable:
        """Of the numbers and switches that are now in its places. None if one of those has gone."""
        try:
            values = self._current_values()
        except KeyError:
            return None
        values += (item for own in self._sequences if len(own) <= FEW_SETTINGS for item in own)
        found = [magnitude(own) for own in values if type(own) in (bool, int, float, np.float64)]
        for tensor in (own for own in values if type(own) is Tensor and own.numel() == 1):
            if tensor.is_floating_point() and not (tensor.requires_grad or tensor.is_inference()):
                found.append(self._magnitude_of(tensor))
        return hash(tuple(found))

    def _magnitude_of(self, tensor: Tensor) -> Hashable:
        """A known tensor is read only when it has changed, since that waits for a GPU."""
        if not any(tensor is own for own in self._tensors):
            return magnitude(tensor.item()) if tensor.is_cpu else None
        if self._read.get(id(tensor), (None,))[0] != tensor._version:
            self._read[id(tensor)] = tensor._version, magnitude(tensor.item())
        return self._read[id(tensor)][1]

    def stores(self) -> list[object]:
        """The objects that hold its places, but for those that are too large to copy often."""
        scopes = (scope for scope, _ in self._names if isinstance(scope, dict))
        found = [*self._containers, *scopes, *self._cells, *(own for own, _ in self._slots)]
        found += (own for own in self._arrays if own.flags.writeable)
        return [*{id(own): own for own in (*found, *filter(_is_small, self._tensors))}.values()]

    def _current_values(self) -> list[object]:
        values = [*chain.from_iterable(self._views), *map(type, self._modules)]
        values += chain.from_iterable(map(call, self._getters, self._attributes))
        values += [scope.get(name) for scope, name in self._names]
        values += [getattr(own, name, None) for own, name in self._slots]
        return values + _bound(self._cells) + self._shared_functions()

    def _shared_functions(self) -> list[object]:
        """Without the engine's own, which come and go with its checks."""
        return [own for table in self._tables for own in table.values() if not _is_ours(own)]

    def _current_counts(self) -> list[int]:
        counts = [*map(len, self._sized), *(tensor._version for tensor in self._tensors)]
        return counts + [hash(own.tobytes()) for own in self._arrays]

    def _current_items(self) -> tuple[list[object], list[int]]:
        small = (own for own in self._sequences if len(own) <= LONGEST_CONTAINER)
        return [*chain.from_iterable(small)], [*map(len, self._sequences)]

    def _follow(self, value: Any) -> list[object]:
        """Notes the places in `value` that can change, and returns what they hold."""
        if isinstance(value, nn.Module):
            self._modules.append(value)
            for places in (self._attributes, self._sized, self._containers):
                places.append(vars(value))
            self._getters.append(itemgetter(*vars(value).keys() - self._unused))
            return [type(value), *self._getters[-1](vars(value))]
        if isinstance(value, Tensor):
            if not (isinstance(value, nn.Parameter) or value.is_inference()):
                self._tensors.append(value)
            return []
        if isinstance(value, np.ndarray):
            self._arrays += [value] if value.size <= LONGEST_CONTAINER else []
            return []
        if isinstance(value, dict | list | set | deque | tuple):
            return self._items_of(value)
        if isinstance(value, types.FunctionType):
            return [] if is_library(value.__code__.co_filename) else self._variables(value)
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, staticmethod | classmethod | property):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, type):
            return self._methods(value)
        if isinstance(value, types.ModuleType):
            return []
        if is_users(value):
            self._slots += [(value, name) for name in slots_of(value)]
            held = [getattr(value, name, None) for name in slots_of(value)]
            return [*held, getattr(value, "__dict__", None), type(value)]
        if not hasattr(value, "__dict__"):
            return []
        settings = isinstance(value, Namespace | types.SimpleNamespace)
        settings = settings or type(value).__name__.endswith("Config")
        if settings:
            return [vars(value), type(value)]
        # A library's wrapper may hold the user's function, as the Trainer's holds the collator.
        wrapped = vars(value).values() if callable(value) and not _is_ours(type(value)) else ()
        return [*filter(callable, wrapped)]

    def _items_of(self, container: Any) -> list[object]:
        items = container.values() if isinstance(container, dict) else container
        is_data = len(items) > LONGEST_CONTAINER and not isinstance(next(iter(items)), nn.Module)
        if isinstance(container, dict) and (is_data or not container):
            self._sized.append(container)
        elif isinstance(container, dict):
            self._views.append(items)
        elif not isinstance(container, tuple):
            self._sequences.append(container)
        if not isinstance(container, tuple) and len(items) <= MOST_RESTORED:
            self._containers.append(container)
        return [] if is_data else [*items]

    def _methods(self, kind: type) -> list[object]:
        """All of the user's classes', and of a library's layer what a user might patch."""
        self._containers += (classes := [*filter(is_users, kind.__mro__)])
        own = [*map(vars, classes)]
        self._views += [attributes.values() for attributes in own]
        self.has_users_code |= bool(own)
        forwards = [(vars(base), "forward") for base in kind.__mro__ if "forward" in vars(base)]
        code = getattr(getattr(kind, "forward", None), "__code__", None)
        functions = [(vars(F), name) for name in (code.co_names if code else ()) if name in vars(F)]
        self._names += (places := [*forwards[:1], *functions])
        found = [scope[name] for scope, name in places]
        return [*found, *(part for attributes in own for part in attributes.values())]

    def _variables(self, function: types.FunctionType) -> list[object]:
        codes, scope = [function.__code__], function.__globals__
        self._cells += (cells := function.__closure__ or ())
        found: list[object] = [function.__defaults__, vars(function), *_bound(cells)]
        if scope.get("__name__", "").startswith("privkernels."):
            return found
        self.has_users_code = True
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
            places = [(scope, name) for name in _globals_read(code) if name in scope]
            for value in [scope[name] for _, name in places]:
                if isinstance(value, types.ModuleType) and is_users(value):  # as in settings.warm
                    places += [(vars(value), name) for name in code.co_names]
            self._names += places
            found += [own.get(name) for own, name in places]
        return found


def slots_of(value: object) -> list[str]:
    bases = map(vars, type(value).__mro__)
    return [name for base in bases for name in base if inspect.ismemberdescriptor(base[name])]


@functools.lru_cache(1024)
def _globals_read(code: types.CodeType) -> list[str]:
    return [*{i.argval: 0 for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"}]


def _is_small(tensor: Tensor) -> bool:
    dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return dense and tensor.is_cpu and tensor.numel() <= MOST_RESTORED


def identical(a: list[object], b: list[object]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def _bound(cells: Iterable[types.CellType]) -> list[object]:
    """Their values, but for variables that have none."""
    values = []
    for cell in cells:
        with contextlib.suppress(ValueError):
            values.append(cell.cell_contents)
    return values
