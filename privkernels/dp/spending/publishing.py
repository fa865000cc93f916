"""What goes out with saved weights: their statement, and none of this machine's paths."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ...runtime import storage
from ..accounting import Accountant
from ..accounting.correlation import Plan
from ..accounting.statement import statement
from . import files

CARD, HEADING = "README.md", "## Differential privacy"
# PEFT finds a local base model by the path in its config, so that stays until it is pushed.
PUSHED = ("adapter_config.json", "config.json", "tokenizer_config.json", CARD)


def write_statement(
    folder: Path, ledger: Accountant, settings: Mapping[str, Any], *assumptions: str
) -> None:
    """As privacy.json, with the run's public `settings`, and as a section of the model card."""
    delta = settings.get("delta", 1e-5)
    epsilon, position = ledger.get_epsilon(delta), ledger.position
    plans = [run.plan for run in ledger.runs.values()] + [Plan(*own) for own in ledger._history]
    last = [ledger.runs[position["run"]].plan] if position else plans[-1:]
    figures = {
        "private": epsilon < math.inf and "seeded" not in ledger.caveats,
        "epsilon": epsilon if epsilon < math.inf else None,
        "delta": delta,
        **settings,
        "steps": len(ledger),
        **(last[0].figures() if last else {}),
        "accountant": ledger.mechanism(),
        "statement": "\n- ".join([statement(ledger, delta), *assumptions]),
    }
    files.write_record(folder, ledger, figures)
    add_to_card(folder)


def add_to_card(folder: Path) -> None:
    """The statement of the folder's weights, if they have one, in place of any earlier one."""
    card, record = folder / CARD, folder / files.STATEMENT
    if not record.exists():
        return
    before = card.read_text("utf-8") if card.exists() else ""
    rest = re.sub(rf"^{HEADING}\n(?:[^#\n].*\n?|\n)*", "", before, flags=re.MULTILINE)
    if text := files.read(record).get("statement"):
        rest = f"{rest.rstrip()}\n\n{HEADING}\n\n{text}\n".lstrip()
    if rest != before:
        storage.write_atomically(card, rest.encode())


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
