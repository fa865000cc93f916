"""Counts the kernel launches and the host syncs of each op, and of a private and a plain step.

On a GPU the profiler counts. Without one the step runs on a simulated device, at its full size but
without the arithmetic, and every operator, copy and Triton kernel counts as one launch. Either way
these are steps on which no check is due: a check reads its results back.
"""

import dataclasses
import json
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch

from ..dp.model.private_model import PrivateModel
from . import models, ops, simulation
from .steps import Workload

CASES: dict[str, Callable[[], Workload]] = {
    **{name: models.MODELS[name] for name in ("gpt-2, 128 tokens", "gpt-2, 1024 tokens", "vit-b")},
    "llama, lora": partial(models.llama, 8, 256, width=512, vocabulary=32000, lora=16),
}
OPS: dict[str, Callable[[], ops.Case]] = {
    "cka of 8x8 layers": partial(ops.cka, 8, 128, 1024),
    "cka of 8x8 layers, both ways": partial(ops.cka_both_ways, 8, 128, 1024),
    "cmi, both ways": partial(ops.cmi, 256, 100, 50),
    "clip and noise, 50 tensors": partial(ops.clip, 32, 1024, 50),
    "count": partial(ops.count, 16, 4096),
    "ghost norm": partial(ops.ghost, 8, 128, 384, 1536),
    "club, both ways": partial(ops.club, 64, 3072),
}


class Count(NamedTuple):
    launches: int
    syncs: int


def on_gpu(step: Callable[[], None]) -> Count:
    """The fewest of three steps, since a secret check may fall on one."""
    for _ in range(2):
        step()
    return min(_profiled(step) for _ in range(3))


def _profiled(step: Callable[[], None]) -> Count:
    mode, activities = torch.cuda.get_sync_debug_mode(), [torch.profiler.ProfilerActivity.CUDA]
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=activities) as profile:
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.synchronize()
    on_device = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return Count(
        sum(not event.is_user_annotation for event in on_device),
        sum("called a synchronizing" in str(warning.message) for warning in caught or ()),
    )


def simulated(workload: Workload, kind: str) -> Count:
    """Only the probe needs true values. It gets them from a few short rows, and its plan carries
    over to the whole batch."""
    machine, whole = simulation.install(), (workload.x, workload.y)
    short = [t[:4, :16] if t.ndim == 2 and not t.is_floating_point() else t[:4] for t in whole]
    step = workload.step(kind)
    with (
        mock.patch.object(PrivateModel, "jointly", return_value=None),  # which runs the checks
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", ".*one example at a time")
        if kind == "private":
            with mock.patch.multiple(workload, x=short[0], y=short[1]):
                step()
        with mock.patch.object(machine, "hollow", True):
            for _ in range(2):
                machine.reset()
                step()
    return Count(machine.launches.total(), machine.syncs.total())


def _simulated_call(call: Callable[[], Any]) -> Count:
    """The second call, since the first also uploads the tables that are then kept."""
    machine = simulation.install()
    with mock.patch.object(machine, "hollow", True):
        for _ in range(2):
            machine.reset()
            call()
    return Count(machine.launches.total(), machine.syncs.total())


def compare_op(case: ops.Case, device: torch.device) -> dict[str, int]:
    case, count = case.to(device), on_gpu if device.type == "cuda" else _simulated_call
    fused, eager = count(case.bind(case.fused)), count(case.bind(case.eager))
    return {"launches": fused.launches, "eager": eager.launches, "syncs": fused.syncs}


def compare(workload: Workload, device: torch.device) -> dict[str, Any]:
    model, x, y = (part.to(device) for part in (workload.model, workload.x, workload.y))
    workload = dataclasses.replace(workload, model=model, x=x, y=y)  # type: ignore[arg-type]
    plain, private = (
        on_gpu(workload.step(kind)) if device.type == "cuda" else simulated(workload, kind)
        for kind in ("plain", "private")
    )
    return {
        "plain": plain.launches,
        "private": private.launches,
        "ratio": private.launches / plain.launches,
        "plain_syncs": plain.syncs,
        "private_syncs": private.syncs,
    }


def _rows(names: list[str], device: torch.device) -> list[dict[str, Any]]:
    rows = []
    for name in names:
        counts = compare_op(OPS[name](), device) if name in OPS else compare(CASES[name](), device)
        rows.append({"case": name, **counts})
    return rows


def _in_own_process(names: list[str]) -> list[dict[str, Any]]:
    environment = {k: v for k, v in os.environ.items() if k != "PRIVKERNELS_BACKEND"}
    command = [sys.executable, "-m", __name__, *names]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{', '.join(names)} failed on the simulated device:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def run(names: list[str], device: torch.device) -> dict[str, Any]:
    results, real = [], device.type == "cuda"
    groups = [[name for name in names if name in OPS], *([name] for name in names if name in CASES)]
    for group in filter(None, groups):
        print(f"counting {'; '.join(group)}", file=sys.stderr)
        results += _rows(group, device) if real else _in_own_process(group)
    return {
        "device": torch.cuda.get_device_name(device) if real else simulation.NAME,
        "torch": torch.__version__,
        "results": results,
    }


if __name__ == "__main__":
    simulation.install()
    print(json.dumps(_rows(sys.argv[1:], torch.device(simulation.NAME))))
