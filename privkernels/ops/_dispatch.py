"""The one dispatcher: registers ops with torch and picks each call's back end.

A family is a package with one module per back end, all offering the same functions, and an
`exercise(kernels, device)` that runs each of them on a tiny input.
"""

import contextlib
import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.nn import Parameter

from ..runtime import torch_internals
from . import _native, _transforms

BACKENDS = ("reference", "cpu", "triton", "cuda")
# Compute capabilities. Tensor cores take bfloat16, TF32 and float64 from 8.0 on.
OLDEST = {"cuda": (7, 5), "triton": (8, 0)}
# The families for which, in float32, the CUDA module is faster than Triton: see docs/gpu.md.
CUDA_IS_FASTER = ("privkernels.ops.noise", "privkernels.ops.plausibility")

NO_FLOAT64 = (
    "mps has no float64, in which privkernels checks norms and draws noise there: use the CPU"
)

_CONSTANTS = {float, int, bool, str, type(None), torch.dtype}
_CPU = torch.device("cpu")
_library = torch.library.Library("privkernels", "DEF")
_verified: dict[tuple[str, str, torch.device], ModuleType] = {}
_chosen: dict[tuple[object, ...], ModuleType] = {}


def _boxed(number: Any) -> Any:
    """A number or a list of them as a tensor. torch.compile takes a `float` argument for a
    constant, and so compiles anew for each value; in a product it stays a variable."""
    if isinstance(number, list):
        return torch.stack([_boxed(each).to(_CPU, torch.float64) for each in number])
    if number is None or isinstance(number, Tensor):
        return number
    return torch.ones((), dtype=torch.float64, device=_CPU) * number


def _unboxed(number: Any) -> Any:
    if isinstance(number, list):
        return [float(each) for each in number]
    return number.tolist() if isinstance(number, Tensor) else number


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    numbers: Sequence[str] = (),
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., Any] | None = None,
    transformed: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Registers `privkernels::NAME`. Without `backward`, differentiating it raises.

    The arguments named in `numbers` are tensors in the schema, floats in `run`, and either in a
    call. `transformed` takes the calls under torch.func, in place of the usual rules.
    """
    name = _library.define(schema)
    op = getattr(torch.ops.privkernels, name).default
    places = [i for i, argument in enumerate(op._schema.arguments) if argument.name in numbers]

    def converted(convert: Callable[[Any], Any], args: Iterable[Any]) -> list[Any]:
        values = list(args)
        for place in places:
            values[place] = convert(values[place])
        return values

    def direct(*args: Any) -> Any:
        return run(*converted(_unboxed, args))

    def refuse(*_: Any) -> NoReturn:
        if name.endswith("_backward"):
            raise RuntimeError(f"{name.removesuffix('_backward')} has no second derivative")
        raise RuntimeError(f"privkernels' {name} has no gradient: detach its inputs")

    _library.impl(name, direct, "CompositeExplicitAutograd")
    torch.library.register_fake(f"privkernels::{name}", fake, lib=_library)
    if not op._schema.is_mutable:
        torch.library.register_autograd(
            op, backward or refuse, setup_context=setup_context, lib=_library
        )
        transformed = transformed or _transforms.kernel(op, backward or refuse, setup_context)
    if transformed:
        _library.impl(name, transformed, _transforms.KEY)

    def forward(ctx: Any, *args: Any) -> Any:
        result = direct(*args)
        if setup_context:
            setup_context(ctx, args, result)
        return result

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward or refuse)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    flat = "[]" not in schema  # a Function does not look inside lists

    def call(*args: Any) -> Any:
        """The dispatcher costs more than a small op, so it is used only where it has a part."""
        if torch.compiler.is_compiling() or torch_internals.are_transforms_active():
            return op(*converted(_boxed, args))
        plain = _unwatched() and _plain(args)
        if torch.is_grad_enabled() and torch_internals.any_requires_grad(*args):
            return function.apply(*args) if flat and plain else op(*converted(_boxed, args))
        if plain:
            return direct(*args)
        with torch_internals.below_autograd():
            return op(*converted(_boxed, args))

    return call


def _unwatched() -> bool:
    """Whether no mode, tracer or profiler is waiting to see the op."""
    return not (
        torch_internals.is_torch_function_mode_enabled()
        or torch_internals.dispatch_modes()
        or torch_internals.is_tracing()
        or torch_internals.is_profiling()
        or torch_internals.is_in_forward_ad()
    )


def _plain(args: Iterable[Any]) -> bool:
    """Whether every tensor is an ordinary one, with its values in memory."""
    for arg in args:
        kind = type(arg)
        if kind is Tensor or kind is Parameter:
            try:
                if not arg.data_ptr() or arg.is_meta or arg.is_neg():
                    return False
            except RuntimeError:  # batched gradients have no storage
                return False
        elif not (kind in _CONSTANTS or (kind is list and _plain(arg))):
            return False
    return True


@functools.cache
def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _runs_on(backend: str, device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    return not torch.version.hip and torch.cuda.get_device_capability(device) >= OLDEST[backend]


def _takes(backend: str, device: torch.device) -> bool:
    if backend == "triton":
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        fits = _installed("triton") and device.type == ("cpu" if interpreted else "cuda")
        return fits and _runs_on(backend, device)
    if backend == "cuda":
        built = _installed("privkernels._cuda")
        fits = built and importlib.import_module("privkernels._cuda").device_type == device.type
        return fits and _runs_on(backend, device)
    return backend == "reference" or (device.type == "cpu" and _native.built())


@functools.cache
def _cuda_starts(device: torch.device) -> bool:
    """A module that was built with a later CUDA than the driver's fails in its first launch."""
    try:
        importlib.import_module(f"{__package__}._gpu.cuda_streaming").try_launch(device)
    except RuntimeError as error:
        if "privkernels' CUDA kernels failed" not in str(error):
            raise
        cause = str(error).partition(" (")[0]
        instead = "Triton" if _takes("triton", device) else "its reference code"
        warnings.warn(
            f"{cause}. It uses {instead} on {device}. For the CUDA kernels, update the driver, or "
            "install again with an nvcc that the driver supports.",
            stacklevel=1,
        )
        return False
    return True


