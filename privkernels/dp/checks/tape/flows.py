"""Follows a value that was read from a batch through the variables of the user's source file.

A number loses its mark in `math`, in `torch.tensor` and in NumPy's functions of lists. The source
still shows that `scale` comes from `np.mean(log)`, and `log` from `loss.item()`.
"""

import ast
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from ...randomness.holders import is_users_frame
from .statements import parsed

_COLLECTS = {"append", "extend", "add", "update", "appendleft", "push", "fit", "partial_fit"}
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class _Instruction(NamedTuple):
    code: CodeType
    offset: int
    listed: bool = False


class _Variable(NamedTuple):
    scope: ast.AST | None  # the function that it is local to
    text: str  # a name, with any attributes and keys


_reads: dict[str, frozenset[_Instruction]] = {}  # for each file


def note_read(frame: FrameType, *, listed: bool = False) -> None:
    """The expression that `frame` is evaluating takes a value out of a private batch. One that is
    `listed` by row may be passed on, so it is followed only where it is collected."""
    file, read = frame.f_code.co_filename, _Instruction(frame.f_code, frame.f_lasti, listed)
    if read not in (known := _reads.get(file, frozenset())) and is_users_frame(frame):
        _reads[file] = known | {read}


def takes_a_read(frame: FrameType | None, is_followed: Callable[[object], bool]) -> bool:
    """Whether the user's expression, at or around `frame`, takes what such a read has led to.

    Names get reused, so a variable that now holds a value that `is_followed` does not count.
    """
    while _reads and frame and not is_users_frame(frame):
        frame = frame.f_back
    if frame is None or (reads := _reads.get(frame.f_code.co_filename)) is None:
        return False
    flows = _flows(frame.f_code.co_filename, reads)
    pending, seen = [*flows.taken_by(_Instruction(frame.f_code, frame.f_lasti))], set[_Variable]()
    while pending:
        if (variable := pending.pop()) is None:
            return True
        if variable not in seen and not is_followed(_value(variable, frame)):
            seen.add(variable)
            pending += flows.sources[variable]
    return False


def _value(variable: _Variable, frame: FrameType) -> object:
    try:
        return eval(variable.text, frame.f_globals, frame.f_locals)
    except (NameError, AttributeError, LookupError, TypeError):  # it is another function's
        return None


class _Flows:
    """`sources` has what each variable is assigned from, where None stands for a read. It keeps
    only the variables that a read can reach."""

    def __init__(self, tree: ast.Module, reads: frozenset[_Instruction]) -> None:
        self._tree = tree
        self._parents = {own: node for node in ast.walk(tree) for own in ast.iter_child_nodes(node)}
        found = [(self._expression(read), read.listed) for read in reads]
        self._reads = {
            node
            for node, listed in found
            if node and (not listed or _collects(self._parents[node]))
        }
        self._taken: dict[_Instruction, set[_Variable | None]] = {}
        given = defaultdict[_Variable, set[_Variable | None]](set)
        for target, value in (pair for node in ast.walk(tree) for pair in _assignments(node)):
            if (variable := self._variable(target)) and variable.text != "self":
                given[variable].update(self._mentions(value))
        reached: set[_Variable | None] = {None}
        while more := {own for own, sources in given.items() if sources & reached} - reached:
            reached |= more
        self.sources = {own: given[own] & reached for own in given if own in reached}

    def taken_by(self, instruction: _Instruction) -> set[_Variable | None]:
        if instruction not in self._taken:
            node = self._expression(instruction)
            found = self._mentions(node) if node and node not in self._reads else ()
            self._taken[instruction] = {own for own in found if own is None or own in self.sources}
        return self._taken[instruction]

    def _expression(self, instruction: _Instruction) -> ast.AST | None:
        positions = itertools.islice(instruction.code.co_positions(), instruction.offset // 2, None)
        line, end_line, column, end_column = next(positions)
        ending_there = [
            node
            for node in ast.walk(self._tree)
            if isinstance(node, ast.expr | ast.AugAssign)
            and (node.end_lineno, node.end_col_offset) == (end_line, end_column)
            and (node.lineno, node.col_offset) <= (line, column)
        ]
        return ending_there[-1] if ending_there else None  # the innermost

    def _mentions(self, node: ast.AST) -> Iterator[_Variable | None]:
        if node in self._reads:
            yield None
        if isinstance(node, ast.expr) and (variable := self._variable(node)):
            yield variable
        counts_steps = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "len"
        for child in () if counts_steps else ast.iter_child_nodes(node):
            yield from self._mentions(child)

    def _variable(self, node: ast.expr) -> _Variable | None:
        """An array's entries are one variable, and a dictionary's named ones are not."""
        while isinstance(node, ast.Subscript) and not _is_text(node.slice):
            node = node.value
        root = node
        while isinstance(root, ast.Attribute) or (
            isinstance(root, ast.Subscript) and _is_text(root.slice)
        ):
            root = root.value
        if not isinstance(root, ast.Name):
            return None
        scope: ast.AST | None = None if root.id == "self" else root
        while scope and not (isinstance(scope, _FUNCTIONS) and root.id in _locals(scope)):
            scope = self._parents.get(scope)
        return _Variable(scope, ast.unparse(node))


@functools.lru_cache(maxsize=32)
def _flows(file: str, reads: frozenset[_Instruction]) -> _Flows:
    return _Flows(parsed(file), reads)


@functools.lru_cache(maxsize=256)
def _locals(function: ast.AST) -> set[str]:
    bound, outer, pending = set(), set(), [*ast.iter_child_nodes(function)]
    while pending:
        if isinstance(node := pending.pop(), ast.arg):
            bound.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bound.add(node.id)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            outer.update(node.names)
        elif not isinstance(node, _FUNCTIONS):
            pending += ast.iter_child_nodes(node)
    return bound - outer


def _assignments(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each target, with the value that goes into it."""
    if isinstance(node, ast.Assign):
        for target in node.targets:
            if not isinstance(target, ast.Tuple):
                yield target, node.value
            elif isinstance(node.value, ast.Tuple):
                yield from zip(target.elts, node.value.elts, strict=False)
    elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
        yield node.target, node.value
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and _collects(node):
        yield node.func.value, node.args[0]


def _collects(node: ast.AST | None) -> bool:
    if not (isinstance(node, ast.Call) and node.args) or isinstance(node.args[0], ast.Dict):
        return False
    return isinstance(node.func, ast.Attribute) and node.func.attr in _COLLECTS


def _is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)
