"""Has a Hugging Face model carry what it spent when it saves or pushes itself."""

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ...runtime.ranks import Ranks
from ..accounting import Accountant
from . import files, publishing
from .lookup import look_here

LATER = "Whatever was done to these weights after their private steps did not use the data."


def wrap_saving(model: nn.Module, settings: Mapping[str, Any]) -> None:
    """`settings` are as for `write_statement`. The parts are wrapped too, since one of them is the
    model that is left when an adapter is merged."""
    for part in model.modules():
        for kind in (_SavePretrained, _Upload):
            own = vars(part).get(kind.METHOD)  # another library's stays
            if hasattr(type(part), kind.METHOD) and isinstance(
                own, kind | functools.partial | None
            ):
                vars(part)[kind.METHOD] = kind(part, settings)


class _Wrapper:
    METHOD: str

    def __init__(self, model: nn.Module, settings: Mapping[str, Any]) -> None:
        self._model, self._settings = model, settings
        self.__wrapped__ = getattr(type(model), self.METHOD).__get__(model)

    def _ledger(self) -> Accountant:
        look_here(ledger := Accountant(self._settings.get("accountant", "pld")), self._model)
        return ledger

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Wrapper":
        return type(self)(copy.deepcopy(self._model, memo), self._settings)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model loads without privkernels."""
        return functools.partial, (getattr(type(self._model), self.METHOD), self._model)


class _SavePretrained(_Wrapper):
    """It writes no statement, since the weights may have been changed in any way."""

    METHOD = "save_pretrained"

    def __call__(self, save_directory: str | Path, *arguments: Any, **options: Any) -> Any:
        result = self.__wrapped__(save_directory, *arguments, **options)
        if Ranks.current().first and (ledger := self._ledger()).has_spent():
            folder = Path(save_directory)
            record = folder / files.STATEMENT
            if record.exists() and files.read(record).get("sha256") is not None:
                files.write_record(folder, ledger)  # in place of the overwritten weights'
                publishing.add_to_card(folder)
            else:
                files.write_to_configs(folder, ledger)
        return result


class _Upload(_Wrapper):
    """Both `push_to_hub()` and `save_pretrained(push_to_hub=True)` end in it."""

    METHOD = "_upload_modified_files"

    def __call__(self, working_dir: str | Path, *arguments: Any, **options: Any) -> Any:
        if (ledger := self._ledger()).has_spent():
            publishing.write_statement(Path(working_dir), ledger, self._settings, LATER)
        publishing.hide_paths(Path(working_dir), self._model)
        return self.__wrapped__(working_dir, *arguments, **options)
