"""The Python values by which a model or a collator could choose what to do."""

import contextlib
import dis
import functools
import types
from argparse import Namespace
from collections import deque
from collections.abc import Iterable
from itertools import chain
from operator import call, is_, itemgetter
from typing import Any

from torch import Tensor, nn

from .randomness.holders import LONGEST_CONTAINER, is_library, is_users

# Of a module's own tables. The others hold hooks that no forward pass runs.
_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_UNUSED = vars(nn.Module()).keys() - {*_TABLES, "training"}
_CONTAINERS = (dict, list, set, deque)


class PythonState:
    """A snapshot of what `root` leads to: modules' attributes, containers, settings, the user's
    own objects, and the variables that the user's own functions read. The values of the tensors
    `may_change` are not part of it."""

    def __init__(self, root: object, may_change: Iterable[Tensor] = ()) -> None:
        self._views: list[Any] = []  # of small containers' values
        self._sized: list[Any] = []  # containers whose length is followed
        self._attributes: list[dict[str, Any]] = []  # of modules
        self._getters: list[itemgetter[Any]] = []  # of those that a forward pass may use
        self._names: list[tuple[dict[str, Any], str]] = []
        self._cells: list[types.CellType] = []
        self._tensors: list[Tensor] = []
        self.has_users_code = False
        seen: dict[int, object] = {id(tensor): tensor for tensor in may_change}
        pending = [root]
        while pending:
            if id(value := pending.pop()) not in seen:
                seen[id(value)] = value
                pending += self._follow(value)
        self._values, self._counts = self._current_values(), self._current_counts()

    def holds(self) -> bool:
        try:
            values = self._current_values()
        except KeyError:  # an attribute was deleted
            return False
        same = len(values) == len(self._values) and all(map(is_, values, self._values))
        return same and self._current_counts() == self._counts

    def _current_values(self) -> list[object]:
        values = [*chain.from_iterable(self._views)]
        values += chain.from_iterable(map(call, self._getters, self._attributes))
        values += [scope.get(name) for scope, name in self._names]
        for cell in self._cells:
            with contextlib.suppress(ValueError):  # a variable that is not bound
                values.append(cell.cell_contents)
        return values

    def _current_counts(self) -> list[int]:
        return [*map(len, self._sized), *(tensor._version for tensor in self._tensors)]

    def _follow(self, value: Any) -> list[object]:
        """Notes the places in `value` that can change, and returns what they hold."""
        if isinstance(value, nn.Module):
            self._attributes.append(attributes := vars(value))
            self._sized.append(attributes)
            self._getters.append(itemgetter(*attributes.keys() - _UNUSED))
            return [type(value), *self._getters[-1](attributes)]
        if isinstance(value, Tensor):
            if not (isinstance(value, nn.Parameter) or value.is_inference()):
                self._tensors.append(value)
            return []
        if isinstance(value, (*_CONTAINERS, tuple)):
            items = value.values() if isinstance(value, dict) else value
            is_data = len(value) > LONGEST_CONTAINER and not isinstance(
                next(iter(items)), nn.Module
            )
            if is_data or not len(value):
                self._sized.append(value)
                return []
            self._views.append(items)
            return [*items]
        if isinstance(value, types.FunctionType):
            return [] if is_library(value.__code__.co_filename) else self._variables(value)
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, staticmethod | classmethod | property):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, type):
            own = [vars(kind) for kind in value.__mro__ if is_users(kind)]
            self._views += [attributes.values() for attributes in own]
            self.has_users_code |= bool(own)
            return [part for attributes in own for part in attributes.values()]
        if isinstance(value, types.ModuleType) or not hasattr(value, "__dict__"):
            return []
        settings = isinstance(value, Namespace | types.SimpleNamespace)
        settings = settings or type(value).__name__.endswith("Config")
        return [vars(value), type(value)] if settings or is_users(value) else []

    def _variables(self, function: types.FunctionType) -> list[object]:
        self.has_users_code |= not function.__globals__.get("__name__", "").startswith(
            "privkernels."
        )
        found: list[object] = [function.__defaults__]
        for cell in function.__closure__ or ():
            self._cells.append(cell)
            with contextlib.suppress(ValueError):
                found.append(cell.cell_contents)
        codes, scope = [function.__code__], function.__globals__
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
            loads = (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
            places = [(scope, name) for name in dict.fromkeys(loads) if name in scope]
            for value in [scope[name] for _, name in places]:
                if isinstance(value, types.ModuleType) and is_users(value):  # as in settings.warm
                    places += [(vars(value), name) for name in code.co_names]
            self._names += places
            found += [own.get(name) for own, name in places]
        return found
