"""Reading rules that have changed between releases. A run keeps those that it began with, and
legacy.py has the earlier ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import chats, ids
from .tables.cells import Cells


@dataclass(frozen=True)
class Conventions:
    """The defaults are those of a new run."""

    cells: type[Cells] = Cells
    units_of: Callable[[Cells], tuple[np.ndarray, np.ndarray]] = ids.units_of
    parse_chat: Callable[[Mapping[str, Any]], chats.Record] = chats.parse
    copies_apart: bool = True  # equal records may fall on different sides of a split
    first_sheet: bool = False  # a workbook's first table is read, even if hidden or one of several
    reads_unfinished_parts: bool = False  # of a folder, such as Spark's _temporary/
    plain_texts: bool = True  # a language model sees a table's 3.0 as 3, and no midnight
    names_indices: bool = True  # predictions have an array's class_names
    refuses_doubt: bool = True  # refuses rows of totals, doubtful numbers and unreadable columns
    keeps_zeros: bool = True  # the labels 007 and 7 differ
    redraws: bool = True  # a Dataset is read again for every batch
