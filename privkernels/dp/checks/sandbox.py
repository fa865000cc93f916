"""Runs a model on a few made-up rows without leaving a trace on it."""

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...runtime import torch_internals
from ...runtime.rewind import host_states, rewinder
from ...runtime.snapshot import Container, Contents
from ..gradients.layout import Layout, Slot
from ..trees import leaves, tensors, with_tensors
from .arithmetic import true_float32

POOL = 7


def input_layouts(inputs: list[Tensor], batch_first: bool) -> Iterator[list[Slot]]:
    """Guesses at which model inputs hold examples, and where, the likeliest first.

    Sizes only rule axes out. A guess counts once the model has run at other batch sizes with it.
    """

    def declared(tensor: Tensor) -> int:
        return 0 if batch_first or tensor.ndim < 2 else 1

    def choices(tensor: Tensor, rows: int) -> list[int | None]:
        axes = [axis for axis, size in enumerate(tensor.shape) if size == rows]
        return [*sorted(axes, key=lambda axis: axis != declared(tensor)), None]

    def slot(tensor: Tensor, axis: int | None) -> Slot:
        if axis is None:
            return Slot(tuple(tensor.shape), None)
        return Slot((*tensor.shape[:axis], 1, *tensor.shape[axis + 1 :]), Layout(axis))

    for lead in [tensor for tensor in inputs if tensor.ndim]:
        rows = lead.shape[declared(lead)]
        options = [[declared(lead)] if t is lead else choices(t, rows) for t in inputs]
        for axes in itertools.islice(itertools.product(*options), 64):
            yield [slot(tensor, axis) for tensor, axis in zip(inputs, axes, strict=True)]


