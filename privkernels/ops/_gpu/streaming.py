"""Noise, clipping and log ratios on two kernels, which Triton and CUDA each supply."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._checks import compute_dtype
from ..clipping.reference import NO_KEY, gain, margin
from ..noise.reference import Bands
from .table import Table, describable, settings, tables


@dataclass
class Streaming:
    """csrc/cuda/streaming.cuh says what the two kernels compute."""

    row_sums: Callable[[Table, int, Tensor], None]
    noised_sums: Callable[[Table, int, Tensor | None], None]
    block: int
    align: int

    def _sum_rows(self, grads: list[Tensor], *others: list[Tensor], scale: float = 1.0) -> Tensor:
        first, rows = grads[0], grads[0].shape[0]
        views = [describable(each, batched=each is grads) for each in (grads, *others)]
        total = None
        for table in tables(views, rows, settings(scale=scale), self.block) if rows else ():
            partial = first.new_empty(rows, table.blocks, dtype=torch.float64)
            self.row_sums(table, rows, partial)
            total = partial.sum(1) if total is None else total.add_(partial.sum(1))
        return first.new_zeros(rows, dtype=torch.float64) if total is None else total

    def _sum_into(
        self,
        sums: list[Tensor],
        header: list[int] | Tensor,
        grads: list[Tensor] | None = None,
        factors: Tensor | None = None,
        position: int | None = None,
    ) -> None:
        """Without `grads`, each sum is its own one row."""
        written = describable(sums, batched=False)
        sources, rows = written, None
        if grads is not None:
            sources, rows = describable(grads, batched=True), grads[0].shape[0]
        words = settings() if isinstance(header, Tensor) else header
        for table in tables([sources, written], rows, words, self.block, self.align, position):
            if isinstance(header, Tensor):
                table.words[: len(words)].copy_(header)
            self.noised_sums(table, 1 if rows is None else rows, factors)
        for total, copy in zip(sums, written, strict=True):
            if copy is not total:
                total.copy_(copy)

    def add_noise(
        self,
        tensors: list[Tensor],
        std: float,
        scale: float,
        key: Tensor,
        start: int = 0,
        earlier: Bands = (),
    ) -> None:
        self._sum_into(tensors, settings(key, std, scale, earlier), position=start)

    def add_noise_from(self, tensors: list[Tensor], header: Tensor) -> None:
        """`header` holds `settings` on the device, so that a graph reads them in each replay."""
        self._sum_into(tensors, header, position=0)

    def sq_norms(self, grads: list[Tensor]) -> Tensor:
        return self._sum_rows(grads)

    def weighted_sums(self, grads: list[Tensor], factors: Tensor, sums: list[Tensor]) -> None:
        self._sum_into(sums, settings(), grads, factors)

    def clip_and_sum(self, grads: list[Tensor], max_norm: float, sums: list[Tensor]) -> Tensor:
        return self.clip_and_noise(grads, max_norm, 0.0, NO_KEY, sums)

    def clip_and_noise(
        self, grads: list[Tensor], max_norm: float, std: float, key: Tensor, sums: list[Tensor]
    ) -> Tensor:
        """Returns the norms."""
        dtype, unit = compute_dtype(*grads), gain(max_norm)
        limit, norms = max_norm * unit * margin(dtype), self.sq_norms(grads).sqrt_()
        factors = limit / norms
        if dtype == torch.float64:  # squares of such values can leave even float64's range
            for scale, outside in ((2.0**-600, norms > 1e140), (2.0**600, norms < 1e-140)):
                rescaled = self._sum_rows(grads, scale=scale).sqrt_()
                factors = (limit * scale / rescaled).where(outside, factors)
                norms = (rescaled / scale).where(outside, norms)
        factors.clamp_(max=unit).nan_to_num_(0)
        self._sum_into(sums, settings(key, std * unit, 1 / unit), grads, factors, 0)
        return norms

    def log_ratios(
        self,
        noisy: list[Tensor],
        seed: list[Tensor],
        others: list[Tensor],
        sigma: float,
        out: Tensor,
    ) -> None:
        groups = []
        for y, s, rows in zip(noisy, seed, others, strict=True):
            dtype = compute_dtype(y, s, rows)
            rows = rows.double() if dtype == torch.float64 else rows
            groups.append([rows, *(t if t.dtype == rows.dtype else t.to(dtype) for t in (s, y))])
        views = map(list, zip(*groups, strict=True))
        torch.div(self._sum_rows(*views) / sigma, 2 * sigma, out=out)
