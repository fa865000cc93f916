"""Keeps a user's model from writing records into itself during a private step."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..dp.errors import PrivacyError
from ..runtime.snapshot import Snapshot, unchanged
from ..tasks.task import Batch, Task
from .trainer import seeded


class WriteGuard:
    """The engine probes a model when it first meets it, and refuses state that follows the data.
    A write that begins later, as after a warm-up, would meet no probe, so it is tried here."""

    def __init__(self, task: Task) -> None:
        self._task, self._module = task, task.module
        self._harmless: set[str] | None = None  # buffers that follow no data, as a counter does

    @contextlib.contextmanager
    def step(self, batches: list[Batch]) -> Iterator[None]:
        """Wraps a step's passes over `batches`. If it raises, the model is restored."""
        before = Snapshot(self._module)
        try:
            yield
            self._check(before, batches)
        except BaseException:
            before.restore()
            raise

    def _check(self, before: Snapshot, batches: list[Batch]) -> None:
        written, buffers = before.written(), dict(self._module.named_buffers())
        if self._harmless is None:
            self._harmless = buffers.keys() & written
        for name in (name for name in written if name not in self._harmless):
            if name not in buffers or self._follows_data(name, before, batches):
                raise PrivacyError(
                    f"the forward pass has begun to write into {name}, which would take in data "
                    "without noise: set it from public data before training"
                )
            self._harmless.add(name)

    @torch.no_grad()
    def _follows_data(self, name: str, before: Snapshot, batches: list[Batch]) -> bool:
        """Whether a buffer's new value depends on the data, found by repeating the passes on other
        rows. A write that does not recur cannot be tested, and counts as dependent."""

        def value_after(row: int | None) -> Tensor | None:
            before.restore_buffers()
            rows = (
                b if row is None else b._replace(rows=np.full_like(b.rows, row)) for b in batches
            )
            with seeded(0):
                list(self._task.losses(rows))
            return self._module.get_buffer(name).clone() if name in before.written() else None

        with unchanged(self._module):
            own, *others = map(value_after, (None, 0, len(self._task) - 1))
        return own is None or any(other is None or not torch.equal(own, other) for other in others)
