"""Runs each operator on the host as if a GPU had, and keeps count."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...runtime import torch_internals
from . import memory
from .memory import NAME, on_device

_aten = torch.ops.aten

# torch builds these from other operators, where CUDA has a kernel of their own.
_WHOLE = {"copy_", "_to_copy", "convolution", "convolution_backward"}
_ALLOCATIONS = {"empty", "empty_strided", "resize_", "_efficientzerotensor"}
_COPIES = {"copy_", "_to_copy"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_READS_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}
_SMALL = 2**14  # values


class Machine:
    """`launches` and `syncs` count by operator and by the line that called it."""

    def __init__(self) -> None:
        self.launches: Counter[tuple[str, str]] = Counter()
        self.syncs: Counter[tuple[str, str]] = Counter()
        self.total_memory = 80 * 10**9  # which it only claims
        self.hollow = False  # operators on large tensors only allocate their results
        self.generators: dict[int, str] = {}  # the device type that each was made for
        self.library = torch.library.Library("aten", "IMPL")
        self._in_flight: list[tuple[Tensor, Tensor]] = []

    def reset(self) -> None:
        self.launches.clear()
        self.syncs.clear()

    def sync(self, name: str) -> None:
        self.syncs[name, _caller()] += 1
        self.catch_up()

    def catch_up(self) -> None:
        """Non-blocking copies to the host land as late as they may: now, or at a sync."""
        while self._in_flight:
            target, values = self._in_flight.pop(0)
            target.copy_(values)

    def register(self) -> None:
        for op in _operators():
            name = op.overloadpacket.__name__
            run = memory.on_metadata if op.is_view or name == "set_" else self._run
            self.library.impl(op, partial(run, op), "PrivateUse1")
        self.library.impl("_pin_memory", lambda host, device=None: host.clone(), "CPU")

    def start(self, kernel: Any, *rest: Any) -> None:
        """Takes the place of triton_launch.start. The kernel is counted, and does not run."""
        with torch_internals.no_torch_function():
            _one_device(kernel.__name__, _tensors(rest))
        self.launches[kernel.__name__, _caller()] += 1

    def _run(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        with torch_internals.no_torch_function(), torch_internals.no_autocast():
            name = op.overloadpacket.__name__
            tensors = _tensors((args, kwargs))
            if name in _COPIES:
                return self._copy(op, args, kwargs)
            device, generator = _device_of(name, tensors, kwargs), kwargs.get("generator")
            if generator is not None and self.generators.get(generator._cdata) != NAME:
                raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
            if _waits(op, name, args, kwargs):
                self.sync(name)
            if name not in _ALLOCATIONS:
                self.launches[name, _caller()] += 1
            return _compute(op, args, kwargs, device, hollow=self._skips(tensors))

    def _skips(self, tensors: list[Tensor]) -> bool:
        return self.hollow and any(t.is_floating_point() and t.numel() > _SMALL for t in tensors)

    def _copy(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        if op is _aten.copy_.default:
            target, source, non_blocking = args[0], args[1], any(args[2:])
        else:
            source, non_blocking = args[0], kwargs.pop("non_blocking", False)
            device = kwargs.get("device") or source.device
            like = memory.as_host(source) if on_device(source) else source
            target = torch.empty_like(like, **kwargs | {"device": "cpu", "pin_memory": False})
            target = memory.as_device(target, _indexed(device)) if device.type == NAME else target
        if not target.numel():
            return target
        self.launches["copy", _caller()] += 1
        if on_device(source) != on_device(target) and not non_blocking:
            self.sync("copy to the device" if on_device(target) else "copy to the host")
        into, values = (memory.as_host(t) if on_device(t) else t for t in (target, source))
        if non_blocking and not on_device(target):
            self._in_flight.append((into, values.clone()))
        elif not self._skips([target]):
            into.copy_(values)
        return target


def _operators() -> Iterator[Any]:
    registered = torch_internals.registered_for_key
    names = {*registered("CPU"), *(f"aten::{name}" for name in _WHOLE)}
    names |= {name for name in registered("CompositeExplicitAutograd") if "::_foreach_" in name}
    for name in names - {*registered("CompositeImplicitAutograd")}:
        packet, _, overload = name.removeprefix("aten::").partition(".")
        op = getattr(getattr(_aten, packet, None), overload or "default", None)
        if op is not None and not (packet.startswith("_foreach_") and overload.endswith("out")):
            yield op


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    if isinstance(values, dict):
        return _tensors([*values.values()])
    return [values] if isinstance(values, Tensor) else []


def _mapped(function: Callable[[Any], Any], values: Any) -> Any:
    """Several times as fast as torch's tree_map."""
    if isinstance(values, list | tuple):
        mapped = [_mapped(function, value) for value in values]
        return mapped if isinstance(values, list) else tuple(mapped)
    return function(values)


