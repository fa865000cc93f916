"""Tests and times the package on a GPU, offline and within a deadline. `make gpu-check` runs it.

First the tests, a trainer run and every benchmark's compilation share the cores and the card. Then
each benchmark is timed alone. With --device cpu it rehearses all this on tiny cases.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RESULTS = "GPU_CHECK_RESULTS"  # names the file to which every process adds its lines
TIMED = ("bandwidth", "gpt-2, 128 tokens", "vit-b", "llama 1b, lora", "gpt-2, 1024 tokens")
RUNS = (  # of gpu_runs.py, the shortest first
    "run: mlp", "run: gpt-2, 128 tokens", "run: roberta, padded", "run: vit-b", "run: resnet-50",
    "run: wrn-16-4", "run: gpt-2, 1024 tokens", "run: llama 1b, lora", "run: llama 1b",
)  # fmt: skip
OPS = ("ops, float32", "ops, bfloat16")  # of gpu_ops.py
LANGUAGE = ("sft: 1b, lora", "sft: 8b, lora")  # of gpu_language.py
JOBS = ("tests", "trainer", "sanitizer", *OPS, *TIMED, "methods", *LANGUAGE, *RUNS)
TIMING_SHARE = 0.6  # of the deadline
GOOD = ("ok", "passed", "skipped")

Record = dict[str, Any]


def report(job: str, what: str, status: str, **details: Any) -> None:
    line = json.dumps({"job": job, "what": what, "status": status, **details}) + "\n"
    with Path(os.environ[RESULTS]).open("ab", buffering=0) as results:
        results.write(line.encode())  # in one write, so that lines do not interleave


def records() -> list[Record]:
    return [json.loads(line) for line in Path(os.environ[RESULTS]).read_text().split("\n")[:-1]]


# This module is also pytest's plugin.


def pytest_collection_modifyitems(items: list[Any]) -> None:
    """tests/gpu goes first, then the op tests of the GPU's back ends. Those are mixed, so that a
    cut-off spares no family, and the workers seldom compile the same kernel at once."""

    def backend(item: Any) -> str | None:
        return item.callspec.params.get("backend") if hasattr(item, "callspec") else None

    own = [item for item in items if item.path.parent.name == "gpu"]
    others = [item for item in items if item not in own and backend(item) in ("triton", "cuda")]
    items[:] = own + random.Random(0).sample(others, len(others))


def pytest_collection_finish(session: Any) -> None:
    if os.environ.get("PYTEST_XDIST_WORKER", "gw0") == "gw0" and session.items:
        report("tests", "collected", "ok", count=len(session.items))


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        _report_test(report)


def pytest_collectreport(report: Any) -> None:
    if not report.passed:
        _report_test(report)


def _report_test(test: Any) -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ:
        why = {} if test.passed else {"why": test.longreprtext[-3000:]}
        report("tests", test.nodeid, test.outcome, **why)


class Check:
    def __init__(self, device: str, out: Path, seconds: float) -> None:
        self.device, self.out, self.real = device, out, device != "cpu"
        self.start, self.seconds = time.monotonic(), seconds
        self.cores = len(os.sched_getaffinity(0))
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self.paths = [ROOT, ROOT / "bench"]
        out.mkdir(parents=True, exist_ok=True)
        for name in ("results.jsonl", "log.txt"):
            (out / name).write_text("")
        os.environ[RESULTS] = str(out / "results.jsonl")

    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def launch(self, job: str, *command: Any) -> None:
        paths = [*map(str, self.paths), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1",
            "TEST_DEVICE": self.device, "MAX_JOBS": str(self.cores), "HF_HUB_OFFLINE": "1",
        }  # fmt: skip
        with (self.out / "log.txt").open("ab") as log:
            self.running[job] = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log,
                start_new_session=True,
            )  # fmt: skip

    def wait(self, jobs: list[str], until: float, *, or_ready: bool = False) -> None:
        """Stops those that have not ended by then, or with `or_ready` are not ready to be timed."""
        while jobs := [job for job in jobs if job in self.running]:
            ready = {record["job"] for record in records() if record["what"] == "ready"}
            jobs = [job for job in jobs if not (or_ready and job in ready)]
            for job in jobs:
                if self.running[job].poll() is not None or self.elapsed() > until:
                    self.end(job)
            self.summarise()
            time.sleep(0.25)

    def end(self, job: str) -> None:
        process = self.running.pop(job)
        code = process.poll()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with its workers and compilers
        process.communicate()
        status = "timed out" if code is None else "failed" if code else "ok"
        why = {"why": f"exit code {code}: see log.txt"} if code else {}
        report(job, "ended", status, at_second=round(self.elapsed()), **why)

    def prepare(self, wheels: Path, scratch: str) -> None:
        if found := sorted(wheels.glob("*.whl")):
            self.paths.append(Path(scratch))
            options = "--quiet", "--no-index", "--no-deps", "--target", scratch
            self.launch("wheels", sys.executable, "-m", "pip", "install", *options, *found)
        if self.real:
            self.launch("build", sys.executable, "python/build_native.py")
            if not shutil.which(os.environ.get("NVCC", "nvcc")):
                report("build", "CUDA module", "missing", why="no nvcc: only Triton is checked")
        self.wait(["wheels", "build"], 0.3 * self.seconds)

    def run(self, jobs: list[str]) -> None:
        pytest = sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"
        for job in jobs:
            if job == "tests":
                self.launch(job, *pytest, "-p", "gpu_check", *self._tests())
            elif job in OPS:
                self.launch(job, sys.executable, "bench/gpu_ops.py", job, self.device)
            elif job == "methods":
                self.launch(job, sys.executable, "bench/gpu_methods.py", job, self.device)
            elif job in RUNS:
                self.launch(job, sys.executable, "bench/gpu_runs.py", job, self.device)
            elif job in LANGUAGE:
                self.launch(job, sys.executable, "bench/gpu_language.py", job, self.device)
            elif job != "sanitizer":
                self.launch(job, sys.executable, "bench/gpu_jobs.py", job, self.device)
            elif sanitizer := self.real and shutil.which("compute-sanitizer"):
                tests = "tests/gpu/test_limits.py", "-k", "misaligned and float32"
                self.launch(job, sanitizer, "--error-exitcode=1", *pytest, *tests)
            else:
                report(job, "memcheck", "missing", why="it needs a GPU and compute-sanitizer")
        self.wait(jobs, (1 - TIMING_SHARE) * self.seconds, or_ready=True)
        for left, job in zip(range(len(self.running), 0, -1), list(self.running), strict=True):
            with contextlib.suppress(BrokenPipeError):
                os.write(self.running[job].stdin.fileno(), b"\n")  # type: ignore[union-attr]
            share = min(1, 1.5 / left)  # most need less than theirs
            self.wait([job], self.elapsed() + share * (self.seconds - self.elapsed()))

    def _tests(self) -> list[str]:
        if not self.real:
            return ["tests/gpu/test_graphs.py", "-k", "stepped_on_again"]
        chosen = ["tests/gpu", "tests/ops"]
        if not importlib.util.find_spec("xdist"):
            report("tests", "pytest-xdist", "missing", why="the tests run on one core")
            return chosen
        # Every worker holds a CUDA context, and takes its turns on the card.
        return [*chosen, "-n", str(max(1, min(12, self.cores - 3))), "--maxschedchunk=1"]

    def summarise(self) -> str:
        found = records()
        tests = Counter(r["status"] for r in found if r["job"] == "tests" and "::" in r["what"])
        lines = []
        for record in sorted(found, key=lambda r: JOBS.index(r["job"]) if r["job"] in JOBS else -1):
            job, what, status = (record.pop(key) for key in ("job", "what", "status"))
            if what == "collected":
                unrun = record.pop("count") - tests.total()
                what, record = "in all", {**tests, "not run": max(0, unrun)}
                status = "failed" if tests["failed"] else "incomplete" if unrun > 0 else "ok"
            elif status in GOOD and ("::" in what or what in ("ready", "ended")):
                continue
            record.pop("kernels", None)
            why = record.pop("why", "").strip().split("\n")[-1][:200]
            figures = ", ".join(f"{key} {value}" for key, value in record.items())
            lines.append(f"{status:10} {job}: {what}  {figures} {why}".rstrip())
        (self.out / "summary.txt").write_text(text := "\n".join(lines) + "\n")
        return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help="a folder for results")
    parser.add_argument("--seconds", type=float, default=1500, help="the deadline")
    parser.add_argument("--only", nargs="+", default=JOBS, choices=(*JOBS, "runs"), metavar="JOB")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels", help="of missing packages")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    check = Check(args.device, args.out.resolve(), args.seconds)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            check.prepare(args.wheels.resolve(), scratch)
            named = (job for name in args.only for job in (RUNS if name == "runs" else [name]))
            check.run(list(dict.fromkeys(named)))
        finally:
            for job in list(check.running):
                check.end(job)
            print(check.summarise(), end="")
    sys.exit(any(record["status"] not in GOOD for record in records()))


if __name__ == "__main__":
    main()
