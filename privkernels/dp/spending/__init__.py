"""What was spent follows the weights: on modules, in files, in an index, and in optimizers."""

from .files import STATEMENT, note_steps, write_record
from .lookup import look_up
from .modules import attach, note
from .optimizers import begin, follow, innermost, keep_in_state, ledger_for, load, save

__all__ = [
    "STATEMENT",
    "attach",
    "begin",
    "follow",
    "innermost",
    "keep_in_state",
    "ledger_for",
    "load",
    "look_up",
    "note",
    "note_steps",
    "save",
    "write_record",
]
