"""One job of gpu_check.py: `gpu_jobs.py JOB DEVICE`.

A timed job first compiles its kernels on a small case and frees the card. It is timed once a line
arrives on its input.
"""

import contextlib
import copy
import gc
import importlib
import os
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from gpu_check import report
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader, TensorDataset

import privkernels as pk
from privkernels.bench import measure, models
from privkernels.bench.steps import Workload
from privkernels.ops import _dispatch, clipping
from privkernels.ops._gpu.capture import GraphRecorder

STEP_GOAL, BANDWIDTH_GOAL, ACCURACY_GOAL = 1.15, 0.85, 0.8
JOB, DEVICE = sys.argv[1], torch.device(sys.argv[2])
REAL = DEVICE.type == "cuda"
TINY = {
    "gpt-2": partial(models.gpt2, 3, 8, width=8, heads=2, vocabulary=32),
    "vit": partial(models.vit, 3, side=32, width=8, heads=2),
    "llama": partial(models.llama, 3, 8, width=16, depth=1, vocabulary=32, lora=2),
}


@contextlib.contextmanager
def attempt(what: str, failure: str = "failed") -> Iterator[None]:
    """One part's failure must not cost the others' results."""
    try:
        yield
    except ModuleNotFoundError as error:
        report(JOB, what, "missing", why=f"{error.name} is not installed")
    except Exception:
        report(JOB, what, failure, why=traceback.format_exc()[-3000:])


def verdict(met: bool) -> str:
    return "ok" if met or not REAL else "missed"


def free_the_card() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def await_turn() -> None:
    free_the_card()
    report(JOB, "ready", "ok")
    if not sys.stdin.readline():
        sys.exit("the check has ended")


def trainer() -> None:
    with attempt("dpsgd on digits"), tempfile.TemporaryDirectory() as folder:
        config = pk.DPSGDConfig(
            epsilon=3, device=DEVICE.type, bfloat16=REAL, out=f"{folder}/run",
            **({} if REAL else {"epochs": 1, "accountant": "rdp"}),
        )  # fmt: skip
        metrics = pk.train(config)
        accuracy, epsilon = round(metrics["test_accuracy"], 3), round(metrics["epsilon"], 3)
        status = verdict(accuracy >= ACCURACY_GOAL and epsilon <= 3)
        report(
            JOB, "dpsgd on digits", status, accuracy=accuracy, goal=ACCURACY_GOAL, epsilon=epsilon
        )


def streams(width: int, dtype: torch.dtype) -> dict[str, tuple[Callable[[], Any], int]]:
    """Each op, and the bytes that it must move."""
    rows = torch.randn(64, width, dtype=dtype, device=DEVICE)
    parts = [part.contiguous() for part in rows.view(64, 128, -1).unbind(1)]
    factors, row = torch.rand(64, dtype=torch.float64, device=DEVICE), rows[0].nbytes
    noisy, seed, values = rows[0].clone(), rows[1].clone(), rows.flatten().clone()
    return {
        "norms": (partial(clipping.sq_norms, [rows]), 64 * row),
        "weighted sum": (partial(clipping.weighted_sums, [rows], factors), 64 * row + 4 * width),
        "clip and noise": (partial(pk.ops.clip_and_noise, rows, 1.0, 1.0), 129 * row),
        "the same in 128 tensors": (partial(pk.ops.clip_and_noise, parts, 1.0, 1.0), 129 * row),
        "log ratios": (partial(pk.ops.plausible_count, noisy, seed, rows, 1.0, 1.0), 66 * row),
        "noise": (partial(pk.ops.add_noise_, values, 1.0), 128 * row),
    }


def each_stream(width: int) -> Iterator[tuple[str, Callable[[], Any], int]]:
    for backend in filter(partial(_dispatch._takes, device=DEVICE), ("cuda", "triton", "cpu")):
        os.environ["PRIVKERNELS_BACKEND"] = backend
        for dtype in (torch.float32, torch.bfloat16):
            for name, (op, moved) in streams(width, dtype).items():
                yield f"{name}, {str(dtype).removeprefix('torch.')}, {backend}", op, moved


def seconds_each(op: Callable[[], Any], seconds: float) -> float:
    """In runs of eight, so that the host prepares each launch while the card runs the last."""

    def run() -> None:
        for _ in range(8):
            op()

    return measure.interleaved({"": run}, seconds, DEVICE)[""] / 8


def bandwidth() -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    for name, op, _ in each_stream(2**12):
        with attempt(name):
            op()
    await_turn()
    width, seconds = (2**23, 0.1) if REAL else (2**12, 0)
    source, target = torch.randn(2, 32 * width, device=DEVICE)
    ceiling = 2 * source.nbytes / seconds_each(partial(target.copy_, source), 3 * seconds)
    about = {"device": measure.processor(DEVICE), "torch": torch.__version__}
    report(JOB, "copy", "ok", gb_per_s=round(ceiling / 1e9), **about)
    for name, op, moved in each_stream(width):
        with attempt(name):
            share = moved / seconds_each(op, seconds) / ceiling
            met = verdict(share >= BANDWIDTH_GOAL)
            report(JOB, name, met, share_of_copy=round(share, 3), goal=BANDWIDTH_GOAL)


