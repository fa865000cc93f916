"""The small commands. Each imports what it needs only when it runs."""

import json
import math
import platform
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from tyro.conf import Positional, arg

from .. import __version__


@dataclass(kw_only=True)
class Dialect:
    encoding: str | None = None
    """Of a text file that is not UTF-8, such as cp1252."""
    decimal: Literal["point", "comma"] | None = None
    """A table's decimal mark, where its numbers leave a doubt."""
    dates: Literal["day-first", "month-first"] | None = None
    """How to read 01/02/2024, where a table's other dates do not show it."""
    multiline: Literal["yes", "no"] | None = None
    """Whether a CSV file's quoted cells may hold line breaks, where its quotes leave a doubt."""


@dataclass(kw_only=True)
class Describe(Dialect):
    """Drafts a manifest of what is public about the data, to review and pass as --schema."""

    data: Annotated[Positional[str], arg(metavar="PATH")]
    out: str | None = None
    """A file for the manifest, which is also printed."""
    epsilon: float | None = None
    """Learn the size, classes and ranges with this budget, which every run on the manifest then
    includes. Without it, only the header is used."""
    delta: float = 1e-5
    label: str | None = None
    unit: str | None = None
    """The column that says whose a row is."""
    task: Literal["classify", "multilabel", "regress"] | None = None
    schema: str | None = None
    """What is already known."""

    def run(self) -> dict[str, Any]:
        from ..deploy.describe import describe

        return describe(**vars(self))

    @staticmethod
    def render(result: dict[str, Any]) -> str:
        return json.dumps(result, indent=2, ensure_ascii=False)


@dataclass
class Epsilon:
    """ε from the noise multiplier, or the noise multiplier from ε."""

    noise_multiplier: Annotated[float | None, arg(aliases=["--sigma"])] = None
    epsilon: float | None = None
    """The target, in place of --noise-multiplier."""
    delta: float = 1e-5
    sample_rate: float | None = None
    """Or give --batch-size and --dataset-size."""
    batch_size: int | None = None
    dataset_size: int | None = None
    steps: int | None = None
    """Or give --epochs."""
    epochs: float | None = None
    accountant: Literal["pld", "rdp"] = "pld"

    def run(self) -> dict[str, Any]:
        from ..dp import get_epsilon, get_noise_multiplier

        if (self.epsilon is None) == (self.noise_multiplier is None):
            raise ValueError("give either --noise-multiplier or --epsilon")
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either --steps or --epochs")
        if self.sample_rate is not None and self.batch_size is None:
            rate = self.sample_rate
        elif self.sample_rate is None and self.batch_size and self.dataset_size:
            rate = self.batch_size / self.dataset_size
        else:
            raise ValueError("give either --sample-rate, or --batch-size and --dataset-size")
        if not 0 < rate <= 1 or not 0 <= (self.epochs or 0) < math.inf:
            raise ValueError(
                "the sample rate must be above 0 and at most 1, and --epochs at least 0"
            )
        steps = math.ceil(self.epochs / rate - 1e-9) if self.epochs is not None else self.steps
        plan: dict[str, Any] = {"sample_rate": rate, "steps": steps, "accountant": self.accountant}
        sigma = self.noise_multiplier
        if sigma is None:
            sigma = get_noise_multiplier(
                target_epsilon=self.epsilon or 0, target_delta=self.delta, **plan
            )
        epsilon = get_epsilon(noise_multiplier=sigma, delta=self.delta, **plan)
        return {"epsilon": epsilon, "delta": self.delta, "noise_multiplier": sigma, **plan}


@dataclass
class Bench:
    """Time and memory of the ops and of whole DP-SGD steps, beside their rivals."""

    suite: Literal["ops", "awkward", "steps", "large", "overheads", "compiled", "launches"] = "ops"
    """The ops at their usual or at awkward shapes, training steps of small or large models, the
    host's time and the memory under checkpointing, steps under torch.compile, or a step's launches
    and host syncs, which are counted on a simulated GPU unless --device is cuda."""
    only: str = ""
    """Only the cases whose name contains this."""
    seconds: float = 2.0
    """Time spent timing each case."""
    no_compile: bool = False
    """Leave out torch.compile, which takes a while for each op."""
    device: str = "cpu"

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
    """Versions, and the kernels that this machine uses."""

    def run(self) -> dict[str, Any]:
        import torch

        from ..ops import _dispatch, _native

        return {
            "version": __version__,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "threads": torch.get_num_threads(),
            "backend": _dispatch.backend_name(torch.device("cpu")),
            "isa": _native.instruction_set(),
            "available_isas": list(_native.instruction_sets()),
            "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
        }
