"""Time and memory from a table's file to examples that are ready to train on, beside pandas' read.

Each figure is the median of interleaved runs, each in a new process, less what its imports took.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

sys.path.append(str(Path(__file__).parents[1] / "experiments"))
from visits import visits

FORMATS = {
    "csv": (lambda table, path: table.to_csv(path, index=False), pd.read_csv),
    "csv.gz": (lambda table, path: table.to_csv(path, index=False), pd.read_csv),
    "parquet": (pd.DataFrame.to_parquet, pd.read_parquet),
    "jsonl": (
        lambda table, path: table.to_json(path, orient="records", lines=True),
        lambda path: pd.read_json(path, lines=True),
    ),
    "xlsx": (lambda table, path: table.to_excel(path, index=False), pd.read_excel),
}


def reader(path: Path) -> Any:
    from privkernels import DPSGDConfig
    from privkernels.training.labelled import Labelled
    from privkernels.training.setup import Given

    return Labelled(DPSGDConfig(data=str(path), label="readmitted", unit="patient"), Given())


def ready(path: Path) -> object:
    """All that a private run does before it has a model: framing, preparation and encoding."""
    found = reader(path)
    return found.parse(found.prepare().manifest)


def resident(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def measure(load: Callable[[Path], object], warm_up: Path, path: Path) -> tuple[float, float]:
    load(warm_up)
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    load(path)
    return time.perf_counter() - start, resident("VmHWM") - before


def compare(ending: str, rows: int, repeats: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{name}.{ending}" for name in ("small", "table")]
        for path, size in zip(paths, (5000, rows), strict=True):
            FORMATS[ending][0](visits(size, size * 2 // 5, 0), path)
        runs: dict[str, list[list[float]]] = {"read": [], "ready": [], "pandas": []}
        for _ in range(repeats):
            for name, own in runs.items():
                command = [sys.executable, __file__, "--one", name, ending, *paths]
                own.append(json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL)))
    (read, _), (seconds, memory), (theirs, their_memory) = (
        map(statistics.median, zip(*own, strict=True)) for own in runs.values()
    )
    return (
        f"| {ending} | {rows:,} | {theirs:.2f} s | {read / theirs:.1f} | {seconds / theirs:.1f} | "
        f"{their_memory:.0f} MB | {memory / their_memory:.1f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    usual = "csv:500000 csv:5000000 parquet:500000 jsonl:100000 xlsx:20000"
    parser.add_argument("cases", nargs="*", default=usual.split(), metavar="FORMAT:ROWS")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        name, ending, *paths = args.one
        print(
            json.dumps(
                measure(
                    {"read": reader, "ready": ready, "pandas": FORMATS[ending][1]}[name],
                    *map(Path, paths),
                )
            )
        )
    else:
        print("| format | rows | pandas' time | read ÷ that | ready ÷ that | its memory | ÷ that |")
        print("| --- " * 7 + "|")
        for ending, rows in (case.split(":") for case in args.cases):
            print(compare(ending, int(rows), args.repeats), flush=True)
