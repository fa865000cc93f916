"""The clipped sums of a model under FSDP2, which end up split by rows as its weights are."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...ops import _checks as check
from ...ops.layers.weights import Weights, cast
from ...ops.noise import NoiseStream, noise_and_scale_parts_
from ...runtime.ranks import Ranks, buckets
from ..gradients.collector import Entry
from ..mechanism.sums import Sums

HELD_BYTES = 2**28  # of whole sums, on one rank


class _Member(NamedTuple):
    whole: Tensor  # the gathered parameter, which entries name
    shard: Any
    width: int  # the elements of each rank's rows, with FSDP's padding


class _Bucket:
    """Parameters whose sums travel in one reduce-scatter, as a matrix with a row for each rank."""

    def __init__(self, members: list[_Member], ranks: int) -> None:
        # Odd widths go last, so that the others' parts stay aligned for vector loads.
        self.members, self._ranks = sorted(members, key=lambda m: m.width % 4 > 0), ranks
        self.key = self.members[0].shard  # of this rank's row, in a step's sums
        self.dtype = check.compute_dtype(self.key)
        self.bytes = ranks * sum(m.width for m in members) * self.dtype.itemsize

    def packed(self, sums: dict[Tensor, Tensor]) -> Tensor:
        """Takes its whole sums out of `sums`."""
        columns = []
        for whole, _, width in self.members:
            size = self._ranks * width
            flat = sums.pop(whole).flatten() if whole in sums else whole.new_zeros(size)
            flat = F.pad(flat, (0, size - len(flat))) if len(flat) < size else flat
            columns.append(cast(flat, self.dtype).view(self._ranks, width))
        return torch.cat(columns, 1) if len(columns) > 1 else columns[0].contiguous()

    def unpacked(self, sums: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """This rank's rows of each sum."""
        widths, row = [m.width for m in self.members], sums.get(self.key)
        if row is None:
            row = torch.zeros(sum(widths), dtype=self.dtype, device=self.key.device)
        shapes = {m.shard: m.shard.to_local().shape for m in self.members}
        pairs = zip(shapes.items(), row.split(widths), strict=True)
        return {shard: part[: shape.numel()].view(shape) for (shard, shape), part in pairs}


class _Scatters:
    """Keeps one reduce-scatter under way while the caller computes the next bucket."""

    def __init__(self, sums: dict[Tensor, Tensor]) -> None:
        self._sums = sums
        self._flying: list[tuple[_Bucket, Tensor, Any]] = []

    def start(self, bucket: _Bucket) -> None:
        packed, group = bucket.packed(self._sums), bucket.key.device_mesh.get_group()
        self.finish()
        row = packed.new_empty(packed.shape[1])
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        self._flying = [(bucket, row, scatter(row, packed.view(-1), group=group, async_op=True))]

    def finish(self) -> None:
        while self._flying:
            (bucket, row, work), sums = self._flying.pop(), self._sums
            work.wait()  # on a GPU the stream waits, and the host goes on
            sums[bucket.key] = sums[bucket.key].add_(row) if bucket.key in sums else row


class ShardedSums(Sums):
    """Whole sums gather over micro-batches, up to HELD_BYTES. A bucket is scattered to make room
    for another, and otherwise once a step, as soon as the last micro-batch has added to it.

    The ranks vote on which buckets any of them has, so they issue the same collectives. `shards`
    maps each gathered parameter to its shard. `ending` says whether the micro-batch is expected to
    be the step's last, which decides only when a bucket travels. `reshard` frees gathered weights.
    """

    def __init__(
        self,
        ranks: Ranks,
        shards: dict[Tensor, Any],
        ending: Callable[[], bool],
        reshard: Callable[[], None],
    ) -> None:
        super().__init__(ranks, lambda _: 0)
        self._ending, self._reshard = ending, reshard
        members = [
            _Member(whole, shard, -(-len(shard) // ranks.size) * shard.shape[1:].numel())
            for whole, shard in reversed(shards.items())  # as the backward pass meets them
        ]
        found = buckets(members, lambda m: (m.shard.numel(), check.compute_dtype(m.shard), None))
        self._buckets = [_Bucket(each, ranks.size) for each in found]
        self._homes = {m.whole: bucket for bucket in self._buckets for m in bucket.members}

    def _vote(self, *parameters: Iterable[Tensor]) -> list[list[_Bucket]]:
        """For each collection of parameters, the buckets that hold any rank's."""
        own = [{self._homes.get(p) for p in each} for each in parameters]
        flags = self._ranks.table(*(bucket in each for each in own for bucket in self._buckets))
        anywhere = flags.any(0).reshape(len(own), -1)
        return [list(itertools.compress(self._buckets, row)) for row in anywhere]

    @torch.no_grad()
    def add(self, sums: dict[Tensor, Tensor], entries: list[Entry], weights: list[Weights]) -> None:
        named = [entry.parameter for entry in entries]
        held, coming, unfinished = self._vote(sums, named, () if self._ending() else named)
        parts = defaultdict(list)
        while entries:
            parts[self._homes[entries[-1].parameter]].append(entries.pop())
        scatters = _Scatters(sums)

        def make_room(size: int) -> None:
            # Micro-batches go round the buckets, so the latest is the last to be needed again.
            while held and size + sum(each.bytes for each in held) > HELD_BYTES:
                scatters.start(held.pop())

        for before, bucket in zip([None, *coming], coming, strict=False):
            if before and before not in unfinished:
                scatters.start(held.pop())
            if bucket in held:
                held.remove(bucket)
            make_room(bucket.bytes)
            super().add(sums, parts[bucket], weights)
            held.append(bucket)
        make_room(0)
        scatters.finish()

    def noised(
        self,
        trainable: list[Any],
        sums: dict[Tensor, Tensor],
        std: float,
        scale: float,
        stream: NoiseStream,
    ) -> list[Tensor]:
        """Each shard takes its own stretch of the noise that one process would have drawn."""
        self._reshard()  # or weights that an evaluation gathered would outlive the step
        scatters = _Scatters(sums)
        for bucket in self._vote(sums)[0]:
            scatters.start(bucket)
        scatters.finish()
        found = {p: part for each in self._buckets for p, part in each.unpacked(sums).items()}
        widths = {m.shard: m.width for bucket in self._buckets for m in bucket.members}
        firsts = itertools.accumulate((p.numel() for p in trainable), initial=0)
        starts = [
            first + p.device_mesh.get_local_rank() * widths[p]
            for p, first in zip(trainable, firsts, strict=False)
        ]
        noise_and_scale_parts_([found[p] for p in trainable], starts, std, scale, stream)
        return [
            DTensor.from_local(
                found[p].to(p.dtype), p.device_mesh, p.placements, shape=p.shape, stride=p.stride()
            )
            for p in trainable
        ]
