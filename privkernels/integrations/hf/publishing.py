"""What leaves the machine: it says what was spent, and holds none of the machine's paths."""

import copy
import functools
import json
import os
from pathlib import Path
from typing import Any

from torch import nn

from ...dp import spending
from ...dp.accounting import Accountant
from ...runtime import storage
from ...runtime.ranks import Ranks
from .. import records
from ..privacy import Privacy

# PEFT finds a local base model by the path in its config, so that stays until it is pushed.
PUSHED = ("adapter_config.json", "config.json", "tokenizer_config.json", records.CARD)
LATER = "Whatever was done to these weights after their private steps did not use the data."


class LocalPath(str):
    """An argument that `training_args.bin` keeps by its last part alone."""

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (Path(self).name,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "LocalPath":
        return self


def hide_paths_in_arguments(args: Any) -> None:
    for name, value in vars(args).items():
        if isinstance(value, str | Path) and Path(value).is_absolute():
            vars(args)[name] = LocalPath(value)


def hide_paths(folder: Path, model: nn.Module, names: tuple[str, ...] = PUSHED) -> None:
    """Puts the last part of the base model's folder in the place of its path, in these files."""
    origins = {str(vars(part).get("name_or_path")) for part in model.modules()}
    for path in (folder / name for name in names if (folder / name).is_file()):
        text = before = path.read_text("utf-8")
        for origin in filter(os.path.isabs, origins):
            for spelling in (origin, json.dumps(origin)[1:-1]):
                text = text.replace(spelling, Path(origin).name)
        if text != before:
            storage.write_atomically(path, text.encode())


def wrap_saving(model: nn.Module, privacy: Privacy) -> None:
    """For a model that is saved or pushed without its trainer. The parts are for the model that is
    left when an adapter is merged."""
    for part in model.modules():
        for kind in (_SavePretrained, _Upload):
            if hasattr(type(part), kind.METHOD):
                vars(part)[kind.METHOD] = kind(part, privacy)


class _Wrapper:
    METHOD: str

    def __init__(self, model: nn.Module, privacy: Privacy) -> None:
        self._model, self._privacy = model, privacy
        self._plain = getattr(type(model), self.METHOD).__get__(model)
        functools.update_wrapper(self, self._plain, updated=())

    def _ledger(self) -> Accountant:
        spending.look_up(ledger := Accountant(self._privacy.accountant), self._model)
        return ledger

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Wrapper":
        return type(self)(copy.deepcopy(self._model, memo), self._privacy)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model loads without privkernels."""
        return functools.partial, (getattr(type(self._model), self.METHOD), self._model)


class _SavePretrained(_Wrapper):
    """It writes no statement, since the weights may have been changed in any way."""

    METHOD = "save_pretrained"

    def __call__(self, save_directory: str | Path, *arguments: Any, **options: Any) -> Any:
        result = self._plain(save_directory, *arguments, **options)
        if Ranks.current().first and (ledger := self._ledger()).has_spent():
            spending.files.write_to_configs(Path(save_directory), ledger)
        return result


class _Upload(_Wrapper):
    """Both `push_to_hub()` and `save_pretrained(push_to_hub=True)` end in it."""

    METHOD = "_upload_modified_files"

    def __call__(self, working_dir: str | Path, *arguments: Any, **options: Any) -> Any:
        if (ledger := self._ledger()).has_spent():
            records.write_statement(Path(working_dir), ledger, self._privacy, LATER)
        hide_paths(Path(working_dir), self._model)
        return self._plain(working_dir, *arguments, **options)
