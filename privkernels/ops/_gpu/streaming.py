"""Noise, clipping and log ratios on two kernels, which Triton and CUDA each supply."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._checks import compute_dtype
from ..clipping.reference import NO_KEY, gain, margin
from ..noise.reference import Bands
from .table import AddressTable, describable, settings, tables


def clip_factors(partial: Tensor, limit: float, unit: float) -> tuple[Tensor, Tensor]:
    """The rows' norms and factors, from the parts of their squared norms over unit²."""
    norms = partial.sum(1).sqrt_().mul_(unit)
    return norms, (limit / norms).clamp_(max=unit).nan_to_num_(0)


@contextlib.contextmanager
def _writable(sums: list[Tensor]) -> Iterator[list[Tensor]]:
    written = describable(sums, batched=False)
    yield written
    for total, copy in zip(sums, written, strict=True):
        if copy is not total:
            total.copy_(copy)


@dataclass
class Streaming:
    """csrc/cuda/streaming.cuh says what the two kernels compute."""

    row_sums: Callable[[AddressTable, int, Tensor], None]
    noised_sums: Callable[[AddressTable, int, Tensor | None], None]
    block: int
    align: int
    clip_factors: Callable[[Tensor, float, float], tuple[Tensor, Tensor]] = clip_factors

    def _partial_sums(self, chosen: Iterable[AddressTable], like: Tensor) -> Tensor:
        """[rows, blocks], for as many rows as `like` has."""
        rows, parts = like.shape[0], []
        for table in chosen if rows else ():
            parts.append(like.new_empty(rows, table.blocks, dtype=torch.float64))
            self.row_sums(table, rows, parts[-1])
        if len(parts) > 1:
            return torch.cat(parts, 1)
        return parts[0] if parts else like.new_zeros(rows, 1, dtype=torch.float64)

    def _sum_rows(self, grads: list[Tensor], *others: list[Tensor], scale: float = 1.0) -> Tensor:
        views = [describable(each, batched=each is grads) for each in (grads, *others)]
        return self._partial_sums(tables(views, True, settings(scale=scale), self.block), grads[0])

    def _noise(self, tensors: list[Tensor], header: list[int] | Tensor, start: int) -> None:
        words = settings() if isinstance(header, Tensor) else header
        with _writable(tensors) as own:
            for table in tables([own, own], False, words, self.block, self.align, start):
                if isinstance(header, Tensor):
                    table.words[: len(words)].copy_(header)
                self.noised_sums(table, 1, None)

    def add_noise(
        self,
        tensors: list[Tensor],
        std: float,
        scale: float,
        key: Tensor,
        start: int = 0,
        earlier: Bands = (),
    ) -> None:
        self._noise(tensors, settings(key, std, scale, earlier), start)

    def add_noise_from(self, tensors: list[Tensor], header: Tensor) -> None:
        """`header` holds `settings` on the device, so that a graph reads them in each replay."""
        self._noise(tensors, header, 0)

    def sq_norms(self, grads: list[Tensor]) -> Tensor:
        return self._sum_rows(grads).sum(1)

    def weighted_sums(self, grads: list[Tensor], factors: Tensor, sums: list[Tensor]) -> None:
        with _writable(sums) as written:
            views = describable(grads, batched=True), written
            for table in tables(views, True, settings(), self.block, self.align):
                self.noised_sums(table, len(factors), factors)

    def clip_and_sum(self, grads: list[Tensor], max_norm: float, sums: list[Tensor]) -> Tensor:
        return self.clip_and_noise(grads, max_norm, 0.0, NO_KEY, sums)

    def clip_and_noise(
        self, grads: list[Tensor], max_norm: float, std: float, key: Tensor, sums: list[Tensor]
    ) -> Tensor:
        """Returns the norms."""
        dtype, unit = compute_dtype(*grads), gain(max_norm)
        limit, header = max_norm * unit * margin(dtype), settings(key, std * unit, 1 / unit)
        with _writable(sums) as written:
            views = describable(grads, batched=True), written
            both = list(tables(views, True, header, self.block, self.align, 0))
            if dtype == torch.float64:
                norms, factors = self._float64_factors(grads, limit, unit)
            else:  # the norms take the same tables, and with them the header's scale
                rows = [table._replace(dtypes=table.dtypes[:1]) for table in both]
                norms, factors = self.clip_factors(self._partial_sums(rows, grads[0]), limit, unit)
            for table in both:
                self.noised_sums(table, len(factors), factors)
        return norms

    def _float64_factors(
        self, grads: list[Tensor], limit: float, unit: float
    ) -> tuple[Tensor, Tensor]:
        """Squares of such values can leave even float64's range."""
        norms = self.sq_norms(grads).sqrt_()
        factors = limit / norms
        for scale, outside in ((2.0**-600, norms > 1e140), (2.0**600, norms < 1e-140)):
            rescaled = self._sum_rows(grads, scale=scale).sum(1).sqrt_()
            factors = (limit * scale / rescaled).where(outside, factors)
            norms = (rescaled / scale).where(outside, norms)
        return norms, factors.clamp_(max=unit).nan_to_num_(0)

    def ratio_sums(self, noisy: list[Tensor], seed: list[Tensor], others: list[Tensor]) -> Tensor:
        """The parts of each log ratio times 2σ², as [m, blocks]."""
        groups = []
        for y, s, rows in zip(noisy, seed, others, strict=True):
            dtype = compute_dtype(y, s, rows)
            rows = rows.double() if dtype == torch.float64 else rows
            groups.append([rows, *(t if t.dtype == rows.dtype else t.to(dtype) for t in (s, y))])
        return self._sum_rows(*map(list, zip(*groups, strict=True)))
