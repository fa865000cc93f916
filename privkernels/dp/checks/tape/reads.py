"""Values that leave a batch's tensors for Python or NumPy, where no replay can follow them.

Each read is noted on the batch's tape, and escapes.py judges them once the loss is known. A
number also stays marked through arithmetic, so that it is known wherever it comes back.
"""

import operator
import sys
import weakref
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, ClassVar

import numpy as np

from ....runtime import torch_internals
from ...randomness.holders import is_library
from .nodes import Kind, Read, Ref, Tape, next_order
from .saving import plain_in_torch_save, plain_in_yaml
from .settings import loses_mark
from .statements import Statement, statement_at

# Whose frames lie between the user's code and a read.
_PLUMBING = (
    "privkernels.dp.checks",
    "privkernels.dp.model.loop",
    "torch._",
    "torch.overrides",
    "torch.utils._device",
)


def caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.f_back
    return frame


def note(tape: Tape | None, kind: Kind, subject: Hashable = None) -> None:
    if tape is None or not tape.watched:
        return
    frame = caller()
    module = frame.f_globals.get("__name__", "")
    place = frame.f_code.co_filename, frame.f_lineno
    while frame.f_back and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    where = f"line {frame.f_lineno} of {frame.f_code.co_filename}"
    tape.reads.append(Read(kind, next_order(), module, *place, where, subject))
    if tape.piece and kind is Kind.BRANCH:
        tape.piece.draw.inspected = True
        tape.piece.draw.branched |= statement_at(*place) in (Statement.SKIP, Statement.BRANCH)


def is_round(number: Any) -> bool:
    """As a number that somebody wrote down is, and a computed one is not."""
    return float(f"{number:.6g}") == float(number)


def _in_loop() -> bool:
    """The model's own code can be called again, so it may read what it likes."""
    return torch_internals.is_torch_function_enabled()


class Marked:
    """A number from a private batch. It prints, saves and pickles as a plain one."""

    plain: ClassVar[type]
    tape: Callable[[], Tape | None] = staticmethod(lambda: None)  # a log must keep no batch alive
    unread = False  # it stands in the batch, and any use of it is a read
    ref: Ref | None = None  # if it is a whole item of the batch

    def _used(self, kind: Kind = Kind.INPUT) -> Any:
        if (self.unread or kind is Kind.BRANCH) and _in_loop():
            note(self.tape(), kind)
        return _plain(self)

    def __reduce__(self) -> tuple[Any, ...]:
        plain_in_torch_save(sys._getframe(1), _PLAIN)
        return self.plain, (_plain(self),)

    def __float__(self) -> float:
        loses_mark(value := float(self._used()), caller())
        return value

    def __int__(self) -> int:
        return int(self._used())

    def __hash__(self) -> int:
        return hash(self._used())

    def __bool__(self) -> bool:
        return bool(self._used(Kind.BRANCH))


class MarkedFloat(Marked, float):
    plain = float


class MarkedInt(Marked, int):
    plain = int


def _plain(number: Any) -> Any:
    return number.real if isinstance(number, Marked) else number  # type: ignore[attr-defined]


def mark(value: Any, tape: Tape | None, *, unread: bool = False) -> Any:
    """A number or a text, or those in a list or a tuple. Anything else is returned as it is."""
    if type(value) in (list, tuple):
        return type(value)(mark(item, tape, unread=unread) for item in value)
    if unread and tape is not None and tape.sampled and type(value) in (str, WatchedText):
        (text := WatchedText(value)).tape = weakref.ref(tape)
        return text
    if type(value := _plain(value)) not in (float, int):
        return value
    marked = MarkedFloat(value) if type(value) is float else MarkedInt(value)
    if tape is not None:
        marked.tape, marked.unread = weakref.ref(tape), unread
    return marked


def _arithmetic(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Marked, *others: Any) -> Any:
        if not all(other is None or isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = [own._used() if isinstance(own, Marked) else own for own in (self, *others)]
        return mark(function(*operands[:: -1 if reflected else 1]), self.tape())

    return method


def _comparison(function: Callable[..., bool]) -> Callable[..., bool]:
    def method(self: Marked, other: Any) -> bool:
        if not isinstance(other, int | float):
            return NotImplemented
        return function(self._used(Kind.BRANCH), _plain(other))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Marked, f"__{_name}__", _arithmetic(getattr(operator, _name)))
    setattr(Marked, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _function in (operator.neg, operator.pos, abs, round):
    setattr(Marked, f"__{_function.__name__}__", _arithmetic(_function))
for _name in ("lt", "le", "eq", "ne", "ge", "gt"):
    setattr(Marked, f"__{_name}__", _comparison(getattr(operator, _name)))


class WatchedText(str):
    """A text that stands in a private batch. Taking it apart or looking it up is a read."""

    tape: Callable[[], Tape | None] = staticmethod(lambda: None)

    def __reduce__(self) -> tuple[Any, ...]:
        plain_in_torch_save(sys._getframe(1), _PLAIN)
        return str, (str.__str__(self),)


_PLAIN: dict[type, Callable[[Any], object]] = {MarkedFloat: _plain, MarkedInt: _plain}
_PLAIN[WatchedText] = str.__str__
plain_in_yaml(_PLAIN)


def _reading(name: str) -> Callable[..., Any]:
    def method(self: WatchedText, *args: Any, **kwargs: Any) -> Any:
        if _in_loop():
            note(self.tape(), Kind.INPUT)
        return getattr(str, name)(self, *args, **kwargs)

    return method


_TEXT_READS = "__hash__ __eq__ __ne__ __len__ __iter__ __getitem__ __contains__ split lower strip"
for _name in (*_TEXT_READS.split(), "encode", "startswith", "endswith", "replace"):
    setattr(WatchedText, _name, _reading(_name))


class WatchedArray(np.ndarray):
    """An array that stands in a private batch. Any use of it but passing it on is a read."""

    tape: Callable[[], Tape | None] = staticmethod(lambda: None)

    @classmethod
    def of(cls, array: np.ndarray, tape: Tape) -> "WatchedArray":
        watched = array.view(cls)
        watched.tape = weakref.ref(tape)
        return watched

    def _used(self) -> np.ndarray:
        if _in_loop():
            note(self.tape(), Kind.INPUT)
        return self.view(np.ndarray)

    def __array_finalize__(self, source: Any) -> None:
        self.tape = getattr(source, "tape", WatchedArray.tape)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        def plain(values: Any) -> tuple[Any, ...]:
            return tuple(own._used() if isinstance(own, WatchedArray) else own for own in values)

        if "out" in options:
            options["out"] = plain(options["out"])
        return getattr(ufunc, method)(*plain(inputs), **options)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        self._used()
        return super().__array_function__(func, types, args, kwargs)

    def __getitem__(self, index: Any) -> Any:
        return self._used()[index]

    def tolist(self) -> Any:  # type: ignore[override]
        return mark(self.view(np.ndarray).tolist(), self.tape(), unread=True)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._used().__reduce_ex__(protocol)
