"""What the experiments share: runs that are kept, so a command can go on, and Markdown tables."""

import json
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import privkernels as pk


def trained(config: Any) -> dict[str, Any]:
    """The metrics of the run in `config.out`, trained now unless it is there, with its CPU time."""

    def train() -> dict[str, Any]:
        config.resume, start = True, time.process_time()
        return pk.train(config) | {"seconds": time.process_time() - start}

    return kept(Path(config.out, "private/experiment.json"), train)


def kept(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def cifar_subset(source: Path, target: Path, count: int, side: int = 32) -> str:
    """The first `count` images of an .npz file with x and y, averaged down to `side` pixels."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with np.load(source) as arrays:
            x, y, factor = arrays["x"][:count], arrays["y"][:count], 32 // side
        small = x.reshape(len(x), side, factor, side, factor, 3).mean((2, 4)).round()
        np.savez(target, x=small.astype(np.uint8), y=y)
    return str(target)


def spread(rows: Sequence[dict[str, Any]], key: str, scale: float = 100, digits: int = 1) -> str:
    """The mean and standard deviation over seeds."""
    values = [row[key] * scale for row in rows]
    text = f"{statistics.mean(values):.{digits}f}"
    return f"{text} ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else text


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)
