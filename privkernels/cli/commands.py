"""The small commands. Each imports what it needs only when it runs."""

import importlib.util
import json
import platform
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from tyro.conf import Positional, arg

from .._version import __version__

GPU_MODULES = {"triton": "triton", "cuda": "privkernels._cuda"}


@dataclass(kw_only=True)
class Dialect:
    columns: str | None = None
    """Names for the columns of a file that has no header, separated by commas."""
    sheet: str | None = None
    """The sheet to read, if the workbook has several tables."""
    encoding: str | None = None
    """The encoding of a text file that is not UTF-8, such as cp1252."""
    decimal: Literal["point", "comma"] | None = None
    """The table's decimal mark, if its numbers are ambiguous."""
    dates: Literal["day-first", "month-first"] | None = None
    """How to read a date such as 01/02/2024, if the table's other dates do not settle it."""
    multiline: Literal["yes", "no"] | None = None
    """Whether quoted cells of a CSV file may contain line breaks, if that is ambiguous."""


@dataclass(kw_only=True)
class Describe(Dialect):
    """Drafts a file of what is public about the data, to review and pass as --schema."""

    data: Annotated[Positional[str], arg(metavar="PATH")]
    """The file or folder."""
    out: str | None = None
    """A file for the manifest, which is also printed."""
    epsilon: float | None = None
    """Spend this budget on learning the size, classes and ranges. Every run that uses the file then
    includes it in its own ε. Without it, only the header is read."""
    delta: float = 1e-5
    """The chance that the bound ε fails."""
    label: str | None = None
    """The column of labels."""
    unit: str | None = None
    """The column that identifies the person behind each row."""
    task: Literal["classify", "multilabel", "regress"] | None = None
    """What is predicted. By default what the labels suggest."""
    schema: str | None = None
    """A manifest of what is already known, to build on."""

    def run(self) -> dict[str, Any]:
        from ..deploy.describe import describe

        return describe(**vars(self))

    @staticmethod
    def render(result: dict[str, Any]) -> str:
        return json.dumps(result, indent=2, ensure_ascii=False)


@dataclass
class Bench:
    """Measures the time and memory of the ops and of DP-SGD steps, beside the alternatives."""

    suite: Literal[
        "ops", "awkward", "steps", "large", "overheads", "launches", "bands", "language", "methods"
    ] = "ops"
    """What to measure. `ops` and `awkward`: the ops at usual and at odd shapes. `steps` and
    `large`: training steps of small and large models. `overheads`: host time, and memory under
    checkpointing. `launches`: kernel launches and host syncs, on a simulated GPU unless --device is
    cuda. `bands`: correlated noise. `language`: TRL's SFTTrainer, with and without privacy.
    `methods`: a step of each published method's trainer, beside the one that it adds to."""
    only: str = ""
    """Run only the cases whose name contains this."""
    seconds: float = 2.0
    """Time spent timing each case."""
    no_compile: bool = False
    """Leave out torch.compile, which takes a while for each op."""
    device: str = "cpu"
    """cpu, cuda or cuda:N."""

    def run(self) -> dict[str, Any]:
        from ..bench.run import run

        return run(
            self.suite, self.only, self.seconds, compiled=not self.no_compile, device=self.device
        )

    @staticmethod
    def render(result: dict[str, Any]) -> str:
        from ..bench.run import table

        return table(result)


@dataclass
class Info:
    """Shows the versions, and the kernels that this machine uses."""

    def run(self) -> dict[str, Any]:
        import torch

        from ..ops import _dispatch, _native

        built = _native.built()
        return {
            "version": __version__,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "threads": torch.get_num_threads(),
            "backend": _dispatch.backend_name(torch.device("cpu")) if built else "reference",
            "isa": _native.instruction_set() if built else None,
            "available_isas": list(_native.instruction_sets()),
            "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
            "gpu_backends": [b for b, m in GPU_MODULES.items() if importlib.util.find_spec(m)],
            **({} if built else {"notice": _native.NOT_BUILT}),
        }
