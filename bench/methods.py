"""What PD-SGD, CMIM, PKD and InfoScissors cost: the figures of docs/benchmarks.md.

python bench/methods.py [CASE...]
"""

import copy
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import privkernels as pk
from privkernels import models
from privkernels.bench.measure import interleaved, peak_bytes
from privkernels.methods.registry import method_of, prepare
from privkernels.training.setup import Given

CPU, SECONDS = torch.device("cpu"), 15


def built(name: str, classes: int = 10) -> nn.Module:
    return models.build(name, (3, 32, 32), classes).module


def stepper(model: nn.Module, loss: Callable[[], Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def over_plain(
    model: nn.Module, x: Tensor, y: Tensor, loss: Callable[[], Tensor]
) -> dict[str, float]:
    twin = copy.deepcopy(model)
    steps = {
        "plain": stepper(twin, lambda: F.cross_entropy(twin(x), y)),
        "own": stepper(model, loss),
    }
    times = interleaved(steps, SECONDS, CPU)
    return {"plain_ms": 1e3 * times["plain"], "over_plain": times["own"] / times["plain"]}


def attempter(model: nn.Module, loss: Any, records: int, **settings: Any) -> Callable[[], Any]:
    """Attempts that all pass, after as many gradients as the threshold."""
    inner = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-3, momentum=0.9)
    optimizer = pk.PDSGD(
        inner, model, records=records, attempts=10**6, sigma=0.01, gamma=1e12, **settings
    )
    return partial(optimizer.step, loss)


def pdsgd() -> dict[str, float]:
    model, x, y = built("wrn-16-4"), torch.randn(256, 3, 32, 32), torch.randint(10, (256,))
    passes: list[float] = []

    def loss(rows: Tensor) -> Any:
        start = time.perf_counter()
        yield F.cross_entropy(model(x[rows]), y[rows])  # resumed after its backward pass
        passes.append(time.perf_counter() - start)

    step = attempter(model, loss, 256, batch_size=32, threshold=3)
    step()
    passes.clear()
    start = time.perf_counter()
    for _ in range(5):
        step()
    total = time.perf_counter() - start
    return {"attempt_ms": 200 * total, "share_outside_passes": 1 - sum(passes) / total}


def pdsgd_groups() -> dict[str, float]:
    model = models.build("mlp", (446,), 30).module
    x, y = torch.randn(4096, 446), torch.randint(30, (4096,))

    def loss(rows: Tensor) -> Tensor:
        return F.cross_entropy(model(x[rows]), y[rows])

    make = partial(attempter, model, loss, 4096, batch_size=128, threshold=8)
    times = interleaved({f"group_{n}_ms": make(group=n) for n in (1, 4, 8)}, 5, CPU)
    return {name: 1e3 * seconds for name, seconds in times.items()}


def cmim() -> dict[str, float]:
    model, x, y = built("resnet20", 100), torch.randn(128, 3, 32, 32), torch.randint(100, (128,))
    loss = pk.CMIMLoss(100)
    return over_plain(model, x, y, lambda: loss(model(x), y))


def cmim_memory() -> dict[str, float]:
    def run() -> None:
        loss = pk.CMIMLoss(1000)
        for _ in range(3):
            loss(torch.randn(256, 1000, requires_grad=True), torch.randint(1000, (256,))).backward()

    return {"peak_mb": (peak_bytes(run, CPU) or 0) / 1e6}


def pkd_probe() -> dict[str, float]:
    """Variances, masks, CKA and linear probes, on 25,000 samples."""
    x = torch.randint(256, (25_000, 3, 32, 32), dtype=torch.uint8).numpy()
    y = torch.arange(25_000).numpy() % 100
    config = pk.PKDConfig(model="cnn", teacher="resnet8", probe_per_class=250, micro_batch_size=128)
    setup = prepare(config, Given(None, (x, y), (x[:100], y[:100]), built("resnet8", 100)))
    method: Any = method_of(config).trainer(setup.config, setup.train).objective
    start = time.perf_counter()
    peak = peak_bytes(lambda: (method.meet_teacher(), method._make_plan()), CPU) or 0
    return {"peak_mb": peak / 1e6, "seconds": time.perf_counter() - start}


def infoscissors() -> dict[str, float]:
    model, x, y = built("resnet18"), torch.randn(32, 3, 32, 32), torch.randint(10, (32,))
    loss = pk.InfoScissorsLoss(pk.SplitModel(model, x), lambda_d=0.3, lambda_l=0.1)
    return over_plain(model, x, y, lambda: loss(x, y))


CASES = {f.__name__: f for f in (pdsgd, pdsgd_groups, cmim, cmim_memory, pkd_probe, infoscissors)}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        print(json.dumps({"case": case, **CASES[case]()}), flush=True)
