"""The user's gradient hooks on parameters, which run on the noised gradient and on no other."""

from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor

Hooks = dict[int, Callable[..., Any]]
_TABLES = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


class OwnHook:
    """One of the engine's."""

    __torch_unserializable__ = True


class _Deferred(OwnHook):
    """Takes a hook's place in its table, so that its handle can still remove it."""

    def __init__(self, hook: Callable[..., Any], plain: Callable[[], bool]) -> None:
        self.hook, self._plain = hook, plain

    def __call__(self, value: Tensor) -> Any:
        return self.hook(value) if self._plain() else None


class UserHooks:
    """While `plain()` holds, the model takes ordinary gradients, and the hooks run as usual."""

    def __init__(self, plain: Callable[[], bool]) -> None:
        self._plain = plain
        self._tables: dict[int, Hooks] = {}

    def defer(self, parameters: Iterable[Any]) -> None:
        for table in filter(None, chain.from_iterable(map(_TABLES, parameters))):
            for key, hook in table.items():
                if not isinstance(hook, OwnHook):
                    table[key], self._tables[id(table)] = _Deferred(hook, self._plain), table

    def run(self, parameters: Iterable[Any]) -> None:
        """Once `p.grad` is the noised gradient."""
        for p in parameters if self._tables else ():
            for hook in _deferred(p._backward_hooks):
                if (changed := hook(p.grad)) is not None:
                    p.grad = changed
            for hook in _deferred(p._post_accumulate_grad_hooks):
                hook(p)

    def give_back(self) -> None:
        for table in self._tables.values():
            table.update({key: own.hook for key, own in table.items() if type(own) is _Deferred})
        self._tables = {}


def _deferred(table: Hooks | None) -> list[Callable[..., Any]]:
    return [own.hook for own in (table or {}).values() if isinstance(own, _Deferred)]
