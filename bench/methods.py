"""What PD-SGD's groups, CMIM's centroids and PKD's probe cost: figures of docs/benchmarks.md.

python bench/methods.py [CASE...]
"""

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

CPU = torch.device("cpu")


def built(name: str, classes: int = 10) -> nn.Module:
    return models.build(name, (3, 32, 32), classes).module


def attempter(model: nn.Module, loss: Any, records: int, **settings: Any) -> Callable[[], Any]:
    """Attempts that all pass, after as many gradients as the threshold."""
    inner = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-3, momentum=0.9)
    optimizer = pk.PDSGD(
        inner, model, records=records, attempts=10**6, sigma=0.01, gamma=1e12, **settings
    )
    return partial(optimizer.step, loss)


def pdsgd_groups() -> dict[str, float]:
    model = models.build("mlp", (446,), 30).module
    x, y = torch.randn(4096, 446), torch.randint(30, (4096,))

    def loss(rows: Tensor) -> Tensor:
        return F.cross_entropy(model(x[rows]), y[rows])

    make = partial(attempter, model, loss, 4096, batch_size=128, threshold=8)
    times = interleaved({f"group_{n}_ms": make(group=n) for n in (1, 4, 8)}, 5, CPU)
    return {name: 1e3 * seconds for name, seconds in times.items()}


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


CASES = {f.__name__: f for f in (pdsgd_groups, cmim_memory, pkd_probe)}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        print(json.dumps({"case": case, **CASES[case]()}), flush=True)
