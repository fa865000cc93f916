"""Paths within settings, such as a.csv, hf:FOLDER and net.py:make.

A run remembers them in full for itself, and publishes only their last part.
"""

import os
import re
from pathlib import PurePath

_MODEL = re.compile(r"(hf:|timm:local[-_]dir:)(.+)()|()(.+\.py)([:.]\w+)")


def _parts(setting: str) -> tuple[str, str, str]:
    """The path, with what stands before and after it."""
    if not (match := _MODEL.fullmatch(setting)):
        return "", setting, ""
    before, path, after = (part for part in match.groups() if part is not None)
    return before, path, after


def path_in(setting: str) -> str:
    return _parts(setting)[1]


def exists(setting: str) -> bool:
    return os.path.exists(path_in(setting))  # noqa: PTH110 (a long name is no error to it)


def located(model: str) -> str:
    """A model's name, in the form that finds it from any folder."""
    before, path, after = _parts(model)
    if (before or after) and exists(model):
        return f"{before}{os.path.abspath(path)}{after}"  # noqa: PTH100 (which leaves no "..")
    return model


def without_folders(setting: str) -> str:
    """What may be published. A name on a hub, such as hf:org/name, stays whole."""
    before, path, after = _parts(setting := located(setting))
    return f"{before}{PurePath(path).name}{after}" if PurePath(path).is_absolute() else setting
