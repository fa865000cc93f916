"""What the line of the user's code that reads a value can do with it."""

import ast
import enum
import functools
import linecache

_MESSAGES = {"print", "warn", "warning", "info", "debug", "error", "exit"}


class Statement(enum.Enum):
    CHECK = enum.auto()  # it can only raise an error or print
    SKIP = enum.auto()  # the condition of a `break` or a `continue`
    BRANCH = enum.auto()  # any other condition
    OTHER = enum.auto()  # or its source is unknown


@functools.lru_cache(maxsize=1024)
def statement_at(file: str, line: int) -> Statement:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # a notebook's cell with its own commands
        return Statement.OTHER
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.IfExp | ast.While) and _spans(node.test, line):
            return _condition(node)
        if (isinstance(node, ast.Assert) or _is_message(node)) and _spans(node, line):
            return Statement.CHECK
    return Statement.OTHER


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
