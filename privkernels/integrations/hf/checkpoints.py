"""Tells a trainer's whole checkpoints from one that a kill left half written."""

import json
import re
import warnings
from pathlib import Path

NAME = re.compile(r"checkpoint-(\d+)")


def _is_whole(folder: Path) -> bool:
    """Transformers writes this file last."""
    try:
        return "global_step" in json.loads((folder / "trainer_state.json").read_bytes())
    except (OSError, ValueError):
        return False


def last_whole(output: Path) -> Path:
    """The latest complete checkpoint. The steps of a half-written one stay charged through the
    run's journal."""
    matches = (NAME.fullmatch(path.name) for path in output.glob("checkpoint-*"))
    for match in sorted(filter(None, matches), key=lambda match: -int(match[1])):
        if _is_whole(folder := output / match[0]):
            return folder
        warnings.warn(f"{folder} was left half written, and is skipped", stacklevel=3)
    raise ValueError(f"{output} has no whole checkpoint to resume from")


def check_whole(folder: Path) -> None:
    if NAME.fullmatch(folder.name) and folder.is_dir() and not _is_whole(folder):
        raise ValueError(
            f"{folder} was left half written: delete it, or pass resume_from_checkpoint=True, "
            "which takes the last whole one"
        )
