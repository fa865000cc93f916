"""The jobs of gpu_check.py that time each op beside its rivals: `gpu_ops.py JOB DEVICE`.

An op meets its goal if it is twice as fast as the better of eager PyTorch and torch.compile, or
reaches 85% of the card's limit.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from gpu_check import report
from gpu_jobs import BANDWIDTH_GOAL, DEVICE, JOB, REAL, attempt, await_turn, seconds_each, verdict

from privkernels.bench import measure, ops

SPEED_GOAL = 2.0
DTYPE = getattr(torch, JOB.removeprefix("ops, "))
CASES = ops.HEADLINE | ops.AWKWARD
REHEARSED = "clip 3x17", "count 3x1001", "cka 1x1 of 5x3", "cmi 7x3x1"


def each_case() -> Iterator[tuple[str, ops.Case]]:
    for name in CASES if REAL else REHEARSED:
        torch.manual_seed(0)
        with DEVICE:
            case = CASES[name]()
        yield name, case.to(DEVICE, DTYPE)


def contenders(case: ops.Case, compiled: Callable[..., Any] | None) -> dict[str, Callable[[], Any]]:
    forms = {"fused": case.fused, "eager": case.eager, "plain": case.plain, "compile": compiled}
    return {name: case.bind(form) for name, form in forms.items() if form}


def limits() -> tuple[float, float]:
    """Bytes a second in a copy, and operations a second on the tensor cores."""
    side, seconds = (8192, 0.2) if REAL else (64, 0)
    source, target = torch.ones(2, 4 * side, side, device=DEVICE)
    square = torch.randn(side, side, dtype=torch.bfloat16, device=DEVICE)
    passes = 6 if torch.float32 == DTYPE else 1  # three in TF32, each at half the rate
    return (
        2 * source.nbytes / seconds_each(partial(target.copy_, source), seconds),
        2 * side**3 / seconds_each(partial(torch.mm, square, square), seconds) / passes,
    )


def main() -> None:
    torch._dynamo.config.recompile_limit = len(CASES)  # the cases of an op share their code
    compiled = {}
    for name, case in each_case():
        with attempt(f"{name}, first call"):
            case.bind(case.fused)()
        with attempt(f"{name}, torch.compile", "skipped"):
            rival = torch.compile(case.plain or case.eager, dynamic=False, disable=not REAL)
            case.bind(rival)()
            compiled[name] = rival
    await_turn()
    bandwidth, rate = limits()
    for name, case in each_case():
        with attempt(name):
            times = measure.interleaved(contenders(case, compiled.get(name)), 0.2 * REAL, DEVICE)
            own = times.pop("fused")
            share = max(case.bytes * case.gpu_reads / bandwidth, case.flops / rate) / own
            met = min(times.values()) >= SPEED_GOAL * own or share >= BANDWIDTH_GOAL
            figures = {f"vs_{rival}": round(theirs / own, 2) for rival, theirs in times.items()}
            figures |= {"goal": SPEED_GOAL, "share_of_limit": round(share, 3)}
            report(JOB, name, verdict(met), ms=round(1e3 * own, 4), **figures)


if __name__ == "__main__":
    main()
