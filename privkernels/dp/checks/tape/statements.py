"""What the line of the user's code that reads a value does with it."""

import ast
import enum
import functools
import linecache
from collections.abc import Iterable

from ...randomness.holders import is_library

_MESSAGES = {"print", "warn", "warning", "info", "debug", "error", "exit"}


class Statement(enum.Enum):
    CHECK = enum.auto()  # it can only raise an error or print
    SKIP = enum.auto()  # the condition of a `break` or a `continue`
    BRANCH = enum.auto()  # any other condition
    OTHER = enum.auto()  # or its source is unknown


@functools.lru_cache(maxsize=1024)
def statement_at(file: str, line: int) -> Statement:
    for node in _nodes(file):
        if isinstance(node, ast.If | ast.IfExp | ast.While) and _spans(node.test, line):
            return _condition(node)
        if (isinstance(node, ast.Assert) or _is_message(node)) and _spans(node, line):
            return Statement.CHECK
    return Statement.OTHER


@functools.lru_cache(maxsize=1024)
def writes_grad(file: str, line: int) -> bool:
    """Whether the innermost loop or `if` of the user's around this line changes some `x.grad`."""
    nodes = () if is_library(file) else _nodes(file)
    around = [node for node in nodes if isinstance(node, ast.For | ast.If) and _spans(node, line)]
    if around and isinstance(around[-1], ast.If) and _condition(around[-1]) is Statement.SKIP:
        around.pop()  # the rest of the loop around it is what it guards
    inside = [*ast.walk(around[-1])] if around else []
    is_whole_step = any(getattr(node, "attr", None) == "backward" for node in inside)
    return not is_whole_step and any(map(_changes_grad, inside))


def _changes_grad(node: ast.AST) -> bool:
    if isinstance(node, ast.Assign | ast.AugAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        return any(map(_is_grad, targets))
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return False
    return node.func.attr.endswith("_") and _is_grad(node.func.value)


def _is_grad(node: ast.expr) -> bool:
    """Or a part of it, as `p.grad.data[:3]`."""
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return False
    return getattr(node, "attr", None) == "grad" or _is_grad(node.value)


@functools.lru_cache(maxsize=32)
def parsed(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # a notebook's cell with its own commands
        return ast.parse("")


def _nodes(file: str) -> Iterable[ast.AST]:
    """The outer ones first."""
    return ast.walk(parsed(file))


def _spans(node: ast.AST, line: int) -> bool:
    return node.lineno <= line <= node.end_lineno  # type: ignore[attr-defined]


def _condition(node: ast.If | ast.IfExp | ast.While) -> Statement:
    if not isinstance(node, ast.If) or node.orelse:
        return Statement.BRANCH
    if isinstance(node.body[-1], ast.Raise) or all(map(_is_message, node.body)):
        return Statement.CHECK
    leaves_the_batch = isinstance(node.body[-1], ast.Break | ast.Continue)
    return Statement.SKIP if leaves_the_batch else Statement.BRANCH


def _is_message(node: ast.AST) -> bool:
    if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
        return False
    name = getattr(node.value.func, "attr", None) or getattr(node.value.func, "id", None)
    return name in _MESSAGES
