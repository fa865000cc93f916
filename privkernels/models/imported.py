"""A model of the user's own, by the name package.module:function or file.py:function."""

import contextlib
import importlib
import importlib.util
import inspect
import runpy
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from torch import nn

from .classifier import Shape


def split(name: str) -> tuple[str, str]:
    """The module or file, which is empty if the name has none, and the function."""
    where, _, function = name.rpartition(":" if ":" in name else ".")
    return where, function


@contextlib.contextmanager
def importing_from(folders: Sequence[Path]) -> Iterator[None]:
    """These are searched after the installed packages."""
    start = len(sys.path)
    sys.path += map(str, folders)
    try:
        yield
    finally:
        for folder in map(str, folders):
            if folder in sys.path[start:]:
                del sys.path[sys.path.index(folder, start)]


def _searching(where: str) -> contextlib.AbstractContextManager[None]:
    """A file may import its neighbours, and anything may import from the current folder."""
    return importing_from([Path(where).absolute().parent] * where.endswith(".py") + [Path.cwd()])


def sources(name: str) -> list[str]:
    """The files that importing it runs first: its own, and its packages'. This runs none."""
    where = split(name)[0]
    if where.endswith(".py"):
        return [str(Path(where).absolute())]
    found, (top, *rest) = [], where.split(".")
    if top in sys.modules and not sys.modules[top].__spec__:  # a script, or a notebook's cells
        return [getattr(sys.modules[top], "__file__", top)]
    with _searching(where):
        importlib.invalidate_caches()
        spec = importlib.util.find_spec(top) if top else None
        while spec:
            found.append(spec.origin or spec.name)
            folders = list(spec.submodule_search_locations or ())
            spec = PathFinder.find_spec(rest.pop(0), folders) if rest else None
    return found


def build(name: str, shape: Shape, classes: int) -> nn.Module:
    """Calls the function with whichever known arguments it names."""
    where, function = split(name)
    try:
        with _searching(where):
            is_file = where.endswith(".py")
            scope = runpy.run_path(where) if is_file else vars(importlib.import_module(where))
    except (ImportError, OSError, SyntaxError) as error:
        raise ValueError(f"cannot import model {name}: {error}") from error
    if not callable(factory := scope.get(function)):
        raise ValueError(f"{where} has no class or function named {function}")
    signature = inspect.signature(factory)
    offered = {"input_shape": shape, "num_classes": classes}
    arguments = {key: value for key, value in offered.items() if key in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise ValueError(
            f"model {name} may ask only for input_shape and num_classes: {error}"
        ) from None
    if not isinstance(module := factory(**arguments), nn.Module):
        raise ValueError(f"model {name} returned a {type(module).__name__}, not an nn.Module")
    return module
