"""The processes of a torch.distributed job. With one process, nothing here communicates."""

import atexit
import contextlib
import datetime
import functools
import itertools
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from . import torch_internals

T = TypeVar("T")
Rows = TypeVar("Rows", list[int], np.ndarray)

BUCKET_BYTES = 2**25
_HOST_GROUPS: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_PATIENT_GROUPS: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
PATIENCE = datetime.timedelta(days=7)


def buckets(
    items: Iterable[T], describe: Callable[[T], tuple[int, torch.dtype, Any]]
) -> list[list[T]]:
    """Runs of one dtype and device, within BUCKET_BYTES unless they hold a single item.
    `describe` gives an item's elements, dtype and device."""
    found: list[list[T]] = []
    filling: dict[Any, tuple[list[T], int]] = {}
    for item in items:
        count, dtype, device = describe(item)
        bucket, size = filling.get((dtype, device), ([], 0))
        if not bucket or (size + count) * dtype.itemsize > BUCKET_BYTES:
            bucket, size = [], 0
            found.append(bucket)
        bucket.append(item)
        filling[dtype, device] = bucket, size + count
    return found


def _host_group() -> Any:
    """The group for what lies on the host. NCCL refuses that, and a copy through the GPU would
    make the host wait for every kernel that it has queued."""
    world = dist.group.WORLD
    if world not in _HOST_GROUPS:
        served = "cpu:" in dist.get_backend_config()
        _HOST_GROUPS[world] = None if served else dist.new_group(backend="gloo")
    return _HOST_GROUPS[world]


def _patient_group() -> Any:
    """The group in which ranks wait for one that works alone, as on files or a search. That can
    outlast the job's own timeout. A rank that dies still ends the wait at once."""
    world = dist.group.WORLD
    if world not in _PATIENT_GROUPS:
        _PATIENT_GROUPS[world] = dist.new_group(backend="gloo", timeout=PATIENCE)
    return _PATIENT_GROUPS[world]


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
        # A device mesh keeps Gloo's threads alive. One that has yet to release its last tensor
        # aborts the process if Python begins to shut down first.
        time.sleep(0.2)


def _unpack(work: Any, bucket: list[Tensor], flat: Tensor) -> None:
    work.wait()
    if bucket:
        parts = zip(bucket, flat.split([t.numel() for t in bucket]), strict=True)
        torch_internals.foreach_copy_(bucket, [part.view(tensor.shape) for tensor, part in parts])


def _result_or_error(action: Callable[[], object]) -> Any:
    """A rank that raised at once would leave the others waiting in the next collective."""
    try:
        return action()
    except (ValueError, OSError) as error:
        return error


