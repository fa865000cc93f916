"""Runs a suite and gathers its figures."""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..ops import _dispatch
from . import launches, measure, models, ops, steps

SUITES: dict[str, dict[str, Callable[[], Any]]] = {
    "ops": ops.HEADLINE,
    "awkward": ops.AWKWARD,
    "steps": steps.SMALL,
    "large": steps.LARGE,
    "overheads": {name: models.MODELS[name] for name in ("gpt-2, tiny", "llama, checkpointed")},
    "launches": launches.OPS | launches.CASES,
    "bands": steps.SMALL | {"gpt, lora": partial(steps.gpt, 8, 8192, 128, 384, 4, lora=8)},
}


def _megabytes(peak: int | None) -> float | None:
    return None if peak is None else peak / 1e6


def _rivals(
    makers: dict[str, Callable[[], Callable[[], Any]]], row: dict[str, Any]
) -> dict[str, Any]:
    """Those that run here. The row says why the others do not."""
    working = {}
    for name, make in makers.items():
        try:
            working[name] = make()
            working[name]()
        except Exception as error:  # another library's failure should not end the suite
            working.pop(name, None)
            row.setdefault("failed", {})[name] = " ".join(str(error).split())[:200]
    return working


def _op(
    case: ops.Case, seconds: float, compiled: bool, peaks: dict[str, float], device: torch.device
) -> dict[str, Any]:
    row: dict[str, Any] = {}
    functions = {"fused": case.bind(case.fused), "eager": case.bind(case.eager)}
    if compiled:
        torch.compiler.reset()
        traced = case.plain or case.eager
        functions |= _rivals({"compile": lambda: case.bind(torch.compile(traced))}, row)
    times = measure.interleaved(functions, seconds, device)
    if case.exact:
        exact = case.bind(case.exact)()
        for column, name in (("error", "fused"), ("eager_error", "eager")):
            row[column] = (functions[name]() / exact - 1).abs().max().item()
    floors = {"memory": case.bytes / peaks["bytes"], "arithmetic": case.flops / peaks["flops"]}
    bound = max(floors, key=floors.__getitem__)
    return {
        "ms": 1e3 * times["fused"],
        "eager_ms": 1e3 * times["eager"],
        "vs_eager": times["eager"] / times["fused"],
        "vs_compile": times["compile"] / times["fused"] if "compile" in times else None,
        "peak_mb": _megabytes(measure.peak_bytes(functions["fused"], device)),
        "eager_peak_mb": _megabytes(measure.peak_bytes(functions["eager"], device)),
        "share_of_ceiling": floors[bound] / times["fused"],
        "ceiling": bound,
        **row,
    }


def _usual_peak(step: Callable[[], Any], device: torch.device) -> int:
    """A secret check may fall on a step and raise its peak, but never on three in a row."""
    return min(measure.peak_tensor_bytes(step, device) or 0 for _ in range(3))


def _step(workload: steps.Workload, seconds: float, device: torch.device) -> dict[str, Any]:
    row: dict[str, Any] = {}
    own, peers = steps.kinds()[:2], steps.kinds()[2:] if workload.suits_opacus else []
    functions = {kind: workload.step(kind) for kind in own}
    functions |= _rivals({kind: (lambda kind=kind: workload.step(kind)) for kind in peers}, row)  # type: ignore[misc]
    times = measure.interleaved(functions, seconds, device)
    return {
        "plain_ms": 1e3 * times["plain"],
        **{
            kind.replace(" ", "_"): times[kind] / times["plain"] if kind in times else None
            for kind in steps.kinds()[1:]
        },
        **{f"{kind}_peak_mb": _megabytes(_usual_peak(functions[kind], device)) for kind in own},
        **row,
    }


def _bands(workload: steps.Workload, seconds: float, device: torch.device) -> dict[str, Any]:
    functions = {f"{bands}_bands": workload.banded_step(bands) for bands in (1, 2, 4, 8, 16)}
    times = measure.interleaved(functions, seconds, device)
    usual = times.pop("1_bands")
    return {"dp_sgd_ms": 1e3 * usual, **{name: own / usual for name, own in times.items()}}


def _trainer_cases(suite: str, device: str) -> dict[str, Callable[..., Any]]:
    """Each makes its own row. Their imports are slow, and TRL is optional."""
    if suite == "methods":
        from . import methods

        return {name: partial(methods.compare, name) for name in methods.CASES}
    from . import language

    cases = language.CASES if device == "cpu" else language.GPU_CASES
    return {name: partial(language.compare, case) for name, case in cases.items()}


def run(
    suite: str, only: str = "", seconds: float = 2.0, *, compiled: bool = True, device: str = "cpu"
) -> dict[str, Any]:
    cases = SUITES.get(suite) or _trainer_cases(suite, device)
    chosen: dict[str, Callable[..., Any]] = {
        name: make for name, make in cases.items() if only in name
    }
    if not chosen:
        raise ValueError(f"no case contains {only!r}: the suite has {', '.join(cases)}")
    where = _dispatch.choose_device(device)
    if suite == "launches":
        return launches.run(list(chosen), where)
    peaks, results = measure.ceilings(where), []
    for name, make in chosen.items():
        print(f"timing {name}", file=sys.stderr)
        torch.manual_seed(0)
        if suite not in SUITES:
            results.append({"case": name, **make(seconds, where)})
            continue
        with where:
            case = make()
        row = (
            _op(case, seconds, compiled, peaks, where)
            if isinstance(case, ops.Case)
            else (_bands if suite == "bands" else _step)(case, seconds, where)
        )
        results.append({"case": name, **row})
    return {
        "processor": measure.processor(where),
        "backend": _dispatch.describe(where),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "memory_gb_per_s": peaks["bytes"] / 1e9,
        "gflops": peaks["flops"] / 1e9,
        "results": results,
    }


def table(result: dict[str, Any]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.3g}" if value < 100 else f"{value:.0f}"
        return "-" if value is None else str(value)

    def columns_of(row: dict[str, Any]) -> list[str]:
        return [name for name in row if name != "failed"]

    lines = [
        ", ".join(f"{name} {cell(value)}" for name, value in result.items() if name != "results")
    ]
    for columns, alike in itertools.groupby(result["results"], columns_of):
        rows = [columns, *[[cell(row[name]) for name in columns] for row in alike]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    failures = [
        (row["case"], *item) for row in result["results"] for item in row.get("failed", {}).items()
    ]
    return "\n".join(lines + [f"{case}: {rival} failed: {why}" for case, rival, why in failures])