class RowPool:
    """Seven different rows of the model's inputs: real ones where the batch has them, since only
    those are sure to be valid, in their order, since lengths may have to stay sorted."""

    def __init__(self, call: Any, slots: list[Slot]) -> None:
        self._call, self._slots = call, slots
        self._inputs = [tensor.detach() for tensor in tensors(call)]
        pairs = zip(self._inputs, slots, strict=True)
        self._batched = [t.movedim(slot.layout.axis, 0) for t, slot in pairs if slot.layout]
        lead, distinct = self._batched[0], [0]
        for row in range(1, min(len(lead), 64)):
            if len(distinct) < POOL and not any(torch.equal(lead[row], lead[i]) for i in distinct):
                distinct.append(row)
        picks = [distinct[i * len(distinct) // POOL] for i in range(POOL)]
        self._batched = [_tamed(tensor[picks]) for tensor in self._batched]
        generator = torch.Generator().manual_seed(0)
        first = self._batched[0]
        # Boxed inputs that belong together have equal row numbers.
        alike = [t for t in self._batched if t is first or (t.ndim == 1 and _equal(t, first))]
        for i in range(1, POOL):
            if picks[i] == picks[i - 1]:
                made_up = _varied(first[i], lead, generator)
                for tensor in alike:
                    tensor[i] = made_up

    def call(self, rows: Sequence[int]) -> Any:
        picked = (tensor[list(rows)] for tensor in self._batched)
        inputs = [
            next(picked).movedim(0, slot.layout.axis).contiguous() if slot.layout else tensor
            for tensor, slot in zip(self._inputs, self._slots, strict=True)
        ]
        for new, old in zip(inputs, tensors(self._call), strict=True):
            new.requires_grad_(old.requires_grad)
        return with_tensors(self._call, inputs)


def _equal(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)


def _tamed(rows: Tensor) -> Tensor:
    """A NaN would spread to every row of a model that mixes, and hide that it does."""
    return rows.nan_to_num(0, 0, -torch.inf) if rows.is_floating_point() else rows


def _varied(row: Tensor, batch: Tensor, generator: torch.Generator) -> Tensor:
    share = torch.rand(row.shape, generator=generator, device="cpu").to(row.device)
    if row.is_floating_point() or row.is_complex():
        return row * (1 - share / 2) + share / 4  # keeps [0, 1] and positive values in range
    low, high = int(batch.min()), int(batch.max())
    return (min(low, high - 1 if high else 0) + share * max(2, high - low + 1)).to(row.dtype)


def _containers(module: nn.Module) -> Iterator[Container]:
    """What a forward pass may add to: attributes, hook tables, and what the hooks collect in."""
    # FSDP swaps the parameters, and its hooks keep its state.
    found = [value for name, value in vars(module).items() if name != "_parameters"]
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        if str(getattr(hook, "__module__", "")).startswith("torch."):
            continue
        found += [*getattr(hook, "args", ()), *getattr(hook, "keywords", {}).values()]
        hook = getattr(hook, "func", hook)
        found.append(getattr(getattr(hook, "__self__", hook), "__dict__", None))
        found += found[-1].values() if found[-1] else ()
        if inspect.isfunction(hook):
            with contextlib.suppress(ValueError):  # a variable that is not yet bound
                outside = inspect.getclosurevars(hook)
                found += [*outside.nonlocals.values(), *outside.globals.values()]
    yield vars(module)
    for value in found:
        if isinstance(value, dict | list | set):
            yield value
            if isinstance(value, dict) and len(value) < 1000:
                yield from (inner for inner in value.values() if isinstance(inner, list))


class Sandbox:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._attributes = [(name, m, dict(vars(m))) for name, m in module.named_modules()]
        found = {id(c): c for _, m, _ in self._attributes for c in _containers(m)}
        self._containers = Contents(found.values())
        self._buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        self._devices = list({p.device for p in module.parameters() if p.is_cuda})
        self.was_random = self.drew_on_host = False
        self.changed_buffers: dict[str, Tensor] = {}
        self.changed_attributes: set[str] = set()  # that now hold a tensor, in any run so far

    def _device_states(self) -> list[bytes]:
        """Of the generators that the model's dropout draws from."""
        states = [*map(torch.cuda.get_rng_state, self._devices)] or [torch.get_rng_state()]
        return [state.numpy().tobytes() for state in states]

    @contextlib.contextmanager
    def run(self, *, evaluating: bool = False) -> Iterator[None]:
        """Every run starts from the same generators, so dropout draws the same masks."""
        on_host = partial(host_states, with_torch=bool(self._devices))
        rewind, host, devices = rewinder(), on_host(), self._device_states()
        try:
            with torch.random.fork_rng(self._devices), true_float32():
                for _, module, _ in self._attributes if evaluating else ():
                    module.training = False
                yield
                self.drew_on_host = on_host() != host
                self.was_random = self.drew_on_host or self._device_states() != devices
        finally:
            rewind()
            with torch.no_grad(), torch_internals.no_torch_function():
                self._restore()

    def _restore(self) -> None:
        before = {id(buffer): saved for buffer, saved in self._buffers}
        self.changed_buffers = {
            name: buffer.clone()
            for name, buffer in self._module.named_buffers()
            if id(buffer) not in before or not same(buffer, before[id(buffer)])
        }
        for buffer, saved in self._buffers if self.changed_buffers else ():
            if not same(buffer, saved):
                (buffer if buffer.shape == saved.shape else buffer.resize_as_(saved)).copy_(saved)
        for path, module, attributes in self._attributes:
            for name, value in vars(module).items():
                if value is not attributes.get(name) and arrays(value):
                    self.changed_attributes.add(f"{path}.{name}".lstrip("."))
        self._containers.restore()


def arrays(value: Any) -> list[Tensor]:
    """The tensors in it, and its NumPy arrays as tensors."""
    found = (own for own in leaves(value) if isinstance(own, np.ndarray))
    return tensors(value) + [torch.tensor(own.copy()) for own in found if own.dtype.kind in "biuf"]


def same(a: Tensor, b: Tensor) -> bool:
    a, b = a.to_dense(), b.to_dense()
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
