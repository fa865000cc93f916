"""The training loss, which has no noise, for the eyes of the data's owner alone."""

import math
import os
import sys
import time
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

# These send the console's text to their servers.
TRACKERS = ("wandb", "comet_ml", "clearml", "mlflow", "neptune", "swanlab", "trackio", "aim")
SECONDS = 5  # between writes, each of which waits for the device


def is_own_terminal() -> bool:
    """A notebook and a redirected log keep what they are shown, and get passed on."""
    return sys.stderr.isatty() and not any(name in sys.modules for name in TRACKERS)


class LossLog:
    """A CSV file of each step's mean loss, which only its owner can read. Without a path, as on
    all ranks but the first, it does nothing."""

    def __init__(self, path: Path | None) -> None:
        self.path, self._written = path, -math.inf
        self._waiting: dict[int, Tensor] = {}
        self._unshown: list[float] = []

    def add(self, step: int, loss: Tensor) -> None:
        if self.path is None:
            return
        if time.monotonic() - self._written > SECONDS:
            self.flush()
        self._waiting[step] = loss

    def flush(self) -> None:
        if self.path is None or not self._waiting:
            return
        lines = [] if self.path.exists() else ["step,loss\n"]
        for step, loss in self._waiting.items():
            self._unshown.append(loss.item())
            lines.append(f"{step},{self._unshown[-1]:.6g}\n")
        self._waiting, self._written = {}, time.monotonic()
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(self.path, "a", opener=lambda name, how: os.open(name, how, 0o600)) as file:
                file.writelines(lines)
        except OSError as error:  # which is no reason to lose the run
            tqdm.write(f"The training loss is no longer kept: {error}", file=sys.stderr)
            self.path = None

    def show(self) -> None:
        """The mean since it was last shown, where nobody else will see it."""
        self.flush()
        finite, self._unshown = [*filter(math.isfinite, self._unshown)], []
        if finite and is_own_terminal():
            mean = sum(finite) / len(finite)
            tqdm.write(f"training loss {mean:.4g} (no noise: do not publish it)", file=sys.stderr)
