"""A loss may use other models than the one that is trained, such as a teacher. The trained model
can reveal whatever those do, so it is charged with their private steps too."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..accounting import Accountant
from . import marks, modules


@contextlib.contextmanager
def parameters_in_use(student: nn.Module) -> Iterator[set[Tensor]]:
    """Those of every other module that is called meanwhile, once that is over."""
    used: set[Tensor] = set()
    called: set[nn.Module] = set()
    with register_module_forward_pre_hook(lambda part, _: called.add(part)):
        yield used
    # Not before, since a sharded module holds other tensors during its call.
    used.update(p for part in called - {*student.modules()} for p in part.parameters(False))


def spent_by(used: Iterable[Tensor], student: nn.Module) -> dict[str, Any] | None:
    """A ledger's state, of what those parameters that are not the student's have behind them."""
    others = {p for p in used if isinstance(p, nn.Parameter)} - {*student.parameters()}
    if not others or not modules.looks_up(student):
        return None
    found = Accountant()
    holders = (part for part in modules.HOLDERS if not others.isdisjoint(part.parameters(False)))
    for ledger in dict.fromkeys(own for part in holders for own in modules.ledgers_of(part)):
        if ledger.has_spent() or ledger.aside:
            found.load_state_dict(ledger.state_dict())
    modules.charge_saved(found, map(marks.sample, others))
    return found.state_dict() if found.has_spent() or found.aside else None
