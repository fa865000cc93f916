"""Counts the memory that torch's operations hand out on the host, for as long as it lives."""

import weakref

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _storages(tree):
    plain = (t for t in tree_leaves(tree) if isinstance(t, Tensor) and t.is_cpu)
    return [t.untyped_storage() for t in plain if type(t).__name__ in ("Tensor", "Parameter")]


class Allocations(TorchDispatchMode):
    """A view of a mapped file is no allocation, since the system may drop its pages."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, weakref.WeakValueDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it comes back as operations on its shard
        result = func(*args, **(kwargs or {}))
        given = {*map(id, _storages((args, kwargs)))}
        if not func._schema.is_mutable:
            self._live |= {id(new): new for new in _storages(result) if id(new) not in given}
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live.values()))
        return result
