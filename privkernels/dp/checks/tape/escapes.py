"""Judges whether a value that Python read from the batch may have reached the loss."""

from numbers import Real

from torch import Tensor

from ...trees import leaves
from .nodes import Kind, Node, Read, Tape, constants
from .reads import is_round
from .statements import Statement, statement_at
from .trace import Trace

METRICS = ("torchmetrics.", "sklearn.metrics")  # libraries that check their inputs as they score
# Where a frozen transformer in the loop branches only to leave out a mask that masks nothing.
SHORTCUTS = ("transformers.masking_utils", "transformers.modeling_", "torch.nn.modules.transformer")
_RESHAPES = {"view", "reshape"}


def escape(trace: Trace) -> str | None:
    """How the loss may depend on the batch by a way that was not recorded, if it may.

    A read is harmless once the loss is complete, which it is when a trainer takes it over.
    """
    if any(node.takes_marked for node in trace.nodes):
        return "the loss takes a number that Python read from a private batch or computed from one"
    if not (trace.tape.reads and trace.calls):
        return None
    for read in trace.tape.reads:
        later = [node for node in trace.nodes if node.order > read.order and not node.by_trainer]
        if later and _may_reach(read, later, trace) and not _is_harmless(read):
            return _described(read)
    return None


def read_before(tape: Tape) -> str | None:
    """The same, for a batch whose loss has not been begun."""
    return next((_described(read) for read in tape.reads if not _is_harmless(read)), None)


def _described(read: Read) -> str:
    what = "branches on" if read.kind is Kind.BRANCH else "reads"
    return (
        f"{read.where} {what} a value of the batch before the loss "
        "is complete (a figure for a log can be read afterwards)"
    )


def _may_reach(read: Read, later: list[Node], trace: Trace) -> bool:
    # A replay fits the sizes of the tensors that lead to the loss, but no fraction made of them.
    replayed = read.kind is Kind.COUNT and any(node.order == read.subject for node in trace.nodes)
    if read.kind is Kind.OUTPUT or replayed:
        return any(map(_takes_fraction, later))
    if read.kind is Kind.LIST and any(read.subject in node.lists for node in later):
        return False
    if read.kind is Kind.BRANCH or any(node.call for node in later):
        return True
    return statement_at(read.file, read.line) is Statement.BRANCH or any(map(_takes_number, later))


def _takes_fraction(node: Node) -> bool:
    return any(
        not value.ndim if isinstance(value, Tensor) else not is_round(value)
        for value in leaves((node.args, node.kwargs))
        if isinstance(value, Tensor | Real)
    )


def _takes_number(node: Node) -> bool:
    """Any but the options of a loss function, a dimension, or the sizes of a reshaping."""
    given = [] if node.name in _RESHAPES else leaves(node.args)
    numbers = (value for value in given if isinstance(value, Real) and value not in (-1, 0, 1))
    return bool(constants(node)) or _takes_fraction(node) or any(numbers)


def _is_harmless(read: Read) -> bool:
    """A batch that is skipped is refused where its step is missed."""
    statement = statement_at(read.file, read.line)
    known = METRICS + SHORTCUTS if read.kind is Kind.BRANCH else METRICS
    return read.module.startswith(known) or statement in (Statement.CHECK, Statement.SKIP)
