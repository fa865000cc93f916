"""Finds out from an eager run whether a CUDA graph could hold some work.

A capture would raise on a wait for the device too, but that can spoil the process.
"""

import contextlib
import traceback
import warnings
from collections.abc import Callable, Iterator

import torch

from .rewind import host_states

# These look at a mask or at the ids only while no graph is being captured.
_SKIPPED_IN_CAPTURE = ("transformers.masking_utils", "transformers.modeling_utils")
_DISPATCHERS = ("warnings", "torch", "privkernels")


@contextlib.contextmanager
def obstacles(device: torch.device) -> Iterator[list[str]]:
    """Afterwards the list says why a graph could not hold the work that ran within."""
    # Dropout draws from the generator of the model's device, which a graph does follow.
    found, before = list[str](), host_states(with_torch=device.type != "cpu")

    def note(message: Warning | str, *_: object, **__: object) -> None:
        if "called a synchronizing" in str(message) and _caller() not in _SKIPPED_IN_CAPTURE:
            found.append("the model or the loss reads a value back from the GPU")

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note
        with _warning_of_waits(device):
            yield found
    if host_states(with_torch=device.type != "cpu") != before:
        found.append("the model or the loss draws random numbers on the host")


def refuse_obstacles(work: Callable[[], object], device: torch.device) -> None:
    """Runs `work` twice, and raises RuntimeError if a graph could not hold it."""
    work()  # which compiles and checks the kernels
    with obstacles(device) as found:
        work()
    if found:
        raise RuntimeError(found[0])


def _caller() -> str:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return next((name for name in modules if name.partition(".")[0] not in _DISPATCHERS), "")


@contextlib.contextmanager
def _warning_of_waits(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
