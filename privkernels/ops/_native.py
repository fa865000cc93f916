"""Loads the compiled CPU kernels for an instruction set."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch

_forced: ContextVar[str | None] = ContextVar("instruction set", default=None)
# The live dictionary behind os.environ, whose own `get` raises and catches for an unset name.
_environment: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]
_BACKEND, _ISA, _INTERPRET = map(
    os.environ.encodekey, ("PRIVKERNELS_BACKEND", "PRIVKERNELS_ISA", "TRITON_INTERPRET")
)
NOT_BUILT = (
    "This install has no compiled CPU kernels, so it runs the reference code, which is exact but "
    "far slower. Install a wheel, or install again with GCC or Clang on the path."
)
_chosen: dict[object, ModuleType] = {}


def settings() -> tuple[object, ...]:
    """All that can change the choice of kernels at run time, cheap enough to read at every call."""
    get = _environment.get
    return get(_BACKEND), get(_ISA), get(_INTERPRET), _forced.get()


@functools.cache
def built() -> bool:
    return importlib.util.find_spec("privkernels._cpu_baseline") is not None


@functools.cache
def _load(isa: str) -> ModuleType:
    found = importlib.util.find_spec(f"privkernels._cpu_{isa}")
    if found is None:
        raise ImportError(
            f"privkernels' {isa} kernels are not built: run `pip install .` in the checkout, "
            "or set PRIVKERNELS_BACKEND=reference"
        )
    # Every build's entry point is named _cpu, so that the bindings compile only once.
    spec = importlib.util.spec_from_file_location(f"privkernels.{isa}._cpu", found.origin)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """Those that are built and that this processor runs, slowest first."""
    supported = _load("baseline").instruction_sets() if built() else ()
    return tuple(isa for isa in supported if importlib.util.find_spec(f"privkernels._cpu_{isa}"))


def instruction_set() -> str:
    if not (available := instruction_sets()):
        raise ValueError(NOT_BUILT)
    isa = _forced.get() or os.environ.get("PRIVKERNELS_ISA") or available[-1]
    if isa not in available:
        raise ValueError(f"PRIVKERNELS_ISA={isa}: this machine runs {', '.join(available)}")
    return isa


@contextlib.contextmanager
def using(isa: str) -> Iterator[None]:
    token = _forced.set(isa)
    try:
        yield
    finally:
        _forced.reset(token)


def run(kernel: str, *args: Any) -> Any:
    """Calls a kernel of csrc/cpu/kernels.h on torch's thread count."""
    choice = _forced.get() or _environment.get(_ISA)
    module = _chosen.get(choice) or _chosen.setdefault(choice, _load(instruction_set()))
    return getattr(module, kernel)(*args, torch.get_num_threads())
