"""The record of a user's loop: a graph of calls from the loader's batch to the loss."""

import enum
import itertools
import weakref
from collections import deque
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...gradients.collector import Collector
from ...gradients.passes import Pass
from ...gradients.plan import Func
from ...mechanism.sampling import Piece
from ...randomness.generators import Lease
from ...trees import leaves

HEAVY = 64  # nodes, from which a tape holds enough memory to be worth closing
OPEN_TAPES = 16

next_order = itertools.count().__next__
_heavy: "deque[weakref.ref[Tape]]" = deque()


class Kind(enum.Enum):
    """Of what Python has read from a batch."""

    INPUT = enum.auto()  # values of the batch, or of what was computed from it alone
    LIST = enum.auto()  # one such value for each row, which may be passed on unchanged
    COUNT = enum.auto()  # the size of such a tensor, where that depends on its values
    OUTPUT = enum.auto()  # values that follow from the model, and could not be marked
    BRANCH = enum.auto()  # a truth value of either sort


class Read(NamedTuple):
    kind: Kind
    order: int  # among the tape's nodes
    module: str
    file: str
    line: int
    where: str  # the nearest line of the user's own code
    subject: Hashable = None  # a list's values, or the order of the node that was counted


class ModelLoop(Protocol):
    """The private model's side of the loop, to which the tape hands a loss."""

    @property
    def reduction(self) -> str: ...

    @property
    def batch_first(self) -> bool: ...

    @property
    def latest(self) -> Collector:
        """That of the model's latest call."""

    def backward(self, losses: list[Tensor], *args: Any, **kwargs: Any) -> None: ...

    def grad(self, node: "Node", args: Any, kwargs: Any) -> Any: ...


class Tape:
    """What one batch went through. Without a piece, it is a batch of unknown origin."""

    def __init__(
        self, piece: Piece | None = None, rows: int = 0, lease: Lease | None = None
    ) -> None:
        self.piece, self.rows, self.lease = piece, rows, lease
        self.measured = piece is None  # Python may have read a size
        self.escaped = False  # Python has read values, and may have given them back
        self.reads: list[Read] = []
        self.has_texts = False
        self.statistics: deque[Tensor] = deque(maxlen=64)  # of the inputs, over the rows
        self.sides: list[Any] = []  # lists and arrays of the batch's numbers that Python holds
        self.numbers: dict[Hashable, Ref] = {}  # values that are known again when they come back
        self._nodes: weakref.WeakSet[Node] = weakref.WeakSet()
        self._weight = 0

    @property
    def checked(self) -> bool:
        """Whether it is of a private loader's batch, in a loop that is not taken on trust."""
        sampler = self.piece and self.piece.draw.sampler
        return bool(sampler and not sampler.trusted)

    @property
    def sampled(self) -> bool:
        """Whether it is a Poisson draw. Other batches may lose their identity."""
        sampler = self.piece and self.piece.draw.sampler
        return bool(sampler and sampler.amplifies)

    @property
    def watched(self) -> bool:
        """Whether what Python does with the batch can still reach a step, and cannot be redone."""
        piece = self.piece
        return self.checked and piece is not None and not (piece.draw.stepped or piece.repeatable)

    def touch(self) -> None:
        """The loop uses the batch, which may have been fetched long before."""
        if self.lease and not self.lease.active and self.piece and not self.piece.draw.stepped:
            self.lease.begin()

    def hold(self, node: "Node") -> None:
        """A loop that collects its predictions must not keep every batch through their nodes."""
        self._nodes.add(node)
        before, self._weight = self._weight, self._weight + (HEAVY if node.call else 1)
        if before < HEAVY <= self._weight:
            _heavy.append(weakref.ref(self))
            if len(_heavy) > OPEN_TAPES and (oldest := _heavy.popleft()()):
                oldest.close()

    def close(self) -> None:
        for node in list(self._nodes):
            node.spend()
        self._nodes.clear()
        self.statistics.clear()
        self.numbers, self.reads, self._weight = {}, [], 0


class Ref(NamedTuple):
    """One result of a node."""

    node: "Node"
    place: Any
    rows: Tensor | None = None  # the batch's rows along its first dimension, if not all in order

    @property
    def shape(self) -> Any:
        shapes = self.node.shapes
        return (
            shapes.get(self.place, ())
            if isinstance(shapes, dict)
            else shapes[self.place]
            if shapes
            else ()
        )


class Operand:
    """Stands for a recorded value among a node's arguments."""

    __slots__ = ("ref", "value")

    def __init__(self, ref: Ref, value: Any = None) -> None:
        self.ref, self.value = ref, value  # the value is kept for a replay that starts at the model


class Node:
    """A torch call or a call of the private model. One without `func` is a loader's batch."""

    func: Func | None = None
    args: Any = ()
    kwargs: Any = None
    parents: tuple["Node", ...] = ()
    key: Hashable = None  # what kind of call it is, at any batch size
    shapes: Any = ()  # of its results
    grad_enabled = True
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    half_precision = False  # its result's gradient is
    weights: frozenset[int] = frozenset()  # ids of the private parameters that it gave to each row
    statistics: tuple[Tensor, ...] = ()  # scalars from the data that it takes
    writes = False
    takes_trainable = False  # a tensor from outside the record that requires grad
    takes_marked = False  # a number that Python read from a batch
    lists: tuple[tuple[Any, ...], ...] = ()  # of the batch's numbers, that it takes unchanged
    by_trainer = False  # another library's trainer made the call, as it took over the loss
    spent = False
    heard = False  # a gradient came through, where the last check saw none

    # Of the private model's calls:
    call: Pass | None = None
    modes: tuple[bool, ...] = ()
    rows: Tensor | None = None

    # Handed down to the nodes that follow:
    loop: ModelLoop | None = None  # a call of that model lies upstream
    data = False  # it depends on the values in a loader's batch
    anchored = False  # that call took its rows from the loader's own tensors
    filtered = False  # rows were picked by a mask or an index from the data
    averaged = False
    counted = False  # its shape depends on the data
    single = False  # of one row, in a loop over them
    ragged = False  # terms were picked by a mask that a replay cannot vary
    total = False  # a plain sum over everything

    def __init__(self, tape: Tape, name: str) -> None:
        self.tape, self.name, self.order = tape, name, next_order()

    def spend(self) -> None:
        self.spent, self.call = True, None
        self.args, self.kwargs, self.parents, self.statistics = (), None, (), ()


def constants(node: Node) -> list[Tensor]:
    """The tensors that it takes from outside the record."""
    return [leaf for leaf in leaves((node.args, node.kwargs)) if isinstance(leaf, Tensor)]


def recorded(node: Node) -> list[Operand]:
    return [leaf for leaf in leaves((node.args, node.kwargs)) if isinstance(leaf, Operand)]


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """In the order in which they ran."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.parents
    return sorted(found, key=lambda node: node.order)


MIXED = Tape()  # of whatever was computed from several batches
