"""Tensors that record what the loop does with them."""

import functools
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ....ops._gpu.capture import capturing
from ....runtime import torch_internals
from ...gradients.interceptor import BRANCHES, FIRST_ONLY, READS, mutates, results
from ...gradients.plan import Func, name_of
from ...gradients.precision import HALVES, widened
from ...gradients.ragged import is_row_list
from ...python_state import magnitude
from ...trees import map_leaves, operands, tensors
from . import flows, reads, scaling, selection, shared
from .memory import last_write, mark_data, mark_write
from .nodes import MIXED, Kind, Node, Operand, Ref, Tape
from .reads import Marked
from .settings import loses_mark

SILENT: set[Hashable] = set()  # the keys of nodes through which some check saw no gradient

_SIZES = {Tensor.size, Tensor.numel, Tensor.nelement, Tensor.__len__, torch.numel}
_SIZES.add(Tensor.shape.__get__)  # type: ignore[attr-defined]
_UNRECORDED = {Tensor.dim, Tensor.is_floating_point, Tensor.__hash__} | {
    getattr(Tensor, name).__get__
    for name in ("dtype", "device", "ndim", "requires_grad", "grad_fn", "_base", "is_cuda")
}
_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_"}
_SELECTIONS = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"}
TRAINERS = ("accelerate.", "lightning.", "pytorch_lightning.", "transformers.trainer")


def _lost() -> Node:
    """For a tensor that another library made in the image of a tracked one."""
    node = Node(MIXED, "lost")
    node.data = True
    node.spend()
    return node


