"""Excel's and LibreOffice's workbooks: the sheet that holds the table, read within limits."""

import json
import re
import subprocess
import sys
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from .. import spill
from ..manifest import UNUSED, Manifest
from . import headers
from .cells import normal
from .delimited import LONGEST_LINE
from .headers import MOST_TITLE_LINES, Naming, NoHeader, Row
from .table import Table, check_header, typed, unnamed

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PROGRAM = Path(__file__).with_name("sheets.py")
LEAST_MEMORY = 2**29
# A formula as a library writes it. One whose value is an empty text has the type str.
UNCOMPUTED = re.compile(
    rb'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*><f[^<]*</f>(?:<v ?/>|<v></v>)?</c>'
)


@dataclass
class Sheet:
    name: str
    visible: bool
    rows: dict[int, Row] = field(default_factory=dict)  # those with a value, counted from 0
    header: list[str] = field(default_factory=list)
    first_record: int = 0  # its row


def _uncomputed(path: Path) -> Iterator[tuple[int, int]]:
    """The rows and columns of formulas that have no value, on whichever sheet. calamine takes them
    for empty cells. This also refuses an archive that unpacks to too much."""
    if not zipfile.is_zipfile(path):
        return
    try:
        with zipfile.ZipFile(path) as archive:
            spill.check_unpacked(sum(member.file_size for member in archive.infolist()), path)
            for name in (name for name in archive.namelist() if name.startswith("xl/worksheets/")):
                with archive.open(name) as file:
                    while part := file.read(spill.CHUNK):
                        for letters, row in UNCOMPUTED.findall(part) if b"</f>" in part else ():
                            place = sum((c - 64) * 26**i for i, c in enumerate(letters[::-1]))
                            yield int(row) - 1, place - 1
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise ValueError(f"{path} is damaged, or not a workbook: {error}") from error


def _collected(lines: IO[bytes], path: Path) -> list[Sheet]:
    sheets: list[Sheet] = []
    size, packed = 0, path.stat().st_size
    while (line := lines.readline(LONGEST_LINE)).endswith(b"\n"):
        if (size := size + len(line)) > packed:
            spill.check_unpacked(size, path)
        if isinstance(found := json.loads(line), dict):
            sheets.append(Sheet(**found))
        else:
            sheets[-1].rows[found[0]] = found[1:]
    if len(line) == LONGEST_LINE:
        raise ValueError(f"{path}, sheet {sheets[-1].name}: over the limit of 16 MB for a row")
    return sheets