def without_cuda(device: torch.device) -> str:
    """The back end for what the CUDA module does not cover."""
    if _takes("triton", device):
        return "triton"
    warnings.warn(
        f"privkernels has no fused kernels for {device.type} tensors here (they need triton, and "
        "an NVIDIA GPU of compute capability 8.0 or more), and uses its slow reference code",
        stacklevel=1,
    )
    return "reference"


def backend_name(device: torch.device) -> str:
    return _backend_name(device, _native.settings())


@functools.cache
def _backend_name(device: torch.device, _settings: object) -> str:
    forced = os.environ.get("PRIVKERNELS_BACKEND")
    if device.type == "mps":
        raise ValueError(NO_FLOAT64)
    if not forced:
        if device.type == "cpu":
            if not _native.built():
                warnings.warn(_native.NOT_BUILT, stacklevel=1)
            return "cpu" if _native.built() else "reference"
        return "cuda" if _takes("cuda", device) and _cuda_starts(device) else without_cuda(device)
    if forced not in BACKENDS:
        raise ValueError(f"PRIVKERNELS_BACKEND={forced}: choose one of {', '.join(BACKENDS)}")
    if not _takes(forced, device):
        raise ValueError(
            f"PRIVKERNELS_BACKEND={forced} is not installed, or cannot take tensors on {device}"
        )
    return forced


def kernels(
    family: str, device: torch.device, name: str | None = None, dtype: torch.dtype = torch.float32
) -> ModuleType:
    """The module of `family` (a package's name) that serves this device and dtype best."""
    key = family, device, name, dtype, _native.settings()
    return _chosen.get(key) or _chosen.setdefault(key, _choose(family, device, name, dtype))


