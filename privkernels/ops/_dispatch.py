"""The one dispatcher: registers ops with torch and picks each call's back end.

A family is a package with one module per back end, all offering the same functions, and an
`exercise(kernels, device)` that runs each of them on a tiny input.
"""

import contextlib
import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch

from . import _native

BACKENDS = ("reference", "cpu")

_library = torch.library.Library("privkernels", "DEF")
_verified: dict[tuple[str, str, str], ModuleType] = {}


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Registers `privkernels::NAME`. Without `backward`, differentiating it raises."""
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"privkernels::{name}", fake, lib=_library)
    op = getattr(torch.ops.privkernels, name).default

    def refuse(*_: Any) -> NoReturn:
        raise RuntimeError(f"privkernels' {name} has no gradient: detach its inputs")

    if not op._schema.is_mutable:
        torch.library.register_autograd(
            op, backward or refuse, setup_context=setup_context, lib=_library
        )

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling() or torch._C._any_requires_grad(*args):
            return op(*args)
        with torch._C._AutoDispatchBelowAutograd():  # its Python layer doubles the call overhead
            return op(*args)

    return call


def backend_name(device: torch.device) -> str:
    forced = os.environ.get("PRIVKERNELS_BACKEND")
    if not forced:
        return "cpu" if device.type == "cpu" else "reference"
    if forced not in BACKENDS:
        raise ValueError(f"PRIVKERNELS_BACKEND={forced}: choose one of {', '.join(BACKENDS)}")
    if forced == "cpu" and device.type != "cpu":
        raise ValueError(f"PRIVKERNELS_BACKEND=cpu cannot take tensors on {device}")
    return forced


def kernels(family: str, device: torch.device) -> ModuleType:
    """The module of `family` (a package's name) that serves this device."""
    name = backend_name(device)
    variant = _native.instruction_set() if name == "cpu" else ""
    module = _verified.get((family, name, variant))
    if module is None:
        module = importlib.import_module(f"{family}.{name}")
        if variant not in ("", "baseline"):
            _verify(family, module, variant, device)
        _verified[family, name, variant] = module
    return module


def _verify(family: str, module: ModuleType, variant: str, device: torch.device) -> None:
    """A miscompiled kernel would void the guarantee silently, so first use compares two builds."""
    exercise = importlib.import_module(family).exercise
    results = []
    for build in (contextlib.nullcontext(), _native.using("baseline")):
        with build, torch.no_grad():
            results.append(exercise(module, device))
    for got, expected in zip(*results, strict=True):
        tolerance = 1e-4 * expected.abs().max() if expected.is_floating_point() else 0
        if not ((got - expected).abs() <= tolerance).all():
            raise RuntimeError(
                f"the {variant} kernels of {family} disagree with the baseline build; "
                "set PRIVKERNELS_ISA=baseline and please report it"
            )


def pattern(*shape: int, device: torch.device) -> torch.Tensor:
    """Irregular values for `exercise`, made without touching the user's random generator."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device=device)
    return (steps * steps % 97 + len(shape)).sin().view(shape)


def describe(device: torch.device) -> str:
    name = backend_name(device)
    return f"{name} ({_native.instruction_set()})" if name == "cpu" else name


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f"device must be cpu, cuda or cuda:N, not {name}") from None
    if device.type != "cpu" and (device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count()):
        raise ValueError(f"device {name} is not available")
    return device
