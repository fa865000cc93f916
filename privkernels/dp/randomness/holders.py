"""Finds the random generators that the user's objects and code hold, beside the global ones."""

import functools
import inspect
import random
import sys
import sysconfig
import types
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Generator = torch.Generator | random.Random | np.random.RandomState | np.random.BitGenerator

MOST_OBJECTS = 10_000  # that are searched
LONGEST_CONTAINER = 256  # a longer one holds data, and not transforms
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen")


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "site-packages" in file


def is_users_frame(frame: types.FrameType) -> bool:
    ours = frame.f_globals.get("__name__", "").startswith("privkernels.")
    return not (ours or is_library(frame.f_code.co_filename))


def callers_variables() -> list[tuple[str, object]]:
    """Those of the user's running functions, with the attributes of their `self`."""
    frame: types.FrameType | None = sys._getframe(1)
    found: list[tuple[str, object]] = []
    while frame:
        if is_users_frame(frame):
            variables = frame.f_locals
            own = getattr(variables.get("self"), "__dict__", {})
            found += [*variables.items(), *frame.f_globals.items(), *own.items()]
            if type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                variables.clear()  # a copy, which the frame would keep with its tensors
        frame = frame.f_back
    return found


def held_by_callers(*, deep: bool) -> list[Generator]:
    """Those that the user's running functions have as variables, or as attributes of `self`.

    With `deep`, which takes milliseconds, also those in the user's own functions and objects, and
    in small containers and namespaces.
    """
    values = [value for _, value in callers_variables()]
    for value in [*values] if deep else ():
        value = vars(value) if type(value) in (Namespace, types.SimpleNamespace) else value
        if type(value) in (list, tuple, dict):
            values += _parts(value)
    kinds = (*_GENERATORS, np.random.Generator)
    return held_by(*(v for v in values if issubclass(type(v), kinds) or (deep and is_users(v))))


def held_by(*owners: object) -> list[Generator]:
    """The generators that these objects can reach: through attributes, containers and closures,
    and through the global names that the user's own functions mention."""
    found: list[Generator] = []
    seen: dict[int, object] = {id(own): own for own in _global_generators()}
    pending = deque(owners)
    while pending and len(seen) < MOST_OBJECTS:
        value = pending.popleft()
        ours = str(type(value).__module__).startswith("privkernels.dp")
        if ours or id(value) in seen or isinstance(value, _LEAVES):
            continue
        seen[id(value)] = value
        if isinstance(value, np.random.Generator):
            pending.append(value.bit_generator)
        elif isinstance(value, _GENERATORS):
            found.append(value)
        else:
            pending += _parts(value)
    return found


_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator)
_LEAVES = (Tensor, np.ndarray, str, bytes, int, float, types.ModuleType, random.SystemRandom)


def _global_generators() -> list[object]:
    """They are keyed in any case. `from random import randint` leads to Python's, for one."""
    methods: list[Any] = [random.random, np.random.rand]
    return [torch.default_generator, *torch.cuda.default_generators, *(m.__self__ for m in methods)]


def _parts(value: Any) -> Iterator[object]:
    if isinstance(value, list | tuple | dict) and len(value) <= LONGEST_CONTAINER:
        yield from value.values() if isinstance(value, dict) else value
    if isinstance(value, types.FunctionType):
        yield from _mentioned(value)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, type):
        kinds = (*_GENERATORS, np.random.Generator, types.FunctionType)
        for kind in (kind for kind in value.__mro__ if kind is not nn.Module):
            yield from (part for part in vars(kind).values() if isinstance(part, kinds))
    elif isinstance(attributes := getattr(value, "__dict__", None), dict):
        yield from (part for part in attributes.values() if not _is_empty(part))
        yield type(value)


def _is_empty(value: object) -> bool:
    """As are the dozen hook tables of each module, which must not use up the search."""
    return value is None or (isinstance(value, dict | set) and not value)


def _mentioned(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # a variable that is not yet bound
            continue
    yield function.__defaults__
    codes = [] if is_library(function.__code__.co_filename) else [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        for value in (function.__globals__.get(name) for name in code.co_names):
            yield value
            if isinstance(value, types.ModuleType) and is_users(value):  # as in utils.rng
                yield from map(vars(value).get, code.co_names)


def is_users(value: object) -> bool:
    """Whether this module, function, class or object's class was written outside any library."""
    if isinstance(value, types.FunctionType):
        return not is_library(value.__code__.co_filename)
    if isinstance(value, types.ModuleType):
        return not is_library(vars(value).get("__file__") or "")
    name = (value if isinstance(value, type) else type(value)).__module__
    ours = name.startswith("privkernels.")
    return not ours and name != "builtins" and name in sys.modules and is_users(sys.modules[name])
