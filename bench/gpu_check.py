"""Everything worth knowing from a few minutes on a GPU, in one JSON file. `make gpu-check` runs it.

It needs no network and no installation: only torch, Triton, numpy, pytest, pytest-benchmark,
pybind11 and ninja. With --device cpu it rehearses every stage on a few cases.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
BENCH = "import json; from privkernels.bench.run import run; print(json.dumps(run({})))"


def stage(command: list[str], seconds: int, **environment: str) -> dict[str, Any]:
    start = time.perf_counter()
    try:
        done = subprocess.run(
            command, cwd=ROOT, env=os.environ | environment, timeout=seconds, check=False,
            capture_output=True, text=True,
        )  # fmt: skip
        result: dict[str, Any] = {
            "exit_code": done.returncode,
            "output": (done.stdout + done.stderr)[-6000:],
        }
        if not done.returncode and done.stdout.startswith("{"):
            result["output"] = json.loads(done.stdout)
    except subprocess.TimeoutExpired as late:
        result = {
            "exit_code": "timed out",
            "output": (late.stdout or b"").decode(errors="replace")[-6000:],
        }
    return {**result, "seconds": round(time.perf_counter() - start, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    args = parser.parse_args()
    real, python = args.device != "cpu", sys.executable
    pytest = [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]

    def tests(seconds: int, *options: str, prefix: tuple[str, ...] = ()) -> dict[str, Any]:
        return stage([*prefix, *pytest, *options], seconds, TEST_DEVICE=args.device)

    def bench(
        seconds: int, suite: str, only: str, compiled: bool, backend: str = ""
    ) -> dict[str, Any]:
        call = f"{suite!r}, {only!r}, 0.3, compiled={compiled}, device={args.device!r}"
        return stage(
            [python, "-c", BENCH.format(call)], seconds, PRIVKERNELS_BACKEND=backend if real else ""
        )

    op_tests = "(triton or cuda) and not stepped and not offset" if real else "triton and worked"
    sanitizer = shutil.which("compute-sanitizer") if real else None
    # The limits add up to under eight minutes.
    stages = {
        "build": lambda: stage([python, "python/build_native.py"], 60 if real else 600),
        "step tests": lambda: tests(45 if real else 600, "tests/gpu"),
        "ops": lambda: bench(60, "ops", "" if real else "cmi", compiled=real),
        "gpt-2 step": lambda: bench(
            45, "large" if real else "awkward", "gpt-2" if real else "3x17", False
        ),
        "op tests": lambda: tests(130, "tests/ops", "-k", op_tests),
        "steps": lambda: bench(40 if real else 600, "steps", "" if real else "mlp", False),
        "ops on triton alone": lambda: bench(
            25, "ops", "2^2" if real else "noise", False, "triton"
        ),
        "compute-sanitizer": lambda: tests(
            60,
            "tests/ops/test_clipping.py",
            "-k",
            "mixed",
            prefix=(sanitizer or "", "--error-exitcode=1"),
        ),
    }
    results = {}
    for name, run in stages.items():
        skipped = name == "compute-sanitizer" and not sanitizer
        results[name] = (
            {"exit_code": 0, "output": "not available", "seconds": 0} if skipped else run()
        )
        print(
            f"{name}: exit {results[name]['exit_code']} in {results[name]['seconds']} s", flush=True
        )
        args.out.write_text(
            json.dumps(results, indent=1)
        )  # after each, so that a cut-off loses little
    sys.exit(any(result["exit_code"] for result in results.values()))


if __name__ == "__main__":
    main()
