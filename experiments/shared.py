"""What the experiments share: runs that are kept, so a command can go on, and Markdown tables."""

import json
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import privkernels as pk
from privkernels.methods.registry import method_of, prepare
from privkernels.runtime import storage


def trained(config: Any) -> dict[str, Any]:
    """The metrics of the run in `config.out`, trained now unless it is there, with its CPU time."""

    def train() -> dict[str, Any]:
        config.resume, start = True, time.process_time()
        return pk.train(config) | {"seconds": time.process_time() - start}

    return kept(Path(config.out, "private/experiment.json"), train)


def in_memory(config: Any) -> dict[str, Any]:
    """A run's accuracy and the CPU time of its training, with no folder and no curves."""
    setup = prepare(config)
    method, start = method_of(setup.config), time.process_time()
    trainer = method.trainer(setup.config, setup.train).fit()
    found = {"seconds": time.process_time() - start, **trainer.rule.observed()}
    for name, task in setup.held_out.items():
        found[f"{name}_accuracy"] = task.score(method.outputs(setup.config, task))
    return found


def name_of(*parts: Any, **settings: Any) -> str:
    """For a file."""
    words = [*parts, *(f"{key}={value}" for key, value in sorted(settings.items()))]
    return "-".join(str(word).rpartition("/")[2].rpartition(":")[2] for word in words)


def kept(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        result = json.dumps(compute())
        path.parent.mkdir(parents=True, exist_ok=True)
        storage.write_atomically(path, result.encode(), 0o644)
    return json.loads(path.read_text())


def cifar_subset(source: Path, target: Path, rows: slice, side: int = 32) -> str:
    """Some images of an .npz file with x and y, averaged down to `side` pixels."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with np.load(source) as arrays:
            x, y, factor = arrays["x"][rows], arrays["y"][rows], 32 // side
        small = x.reshape(len(x), side, factor, side, factor, 3).mean((2, 4)).round()
        np.savez(target, x=small.astype(np.uint8), y=y)
    return str(target)


def network(name: str) -> str:
    return f"{Path(__file__).resolve().with_name('networks.py')}:{name}"


def spread(rows: Sequence[dict[str, Any]], key: str, scale: float = 100, digits: int = 1) -> str:
    """The mean and standard deviation over seeds."""
    values = [row[key] * scale for row in rows]
    text = f"{statistics.mean(values):.{digits}f}"
    return f"{text} ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else text


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)
