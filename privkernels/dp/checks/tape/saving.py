"""Writes marked numbers and texts as plain ones, where a library goes by a value's exact type."""

import io
import pickle
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from types import FrameType
from typing import Any

from ....runtime import torch_internals

Plain = Mapping[type, Callable[[Any], object]]  # for each marked class, what gives the plain value


def plain_in_torch_save(caller: FrameType, plain: Plain) -> None:
    """For a marked value's `__reduce__`, which can only ask for a call such as `float(0.5)`.

    `torch.load` refuses that call by default. So if `caller` is `torch.save`, it is given a second
    pickle of its object, from the pickler that is written in Python and can swap the values first.
    """
    if caller.f_code is not torch_internals.save_to_archive.__code__:
        return
    variables = caller.f_locals
    saved, protocol = variables["obj"], variables["pickle_protocol"]
    storage_id = variables["persistent_id"]

    def pickled() -> bytes:
        pickler = _PlainPickler(buffer := io.BytesIO(), protocol)
        vars(pickler).update(plain=plain, persistent_id=storage_id)
        pickler.dump(saved)
        return buffer.getvalue()

    variables["data_buf"].getvalue = pickled


class _PlainPickler(pickle._Pickler):
    plain: Plain

    def save(self, value: object, save_persistent_id: bool = True) -> None:
        value = self.plain[type(value)](value) if type(value) in self.plain else value
        super().save(value, save_persistent_id)  # type: ignore[misc]


def plain_in_yaml(plain: Plain) -> None:
    if find_spec("yaml") is None:
        return
    from yaml import representer

    def represent(dumper: Any, value: object) -> Any:
        return dumper.represent_data(plain[type(value)](value))

    for kind in plain:
        representer.SafeRepresenter.add_representer(kind, represent)
        representer.Representer.add_representer(kind, represent)
