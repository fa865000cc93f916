"""This machine's memory of saved weights: from their digests to what they had spent by then."""

import contextlib
import json
import sqlite3
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...runtime import storage
from ..errors import PrivacyError

MOST_BYTES = 2**28
_TABLES = """
CREATE TABLE IF NOT EXISTS saves (
    id INTEGER PRIMARY KEY AUTOINCREMENT, frequent INTEGER, ledger TEXT, journal TEXT, seen TEXT);
CREATE TABLE IF NOT EXISTS digests (digest BLOB PRIMARY KEY, save INTEGER) WITHOUT ROWID;
"""


class Save(NamedTuple):
    ledger: dict[str, Any]
    journal: Path | None  # the folder in which its run notes later steps
    seen: list[dict[str, Any]] | None = None  # in place of a ledger: data learnt without noise


def _path() -> Path:
    return storage.state_folder() / "weights.sqlite"


@contextlib.contextmanager
def _transaction() -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(_path(), timeout=60)) as database, database:
        database.executescript(_TABLES)
        yield database


def add(digests: Collection[bytes], save: Save, *, frequent: bool) -> None:
    """When the index is full, it first forgets the saves of runs that make `frequent` ones."""
    journal = save.journal and str(save.journal)
    row = frequent, json.dumps(save.ledger), journal, json.dumps(save.seen)
    try:
        _path().parent.mkdir(parents=True, exist_ok=True)
        with _transaction() as database:
            _make_room(database)
            number = database.execute("INSERT INTO saves VALUES (NULL, ?, ?, ?, ?)", row).lastrowid
            database.executemany(
                "REPLACE INTO digests VALUES (?, ?)", [(digest, number) for digest in digests]
            )
    except (OSError, RuntimeError, sqlite3.Error) as error:
        # To raise would lose the weights. A run that finds no record says so in its statement.
        warnings.warn(
            f"cannot note what these weights have spent ({error}), so a run that starts from a "
            "bare copy of them will count them as public: set XDG_STATE_HOME to a folder that can "
            "be written",
            stacklevel=1,
        )


def _make_room(database: sqlite3.Connection) -> None:
    pages, free, size = (
        database.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    if (pages - free) * size > MOST_BYTES:
        database.execute(
            "DELETE FROM saves WHERE id IN (SELECT id FROM saves ORDER BY frequent DESC, id "
            "LIMIT (SELECT COUNT(*) / 4 + 1 FROM saves))"
        )
        database.execute("DELETE FROM digests WHERE save NOT IN (SELECT id FROM saves)")


def find(digests: Collection[bytes]) -> list[Save]:
    try:
        if not digests or not _path().is_file():
            return []
    except (OSError, RuntimeError):  # there is no home to have written to
        return []
    query = "SELECT ledger, journal, seen FROM digests JOIN saves ON save = id WHERE digest = ?"
    try:
        with _transaction() as database:
            rows = {row: None for digest in digests for row in database.execute(query, [digest])}
        return [
            Save(json.loads(ledger), journal and Path(journal), json.loads(seen))
            for ledger, journal, seen in rows
        ]
    except (sqlite3.Error, ValueError) as error:
        raise PrivacyError(
            f"cannot read {_path()}, which says what saved weights have spent ({error}). Restore "
            "it, or delete it if no model that you will train on was trained on this machine."
        ) from error
