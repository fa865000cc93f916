"""What the checks cost over a run of 500 steps in a user's own loop.

    python bench/checks.py [NAME ...]

It times the probe, the replays and the keeping of the record, inside one run, against the rest.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import privkernels as pk
from privkernels.bench import steps
from privkernels.dp import loader
from privkernels.dp.checks.probe import planner
from privkernels.dp.checks.replay import check
from privkernels.dp.checks.tape import trace, tracked
from privkernels.dp.model import loop, private_model

STEPS, BATCHES = 500, 20
PARTS: dict[str, list[tuple[Any, str]]] = {
    "probe": [(planner.Planner, "probe")],
    "replays": [(check.Check, "reduction"), (check.Check, "independence")],
    "record": [
        (loader, "identified"),
        (tracked, "new_node"),
        (loop.Loop, "begin"),
        (loop.Loop, "end"),
        (loop.Loop, "_leaves"),
        *((trace.Trace, name) for name in ("__init__", "signature", "origin", "spend")),
        (private_model.PrivateModel, "check_state"),
    ],
}
seconds: Counter[str] = Counter()
running: list[str] = []


def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        running.append(part)
        start = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            running.pop()
            seconds[part] += 0 if running else time.perf_counter() - start

    return run


class Text(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(8192, 128), nn.Linear(128, 2)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)
        )

    def forward(self, ids: Tensor) -> Tensor:
        x = self.words(ids)
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=ids == 0)
        return self.head(x[:, 0])


def padded(records: list[tuple[Tensor, int]]) -> tuple[Tensor, Tensor]:
    ids, labels = zip(*records, strict=True)
    return pad_sequence(list(ids), batch_first=True), torch.tensor(labels)


def workload(name: str) -> tuple[nn.Module, DataLoader]:
    if name == "padded text":
        lengths = torch.empty(64 * BATCHES).log_normal_(2.5, 0.5).clamp(2, 64).long().tolist()
        texts = [(torch.randint(1, 8192, (n,)), n % 2) for n in lengths]
        return Text(), DataLoader(texts, 64, collate_fn=padded)  # type: ignore[arg-type]
    parts = [steps.SMALL[name]() for _ in range(BATCHES)]
    records = [record for part in parts for record in zip(part.x, part.y, strict=True)]
    return parts[0].model, DataLoader(records, len(parts[0].x))  # type: ignore[arg-type]


def main() -> None:
    for part, places in PARTS.items():
        for owner, method in places:
            setattr(owner, method, timed(part, getattr(owner, method)))
    for index, name in enumerate(["mlp", *(sys.argv[1:] or ["mlp", "padded text", "vit"])]):
        model, batches = workload(name)
        model, optimizer, batches = pk.PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=1e-2),
            data_loader=batches,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
        )
        seconds.clear()
        start = time.perf_counter()
        for _ in range(STEPS // BATCHES if index else 1):  # the first pays for torch's imports
            for x, y in batches:
                optimizer.zero_grad()
                F.cross_entropy(model(x).flatten(0, -2), y.flatten()).backward()
                optimizer.step()
        rest = time.perf_counter() - start - seconds.total()
        shares = ", ".join(f"{part} {seconds[part] / rest:.2%}" for part in PARTS)
        if index:
            print(f"{name}: {rest / STEPS * 1e3:.1f} ms a step; {shares}")


if __name__ == "__main__":
    main()
