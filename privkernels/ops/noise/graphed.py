"""Noise in a CUDA graph, with the key and the nonce on the device."""

import torch
from torch import Tensor

from ...runtime import torch_internals
from .._dispatch import kernels
from .._gpu.capture import GraphRecorder
from .._gpu.table import settings, upload
from . import NoiseStream, _fits_kernels, noise_and_scale_

NONCE = 4  # its place in the header


class GraphedNoise:
    """`noise_and_scale_` on `sums`, which are then copied to `outputs`.

    The graph advances its nonce, and each call takes the same one from the stream, whose count
    thus stays true. If the stream has drawn or changed in between, the device is told.
    """

    def __init__(self, sums: list[Tensor], outputs: list[Tensor], recorder: GraphRecorder) -> None:
        self._sums, self._outputs, device = sums, outputs, sums[0].device
        backend = kernels(__package__, device)
        if not hasattr(backend, "add_noise_from"):
            raise ValueError("a CUDA graph needs the Triton or CUDA kernels: install triton")
        self._header = header = torch.tensor(settings(), device=device)
        self._expected: list[int] = []  # what the header holds

        def work() -> None:
            backend.add_noise_from(sums, header)
            header[NONCE : NONCE + 1].add_(1)
            torch_internals.foreach_copy_(outputs, sums)

        self._replay = recorder.record(work)

    def __call__(self, std: float, scale: float, stream: NoiseStream) -> None:
        if not _fits_kernels(std):
            noise_and_scale_(self._sums, std, scale, stream)
            torch_internals.foreach_copy_(self._outputs, self._sums)
            return
        words = settings(stream._draw(), std, scale, stream._bands())
        expected, self._expected = self._expected, []
        if words != expected:
            self._header.copy_(upload(words, self._header.device))
        self._replay()
        words[NONCE] += 1
        self._expected = words
