"""Normalises the ids that say which person a row belongs to, and recognises missing ones."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .lazy import scrambled
from .statistics import NOBODY
from .tables.cells import MISSING, Cells, as_text, flags
from .tables.table import typed

NO_ID = (
    *MISSING, "anonymous", "anon", "guest", "deleted", "[deleted]", "redacted", "[redacted]", "unk",
    "not known", "not given", "not provided", "unassigned", "unidentified", "tbd", "blank", "empty",
    "na_character_", "na_integer_", "na_real_",
)  # fmt: skip
# No letter or digit, Stata's and SAS's .a to .z, pandas' code -1, and -9, -99 and so on.
NO_ID_PATTERN = r"^([^\pL\pN]*|\.[a-z]|-(1|9+)(\.0+)?)$"


def without_zeros(keys: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(keys, r"^0*(\d+?)(\.0+(e0)?)?$", r"\1")


def digests(keys: pa.Array) -> np.ndarray:
    ends = np.r_[0, pc.binary_length(keys).to_numpy().cumsum()]
    letters = np.frombuffer(keys.buffers()[2] or b"", np.uint8)[: ends[-1]]
    places = np.arange(1, len(letters) + 1) - np.repeat(ends[:-1], np.diff(ends))
    sums = np.r_[np.uint64(0), scrambled((places << 8 | letters).view(np.uint64)).cumsum()]
    return np.diff(sums[ends])


def units_of(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """A digest of each distinct id, and whether it names anybody. A person who was split in two
    would be protected less, so case, spaces, leading zeros and a spreadsheet's .0 make no
    difference. A row whose id is missing may be anybody's, so it must add no gradient."""
    floats = pa.types.is_floating(cells.distinct.type)  # Arrow would write 1e+10
    keys = without_zeros(as_text(typed(cells.distinct.to_pylist())) if floats else cells.keys)
    missing = flags(pc.is_in(keys, pa.array(NO_ID, keys.type)))
    return digests(keys), ~(missing | flags(pc.match_substring_regex(keys, NO_ID_PATTERN)))


def as_cells(ids: Iterable[object]) -> Cells:
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    return Cells(typed([own.tolist() if hasattr(own, "tolist") else own for own in values]))


def named_units(cells: Cells) -> np.ndarray:
    """The digests of the people that a column names."""
    found, named = units_of(cells)
    return found[named]


def number_units(ids: Iterable[object]) -> np.ndarray:
    """Each row's person, numbered from 0 in no useful order, or NOBODY where the id is missing."""
    cells = as_cells(ids)
    found, named = units_of(cells)
    numbers = np.full(len(cells), NOBODY)
    numbers[named] = np.unique(found[named], return_inverse=True)[1]
    return numbers[cells.codes]


def splits(people: np.ndarray, units: np.ndarray) -> bool:
    """Whether any person's rows lie in several units. Each array has a number for each row."""
    _, firsts, places = np.unique(people, return_index=True, return_inverse=True)
    return bool((units[firsts][places] != units).any())
