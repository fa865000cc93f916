"""Whether the code that a run's config.json names may be imported.

In someone else's run it can be anything. So training leaves a mark on this machine, named by the
digest of the settings and of that code, and opening a run looks for the mark.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from .. import models
from ..models import imported
from ..runtime import storage

NAMING_CODE = ("model", "teacher", "encoder")


def _code(settings: Mapping[str, Any], names: Collection[str]) -> list[str]:
    values = (settings.get(name) for name in names)
    return [value for value in values if isinstance(value, str) and models.is_imported(value)]


def names_code(settings: Mapping[str, Any]) -> bool:
    return bool(_code(settings, NAMING_CODE))


def _mark(settings: Mapping[str, Any], code: str) -> Path:
    digest = hashlib.sha256(json.dumps([settings, code], sort_keys=True).encode())
    for source in map(Path, imported.sources(code)):
        content = source.read_bytes() if source.is_file() else b""
        digest.update(bytes(source) + hashlib.sha256(content).digest())
    return storage.state_folder() / "trusted" / digest.hexdigest()


def record(settings: Mapping[str, Any]) -> None:
    """Marks the code that these settings name as trusted. Pass them as `RunFolder.read_config`
    returns them."""
    for code in _code(settings, NAMING_CODE):
        (mark := _mark(settings, code)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        mark.touch()


def check(run: Path, settings: Mapping[str, Any], names: Collection[str]) -> None:
    """`names` are the settings that will be taken from the run, and not from the user."""
    for code in _code(settings, names):
        if not _mark(settings, code).exists():
            raise ValueError(
                f"opening {run} would run the code of {code}, and this machine has no record of "
                "training that run with that very code. Read it, and if you trust it, pass "
                "--trust-code, or trust_code=True in Python"
            )
