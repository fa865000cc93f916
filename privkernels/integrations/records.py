"""What another library's trainer keeps of the budget, beside a model and its checkpoints."""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any

from ..dp import PrivacyEngine
from ..dp.accounting import Accountant
from ..dp.correlation import Plan
from ..runtime import storage
from .privacy import Privacy

STATEMENT, SEEN = "privacy.json", "privacy-ledger.json"
HEADING = "## Differential privacy"


def _write(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_atomically(path, json.dumps(content, indent=2, ensure_ascii=False).encode())


def read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}, which says what was spent: {error}") from error


def write_statement(folder: Path, engine: PrivacyEngine, privacy: Privacy) -> None:
    """As JSON, and as a section of the model card."""
    ledger, text = engine.accountant, engine.statement(privacy.delta)
    epsilon, position = engine.get_epsilon(privacy.delta), ledger.position
    plans = [run.plan for run in ledger.runs.values()] + [Plan(*own) for own in ledger._history]
    last = ledger.runs[position["run"]].plan if position else plans[-1]
    content = {
        "private": epsilon < math.inf and "seeded" not in ledger.caveats,
        "epsilon": epsilon if epsilon < math.inf else None,
        "delta": privacy.delta,
        "unit": privacy.unit or "row",
        "rows_per_unit": privacy.rows_per_unit,
        "steps": len(ledger),
        **last.figures(),
        "max_grad_norm": privacy.max_grad_norm,
        "accountant": ledger.mechanism(),
        "statement": text,
        "sha256": digests(folder),
        "ledger": ledger.state_dict(),
    }
    _write(folder / STATEMENT, content)
    add_to_card(folder)


def digests(folder: Path) -> dict[str, str]:
    """Of the weights that a statement is about."""
    found = {}
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            found[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def add_to_card(folder: Path) -> None:
    card, text = folder / "README.md", read(folder / STATEMENT)["statement"]
    rest = card.read_text("utf-8") if card.exists() else ""
    rest = re.sub(rf"^{HEADING}\n(?:[^#\n].*\n?|\n)*", "", rest, flags=re.MULTILINE).rstrip()
    storage.write_atomically(card, f"{rest}\n\n{HEADING}\n\n{text}\n".lstrip().encode())


def note_seen(folder: Path, ledger: Accountant) -> None:
    """Before these steps' results are saved or shown. It outlasts checkpoints that are deleted."""
    known = read(folder / SEEN) if (folder / SEEN).exists() else {}
    _write(folder / SEEN, known | {ledger.name: ledger.state_dict()})


def resume(ledger: Accountant, saved: dict[str, Any], folders: list[Path]) -> None:
    """Charges a checkpoint's steps, and those of every run that went on from any of them."""
    ledger.load_state_dict(saved)
    for path in (folder / SEEN for folder in folders):
        for other in read(path).values() if path.exists() else ():
            if any(other.get(k, {}).keys() & saved.get(k, {}).keys() for k in ("signed", "runs")):
                ledger.load_state_dict(other)
