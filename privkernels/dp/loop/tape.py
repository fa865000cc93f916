"""Tensors that record what the loop does with them."""

import copy
from collections.abc import Callable, Hashable, Iterator
from numbers import Number
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops._gpu.capture import capturing
from ..per_example.interceptor import FIRST_ONLY, mutates, results
from ..per_example.plan import Func, name_of
from ..per_example.precision import HALVES, widened
from ..per_example.ragged import is_row_list
from ..per_example.trees import leaves, map_leaves, operands, tensors
from ..randomness import SecretGenerators
from ..sampling import Piece
from . import scaling, selection, shared
from .nodes import MIXED, Node, Operand, Ref, Tape
from .state import last_write, mark_data, mark_write

SILENT: set[Hashable] = set()  # the keys of nodes through which some check saw no gradient

_SIZES = {Tensor.size, Tensor.numel, Tensor.nelement, Tensor.__len__, torch.numel}
_SIZES.add(Tensor.shape.__get__)  # type: ignore[attr-defined]
_UNRECORDED = {Tensor.dim, Tensor.register_hook, Tensor.is_floating_point, Tensor.__hash__} | {
    getattr(Tensor, name).__get__
    for name in ("dtype", "device", "ndim", "requires_grad", "grad_fn", "_base", "is_cuda")
}
_EXPORTS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_READS = _EXPORTS | {Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.__index__}
_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_"}
_DRAWS = {"rand_like", "randn_like", "randint_like", "bernoulli", "bernoulli_", "multinomial"}
_DRAWS |= {"normal", "normal_", "uniform_", "gumbel_softmax", "dropout", "alpha_dropout"}
_DRAWS |= {"dropout1d", "dropout2d", "dropout3d"}