def _raise_first_error(results: Iterable[object]) -> None:
    for result in results:
        if isinstance(result, Exception):
            raise result


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "Ranks":
        joined = dist.is_available() and dist.is_initialized()
        return cls(dist.get_rank(), dist.get_world_size()) if joined else cls()

    @classmethod
    def join(cls, device: torch.device) -> "Ranks":
        """Starts the process group that torchrun has announced, unless the caller already has."""
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            if device.type == "cuda":
                torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
            atexit.register(_leave)
        return cls.current()

    @property
    def first(self) -> bool:
        return self.rank == 0

    def cut(self, rows: Rows, most: int | None, least: int = 1) -> list[Rows]:
        """This rank's part of `rows`, in `least` or more pieces of at most `most`. All ranks get
        equally many."""
        count = self.size * max(least, -(-len(rows) // (most * self.size)) if most else 1)
        bounds = [-(-len(rows) * i // count) for i in range(count + 1)]
        return [rows[bounds[i] : bounds[i + 1]] for i in range(self.rank, count, self.size)]

    @contextlib.contextmanager
    def contact(self) -> Iterator[None]:
        """Names the cause when a collective fails. Gloo raises a bare RuntimeError."""
        try:
            yield
        except RuntimeError as error:
            if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
                raise
            raise ConnectionError(
                f"rank {self.rank} lost contact with another rank, which has failed or was "
                "killed. Continue from the last checkpoint with --resume."
            ) from error

    def table(self, *numbers: float) -> np.ndarray:
        """Every rank's numbers, as float64 [ranks, numbers]."""
        table = np.zeros((self.size, len(numbers)))
        table[self.rank] = numbers
        if self.size == 1:
            return table
        with self.contact():
            dist.all_reduce(torch.from_numpy(table), group=_host_group())
        return table

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with self.contact():
                dist.all_gather_object(values, value, _patient_group())
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        box = [value]
        if self.size > 1:
            with self.contact():
                dist.broadcast_object_list(box, source, _patient_group())
        return box[0]

    def share(self, actions: Sequence[Callable[[], T]]) -> list[T]:
        """The ranks take the actions in turn. All get every result, or the first error."""
        if self.size == 1:
            return [action() for action in actions]
        _patient_group()  # joining it must not wait for the actions
        own = _result_or_error(lambda: [action() for action in actions[self.rank :: self.size]])
        parts = [self.broadcast(own, rank) for rank in range(min(self.size, len(actions)))]
        _raise_first_error(parts)
        return [parts[i % self.size][i // self.size] for i in range(len(actions))]

    def on_first(self, action: Callable[[], T]) -> T:
        """Only the first rank acts, as on files."""
        return self.share([action])[0]

    def on_each(self, action: Callable[[], T]) -> list[T]:
        """Every rank's result, or the first error."""
        results = self.gather(_result_or_error(action))
        _raise_first_error(results)
        return results

    def require_same(self, facts: Mapping[str, Any]) -> None:
        for other in self.gather(facts):
            for name, value in facts.items():
                if other.get(name) != value:
                    raise ValueError(
                        f"the ranks must have the same {name}, not {value} and {other.get(name)}"
                    )

    def sum_(self, tensors: Sequence[Tensor]) -> None:
        """Adds the tensors up over the ranks."""
        self._exchange(tensors, dist.all_reduce)

    def copy_first_(self, tensors: Sequence[Tensor]) -> None:
        self._exchange(tensors, functools.partial(dist.broadcast, src=0))

    @torch.no_grad()
    def _exchange(self, tensors: Sequence[Tensor], collective: Callable[..., Any]) -> None:
        """One bucket travels while the next is packed and the one before is unpacked."""
        if self.size == 1:
            return
        flying: list[tuple[Any, list[Tensor], Tensor]] = []
        with self.contact():
            for bucket in buckets(tensors, lambda t: (t.numel(), t.dtype, t.device)):
                if len(bucket) == 1 and bucket[0].is_contiguous():
                    flat, bucket = bucket[0].detach().view(-1), []  # it travels in place
                else:
                    flat = torch.cat([t.reshape(-1) for t in bucket])
                group = _host_group() if flat.is_cpu else None
                flying.append((collective(flat, group=group, async_op=True), bucket, flat))
                if len(flying) > 1:
                    _unpack(*flying.pop(0))
            for rest in flying:
                _unpack(*rest)

    def summed(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, differentiably. The backward pass communicates too."""
        return _Summed.apply(tensor, self)

    def stacked(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """For each tensor, all ranks' rows in their order. They carry no gradient."""
        if self.size == 1:
            return [t.detach() for t in tensors]
        counts = self.table(len(tensors[0]))[:, 0].astype(int)
        wholes = [t.new_zeros(counts.sum(), *t.shape[1:]) for t in tensors]
        for whole, own in zip(wholes, tensors, strict=True):
            whole.split(counts.tolist())[self.rank].copy_(own.detach())
        self.sum_(wholes)
        return wholes

    def sum_gradients(self, optimizer: torch.optim.Optimizer, weight: float = 1.0) -> None:
        """Sums the gradients over the ranks, with this rank's scaled by `weight`. A parameter that
        no rank has used keeps a `grad` of None."""
        if self.size == 1:
            return
        held = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in held]
        self.sum_([grad if weight == 1 else grad.mul_(weight) for grad in grads])
        used = self.table(*(p.grad is not None for p in held)).sum(0)
        for p, grad in itertools.compress(zip(held, grads, strict=True), used):
            p.grad = grad


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        ranks.sum_([total := tensor.clone()])
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.summed(grad), None


ALONE = Ranks()
