"""Times, peak memory and the machine's ceilings."""

import contextlib
import ctypes
import itertools
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from ..ops import _native


def interleaved(
    functions: Mapping[str, Callable[[], Any]], seconds: float, device: torch.device
) -> dict[str, float]:
    """Median seconds per call. The functions take turns, so that drift touches them all alike."""

    def timed(function: Callable[[], Any], calls: int) -> float:
        wait = torch.get_device_module(device).synchronize
        wait(device)
        start = time.perf_counter()
        for _ in range(calls):
            function()
        wait(device)
        return (time.perf_counter() - start) / calls

    calls = {}
    for name, function in functions.items():
        function()
        calls[name] = max(1, int(0.002 / timed(function, 1)))
    samples: dict[str, list[float]] = {name: [] for name in functions}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 5 or time.perf_counter() < deadline:
        for name, function in functions.items():
            samples[name].append(timed(function, calls[name]))
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_tensor_bytes(function: Callable[[], Any], device: torch.device) -> int | None:
    """How far one call raises the memory in tensors. The resident set also counts the heap's holes,
    which for a deep model are the greater part."""
    if device.type == "cuda":
        return peak_bytes(function, device)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints every start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        function()
    events = [e for e in record.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def peak_bytes(function: Callable[[], Any], device: torch.device) -> int | None:
    """How far one call raises the resident set, native scratch included. Needs Linux and glibc."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        held = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - held

    def status(field: str) -> int:
        found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
        return 1024 * int(found[1]) if found else 0

    try:
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse pages that are already counted
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, AttributeError):
        return None
    before = status("VmRSS")
    function()
    return status("VmHWM") - before


def ceilings(device: torch.device) -> dict[str, float]:
    """Bytes read from main memory, and float32 operations, per second."""
    values = torch.ones(128, 2**20, device=device)
    if device.type == "cuda":
        copy, square = torch.empty_like(values), values.view(-1, 8192)[:8192]
        times = interleaved(
            {"copy": lambda: copy.copy_(values), "mm": lambda: square @ square}, 0.5, device
        )
        return {"bytes": 2 * values.nbytes / times["copy"], "flops": 2 * 8192**3 / times["mm"]}

    def best(kernel: str, argument: Any) -> float:
        rates = []
        for _ in range(15):
            start = time.perf_counter()
            rates.append(_native.run(kernel, argument) / (time.perf_counter() - start))
        return max(rates)

    return {"bytes": best("read_ceiling", values), "flops": best("fma_ceiling", 2_000_000)}


def processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
