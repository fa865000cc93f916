"""Sums at fixed addresses, and the graph that noises them."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ...ops import _checks as check
from ...ops._gpu.capture import GraphRecorder
from ...ops.noise import NoiseStream
from ...ops.noise.graphed import GraphedNoise
from ...runtime import torch_internals
from ..errors import PrivacyError


class StaticSums:
    """The gradients have memory of their own, so that `p.grad` never shows a sum without noise."""

    def __init__(self, parameters: list[Tensor], recorder: GraphRecorder) -> None:
        self.totals = {
            p: torch.zeros(p.shape, dtype=check.compute_dtype(p), device=p.device)
            for p in parameters
        }
        self._grads = [torch.empty_like(p) for p in parameters]
        self._noise = GraphedNoise([*self.totals.values()], self._grads, recorder)

    def clear(self) -> None:
        torch_internals.foreach_zero_([*self.totals.values()])

    def _flat(self) -> Tensor:
        return torch.cat([total.flatten() for total in self.totals.values()])

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Whatever is added within is taken out again."""
        totals = [*self.totals.values()]
        before = [total.clone() for total in totals]
        try:
            yield
        finally:
            torch_internals.foreach_copy_(totals, before)

    def of_each(self, *runs: Callable[[], object]) -> list[Tensor]:
        """What each adds, as one vector. All get the same random numbers."""
        device, found = next(iter(self.totals)).device, []
        for run in runs:
            self.clear()
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                run()
            found.append(self._flat())
        return found

    def noised(
        self, trainable: list[Tensor], std: float, scale: float, stream: NoiseStream
    ) -> list[Tensor]:
        if [*map(id, trainable)] != [*map(id, self.totals)]:
            raise PrivacyError(
                "the trainable parameters changed in the middle of a graphed step: freeze or "
                "unfreeze them between steps"
            )
        self._noise(std, scale, stream)
        return self._grads
