"""What config.json may hold of a run's settings."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from ..runtime import paths
from .config import RunConfig

# Settings that can name a file or a folder of the user's machine.
PATHS = (
    "data", "test_data", "schema", "images", "feature_cache", "teacher_cache",
    "model", "teacher", "init", "tokenizer", "encoder", "language_model",
)  # fmt: skip
# The other settings that are free text. One that is in neither list is not saved.
TEXTS = (
    "label", "text_column", "unit", "columns", "sheet", "encoding", "device", "head_end",
    "encoder_end", "class_weights", "teacher_blocks", "student_blocks", "teacher_boundaries",
    "student_boundaries",
)  # fmt: skip
# These apply to one command only, and are ignored in a config.json. noise_seed is a secret.
UNSAVED = ("noise_seed", "out", "resume", "trust_code")


def _is_free_text(kind: Any) -> bool:
    return kind is str or (
        get_origin(kind) is not Literal and any(map(_is_free_text, get_args(kind)))
    )


def saved(config: RunConfig) -> dict[str, Any]:
    """The settings to store: numbers, flags, choices, and the texts in PATHS and TEXTS."""
    fields = [each for each in dataclasses.fields(config) if each.name not in UNSAVED]
    known = (
        each.name for each in fields if each.name in PATHS + TEXTS or not _is_free_text(each.type)
    )
    return {name: getattr(config, name) for name in known}


def _changed(settings: Mapping[str, Any], change: Callable[[str, str], str]) -> dict[str, Any]:
    found = {
        name: change(name, value) if name in PATHS and isinstance(value, str) else value
        for name, value in settings.items()
    }
    if isinstance(manifest := found.get("manifest"), dict):
        found["manifest"] = _changed(manifest, lambda name, v: change(f"manifest.{name}", v))
    return found


def located(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Makes the paths of models and caches absolute. The readers do so for the data's paths."""
    found = _changed(settings, lambda _, value: paths.located(value))
    if cache := found.get("teacher_cache"):
        found["teacher_cache"] = str(Path(cache).expanduser().absolute())
    return found


def public(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Strips the folders from every path, so that the settings may be published."""
    return _changed(settings, lambda _, value: paths.without_folders(value))


def withheld(settings: Mapping[str, Any]) -> dict[str, str]:
    """The whole paths, which `public` leaves out."""
    found: dict[str, str] = {}
    _changed(settings, found.setdefault)
    return {name: path for name, path in found.items() if path != paths.without_folders(path)}


def restored(settings: Mapping[str, Any], whole: Mapping[str, str]) -> dict[str, Any]:
    """The reverse of `public`. A path that the user has since written into config.json stands."""

    def path(name: str, value: str) -> str:
        return whole[name] if paths.without_folders(whole.get(name, "")) == value != "" else value

    return _changed(settings, path)


def guarantee(settings: Mapping[str, Any], metrics: Mapping[str, Any]) -> str:
    """A run's privacy statement without local paths, which version 0.3.0 left in it."""
    text: str = metrics["guarantee"]
    for path in sorted(withheld(settings).values(), key=len, reverse=True):
        text = text.replace(path, paths.without_folders(path))
    return text
