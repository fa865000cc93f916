"""Noise, clipping and log ratios on two kernels, which Triton and CUDA each supply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._checks import compute_dtype
from ..clipping.reference import margin
from .table import Table, describable, tables


@dataclass
class Streaming:
    """csrc/cuda/streaming.cuh says what the two kernels compute."""

    row_sums: Callable[[Table, int, Tensor], None]
    noised_sums: Callable[[Table, int, Tensor | None], None]
    block: int
    align: int

    def _sum_rows(self, groups: Sequence[Sequence[Tensor]], scale: float = 1.0) -> Tensor:
        groups = [[describable(tensor) for tensor in group] for group in groups]
        first = groups[0][0]
        total = first.new_zeros(first.shape[0], dtype=torch.float64)
        for table in tables(groups, self.block, scale=scale) if len(total) else ():
            partial = total.new_empty(len(total), table.blocks)
            self.row_sums(table, len(total), partial)
            total += partial.sum(1)
        return total

    def _sum_into(
        self, grads: list[Tensor], factors: Tensor | None, sums: list[Tensor], **header: Any
    ) -> None:
        outs = [total[None] for total in sums]
        groups = [
            (describable(grad), describable(out)) for grad, out in zip(grads, outs, strict=True)
        ]
        for table in tables(groups, self.block, align=self.align, **header):
            self.noised_sums(table, grads[0].shape[0], factors)
        for (_, written), out in zip(groups, outs, strict=True):
            if written is not out:
                out.copy_(written)

    def add_noise(
        self, tensors: list[Tensor], std: float, scale: float, key: Tensor, start: int = 0
    ) -> None:
        rows = [tensor[None] for tensor in tensors]
        self._sum_into(rows, None, tensors, key=key, std=std, scale=scale, position=start)

    def sq_norms(self, grads: list[Tensor]) -> Tensor:
        return self._sum_rows([[grad] for grad in grads])

    def weighted_sums(self, grads: list[Tensor], factors: Tensor, sums: list[Tensor]) -> None:
        self._sum_into(grads, factors, sums)

    def clip_and_noise(
        self, grads: list[Tensor], max_norm: float, std: float, key: Tensor, sums: list[Tensor]
    ) -> None:
        dtype, norms = compute_dtype(*grads), self.sq_norms(grads).sqrt()
        if dtype == torch.float64:  # squares of such values can leave even float64's range
            for scale, outside in ((2.0**-600, norms > 1e140), (2.0**600, norms < 1e-140)):
                norms = (self._sum_rows([[g] for g in grads], scale).sqrt() / scale).where(
                    outside, norms
                )
        factors = (max_norm * margin(dtype) / norms).clamp(max=1)
        # NaN fails this test too. A subnormal factor has too few digits for the margin to cover.
        factors = factors.where(factors >= torch.finfo(dtype).tiny, 0)
        self._sum_into(grads, factors, sums, key=key, std=std)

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
            groups.append(
                [rows, *(t[None] if t.dtype == rows.dtype else t[None].to(dtype) for t in (s, y))]
            )
        torch.div(self._sum_rows(groups) / sigma, 2 * sigma, out=out)
