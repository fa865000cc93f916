"""Runs a loss again on other rows of its batch."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ....runtime import torch_internals
from ...gradients.interceptor import results
from ...gradients.ragged import Boxed, is_row_array, is_row_list, picked
from ...mechanism.origin import Origin
from ...mechanism.sampling import Piece
from ...trees import leaves, map_leaves, tensors
from ..model import CheckedModel
from ..sandbox import same
from ..tape.batches import identified, leaves_of
from ..tape.memory import holds_data
from ..tape.nodes import Node, Operand, Tape, constants, recorded
from ..tape.shared import graph_leaves
from ..tape.trace import Trace
from .collation import Collation
from .resizing import Resizer

_LOOKUPS = {"__getitem__", "__setitem__", "embedding", "index_select"}


class Program:
    """The way from rows to the loss. Where the model's inputs lost their identity, it starts there.

    What the loop took from outside the record is a constant. One that has a row for each of the
    batch's is rearranged with them.
    """

    def __init__(self, model: CheckedModel, trace: Trace, origin: Origin) -> None:
        self._model, self._trace, self._rows = model, trace, len(origin.owners)
        piece, tape = origin.piece if origin.whole else None, trace.tape
        self.trainers = piece.again if piece else None
        self._loss = piece.loss if piece else None
        self.again = bool(piece and piece.repeatable)
        self.collation = Collation(piece) if piece and piece.records else None
        looped = self._rows > 1 and max(Counter(n.key for n in trace.nodes).values()) >= self._rows
        # A loop over the rows, with numbers that were read from them, fits no other batch.
        row_by_row = looped and tape.escaped and not all(n.loop for n in trace.nodes if n.func)
        self.untraced = ""  # why some input cannot be followed back to the records
        if self.collation and self.collation.unrepeatable:
            self.untraced = "the collator gives other values each time, from a generator of its own"
        elif row_by_row and not self.again:
            self.untraced = "it takes the rows one by one, with numbers that it read from them"
        self.from_loader = bool(
            (origin.carried or self._loss) and self.collation and not self.untraced
        )
        self.evaluating = False  # the model runs in eval mode, where it draws nothing
        self.takes_sides = False  # lists or arrays of the batch's, as tensors
        self._nodes = [node for node in trace.nodes if self.from_loader or node.loop]
        self._weights = {key for node in self._nodes for key in node.weights}
        # A table's first rows serve a shorter length, but linspace(0, 1, length)'s do not.
        learning = [t for node in self._nodes if node.grad_enabled for t in constants(node)]
        self._built, self.cropped_values = {id(t) for t in learning if t._base is None}, False
        anchors = {id(call.collector.anchor) for call in trace.passes}
        self.bypassed = any(id(leaf) in anchors for leaf in graph_leaves(learning))
        self._axes: dict[int, int | None] = {}  # of constants' rows, where that is known
        self._twofold = False  # the number of rows is also some other size
        # Whether a copy of a row must get that row's gradient.
        self.faithful = not looped and (origin.filtered or len(origin.rows) == self._rows)
        if not self.again:
            self._find_rows()
            self._account_for_rows()
        self.resizer = Resizer(False)
        self.differentiable: list[tuple[Node, Tensor]] = []  # results of the latest run

    def _outside(self, node: Node) -> list[Tensor]:
        cut = [] if self.from_loader else [o.value for o in recorded(node) if not o.ref.node.loop]
        return constants(node) + tensors(cut)

    def _find_rows(self) -> None:
        rows, tape = self._rows, self._trace.tape
        others = tensors(self._trace.seeds)
        self._axes |= {id(seed): 0 for seed in others if seed.shape[:1] == (rows,)}
        for node in self._nodes:
            outside = [t for t in self._outside(node) if not isinstance(t, nn.Parameter)]
            shapes = [t.shape for t in outside] + [o.ref.shape for o in recorded(node)]
            shapes += node.shapes.values() if node.call else node.shapes
            clear = not any(rows in shape[1:] for shape in shapes)
            self._twofold |= not clear
            if node.call:  # the probe has found its inputs' rows
                for tensor, slot in zip(tensors(node.call.call), node.call.slots, strict=False):
                    if not slot.layout or node.call.collector.rows == rows:
                        self._axes[id(tensor)] = slot.layout and slot.layout.axis
            for tensor in outside:
                lookup = node.name in _LOOKUPS and tensor.dtype != torch.bool
                fits = tensor.shape[:1] == (rows,) and not node.call
                if (
                    fits
                    and (lookup or (self.from_loader and not (tape.escaped or tape.sides)))
                    and _is_ramp(tensor)
                ):
                    continue  # it names the places, which must not matter
                if fits and clear and not lookup:
                    self._axes[id(tensor)] = 0
                others.append(tensor)
        self.faithful &= all(id(t) in self._axes or t.numel() < rows for t in others)

    def _account_for_rows(self) -> None:
        """A constant that differs from row to row must hold the batch's own numbers, or secret
        random ones. Anything else came from the batch unseen, or goes by the rows' places."""
        tape = self._trace.tape
        if not (self.from_loader and tape.lease):
            return
        for tensor in (t for node in self._nodes for t in constants(node)):
            if id(tensor) in self._weights:
                continue
            if (axis := self._axes.get(id(tensor))) is None:
                if any(_is_copy(tensor, statistic) for statistic in tape.statistics):
                    self.untraced = "it copies a statistic of the batch, as torch.tensor() does"
                continue
            rows = tensor.detach().to_dense().movedim(axis, 0)
            if same(rows, rows[:1].expand_as(rows)):
                continue
            if any(_holds(rows, side) for side in tape.sides):
                self.takes_sides = True
            elif holds_data(tensor) or _may_be_tokens(tensor, tape) or not tape.lease.drawn():
                self.untraced = (
                    f"a tensor of shape {list(tensor.shape)} has a row for each of the batch's, "
                    "but comes neither from the batch's tensors nor from the global random "
                    "generators, which are the secret ones"
                )

    def run(self, positions: np.ndarray, piece: Piece) -> tuple[list[Tensor], Any]:
        """The losses and their seeds for a batch of these positions, which `piece` describes."""
        if self.trainers:
            return [self.trainers(positions)], None
        if self._loss and self.collation:
            batch = identified(self.collation.batch(positions), piece)
            return [self._loss(batch, len(positions))], None
        measured = self._trace.tape.measured or not self.from_loader
        self.resizer = Resizer(measured, self._rows, len(positions))
        if self._twofold:
            self.resizer.see([self._rows], [self._rows])
        self._positions, self._fitted = positions, dict[int, Tensor]()
        self._values: dict[Node, Any] = {}
        try:
            for node in self._nodes:
                values = self._call(node) if node.func else self._collate(piece)
                self._values[node] = values
                places = node.shapes if node.call else dict(enumerate(node.shapes))
                for place, shape in places.items():
                    self.resizer.see(shape, getattr(values[place], "shape", ()))
                for value in [values[place] for place in places] if node.loop else ():
                    if isinstance(value, Tensor) and value.requires_grad:
                        self.differentiable.append((node, value))
            refs = filter(None, self._trace.refs)
            losses = [self._values[ref.node][ref.place] for ref in refs]
            return losses, map_leaves(self._resolve, self._trace.seeds)
        finally:
            self._values, self._fitted = {}, {}

    def _collate(self, piece: Piece) -> list[Any]:
        assert self.collation is not None
        batch = identified(self.collation.batch(self._positions), piece)
        return leaves_of(batch, len(self._positions))

    def _resolve(self, value: Any) -> Any:
        if isinstance(value, Operand):
            if value.ref.node in self._values:
                return self._values[value.ref.node][value.ref.place]
            value = value.value
        if isinstance(value, slice):
            return slice(self._resolve(value.start), self._resolve(value.stop), value.step)
        if not isinstance(value, Tensor) or id(value) in self._weights:
            return value
        if id(value) not in self._fitted:
            with torch_internals.no_subclass_dispatch():
                fitted, axis = value.detach(), self._axes.get(id(value))
                if axis is not None:
                    index = torch.from_numpy(self._positions).to(fitted.device)
                    fitted = fitted.index_select(axis, index)
                if not isinstance(value, nn.Parameter):
                    fitted = self._cropped(
                        fitted, known=id(value) in self._axes, built=id(value) in self._built
                    )
                self._fitted[id(value)] = fitted.requires_grad_(value.requires_grad)
        return self._fitted[id(value)]

    def _cropped(self, tensor: Tensor, *, known: bool, built: bool) -> Tensor:
        rows, now = self._rows, len(self._positions)
        if now < rows and known:
            return self.resizer.crop(tensor, but=rows).clone()
        if now < rows and tensor.ndim and len(tensor) and not len(tensor) % rows:
            blocks = tensor.unflatten(0, (-1, rows))
            if (blocks == blocks[:, :1]).all():  # as the labels of real and fake rows, joined
                return blocks[:, :now].flatten(0, 1).clone()
            if tensor.ndim == 1 and not tensor.is_floating_point() and not _is_ramp(tensor):
                if len(tensor) == rows and int(tensor.max()) == rows - 1:
                    raise IndexError("an order of the rows fits no other batch size")
                self.resizer.see([len(tensor)], [len(tensor) // rows * now])  # flattened labels
            if not _is_ramp(tensor):
                self.resizer.see([rows, len(tensor)], [rows, len(tensor)])  # their order is a guess
        cropped = self.resizer.crop(tensor)
        if now == rows and cropped.shape != tensor.shape and built and tensor.is_floating_point():
            self.cropped_values |= bool((tensor.nan_to_num(0, 0, 0) % 1).any())
        return cropped.clone()  # the call may change it

    def _call(self, node: Node) -> Any:
        func, call = node.func, self._arguments(node)
        assert func is not None
        first = next(iter(recorded(node)), None)
        shapes = (first.ref.shape, getattr(self._resolve(first), "shape", ())) if first else None
        failure: Exception = RuntimeError()
        for args, kwargs in self.resizer.attempts(node, call, shapes):
            try:
                with self._context(node):
                    result = func(*args, **kwargs)
            except (RuntimeError, IndexError, ValueError) as error:
                failure = error
                continue
            if node.call:
                assert self._model.replaying is not None
                return self._model.replaying.results
            target = kwargs.get("out", args[0] if args else None)
            return [target] if node.writes else results(func, args, result) or [result]
        raise failure

    def _arguments(self, node: Node) -> Any:
        call = node.args, node.kwargs
        if not node.call:
            return map_leaves(self._resolve, call)
        boxes = leaves(map_leaves(_flag_box, node.call.call, lambda v: isinstance(v, Boxed)))
        if any(leaf is Boxed for leaf in boxes) and not any(
            operand.ref.node in self._values for operand in recorded(node)
        ):
            with torch_internals.no_subclass_dispatch():
                return node.call.taking(self._positions.tolist())

        def has_rows(value: Any) -> bool:
            listed = is_row_list(value, self._rows) and value is not call[0]
            return listed or is_row_array(value, self._rows)

        def resolve(value: Any) -> Any:
            return (
                picked(value, self._positions.tolist()) if has_rows(value) else self._resolve(value)
            )

        return map_leaves(resolve, call, has_rows)

    @contextlib.contextmanager
    def _context(self, node: Node) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(node.grad_enabled))
            if node.autocast or torch_internals.is_any_autocast_enabled():
                stack.enter_context(torch_internals.no_autocast())
                for device, dtype in node.autocast:
                    stack.enter_context(torch.autocast(device, dtype))
            for module, mode in zip(self._model.modules, node.modes, strict=False):
                module.training = mode and not self.evaluating  # the sandbox puts it back
            yield


def _may_be_tokens(constant: Tensor, tape: Tape) -> bool:
    """A tokenizer that is not written in Python reads a text unseen."""
    return tape.has_texts and constant.ndim > 1 and constant.dtype in (torch.int32, torch.int64)


def _is_copy(constant: Tensor, statistic: Tensor) -> bool:
    """Whole numbers and the like may be equal by chance."""
    if constant.numel() != statistic.numel() or not statistic.is_floating_point():
        return False
    own = statistic.to_dense().flatten()
    copy = constant.detach().to_dense().flatten().to(own)
    return bool((own * 1024 % 1).any()) and same(copy, own)


def _holds(rows: Tensor, side: Any) -> bool:
    values = np.asarray(side, dtype=np.float64)
    if values.size != rows.numel() or rows.is_complex():
        return False
    found = rows.double().cpu().numpy().reshape(values.shape)
    return np.allclose(found, values, rtol=1e-2 if rows.itemsize == 2 else 1e-6, equal_nan=True)


def _flag_box(value: Any) -> Any:
    return Boxed if isinstance(value, Boxed) else None


def _is_ramp(tensor: Tensor) -> bool:
    """Whether it rises or falls from each row to the next, as random values would not."""
    if tensor.numel() != len(tensor) or tensor.dtype == torch.bool or tensor.is_complex():
        return False
    steps = tensor.detach().flatten().double().diff()
    return bool((steps == 1).all() or (len(steps) > 8 and ((steps > 0).all() or (steps < 0).all())))
