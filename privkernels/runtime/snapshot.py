"""Undoes what a forward pass writes into a model.

Some layers keep what they see: they initialise from their first batch, observe ranges or fill a
cache. Outside the checked private step, that would publish records without noise.
"""

import contextlib
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

MOST_COPIED = 2**28  # bytes of parameters; of the larger ones beyond that, only sums are kept
# FSDP2 adds hooks during a model's first call, and these must stay.
HOOK_TABLES = {name for name in vars(nn.Module()) if "hook" in name}

Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]


def _memory(tensor: Any) -> Tensor:
    """The values that this rank holds. Unlike `tensor`, it keeps its shape and its storage."""
    return (tensor.to_local() if hasattr(tensor, "device_mesh") else tensor).data


def _same(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    return torch.equal(a, b) or torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def _differing(pairs: dict[str, tuple[Tensor, Tensor]]) -> list[str]:
    """Waits for a GPU once, and again only for a pair that is not plainly equal."""
    flags = {
        name: a.eq(b).all()
        for name, (a, b) in pairs.items()
        if not a.is_cpu and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
    }
    on_one_device = [flag.to(next(iter(flags.values())).device) for flag in flags.values()]
    equal = dict(zip(flags, torch.stack(on_one_device).tolist(), strict=True)) if flags else {}
    return [name for name, pair in pairs.items() if not (equal.get(name) or _same(*pair))]


class _Copy:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._memory = tensor, _memory(tensor)
        self._values = self._memory.clone()

    def now_and_before(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        return _memory(tensor), self._values

    def restore(self) -> None:
        now, before = _memory(self._tensor), self._memory
        # FSDP2 may move a shard by itself.
        sharded = hasattr(self._tensor, "device_mesh")
        if not sharded and (now.data_ptr(), now.shape) != (before.data_ptr(), before.shape):
            self._tensor.data = now = before
        # On a GPU a copy is cheaper than the wait for a comparison.
        if (not now.is_cpu and now.is_contiguous()) or not _same(now, self._values):
            now.copy_(self._values)


class _Sums:
    """Detects writes into a parameter that is too large to copy, by its sums. It cannot undo
    them."""

    def __init__(self, tensor: Tensor, name: str) -> None:
        self._tensor, self._name, self._sums = tensor, name, _memory(tensor).sum(-1)

    def now_and_before(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        return _memory(tensor).sum(-1), self._sums

    def restore(self) -> None:
        if not _same(*self.now_and_before(self._tensor)):
            raise ValueError(
                f"the model's forward pass wrote into {self._name}, which may now hold records: "
                "discard this model, and use one whose forward pass leaves its parameters alone"
            )


def _contents(container: Container) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


class Contents:
    """What these containers hold now."""

    def __init__(self, containers: Iterable[Container]) -> None:
        self._held = [(container, _contents(container)) for container in containers]

    def restore(self) -> None:
        for container, contents in self._held:
            now = _contents(container) if container else ()
            if len(now) != len(contents) or any(map(operator.is_not, now, contents)):
                refill(container, contents)


def refill(container: Container, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _reachable(modules: Iterable[nn.Module]) -> list[Any]:
    """The containers and tensors among the modules' attributes, at any depth."""
    found: dict[int, Any] = {}
    pending: list[Any] = []
    for module in modules:
        found[id(vars(module))] = vars(module)
        pending += [value for name, value in vars(module).items() if name not in HOOK_TABLES]
    while pending:
        value = pending.pop()
        if isinstance(value, tuple):
            pending += value
        elif isinstance(value, Tensor | dict | list | set | deque) and id(value) not in found:
            found[id(value)] = value
            pending += [] if isinstance(value, Tensor) else _contents(value)
    return list(found.values())


def _has_values(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or nn.parameter.is_lazy(tensor))


def _saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The tensors of `state_dict()`, without calling it, since its hooks would take that for a
    save."""
    return {
        f"{path}.{name}".lstrip("."): tensor
        for path, part in module.named_modules()
        for name, tensor in (*part._parameters.items(), *part._buffers.items())
        if tensor is not None
        and name not in part._non_persistent_buffers_set
        and _has_values(tensor)
    }


class Snapshot:
    """A model's parameters, buffers and attributes as they are now. That includes its mode."""

    @torch.no_grad()
    def __init__(self, module: nn.Module) -> None:
        self._module, found = module, _reachable(module.modules())
        names = {id(p): name for name, p in module.named_parameters()}
        tensors = [each for each in found if isinstance(each, Tensor) and _has_values(each)]
        self._containers = Contents(each for each in found if not isinstance(each, Tensor))
        self._buffers = {id(each): _Copy(each) for each in tensors if id(each) not in names}
        self._parameters: dict[int, _Copy | _Sums] = {}
        room = MOST_COPIED
        for p in sorted((each for each in tensors if id(each) in names), key=Tensor.numel):
            name, room = names[id(p)], room - _memory(p).nbytes
            self._parameters[id(p)] = _Copy(p) if room >= 0 else _Sums(p, name)
        copies = self._buffers | self._parameters
        self._saved = {name: copies[id(tensor)] for name, tensor in _saved_tensors(module).items()}

    def written(self) -> list[str]:
        """The names in the model's `state_dict` that are new, or have other values."""
        now, saved = _saved_tensors(self._module), self._saved
        pairs = {name: saved[name].now_and_before(now[name]) for name in now if name in saved}
        changed = set(_differing(pairs))
        return [name for name in now if name not in saved or name in changed]

    @torch.no_grad()
    def restore_buffers(self) -> None:
        """Restores the buffers and attributes. It is quick enough to follow every batch."""
        self._containers.restore()
        for copy in self._buffers.values():
            copy.restore()

    @torch.no_grad()
    def restore(self) -> None:
        self.restore_buffers()
        for copy in self._parameters.values():
            copy.restore()


@contextlib.contextmanager
def unchanged(module: nn.Module) -> Iterator[Snapshot]:
    """Leaves the model as it was found. Every pass over private data but a step goes in here."""
    snapshot = Snapshot(module)
    try:
        yield snapshot
    finally:
        snapshot.restore()