class Tracked(Tensor):
    """Behaves as a plain tensor."""

    _ref: Ref = Ref(_lost(), 0)
    _shared: Any = None  # set if it is computed from parameters alone, and the model returned it
    _unscaled: Tensor | None = None  # this loss before GradScaler's factor

    @classmethod
    def __torch_function__(cls, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return _eagerly(func, args, kwargs or {})
        return _dispatch(func, args, kwargs or {})

    def as_subclass(self, kind: type) -> Any:
        """torch does not dispatch this, and other libraries' transforms rely on it."""
        with torch_internals.no_subclass_dispatch():
            alias: Tensor = Tensor.as_subclass(self, kind)
        if torch_internals.is_torch_function_enabled():
            track(alias, self._ref)
        return alias

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with torch_internals.no_subclass_dispatch():
            return repr(self.as_subclass(Tensor))

    def __format__(self, spec: str) -> str:
        with torch_internals.no_subclass_dispatch():
            return format(self.detach(), spec) if self.ndim == 0 else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """An exported program keeps its example inputs, of which it needs only the shapes."""
        modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        with torch_internals.no_subclass_dispatch():
            exported = "torch._export.serde.serialize" in modules
            plain = torch.zeros_like(self) if exported else self.detach()
            return plain.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


@functools.cache
def tracked_kind(kind: type[Tensor]) -> type[Tensor] | None:
    """Another library's tensor keeps its class's attributes and methods. One that only wraps other
    tensors cannot be followed."""
    if kind is Tensor or issubclass(kind, Tracked):
        return Tracked if kind is Tensor else kind
    if issubclass(kind, torch.nn.Parameter) or kind.__torch_dispatch__ != Tensor.__torch_dispatch__:
        return None
    return type(kind.__name__, (Tracked, kind), {"__module__": kind.__module__})


def track(tensor: Tensor, ref: Ref) -> None:
    if kind := tracked_kind(type(tensor)):
        tensor.__class__ = kind  # in place, so that outputs need not be rebuilt
        tensor._ref = ref  # type: ignore[attr-defined]
        if SILENT and ref.node.key in SILENT and tensor.requires_grad and not capturing():
            listen(tensor, ref.node)


def listen(tensor: Tensor, node: Node) -> None:
    def hear(grad: Tensor | None) -> None:
        node.heard = node.heard or (grad is not None and bool(grad.any()))

    with torch_internals.no_subclass_dispatch():
        tensor.register_hook(hear)


def _dispatch(func: Func, args: Any, kwargs: Any) -> Any:
    with torch_internals.no_subclass_dispatch():
        if func in _UNRECORDED:
            return func(*args, **kwargs)
        if func in _SIZES:
            _measure(args[0]._ref.node)
            return func(*args, **kwargs)
        if func is Tensor.backward or func is torch.autograd.backward:
            return _backward(func, *args, **kwargs)
        given = operands(*args, *kwargs.values())
        if func in BRANCHES:
            for source in (t._ref.node for t in given if isinstance(t, Tracked)):
                reads.note(source.tape if source.data else None, Kind.BRANCH)
            return func(*args, **kwargs)
        if func in READS or func == _GRAD or (func is Tensor.detach and _is_foreign_loss(args[0])):
            return _read(func, args, kwargs)
        if func is Tensor.register_hook:
            return _register_hook(*args, **kwargs)
        return _record(func, args, kwargs, given)


_eagerly = torch_internals.disable_dynamo(_dispatch)


def _is_foreign_loss(tensor: Any) -> bool:
    """On a batch from elsewhere there is no identity to keep, and a plain loss is simpler."""
    return tensor.ndim == 0 and tensor.grad_fn is not None and not tensor._ref.node.data


def _backward(func: Func, roots: Any, *args: Any, **kwargs: Any) -> None:
    loops = [t._ref.node.loop for t in operands(roots) if isinstance(t, Tracked)]
    if loop := next(filter(None, loops), None):
        return loop.backward(operands(roots), *args, **kwargs)
    func(roots, *args, **kwargs)
    for node in (t._ref.node for t in operands(roots) if isinstance(t, Tracked)):
        sampler = node.tape.piece and node.tape.piece.draw.sampler
        if node.data and node.tape.checked and sampler:
            sampler.on_plain_backward(shared.graph_leaves(operands(roots)))


def _measure(source: Node) -> None:
    """Python takes a size, which after a mask or `unique` is a count from the data."""
    tape = source.tape
    tape.measured = True
    tape.touch()
    if tape.piece and not tape.rows:
        tape.piece.draw.inspected = True
    if source.counted and source.data:
        reads.note(tape, Kind.OUTPUT if source.loop else Kind.COUNT, source.order)


def _read(func: Func, args: Any, kwargs: Any) -> Any:
    """A value leaves the record. A fraction or a whole list is recognised if it comes back."""
    value, source = func(*args, **kwargs), args[0]._ref.node
    tape = source.tape
    if not source.spent and (source.data or source.loop):
        if (key := _recognisable(value, tape.rows)) is not None:
            tape.numbers[key] = Ref(new_node(func, func.__name__, args, {}, [args[0]]), 0)
        tape.escaped |= not (source.loop or tape.watched)
    if not source.data or isinstance(value, Tensor | None) or not (tape.checked or tape is MIXED):
        return value
    if func is Tensor.__float__:
        loses_mark(value, reads.caller())
    markable = func is Tensor.item or (func is Tensor.tolist and args[0].ndim <= 1)
    listed = not source.loop and is_row_list(value, tape.rows)
    if not (tape.piece and tape.piece.repeatable):
        flows.note_read(reads.caller(), listed=listed)
    if listed:
        tape.sides.append(value)
        reads.note(tape, Kind.LIST, tuple(value))
    elif not source.loop:
        reads.note(tape, Kind.INPUT)
    elif not (markable and args[0].is_floating_point()):  # 0.5 * a marked int is a plain float
        reads.note(tape, Kind.OUTPUT)
    if source.loop and tape.piece:
        tape.piece.draw.inspected = True
    return reads.mark(value, tape, unread=listed) if markable else value


def _recognisable(value: Any, rows: int) -> Hashable | None:
    if is_row_list(value, rows):
        return tuple(value)
    if isinstance(value, Tensor):  # which hashes by identity
        return value if not value.ndim else None
    # A round number, as an accuracy often is, may well stand in the user's code too.
    return value if isinstance(value, float) and not reads.is_round(value) else None


def _register_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Any:
    """A hook that changes the gradient is part of the loss. One that only looks is not replayed."""
    changes = False

    def watched(grad: Tensor) -> Tensor | None:
        nonlocal changes
        before = grad._version
        result = hook(grad)
        changes = result is not None or grad._version != before
        return result

    def register_again(replayed: Tensor) -> None:
        if changes:
            replayed.register_hook(hook)

    mark_write(tensor, node := new_node(register_again, "hook", (tensor,), {}, [tensor]))
    if not node.spent:
        node.writes, node.shapes = True, [tensor.shape]
        track(tensor, Ref(node, 0, tensor._ref.rows))  # type: ignore[attr-defined]
    return tensor.register_hook(watched)


def _record(func: Func, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
    name = name_of(func)
    writes = mutates(func) or name == "__set__" or kwargs.get("inplace", False)
    target = kwargs.get("out", args[0] if writes and args else None)
    target = target if isinstance(target, Tensor) else None
    takes_values = not name.startswith("new_") and not name.endswith("_like")
    sources = given[:1] if func in FIRST_ONLY else given if takes_values else []
    if name in _OVERWRITES:
        sources = sources[1:]
    node = new_node(func, name, args, kwargs, given, sources, target)
    node.counted |= _selects(name, args, given)
    loop = node.loop
    if kwargs.get("generator") is not None and node.tape.lease and node.tape.lease.active:
        kwargs["generator"] = node.kwargs["generator"] = None  # the global one is secret
    if loop is None or node.spent:
        result = func(*args, **kwargs)
    elif func is torch.autograd.grad:
        result = loop.grad(node, args, kwargs)
    elif weights := shared.taken(node, sources):
        result = shared.meet(func, args, kwargs, given, weights)
    else:
        batch = loop.latest.rows if loop.batch_first else None
        wide_args, wide_kwargs = widened(name, args, kwargs, batch)
        result = func(*wide_args, **wide_kwargs)
    if node.data and func in (F.batch_norm, F.instance_norm) and _updates_statistics(kwargs):
        for statistic in operands(*args[1:], kwargs.get("running_mean")):
            mark_data(statistic)
    if node.data and writes and target is None:  # as the _foreach functions, on a list
        for tensor in operands(*args[:1]):
            mark_data(tensor)
    outputs = [target] if target is not None else results(func, args, result)
    if not outputs or (node.spent and node.tape.piece is None and node.tape is not MIXED):
        return result
    if not node.spent:
        node.shapes = [t.shape if not t.is_nested else () for t in outputs]
    rows = selection.rows(node, args, kwargs, given, outputs)
    for place, output in enumerate(outputs):
        fresh = target is not None or not any(output is t for t in given)
        base = output._base
        view = name in ("detach", "__get__") or (  # of an operand, which may be a parameter
            base is not None and any(base is t or base is t._base for t in given)
        )
        if node.data and (target is not None or (fresh and not view)):
            mark_data(output)
        if fresh:
            track(output, Ref(node, place, rows[place]))
    if target is not None:
        mark_write(target, node)
    elif node.data and not loop and _is_statistic(outputs[0], node.tape):
        node.tape.statistics.append(outputs[0].detach())
    if loop and not node.spent and outputs[0].requires_grad:
        node.half_precision = outputs[0].dtype in HALVES
        scaling.check(node, args, kwargs, given, outputs[0])
    return result


def _selects(name: str, args: Any, given: list[Tensor]) -> bool:
    """Whether the result's shape depends on the operands' values."""
    if name == "__getitem__":
        return any(index.dtype == torch.bool for index in given[1:])
    return name in _SELECTIONS or (name == "where" and len(args) == 1)


def _is_statistic(tensor: Tensor, tape: Tape) -> bool:
    small = not tensor.is_nested and 0 < tensor.numel() <= 2**16
    return small and tensor.shape[:1] != (tape.rows,) and tape.watched


def _updates_statistics(options: Any) -> bool:
    return bool(options.get("training") or options.get("use_input_stats"))


def new_node(
    func: Func,
    name: str,
    args: Any,
    kwargs: Any,
    given: list[Tensor],
    sources: list[Tensor] | None = None,
    target: Tensor | None = None,
    unknown: Tape | None = None,
) -> Node:
    """`sources` are those of the `given` tensors whose values count, and `target` is changed.

    `unknown` is the tape for a call of the model that takes nothing from a loader.
    """
    others = [t._ref.node for t in given if isinstance(t, Tracked)]
    sources = given if sources is None else sources
    origins = [t._ref.node for t in sources if isinstance(t, Tracked)]
    tape = _common_tape(origins, others, unknown)
    tape.touch()
    node = Node(tape, name)
    if tape.reads:
        node.by_trainer = reads.caller().f_globals.get("__name__", "").startswith(TRAINERS)
    if tape.checked:
        node.takes_marked = flows.takes_a_read(sys._getframe(), _is_tracked)
    for origin in origins:
        node.data |= origin.data
        node.loop = node.loop or origin.loop
        node.anchored |= origin.anchored
        node.filtered |= origin.filtered
        node.averaged |= origin.averaged
        node.ragged |= origin.ragged
        node.single |= origin.single
        node.counted |= origin.counted
    modelled = node.loop is not None or unknown is not None
    parents: list[Node] = []
    marks: set[Hashable] = set()

    def freeze(value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, Tracked) and _is_live(value._ref.node, tape):
            ref = value._ref
            parents.append(ref.node)
            marks.add(ref.node.name if ref.node.func else ref.place)
            if (write := last_write(value)) and _is_live(write, tape):
                parents.append(write)
            if not value.ndim and ref.node.data and not value.requires_grad:
                node.statistics += (value.detach(),)
            return Operand(ref, value if modelled and not ref.node.loop else None)
        if isinstance(value, Tensor):
            if tape.numbers and (known := tape.numbers.get(value)) and not known.node.spent:
                parents.append(known.node)
                return Operand(known, value)
            marks.add(magnitude(value.item()) if _is_host_number(value) else "constant")
            node.takes_trainable |= value.requires_grad
            return value.detach().clone() if value is target else value
        if isinstance(value, Marked):
            if value.ref and _is_live(value.ref.node, tape):
                parents.append(value.ref.node)
                return Operand(value.ref, value)
            # A function for PrivateStep is called again, with whatever it reads from its batch.
            node.takes_marked |= not (value.tape() is tape and not tape.watched)
            return value.real  # type: ignore[attr-defined]
        listed = bool(tape.numbers) and is_row_list(value, tape.rows)
        listed = listed and bool(unknown or tape.rows > 4 or isinstance(value[0], Marked))
        if kind is float or listed:
            known = tape.numbers.get(value if kind is float else tuple(value))
            if known and not known.node.spent:
                parents.append(known.node)
                node.lists += (tuple(value),) if listed else ()
                return Operand(known, value)
        if kind is tuple or kind is list or kind is torch.Size:
            return (list if kind is list else tuple)(map(freeze, value))
        if kind is slice:
            return slice(freeze(value.start), freeze(value.stop), value.step)
        if kind is bool or kind is str or (kind is int and -4 <= value <= 4):
            marks.add((value,))
        elif isinstance(value, float | np.floating):
            marks.add(magnitude(value))
        elif unknown and value is not None and tensors(value):
            return map_leaves(freeze, value, lambda part: part is not value)
        return value

    node.func, node.writes = func, target is not None
    node.args, node.kwargs = freeze(args), {key: freeze(value) for key, value in kwargs.items()}
    node.parents, node.key = tuple(parents), (name, frozenset(marks))
    # Inside a custom Function's forward, both modes are off. A replay differentiates its body.
    in_function = not (
        torch_internals.is_forward_grad_enabled() or torch.is_inference_mode_enabled()
    )
    node.grad_enabled = torch.is_grad_enabled() or in_function
    if torch_internals.is_any_autocast_enabled():
        node.autocast = tuple(_autocasts())
    if tape is MIXED or not (parents or unknown):
        node.spend()
    elif not unknown:
        tape.hold(node)
    return node


def _is_tracked(value: object) -> bool:
    return isinstance(value, Tracked)


def _is_host_number(tensor: Tensor) -> bool:
    fraction = not tensor.ndim and tensor.is_floating_point() and not tensor.requires_grad
    return fraction and tensor.is_cpu and not capturing()


def _common_tape(origins: list[Node], others: list[Node], unknown: Tape | None) -> Tape:
    """That of the loader's batch from which the values come."""
    tapes = {origin.tape for origin in origins if origin.data}
    if tapes:
        return tapes.pop() if len(tapes) == 1 else MIXED
    live = [node.tape for node in (*origins, *others) if not node.spent]
    return live[0] if live else unknown or others[0].tape


def _is_live(node: Node, tape: Tape) -> bool:
    return not node.spent and (node.tape is tape or (node.loop is not None and not node.data))


def _autocasts() -> Iterator[tuple[str, torch.dtype]]:
    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device):
            yield device, torch.get_autocast_dtype(device)