class Tracked(Tensor):
    """Behaves as a plain tensor."""

    _ref: Ref
    _shared: Any = None  # set if it is computed from parameters alone, and the model returned it
    _unscaled: Tensor | None = None  # this loss before GradScaler's factor

    @classmethod
    def __torch_function__(cls, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return _eagerly(func, args, kwargs or {})
        return _dispatch(func, args, kwargs or {})

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with torch._C.DisableTorchFunctionSubclass():
            return repr(self.as_subclass(Tensor))

    def __format__(self, spec: str) -> str:
        with torch._C.DisableTorchFunctionSubclass():
            return format(self.detach(), spec) if self.ndim == 0 else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return self.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


def track(tensor: Tensor, ref: Ref) -> None:
    if type(tensor) in (Tensor, Tracked):
        tensor.__class__ = Tracked  # in place, so that outputs need not be rebuilt
        tensor._ref = ref  # type: ignore[attr-defined]
        if SILENT and ref.node.key in SILENT and tensor.requires_grad and not capturing():
            listen(tensor, ref.node)


def listen(tensor: Tensor, node: Node) -> None:
    def hear(grad: Tensor | None) -> None:
        node.heard = node.heard or (grad is not None and bool(grad.any()))

    tensor.register_hook(hear)


def batch_leaves(function: Callable[[Any], Any], batch: Any, rows: int) -> Any:
    """`batch` with `function` applied to its tensors, arrays, numbers and lists of rows."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor | np.ndarray | Number) or is_row_list(leaf, rows):
            return function(leaf)
        if callable(leaf) or not tensors(getattr(leaf, "__dict__", None)):
            return leaf
        twin = copy.copy(leaf)  # a collator's own class
        vars(twin).update(map_leaves(visit, vars(leaf), is_leaf))
        return twin

    def is_leaf(value: Any) -> bool:
        return is_row_list(value, rows)

    return map_leaves(visit, batch, is_leaf)


def identified(batch: Any, piece: Piece, randomness: SecretGenerators | None = None) -> Any:
    """The batch, with tensors that know their piece."""
    tape = Tape(piece, len(piece.rows), randomness)
    node = Node(tape, "batch")
    node.data, node.shapes = True, []

    def tag(leaf: Any) -> Any:
        ref = Ref(node, len(node.shapes))
        node.shapes.append(leaf.shape if isinstance(leaf, Tensor) else ())
        if not isinstance(leaf, Tensor):
            tape.escaped = True
            tape.exported |= holds_fractions(leaf) and not isinstance(leaf, float)
            _note_counts(tape, leaf.tolist() if isinstance(leaf, np.ndarray) else leaf)
            if (key := _recognisable(leaf, tape.rows)) is not None:
                tape.numbers[key] = ref
            return leaf
        if type(leaf) not in (Tensor, Tracked):  # another library's kind must stay as it is
            return leaf
        # An alias, since the data set may own the tensor.
        leaf = leaf.view_as(leaf) if leaf.requires_grad else leaf.detach()
        track(leaf, ref)
        mark_data(leaf)
        return leaf

    with torch._C.DisableTorchFunctionSubclass():
        return batch_leaves(tag, batch, tape.rows)


def _dispatch(func: Func, args: Any, kwargs: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        if func in _UNRECORDED:
            return func(*args, **kwargs)
        if func in _SIZES:
            args[0]._ref.node.tape.measured = True
            return func(*args, **kwargs)
        if func is Tensor.backward or func is torch.autograd.backward:
            return _backward(func, *args, **kwargs)
        given = operands(*args, *kwargs.values())
        if func in _READS or func == _GRAD or (func is Tensor.detach and _is_foreign_loss(args[0])):
            return _read(func, args, kwargs)
        return _record(func, args, kwargs, given)


_eagerly = torch._disable_dynamo(_dispatch)


def _is_foreign_loss(tensor: Any) -> bool:
    """On a batch from elsewhere there is no identity to keep, and a plain loss is simpler."""
    return tensor.ndim == 0 and tensor.grad_fn is not None and not tensor._ref.node.data


def _backward(func: Func, roots: Any, *args: Any, **kwargs: Any) -> None:
    loops = [t._ref.node.loop for t in operands(roots) if isinstance(t, Tracked)]
    if loop := next(filter(None, loops), None):
        return loop.backward(operands(roots), *args, **kwargs)
    return func(roots, *args, **kwargs)


def _read(func: Func, args: Any, kwargs: Any) -> Any:
    """A value leaves the record. A fraction or a whole list is recognised if it comes back."""
    value, source = func(*args, **kwargs), args[0]._ref.node
    tape = source.tape
    if source.spent or not (source.data or source.loop):
        return value
    if not source.loop:  # what follows from the model is read for a log
        tape.escaped = True
        tape.exported |= func in _EXPORTS
        _note_counts(tape, value)
    if (key := _recognisable(value, tape.rows)) is not None:
        tape.numbers[key] = Ref(new_node(func, func.__name__, args, {}, [args[0]]), 0)
    return value


def _recognisable(value: Any, rows: int) -> Hashable | None:
    if is_row_list(value, rows):
        return tuple(value)
    if isinstance(value, Tensor):  # which hashes by identity
        return value if not value.ndim else None
    # A round number, as an accuracy often is, may well stand in the user's code too.
    return value if isinstance(value, float) and float(f"{value:.6g}") != value else None


def _note_counts(tape: Tape, value: Any) -> None:
    if isinstance(value, int | float) and value % 1 == 0:
        tape.counts.add(int(value))
    elif is_row_list(value, tape.rows) and type(value[0]) is int and len(set(value)) > 1:
        tape.counts |= {sum(value), max(value)}


def holds_fractions(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "f"
    return any(isinstance(item, float) for item in leaves(value))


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
    loop = node.loop
    if name in _DRAWS and node.tape.randomness:
        with node.tape.randomness:
            result = func(*args, **kwargs)
    elif loop is None or node.spent:
        result = func(*args, **kwargs)
    elif func is torch.autograd.grad:
        result = loop.grad(node, args, kwargs)
    elif weights := shared.taken(node, sources):
        result = shared.meet(func, args, kwargs, given, weights)
    else:
        batch = loop.latest.rows if loop.model.batch_first else None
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
    if loop and not node.spent and outputs[0].requires_grad:
        node.half_precision = outputs[0].dtype in HALVES
        scaling.check(node, args, kwargs, given, outputs[0])
    return result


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
    origins = [t._ref.node for t in (given if sources is None else sources) if type(t) is Tracked]
    tape = _common_tape(origins, [t._ref.node for t in given if type(t) is Tracked], unknown)
    node = Node(tape, name)
    for origin in origins:
        node.data |= origin.data
        node.loop = node.loop or origin.loop
        node.anchored |= origin.anchored
        node.filtered |= origin.filtered
        node.averaged |= origin.averaged
        node.ragged |= origin.ragged
        node.single |= origin.single
    modelled = node.loop is not None or unknown is not None
    parents: list[Node] = []
    marks: set[Hashable] = set()

    def freeze(value: Any) -> Any:
        kind = type(value)
        if kind is Tracked and _is_live(value._ref.node, tape):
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
            marks.add("constant")
            node.takes_trainable |= value.requires_grad
            return value.detach().clone() if value is target else value
        listed = tape.numbers and (unknown or tape.rows > 4) and is_row_list(value, tape.rows)
        if kind is float or listed:
            known = tape.numbers.get(value if kind is float else tuple(value))
            if known and not known.node.spent:
                parents.append(known.node)
                return Operand(known, value)
        if kind is tuple or kind is list or kind is torch.Size:
            return (list if kind is list else tuple)(map(freeze, value))
        if kind is slice:
            return slice(freeze(value.start), freeze(value.stop), value.step)
        if kind is bool or kind is str or (kind is int and -4 <= value <= 4):
            marks.add((value,))
        elif kind is float:
            marks.add(("zero", value == 0))  # as a weight that is still warming up
        elif unknown and value is not None and tensors(value):
            return map_leaves(freeze, value, lambda part: part is not value)
        return value

    node.func, node.writes = func, target is not None
    node.args, node.kwargs = freeze(args), {key: freeze(value) for key, value in kwargs.items()}
    node.parents, node.key = tuple(parents), (name, frozenset(marks))
    # Inside a custom Function's forward, both modes are off. A replay differentiates its body.
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    node.grad_enabled = torch.is_grad_enabled() or in_function
    if torch._C._is_any_autocast_enabled():
        node.autocast = tuple(_autocasts())
    if tape is MIXED or not (parents or unknown):
        node.spend()
    elif not unknown:
        tape.hold(node)
    return node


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