def _sheets(path: Path, only: str | None) -> list[Sheet]:
    memory = max(LEAST_MEMORY, spill.MOST_INFLATION * path.stat().st_size)
    memory = min(memory, spill.most_memory())
    command = [sys.executable, "-P", str(PROGRAM), str(path), str(memory), only or ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as reader:
        assert reader.stdout is not None
        sheets = _collected(reader.stdout, path)  # if this raises, the closed pipe ends the reader
        said = reader.communicate()[1].decode(errors="replace")
    if reader.returncode and re.search("memory allocation|MemoryError|Cell limit", said):
        raise ValueError(
            f"{path} needs over the limit of {memory >> 20:,} MB of memory for a workbook of its "
            "size. Delete any value far from the table, choose a --sheet, or save the table as CSV"
        )
    if reader.returncode:
        cause = said.strip().rpartition("\n")[2]
        raise ValueError(f"{path} is damaged, encrypted, or not a workbook: {cause:.200}")
    return sheets


def _find_header(path: Path, sheet: Sheet, wanted: Sequence[str], naming: Naming) -> None:
    first = [sheet.rows.get(row, ()) for row in range(headers.SAMPLED_ROWS)]
    width = max(map(len, first))
    padded = {i: [*row, *[None] * (width - len(row))] for i, row in enumerate(first) if row}
    filled = [row for row in padded.values() if any(map(normal, row))]
    if names := headers.given_names(path, filled, naming):
        sheet.header = names
        return
    top = headers.find_header(first[:MOST_TITLE_LINES], [*map(normal, naming.given)] or wanted)
    if top is None:
        below_title = filled and filled[headers.widest(filled[:MOST_TITLE_LINES]) :]
        raise NoHeader(headers.listing(below_title) if filled else "it is empty")
    headers.refuse_record(path, [row for i, row in padded.items() if i >= top], naming)
    sheet.header = ["" if cell is None else str(cell) for cell in first[top]]
    sheet.first_record = top + 1


def _with_headers(
    path: Path, sheets: list[Sheet], wanted: Sequence[str], naming: Naming
) -> list[Sheet]:
    failures = []
    for sheet in sheets:
        try:
            _find_header(path, sheet, wanted, naming)
        except (NoHeader, ValueError) as failure:
            failures.append(failure)
    if len(failures) == len(sheets):
        refusals = [failure for failure in failures if not isinstance(failure, NoHeader)]
        raise [*refusals, *failures, NoHeader("it shows no sheet")][0]
    return [sheet for sheet in sheets if sheet.header]


def _widest(path: Path, sheets: list[Sheet]) -> Sheet:
    """The sheet with the most columns. The others may be notes or summaries, but a second one with
    much the same columns is refused, since its records would be lost."""
    names = [{*filter(None, map(normal, sheet.header))} for sheet in sheets]
    widest = max(names, key=len)
    alike = [s for s, own in zip(sheets, names, strict=True) if len(own & widest) > len(widest) / 2]
    if len(alike) > 1:
        raise ValueError(
            f"{path} has such a table on each of the sheets {', '.join(s.name for s in alike)}: "
            "choose one with --sheet NAME, or copy their rows into one"
        )
    return alike[0]


def read(
    path: Path, wanted: Sequence[str], manifest: Manifest, naming: Naming, *, first_sheet: bool
) -> Table:
    uncomputed = {*_uncomputed(path)}
    sheets = _sheets(path, manifest.sheet)
    if manifest.sheet:
        candidates = [s for s in sheets if normal(s.name) == normal(manifest.sheet)]
        if not candidates:
            names = ", ".join(sheet.name for sheet in sheets)
            raise ValueError(f"{path} has no sheet {manifest.sheet!r} (it has {names})")
    else:
        candidates = [sheet for sheet in sheets if sheet.visible or first_sheet]
    candidates = _with_headers(path, candidates, wanted, naming)
    sheet = candidates[0] if first_sheet else _widest(path, candidates)
    check_header(path, header := sheet.header)
    rows = {
        number: [*row[: len(header)], *[None] * (len(header) - len(row))]
        for number, row in sheet.rows.items()
        if number >= sheet.first_record and any(cell is not None for cell in row[: len(header)])
    }
    unused = {normal(name) for name, rule in manifest.columns.items() if rule in UNUSED} | {""}
    for row, place in () if first_sheet else sorted(uncomputed):
        empty = row in rows and place < len(header) and rows[row][place] is None
        if empty and normal(header[place]) not in unused:
            raise ValueError(
                f"{path}, line {row + 1}: the formula in {header[place]!r} has no value yet. Open "
                "the workbook in a spreadsheet program, and save it"
            )
    cells = [[row[i] for row in rows.values()] for i in range(len(header))]
    columns = {name: typed(own) for name, own in zip(header, cells, strict=True) if name}
    numbers = np.fromiter(rows, int, len(rows))
    table = Table(str(path), {**columns}, numbers - sheet.first_record, numbers + 1)
    table.notes = unnamed(path, [i for i, own in enumerate(cells) if not header[i] and any(own)])
    if others := [other.name for other in sheets if other.rows and other is not sheet]:
        table.notes.append(f"{path}: read the sheet {sheet.name}, and not {', '.join(others)}.")
    return table
