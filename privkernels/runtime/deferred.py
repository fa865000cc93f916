"""Builds a module on the meta device, and computes its initial values later, a tensor at a time.

Each operation of the constructor is recorded, a random one with its generator's state. A replay of
those that led to a tensor gives exactly the values that the ordinary constructor would have.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from . import torch_internals

_FILLS = {"uniform_", "normal_", "fill_", "zero_", "copy_"}  # they do not read what they replace
_ORDER, _HOST = itertools.count(), torch.device("cpu")


@dataclass(eq=False)
class _Memory:
    """Stands in for the storage of a deferred tensor."""

    writer: "_Operation | None" = None  # the latest


@dataclass(eq=False)
class _Argument:
    """A deferred tensor as it was when an operation took it."""

    meta: Tensor
    memory: _Memory
    writer: "_Operation | None"

    def on(self, storages: dict[_Memory, Any]) -> Tensor:
        meta = self.meta
        if self.memory not in storages:
            size = meta.untyped_storage().nbytes()
            fresh = torch.empty(size, dtype=torch.uint8, device="cpu")
            storages[self.memory] = fresh.untyped_storage()
        view = torch.empty(0, dtype=meta.dtype, device="cpu")
        return view.set_(storages[self.memory], meta.storage_offset(), meta.shape, meta.stride())


@dataclass(eq=False)
class _Operation:
    func: Any
    call: Any  # arguments and keywords
    generator: torch.Generator | None
    state: Tensor | None
    made: dict[int, _Memory] = field(default_factory=dict)  # by place among the results
    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    order: int = field(default_factory=_ORDER.__next__)

    @property
    def arguments(self) -> list[_Argument]:
        return [
            leaf
            for leaf in torch_internals.pytree.tree_leaves(self.call)
            if isinstance(leaf, _Argument)
        ]

    def run(self, storages: dict[_Memory, Any]) -> None:
        args, kwargs = torch_internals.pytree.tree_map_only(
            _Argument, lambda each: each.on(storages), self.call
        )
        with contextlib.ExitStack() as restore:
            restore.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.dtype)
            if self.generator and self.state is not None:
                restore.callback(self.generator.set_state, self.generator.get_state())
                self.generator.set_state(self.state)
            results = torch_internals.pytree.tree_leaves(self.func(*args, **kwargs))
        storages |= {memory: results[i].untyped_storage() for i, memory in self.made.items()}


def _replay(wanted: _Argument) -> Tensor:
    found: set[_Operation] = set()
    pending = [wanted.writer]
    while pending:
        if (operation := pending.pop()) and operation not in found:
            found.add(operation)
            pending += [argument.writer for argument in operation.arguments]
    operations = sorted(found, key=lambda each: each.order)
    last = {a.memory: each for each in operations for a in each.arguments}
    last.pop(wanted.memory, None)
    storages: dict[_Memory, Any] = {}
    for operation in operations:
        operation.run(storages)
        storages = {m: s for m, s in storages.items() if last.get(m) is not operation}
    return wanted.on(storages)


class Deferred(Tensor):
    """Claims to be on the CPU, since initialisers skip a tensor that says it is on `meta`."""

    meta: Tensor
    memory: _Memory
    __torch_function__ = torch_internals.disabled_torch_function  # type: ignore[assignment]

    @classmethod
    def of(cls, meta: Tensor, memory: _Memory) -> "Deferred":
        layout = meta.shape, meta.stride(), meta.storage_offset()
        tensor = Tensor._make_wrapper_subclass(cls, *layout, dtype=meta.dtype, device=_HOST)
        tensor.meta, tensor.memory = meta, memory
        return tensor

    def become(self, other: "Deferred") -> None:
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.meta, self.memory = other.meta, other.memory

    def now(self) -> _Argument:
        return _Argument(self.meta, self.memory, self.memory.writer)

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _run(func, args, kwargs or {})


def value(tensor: Tensor) -> Tensor:
    """Computes a deferred tensor. Any other is returned as it is."""
    if not isinstance(tensor, Deferred):
        return tensor
    with torch.no_grad():
        return _replay(tensor.now())


def _written(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    named = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
    outs = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    return [
        t
        for t in torch_internals.pytree.tree_leaves([named.get(name) for name in outs])
        if t is not None
    ]


def _refusal(func: Any) -> ValueError:
    return ValueError(
        f"this model cannot be built on the meta device, since its constructor calls {func}. "
        "Build it yourself, and pass it as train(config, model=...)"
    )


def _run(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operation immediately, on real values, without recording it."""
    if any(isinstance(t, Deferred) for t in _written(func, args, kwargs)):
        raise _refusal(func)
    args, kwargs = torch_internals.pytree.tree_map_only(Deferred, value, (args, kwargs))
    return func(*args, **kwargs)