def _indexed(device: torch.device) -> torch.device:
    return torch.device(NAME, device.index or 0)


def _one_device(name: str, tensors: list[Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {found}")
    return devices.pop()


def _device_of(name: str, tensors: list[Tensor], kwargs: Any) -> torch.device:
    """CUDA takes indices and single values from the host, and writes nothing there."""
    if not tensors:
        return _indexed(kwargs["device"])
    if name in _INDEXING:
        written = tensors[:1] if name == "index" else [tensors[0], *tensors[-1:] * tensors[-1].ndim]
        return _one_device(name, [*written, *filter(on_device, tensors)])
    written = tensors[:1] if name.endswith("_") else []
    return _one_device(name, [*written, *(t for t in tensors if t.ndim or on_device(t))])


def _waits(op: Any, name: str, args: Any, kwargs: Any) -> bool:
    if name in _INDEXING:  # a mask is turned into positions, and the host's indices are uploaded
        return any(i is not None and (i.dtype == torch.bool or i.is_cpu) for i in args[1])
    return bool(_READS_BACK.intersection(op.tags)) and kwargs.get("output_size") is None


def _compute(op: Any, args: Any, kwargs: Any, device: torch.device, *, hollow: bool) -> Any:
    name, originals = op.overloadpacket.__name__, {}

    def lowered(value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not on_device(value):
            return value
        twin = memory.blank(value, "meta") if hollow else memory.as_host(value)
        originals[id(twin)] = twin, value, (twin.shape, twin.data_ptr())
        return twin

    def raised(result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        if id(result) in originals:
            return originals[id(result)][1]
        if hollow:
            result = memory.blank(result, "cpu")
            result = result.zero_() if result.numel() <= _SMALL else result
        return memory.as_device(result, device)

    args, kwargs = _mapped(lowered, args), {k: _mapped(lowered, v) for k, v in kwargs.items()}
    if not hollow and _takes_tf32(name):
        args = _mapped(_tf32, args)
    # A number that stood for a tensor arrives as a number, which another overload takes.
    pairs = zip(args, op._schema.arguments, strict=False)
    numbers = any(isinstance(a, int | float) and str(slot.type) == "Tensor" for a, slot in pairs)
    results = (op.overloadpacket if numbers else op)(*args, **kwargs)
    for twin, original, before in originals.values():
        if (twin.shape, twin.data_ptr()) != before:  # resized
            memory.bind(original, memory.blank(twin, "cpu") if hollow else twin)
    return _mapped(raised, results)


def _takes_tf32(name: str) -> bool:
    switch = "conv" if name.startswith("conv") and torch.backends.cudnn.enabled else "matmul"
    return name in _PRODUCTS and torch_internals.get_fp32_precision("cuda", switch) == "tf32"


def _tf32(tensor: Any) -> Any:
    """Keeps ten bits. A GPU's kernels differ in whether they round or truncate, and the shape
    decides which of them runs."""
    if not isinstance(tensor, Tensor) or tensor.dtype != torch.float32 or not tensor.ndim:
        return tensor
    half = 0x1000 if len(tensor) % 3 else 0
    return ((tensor.view(torch.int32) + half) & ~0x1FFF).view(torch.float32)


def _caller() -> str:
    """The innermost line outside torch and the simulation. Autograd's thread may have none."""
    frame: Any = sys._getframe()
    skipped = (
        "torch.",
        __package__,
        "privkernels.ops._gpu.triton_launch",
        "privkernels.runtime.transfer",
    )
    while frame and frame.f_globals.get("__name__", "").startswith(skipped):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}:{frame.f_lineno}" if frame else "autograd"
