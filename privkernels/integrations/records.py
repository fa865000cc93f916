"""The statement that goes beside a model which another library has saved."""

import math
import re
from pathlib import Path

from ..dp.accounting import Accountant
from ..dp.correlation import Plan
from ..dp.spending import files
from ..dp.statement import statement
from ..runtime import storage
from .privacy import Privacy

CARD, HEADING = "README.md", "## Differential privacy"


def write_statement(folder: Path, ledger: Accountant, privacy: Privacy, *assumptions: str) -> None:
    """As privacy.json, and as a section of the model card."""
    epsilon, position = ledger.get_epsilon(privacy.delta), ledger.position
    plans = [run.plan for run in ledger.runs.values()] + [Plan(*own) for own in ledger._history]
    last = [ledger.runs[position["run"]].plan] if position else plans[-1:]
    figures = {
        "private": epsilon < math.inf and "seeded" not in ledger.caveats,
        "epsilon": epsilon if epsilon < math.inf else None,
        "delta": privacy.delta,
        "unit": privacy.unit or "row",
        "rows_per_unit": privacy.rows_per_unit,
        "steps": len(ledger),
        **(last[0].figures() if last else {}),
        "max_grad_norm": privacy.max_grad_norm,
        "accountant": ledger.mechanism(),
        "statement": "\n- ".join([statement(ledger, privacy.delta), *assumptions]),
    }
    files.write_record(folder, ledger, figures)
    add_to_card(folder)


def add_to_card(folder: Path) -> None:
    """The statement of the folder's weights, if they have one, in place of any earlier one."""
    card, record = folder / CARD, folder / files.STATEMENT
    if not record.exists() or not (text := files.read(record).get("statement")):
        return
    rest = card.read_text("utf-8") if card.exists() else ""
    rest = re.sub(rf"^{HEADING}\n(?:[^#\n].*\n?|\n)*", "", rest, flags=re.MULTILINE).rstrip()
    storage.write_atomically(card, f"{rest}\n\n{HEADING}\n\n{text}\n".lstrip().encode())