def _meta(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Deferred):
        return tensor.meta.detach()  # an operation may change its shape in place
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class _Recorder(torch_internals.TorchDispatchMode):
    """Real tensors, such as a mapped file's, are constants of the record."""

    def __init__(self) -> None:
        super().__init__()
        self._constants: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [
            t for t in torch_internals.pytree.tree_leaves((args, kwargs)) if isinstance(t, Tensor)
        ]
        if any(kind is not Deferred for kind in types if kind is not Tensor):
            return NotImplemented  # a subclass, such as a shard, has its own rules
        written = _written(func, args, kwargs)
        real = [t for t in written if not isinstance(t, Deferred)]
        if any(t.untyped_storage().data_ptr() in self._constants for t in real):
            raise _refusal(func)
        device = torch.device(kwargs.get("device") or (given[0].device if given else "cpu"))
        if real or device.type != "cpu" or (func.is_view and not isinstance(args[0], Deferred)):
            return _run(func, args, kwargs)
        meta_args, meta_kwargs = torch_internals.pytree.tree_map_only(Tensor, _meta, (args, kwargs))
        if any(a.name == "device" for a in func._schema.arguments if a.kwarg_only):
            meta_kwargs["device"] = "meta"
        try:
            result = func(*meta_args, **meta_kwargs)
        except RuntimeError:  # it needs values, or will say what is wrong
            return _run(func, args, kwargs)
        metas = torch_internals.pytree.tree_leaves(result)
        if not written and not all(isinstance(t, Tensor) and t.numel() for t in metas):
            return _run(func, args, kwargs)
        if torch.Tag.inplace_view in func.tags:
            if result.untyped_storage() is not args[0].meta.untyped_storage() or "resize" in str(
                func
            ):
                raise _refusal(func)
            args[0].become(Deferred.of(result, args[0].memory))
            return args[0]
        if func.is_view:
            return torch_internals.pytree.tree_map_only(
                Tensor, lambda meta: Deferred.of(meta, args[0].memory), result
            )
        return self._record(func, (args, kwargs), given, written, result)

    def _record(
        self, func: Any, call: Any, given: list[Tensor], written: list[Any], result: Any
    ) -> Any:
        args, kwargs = call = torch_internals.pytree.tree_map_only(Deferred, Deferred.now, call)
        if func._opname in _FILLS and _covers_storage(args[0].meta):
            args[0].writer = None
        constants = (t for t in given if not isinstance(t, Deferred) and t.is_cpu and t.numel())
        self._constants |= {t.untyped_storage().data_ptr() for t in constants}
        operation = _Operation(func, call, None, None)
        if torch.Tag.nondeterministic_seeded in func.tags:
            operation.generator = generator = kwargs.get("generator") or torch.default_generator
            operation.state = generator.get_state()
            args, kwargs = torch_internals.pytree.tree_map_only(_Argument, _replay, call)
            func(*args, **kwargs)  # only a real draw moves the generator as far
        for tensor in written:
            tensor.memory.writer = operation
        if written:
            return result if result is None else written[0] if len(written) == 1 else (*written,)

        def made(meta: Tensor) -> Deferred:
            memory = operation.made[len(operation.made)] = _Memory(operation)
            return Deferred.of(meta, memory)

        return torch_internals.pytree.tree_map_only(Tensor, made, result)


def _covers_storage(meta: Tensor) -> bool:
    return meta.is_contiguous() and meta.nbytes == meta.untyped_storage().nbytes()


class _Accessors(TorchFunctionMode):
    """What reaches a tensor's memory without an operation."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            target, source = args
            if isinstance(target, Deferred):
                return target.become(source if isinstance(source, Deferred) else source.clone())
            with torch_internals.no_dispatch_modes():
                return func(target, value(source))
        if not args or not isinstance(args[0], Deferred):
            return func(*args, **(kwargs or {}))
        if func is Tensor.__deepcopy__:
            twin = args[0].detach().clone().requires_grad_(args[0].requires_grad)
            own = {k: v for k, v in vars(args[0]).items() if k not in ("meta", "memory")}
            vars(twin).update(copy.deepcopy(own, args[1]))
            return twin
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            with torch_internals.no_dispatch_modes():
                found = func(value(args[0]), *args[1:], **(kwargs or {}))
            if hasattr(found, "flags"):
                found.flags.writeable = False  # a write would be lost
            return found
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def deferring(enabled: bool = True) -> Iterator[None]:
    """The tensors that are made on the CPU within this context are `Deferred`."""
    with contextlib.ExitStack() as modes:
        if enabled:
            modes.enter_context(_Accessors())
            modes.enter_context(_Recorder())
        yield


def replace_tensors(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    """Replaces parameters, buffers and other attributes. What was tied stays so."""
    done: dict[Tensor, Tensor] = {}
    for part in module.modules():
        for table in (part._parameters, part._buffers, vars(part)):
            for name, old in table.items():
                if not isinstance(old, Tensor):
                    continue
                if old not in done:
                    done[old] = new = function(old)
                    if new is not old and isinstance(old, nn.Parameter):
                        done[old] = nn.Parameter(new.detach(), old.requires_grad)
                table[name] = done[old]  # type: ignore[assignment]
