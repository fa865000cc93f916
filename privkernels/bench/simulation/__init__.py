"""A simulated GPU on host memory, which counts launches and host syncs.

Its tensors take the path of CUDA tensors through privkernels: the Triton back end, tables uploaded
to the device, and no look at a value that the host would have to wait for. As with CUDA, mixing
devices is an error, and autograd runs on a thread of the device.

Triton's kernels are counted but not run. For true values set PRIVKERNELS_BACKEND=cpu, whose kernels
can read this device's memory. torch cannot unregister a device, so `install` is for a process of
its own. There are no sparse tensors, and an exception in a backward hook aborts the process.
"""

import contextlib
import functools
import types
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils import backend_registration

from ...ops import _dispatch
from ...runtime import torch_internals
from . import autocast, fused, memory
from .machine import Machine
from .memory import NAME

__all__ = ["NAME", "Machine", "install", "second_device"]


@functools.cache
def install() -> Machine:
    """Registers the devices "simulated:0" and "simulated:1"."""
    machine = Machine()
    backend_registration._setup_privateuseone_for_python_backend(NAME, _device_module(machine))
    with warnings.catch_warnings(action="ignore"):  # some of torch's own kernels are overridden
        machine.register()
        autocast.register(machine.library)
        fused.register(machine.library)
    _adapt_torch(machine)
    _adapt_privkernels(machine)
    return machine


@contextlib.contextmanager
def second_device() -> Iterator[None]:
    """Autograd has a thread for the first device only, so within this it runs on the caller's."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


def _device_module(machine: Machine) -> Any:
    """What torch.cuda is to CUDA. The devices draw from the CPU's generator."""
    return types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 2,
        get_device_properties=lambda device: machine,
        current_device=lambda: 0,
        device=lambda _: contextlib.nullcontext(),
        synchronize=lambda device=None: machine.sync("synchronize"),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )


def _adapt_torch(machine: Machine) -> None:
    """A device written in Python has no generators and no allocator."""
    torch_internals.dynamo()  # which must meet the real torch.Generator
    real, deepcopy = torch.Generator, torch.Tensor.__deepcopy__

    class Factory(type):
        def __call__(cls, device: Any = "cpu") -> Any:
            generator: Any = real("cpu")
            machine.generators[generator._cdata] = torch.device(device).type
            return generator

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

    def copied(tensor: torch.Tensor, memo: Any) -> Any:
        if not memory.on_device(tensor):
            return deepcopy(tensor, memo)
        return memo.setdefault(id(tensor), tensor.detach().clone())

    torch.Generator = Factory("Generator", (), {})  # type: ignore[misc, assignment]
    torch.Tensor.__deepcopy__ = copied  # type: ignore[method-assign, assignment]


def _adapt_privkernels(machine: Machine) -> None:
    """Wherever it asks for CUDA by name."""
    from ...dp.checks.tape import tracked
    from ...ops._gpu import triton_launch

    takes, choose = _dispatch._takes, _dispatch.choose_device

    def autocasts() -> Iterator[tuple[str, torch.dtype]]:
        for device in filter(torch.is_autocast_enabled, ("cpu", NAME)):
            yield device, torch.get_autocast_dtype(device)

    replacements = {
        (_dispatch, "_takes"): lambda backend, device: (
            backend != "cuda" if device.type == NAME else takes(backend, device)
        ),
        (_dispatch, "choose_device"): lambda name: (
            torch.device(name) if name and name.startswith(NAME) else choose(name)
        ),
        (_dispatch, "_verify"): lambda *_: None,
        (triton_launch, "start"): machine.start,
        (tracked, "_autocasts"): autocasts,
    }
    for (module, name), replacement in replacements.items():
        mock.patch.object(module, name, replacement).start()
