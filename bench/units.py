"""A private step over people of one to four rows, against one over the same rows, in turns.

python bench/units.py
"""

import copy
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import privkernels as pk
from privkernels.bench import steps
from privkernels.bench.measure import interleaved


def step(workload: steps.Workload, *, people: bool) -> Callable[[], None]:
    model, rows = copy.deepcopy(workload.model), len(workload.x)
    units = (unit for unit in itertools.count() for _ in range(1 + unit % 4))
    model, optimizer, loader = pk.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1e-3),
        data_loader=DataLoader(TensorDataset(workload.x, workload.y), rows),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        units=list(itertools.islice(units, rows)) if people else None,
        rows_per_unit=4 if people else 1,
    )

    def run() -> None:
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x).flatten(0, -2), y.flatten()).backward()
            optimizer.step()

    return run


if __name__ == "__main__":
    for name, make in steps.SMALL.items():
        workload = make()
        rivals = {"rows": step(workload, people=False), "people": step(workload, people=True)}
        seconds = interleaved(rivals, 8, torch.device("cpu"))
        print(f"{name}: {seconds['people'] / seconds['rows']:.2f}")
