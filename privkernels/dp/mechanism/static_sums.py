"""Sums at fixed addresses, and the graph that noises them."""

import torch
from torch import Tensor

from ...ops import _checks as check
from ...ops._gpu.capture import Recorder
from ...ops.noise import NoiseStream
from ...ops.noise.graphed import GraphedNoise
from ...runtime import torch_internals
from ..errors import PrivacyError


class StaticSums:
    """The gradients have memory of their own, so that `p.grad` never shows a sum without noise."""

    def __init__(self, parameters: list[Tensor], recorder: Recorder) -> None:
        self.totals = {
            p: torch.zeros(p.shape, dtype=check.compute_dtype(p), device=p.device)
            for p in parameters
        }
        self._grads = [torch.empty_like(p) for p in parameters]
        self._noise = GraphedNoise([*self.totals.values()], self._grads, recorder)

    def clear(self) -> None:
        torch_internals.foreach_zero_([*self.totals.values()])

    def flat(self) -> Tensor:
        return torch.cat([total.flatten() for total in self.totals.values()])

    def restore(self, flat: Tensor) -> None:
        parts = flat.split([total.numel() for total in self.totals.values()])
        for total, part in zip(self.totals.values(), parts, strict=True):
            total.copy_(part.view_as(total))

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
