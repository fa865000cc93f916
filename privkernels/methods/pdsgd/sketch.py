"""Low-rank stand-ins for the gradients of matrices."""

import torch
from torch import Tensor

from ...ops.noise import NoiseStream, add_noise_


class Sketch:
    """Multiplies each matrix by fixed orthonormal columns, which leave white noise white.

    That keeps rank / width of a squared distance on average, so gradients are scaled back up and
    the noise is not: the log ratios then have about the law of the exact ones.
    """

    def __init__(self, parameters: list[Tensor], rank: int, stream: NoiseStream) -> None:
        self._bases: list[Tensor | None] = []
        for p in parameters:
            if p.ndim < 2 or p.shape[1:].numel() <= rank:
                self._bases.append(None)
                continue
            normal = torch.zeros(p.shape[1:].numel(), rank, device=p.device)
            self._bases.append(torch.linalg.qr(add_noise_(normal, 1.0, stream=stream)).Q)

    def _project(self, stacks: list[Tensor], power: float) -> list[Tensor]:
        return [
            stack.clone()
            if basis is None
            else stack.flatten(2).float() @ basis * (basis.shape[0] / basis.shape[1]) ** power
            for stack, basis in zip(stacks, self._bases, strict=True)
        ]

    def gradients(self, stacks: list[Tensor]) -> list[Tensor]:
        return self._project(stacks, 0.5)

    def unscaled(self, tensors: list[Tensor]) -> list[Tensor]:
        return [stack[0] for stack in self._project([tensor[None] for tensor in tensors], 0)]