class Bare(nn.Module):
    """Returns the logits alone. Opacus needs GPT-2's `positions` once for each row."""

    def __init__(self, workload: models.Logits, *, positions: bool = False) -> None:
        super().__init__()
        self.model, self.autocast = workload.model, workload.autocast
        self.positions = positions and workload.model.config.model_type == "gpt2"

    def forward(self, x: Tensor) -> Tensor:
        extra = {}
        if self.positions:
            extra["position_ids"] = torch.arange(x.shape[1], device=x.device).repeat(len(x), 1)
        with torch.autocast(x.device.type, self.autocast):
            return self.model(x, **extra).logits


def losses(model: nn.Module, batch: Any) -> Tensor:
    logits, targets = model(batch[0]), batch[1]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        each = F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none")
    return each.view(len(targets), -1).mean(1)


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-3)


def for_capture(workload: models.Logits) -> Bare:
    """Under capture transformers makes a mask even for rows with no padding, and attention takes a
    slower kernel. It makes none for an implementation that it does not know."""
    from transformers import AttentionInterface

    AttentionInterface.register("unmasked", AttentionInterface()["sdpa"])
    model = copy.deepcopy(Bare(workload))
    model.model.set_attn_implementation("unmasked")
    return model


def graphed_plain(workload: models.Logits) -> Callable[[], Any]:
    model = for_capture(workload)
    optimizer = sgd(model)

    def step() -> None:
        losses(model, (workload.x, workload.y)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    replay = GraphRecorder(workload.x.device).record(step)
    return lambda _kept=step: replay()  # a graph does not keep its weights alive


def graphed_private(workload: models.Logits) -> Callable[[], Any]:
    model, size = for_capture(workload), len(workload.x)
    _, optimizer, loader = pk.PrivacyEngine().make_private(
        module=model,
        optimizer=sgd(model),
        data_loader=DataLoader(TensorDataset(workload.x, workload.y), size),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,
    )
    step, batch = optimizer.graphed(partial(losses, model), size), next(iter(loader))
    for _ in range(8):
        step(batch)
        if step.replays:
            return partial(step, batch)
    raise RuntimeError("eight steps ran eagerly")


def build(examples: int | None = None) -> models.Logits:
    torch.manual_seed(0)
    make = models.MODELS[JOB] if REAL else next(TINY[key] for key in TINY if JOB.startswith(key))
    with DEVICE:
        workload: Any = make()
    workload.x, workload.y = workload.x[:examples], workload.y[:examples]
    return workload


def step_of(workload: models.Logits, kind: str) -> Callable[[], Any]:
    if kind.startswith("graphed"):
        return (graphed_plain if kind == "graphed plain" else graphed_private)(workload)
    if kind.startswith("opacus"):
        return Workload(Bare(workload, positions=True), workload.x, workload.y).step(kind)
    return workload.step(kind)


def kernel_times(step: Callable[[], Any]) -> dict[str, list[float]]:
    """Each kernel's milliseconds and launches in a step, the longest first. A secretly checked
    step takes longer, so this is the quickest of three."""
    steps = []
    for _ in range(3):
        with profile(activities=[ProfilerActivity.CUDA]) as record:
            step()
            torch.cuda.synchronize()
        times: dict[str, list[float]] = defaultdict(list)
        for event in record.profiler.kineto_results.events():
            if event.device_type() == torch.autograd.DeviceType.CUDA:
                times[event.name()[:160]].append(event.duration_ns() / 1e6)
        steps.append(sorted(times.items(), key=lambda item: -sum(item[1])))
    quickest = min(steps, key=lambda kernels: sum(sum(each) for _, each in kernels))
    return {name: [round(sum(each), 3), len(each)] for name, each in quickest}


def report_kernels(kind: str, step: Callable[[], Any]) -> None:
    if REAL:
        kernels = kernel_times(step)
        busy = round(sum(ms for ms, _ in kernels.values()), 2)
        report(JOB, f"{kind}'s kernels", "ok", ms=busy, kernels=kernels)


def compare(plain: Callable[[], Any], kind: str, step: Callable[[], Any]) -> None:
    times = measure.interleaved({"plain": plain, kind: step}, 2 * REAL, DEVICE)
    ratio, own = times[kind] / times["plain"], not kind.startswith("opacus")
    report(
        JOB, kind, verdict(ratio <= STEP_GOAL or not own), times_plain=round(ratio, 3),
        **({"goal": STEP_GOAL} if own else {}),
        ms=round(1e3 * times[kind], 2), plain_ms=round(1e3 * times["plain"], 2),
    )  # fmt: skip


def steps() -> None:
    warnings.filterwarnings("error", ".*one example at a time")
    with attempt("compilation"):
        build(3).step("private")()
    with contextlib.suppress(ImportError):
        importlib.import_module("opacus")  # which takes seconds
    await_turn()
    with attempt("plain"):
        workload = build()
        own = {"plain": workload.step("plain")}
        with attempt("private"):
            own["private"] = step_of(workload, "private")
            compare(own["plain"], "private", own["private"])
        with attempt("graphed private"):
            if REAL:  # against a plain step that is also graphed
                for kind in ("graphed private", "graphed plain"):
                    own[kind] = step_of(workload, kind)
                compare(own["graphed plain"], "graphed private", own["graphed private"])
        for kind in ("opacus hooks", "opacus ghost"):
            free_the_card()
            # Opacus's own limits, and its appetite for memory, are no fault of ours.
            with attempt(kind, "skipped"):
                compare(own["plain"], kind, step_of(workload, kind))
        free_the_card()
        for kind, step in own.items():  # last, since the profiler slows all later launches
            report_kernels(kind, step)


if __name__ == "__main__":
    {"trainer": trainer, "bandwidth": bandwidth}.get(JOB, steps)()
