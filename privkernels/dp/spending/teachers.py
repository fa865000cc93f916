"""A loss may use other models than the one that is trained, such as a teacher. The trained model
can reveal whatever those do, so it is charged with their private steps too."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..accounting import Accountant
from ..fsdp.sharding import local
from . import marks, modules


@contextlib.contextmanager
def parameters_in_use(student: nn.Module) -> Iterator[set[Tensor]]:
    """Those of every other module that is called meanwhile, once that is over."""
    used: set[Tensor] = set()
    called: set[nn.Module] = set()

    def note(part: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling():  # a compiled module's own call comes before that
            called.add(part)

    with register_module_forward_pre_hook(note):
        yield used
    # Not before, since a sharded module holds other tensors during its call.
    used.update(p for part in called - {*student.modules()} for p in part.parameters())


def _address(tensor: Tensor) -> int:
    """Which a detached tensor and a scripted module share with the parameter. 0 if it has none."""
    own = None if nn.parameter.is_lazy(tensor) else local(tensor.detach())
    return own.data_ptr() if type(own) is Tensor and own.layout == torch.strided else 0


def spent_by(used: Iterable[Tensor], student: nn.Module) -> dict[str, Any] | None:
    """A ledger's state, of what those weights that are not the student's have behind them."""
    if not modules.looks_up(student):
        return None
    students = {*map(_address, student.parameters())}
    others = {at: own for own in used if (at := _address(own)) and at not in students}
    if not others:
        return None
    found = Accountant()
    holders = [
        part
        for part in modules.HOLDERS
        if any(_address(p) in others for p in part.parameters(recurse=False))
    ]
    for state in modules.states_of(holders):
        found.load_state_dict(state)
    modules.charge_saved(found, map(marks.sample, others.values()))
    return found.state_dict() if found.has_spent() or found.aside else None
