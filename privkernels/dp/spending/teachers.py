"""A loss may use other models than the one that is trained, such as a teacher. The trained model
can reveal whatever those do, so it is charged with their private steps too."""

import contextlib
import gc
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..accounting import Accountant
from ..fsdp.sharding import local
from . import marks, modules
from .lookup import in_files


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


def _may_be_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.is_floating_point() and tensor.ndim > 1)


def _holders(addresses: Container[int]) -> tuple[list[nn.Module], list[nn.Module]]:
    """The modules that have these parameters as their own, and with them those around them.

    A recorded loop shows tensors alone, and a tensor does not know its module, so every module
    in the process is asked. `gc.freeze` hides them, but for those that were given a record.
    """
    alive = [own for own in gc.get_objects() if issubclass(type(own), nn.Module)]
    alive = [own for own in (*alive, *modules.HOLDERS) if "_modules" in vars(own)]  # initialised
    direct = [
        part
        for part in alive
        if any(p is not None and _address(p) in addresses for p in part._parameters.values())
    ]
    around, added = dict.fromkeys(direct), {*direct}
    while added := {own for own in alive if added & {*own._modules.values()}} - around.keys():
        around |= dict.fromkeys(added)
    return direct, [*around]


def spent_by(used: Iterable[Tensor], student: nn.Module) -> dict[str, Any] | None:
    """A ledger's state, of what those weights that are not the student's have behind them."""
    if not modules.looks_up(student):
        return None
    students = {*map(_address, student.parameters())}
    others = {at: own for own in used if (at := _address(own)) and at not in students}
    found = Accountant()
    modules.charge_saved(found, map(marks.sample, others.values()))
    # The search takes tens of milliseconds, so masks and class weights do not set it off.
    if any(map(_may_be_weight, others.values())):
        direct, around = _holders(others)
        checked = not modules.puts_aside(student)
        for state in (*modules.states_of(direct), *in_files(around, checked=checked)):
            found.load_state_dict(state)
    return found.state_dict() if found.has_spent() or found.aside else None
