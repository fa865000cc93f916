"""What was spent follows the weights and the optimizer."""

import json
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .accounting import Accountant
from .mechanism import Mechanism

# Among the first group's settings, since every way of saving an optimizer keeps those.
SPENT = "privacy_spent"

# The ledger under which each trained module and each wrapped optimizer last took a step.
_LEDGERS: "weakref.WeakKeyDictionary[Any, Accountant]" = weakref.WeakKeyDictionary()


def innermost(optimizer: Any) -> Optimizer:
    """Accelerate, among others, wraps an optimizer under this name."""
    inner = getattr(optimizer, "optimizer", None)
    return innermost(inner) if isinstance(inner, Optimizer) else optimizer


def inherit_spending(accountant: Accountant, *parts: nn.Module | Optimizer) -> None:
    """Charges `accountant` with the private steps that these have behind them."""
    for ledger in {
        id(each): each for each in map(_LEDGERS.get, parts) if each is not None
    }.values():
        accountant.load_state_dict(ledger.state_dict())


def begin(
    mechanism: Mechanism, module: nn.Module, optimizer: Optimizer, *, other_people: bool
) -> None:
    """Charges the mechanism's ledger with what the module and the optimizer have behind them."""
    if not other_people:
        inherit_spending(mechanism.accountant, innermost(optimizer), *module.modules())
    saved = load(mechanism.accountant, optimizer.param_groups)
    if innermost(optimizer) not in _LEDGERS:  # or an earlier wrapper has gone on from there
        mechanism.resume(saved)


def follow(accountant: Accountant, module: nn.Module, optimizer: Optimizer) -> None:
    """Notes the ledger for the modules that hold trained parameters, and those around them, which
    are what is left when an adapter is merged."""
    trained = [m for m in module.modules() if any(p.requires_grad for p in m.parameters())]
    _LEDGERS.update(dict.fromkeys([innermost(optimizer), *trained], accountant))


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
    _LEDGERS[optimizer].saving()
    state["param_groups"][0][SPENT] = json.dumps(ledger_for(_LEDGERS[optimizer], optimizer))


def _resume(resumed: weakref.WeakMethod, optimizer: Optimizer, state: Any) -> None:
    """Before any load, through the wrapper or not."""
    saved = load(_LEDGERS[optimizer], state["param_groups"])
    if (method := resumed()) is not None:
        method(saved)
