"""What was spent, in an optimizer and its saved state."""

import json
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..accounting import Accountant
from ..mechanism.gaussian import Mechanism
from . import averages
from .files import SPENT
from .lookup import look_up
from .modules import attach, attach_to_average
from .pretrained import wrap_saving

# The ledger under which each wrapped optimizer last took a step.
_LEDGERS: "weakref.WeakKeyDictionary[Optimizer, Accountant]" = weakref.WeakKeyDictionary()
_ON_OTHER_PEOPLE: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def innermost(optimizer: Any) -> Optimizer:
    """Accelerate, among others, wraps an optimizer under this name."""
    inner = getattr(optimizer, "optimizer", None)
    return innermost(inner) if isinstance(inner, Optimizer) else optimizer


def begin(
    mechanism: Mechanism, module: nn.Module, optimizer: Optimizer, *, other_people: bool
) -> None:
    """Charges the mechanism's ledger with what the module and the optimizer have behind them."""
    ledger, inner = mechanism.accountant, innermost(optimizer)
    look_up(ledger, module, other_people=other_people, ranks=mechanism.sampler.ranks)
    if other_people:
        _ON_OTHER_PEOPLE.add(inner)
    else:
        _ON_OTHER_PEOPLE.discard(inner)
    if inner not in _LEDGERS:
        mechanism.resume(load(ledger, optimizer.param_groups))
    elif not other_people:  # an earlier wrapper has gone on from any state that was loaded
        ledger.load_state_dict(_LEDGERS[inner].state_dict())
        load(ledger, optimizer.param_groups)


def follow(accountant: Accountant, module: nn.Module, optimizer: Optimizer) -> None:
    """From now on the module and the optimizer carry this ledger."""
    _LEDGERS[inner := innermost(optimizer)] = accountant
    attach(accountant, module, other_people=inner in _ON_OTHER_PEOPLE)
    for average in averages.held_by_callers(module):
        attach_to_average(accountant, average, module)
    wrap_saving(module, {"accountant": accountant._mechanism})


def keep_in_state(optimizer: Optimizer, resumed: Callable[[dict[str, Any]], None]) -> None:
    """Puts the ledger in the optimizer's state. The method `resumed` gets each loaded one."""
    if hasattr(inner := innermost(optimizer), "_optimizer_state_dict_post_hooks"):
        inner.register_state_dict_post_hook(save)
        inner.register_load_state_dict_pre_hook(partial(_resume, weakref.WeakMethod(resumed)))


def load(accountant: Accountant, groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the saved ledger."""
    saved: dict[str, Any] = {}
    for group in groups:
        if SPENT in group:
            accountant.load_state_dict(saved := json.loads(group[SPENT]))
    return saved


def ledger_for(accountant: Accountant, part: nn.Module | Optimizer) -> dict[str, Any]:
    """Its state, with the position of this part's own run, since several may spend from it."""
    state = accountant.state_dict()
    if accountant.runs:
        own = (each._mechanism.position for each in accountant.optimizers if each._serves(part))
        state["position"] = next(own, None)
    return state


def save(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Among the first group's settings, since every way of saving an optimizer keeps those."""
    _LEDGERS[optimizer].saving()
    state["param_groups"][0][SPENT] = json.dumps(ledger_for(_LEDGERS[optimizer], optimizer))


def _resume(resumed: weakref.WeakMethod, optimizer: Optimizer, state: Any) -> None:
    """Before any load, through the wrapper or not."""
    saved = load(_LEDGERS[optimizer], state["param_groups"])
    if (method := resumed()) is not None:
        method(saved)