def _fastest(family: str, device: torch.device, dtype: torch.dtype) -> str:
    name = backend_name(device)
    if name != "cuda":
        return name
    if not _installed(f"{family}.cuda"):
        return without_cuda(device)
    wins = family in CUDA_IS_FASTER and dtype == torch.float32
    forced = os.environ.get("PRIVKERNELS_BACKEND")
    return "cuda" if wins or forced or not _takes("triton", device) else "triton"


def _choose(family: str, device: torch.device, name: str | None, dtype: torch.dtype) -> ModuleType:
    name = name or _fastest(family, device, dtype)
    variant = _native.instruction_set() if name == "cpu" else name
    module = _verified.get((family, variant, device))
    if module is None:
        module = importlib.import_module(f"{family}.{name}")
        if variant not in ("reference", "baseline"):
            _verify(family, module, variant, device)
        _verified[family, variant, device] = module
    return module


def host_kernels(family: str) -> ModuleType:
    """For draws that stay on the CPU, whichever back end was forced for the user's tensors."""
    reference = _native.settings()[0] in (b"reference", "reference") or not _native.built()
    return kernels(family, _CPU, "reference" if reference else "cpu")


def _verify(family: str, module: ModuleType, variant: str, device: torch.device) -> None:
    """A miscompiled kernel would void the guarantee silently, so first use compares it with the
    baseline build or, for a GPU, the reference."""
    exercise, on_gpu = importlib.import_module(family).exercise, variant in ("triton", "cuda")
    trusted = importlib.import_module(f"{family}.reference") if on_gpu else module
    with torch.no_grad(), full_precision():
        results = exercise(module, device)
        with contextlib.nullcontext() if on_gpu else _native.using("baseline"):
            expectations = exercise(trusted, torch.device("cpu"))
    for got, expected in zip(results, expectations, strict=True):
        if not ((got.cpu() - expected).abs() <= 1e-4 * expected.abs().max()).all():
            other = "reference" if variant == "triton" else "triton"
            remedy = f"PRIVKERNELS_BACKEND={other}" if on_gpu else "PRIVKERNELS_ISA=baseline"
            raise RuntimeError(
                f"the {variant} kernels of {family} gave a wrong result on a known input: set "
                f"{remedy}, and please report it"
            )


class full_precision:
    """Turns off autocast, TF32 and their like, under which a sum could exceed its bound.

    Reading one of torch's switches gives its parent's value unless it has its own, so writing that
    back would pin it. Parents therefore go first: what still differs after them is a switch's own.
    The switches are shared by all threads, and the last block to end restores them.
    """

    _SWITCHES = (
        ("generic", "all"),
        *(("cuda", op) for op in ("all", "matmul", "conv", "rnn")),
        *(("mkldnn", op) for op in ("all", "matmul", "conv", "rnn")),
    )
    _lock = threading.RLock()
    _open: ClassVar[list["full_precision"]] = []
    _changed: ClassVar[list[tuple[str, str, str]]] = []

    def __enter__(self) -> None:
        read = torch_internals.get_fp32_precision
        with self._lock:
            self._open.append(self)
            for library, op in self._SWITCHES:
                if (mode := read(library, op)) != "ieee":
                    self._changed.append((library, op, mode))
                    torch_internals.set_fp32_precision(library, op, "ieee")
        self._no_autocast = torch_internals.no_autocast()
        self._no_autocast.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._no_autocast.__exit__(*failure)
        with self._lock:
            self._open.pop()
            while self._changed and not self._open:
                torch_internals.set_fp32_precision(*self._changed.pop())


def pattern(*shape: int, device: torch.device) -> torch.Tensor:
    """Irregular values for `exercise`, made without touching the user's random generator."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device="cpu")
    return (steps * steps % 97 + len(shape)).sin().view(shape).to(device)


def describe(device: torch.device) -> str:
    name = backend_name(device)
    return f"{name} ({_native.instruction_set()})" if name == "cpu" else name


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f"device must be cpu, cuda or cuda:N, not {name}") from None
    if device.type == "mps":
        raise ValueError(NO_FLOAT64)
    if device.type != "cpu" and (
        device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count()
    ):
        raise ValueError(f"device {name} is not available")
    return device
