"""The formats that a table comes in."""

import codecs
import functools
import gzip
import io
import json
import re
import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from .. import spill
from ..examples import Problem
from ..manifest import Manifest
from . import delimited, headers
from .cells import normal
from .headers import MOST_TITLE_LINES, Naming, NoHeader
from .table import MOST_COLUMNS, Table, check_header, from_arrow, joined, typed

DELIMITED, JSON_LINES = (".csv", ".tsv", ".txt"), (".jsonl", ".ndjson")
PARQUET, WORKBOOKS = (".parquet", ".pq"), (".xlsx", ".xlsm")
SUFFIXES = DELIMITED + JSON_LINES + PARQUET + WORKBOOKS
UCI = (".data", ".test")  # CSV with no header; in a folder, these endings could be anything
OTHER_FORMATS = {
    b"PK\3\4": "an Excel workbook or a zip file: give it the ending .xlsx or .zip",
    b"\xd0\xcf\x11\xe0": "an old or an encrypted Excel workbook: save it as .xlsx or CSV",
    b"PAR1": "a Parquet file: give it the ending .parquet",
    b"\x1f\x8b": "compressed: give it the ending .csv.gz",
}
DEEPEST = 64  # brackets in a JSON record


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _inflated(file: IO[bytes], where: object) -> bytes:
    """Stops as soon as it is past a limit, since a small archive can hold a great deal."""
    content = io.BytesIO()
    while part := file.read(delimited.LONGEST_LINE):
        if len(part) == delimited.LONGEST_LINE and b"\n" not in part and b"\r" not in part:
            raise ValueError(f"{where}: over the limit of 16 MB for a line")
        content.write(part)
        spill.check_fits(3 * content.tell(), f"{where}, once parsed,")
    return content.getvalue()


def text(path: Path, encoding: str | None = None, *, checked: bool = True) -> bytes:
    """In UTF-8, with a line feed at the end of every line. Unless `checked`, a file that names no
    encoding is taken at its word."""
    spill.check_fits(3 * path.stat().st_size, f"{path}, once parsed,")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = _inflated(file, path)  # type: ignore[arg-type]
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged, or not compressed by gzip: {error}") from error
    if other := next((v for k, v in OTHER_FORMATS.items() if content.startswith(k)), None):
        raise ValueError(f"{path} is {other}")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = encoding or "utf-16"
    try:
        if encoding or (checked and not content.isascii()):
            content = content.decode(encoding or "utf-8").encode()
        content = content.removeprefix(codecs.BOM_UTF8)
    except LookupError:
        raise ValueError(f"--encoding {encoding} is not a text encoding") from None
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise ValueError(
            f"{path}, line {line}: not {encoding or 'UTF-8'}; name its encoding with --encoding, "
            "such as cp1252 for a file from Excel on Windows"
        ) from None
    for ending in (b"\r\r\n", b"\r\n", b"\r") if b"\r" in content else ():
        content = content.replace(ending, b"\n")
    return content if content.endswith(b"\n") else content + b"\n"


def json_records(
    path: Path, encoding: str | None, *, checked: bool = True
) -> tuple[dict[int, Any], list[Problem]]:
    """Each line's object by the line's index, and the lines that hold none."""
    records, malformed = dict[int, Any](), []
    for row, line in enumerate(io.BytesIO(text(path, encoding, checked=checked))):
        try:
            if line.count(b"[") + line.count(b"{") > DEEPEST and _depth(line) > DEEPEST:
                raise ValueError(f"it is nested over the limit of {DEEPEST} levels")
            if line.strip() and not isinstance(records.setdefault(row, json.loads(line)), dict):
                raise ValueError(f"it is a {type(records.pop(row)).__name__}")
        except ValueError as error:
            foreign = isinstance(error, UnicodeError)
            cause = "not UTF-8; see --encoding" if foreign else f"no JSON object: {error}"
            malformed.append(Problem(f"{path}, line {row + 1}", cause, row))
    return records, malformed


def _depth(line: bytes) -> int:
    marks = np.frombuffer(re.sub(rb'"(?:[^"\\]|\\.)*+"?', b"", line), np.uint8) | 32
    return int(np.cumsum((marks == ord("{")).astype(int) - (marks == ord("}"))).max(initial=0))


def _json_lines(path: Path, encoding: str | None) -> Table:
    records, malformed = json_records(path, encoding)
    found: dict[str, dict[int, Any]] = {}
    name_of = functools.cache(lambda key: normal(key.encode(errors="replace").decode()))
    for place, record in enumerate(records.values()):
        for key, value in record.items():
            found.setdefault(name_of(key), {})[place] = value
    rows = np.fromiter(records, int, len(records))
    owners = np.fromiter((place for cells in found.values() for place in cells), int)
    keys = np.repeat(np.arange(len(found)), [len(cells) for cells in found.values()])

    def column(cells: dict[int, Any]) -> pa.Array:
        return typed([*map(cells.get, range(len(rows)))])

    columns: Any = {name: functools.partial(column, cells) for name, cells in found.items()}
    return Table(str(path), columns, rows, rows + 1, malformed, keys=(owners, keys))


def _parquet(path: Path, folder: Path) -> Table:
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            spill.check_fits(
                8 * file.metadata.num_rows * file.metadata.num_columns, f"{path}, once parsed,"
            )
            table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"cannot read {path} as Parquet: {error}") from error
    for name, _, value in (part.partition("=") for part in path.relative_to(folder).parts[:-1]):
        if value and name not in table.column_names:  # Hive's way to store a column
            from urllib.parse import unquote

            cell = "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            table = table.append_column(name, pa.repeat(cell, len(table)))
    return from_arrow(path, table)


def _sheet_header(
    path: Path, first: list[headers.Row], wanted: Sequence[str], naming: Naming
) -> tuple[list[str], int]:
    """Its cells, and the number of rows up to its end."""
    width = max(map(len, first), default=0)
    padded = [[*row, *[None] * (width - len(row))] for row in first]
    filled = [row for row in padded if any(map(normal, row))]
    if names := headers.given_names(path, filled, naming):
        return names, 0
    top = headers.find_header(first[:MOST_TITLE_LINES], [*map(normal, naming.given)] or wanted)
    if top is None:
        below_title = filled and filled[headers.widest(filled[:MOST_TITLE_LINES]) :]
        raise NoHeader(headers.listing(below_title) if filled else "it is empty")
    headers.refuse_record(path, padded[top:], naming)
    return ["" if cell is None else str(cell) for cell in first[top]], top + 1


def _chosen_sheet(
    path: Path, sheets: list[Any], wanted: Sequence[str], manifest: Manifest
) -> tuple[Any, list[str], int]:
    """The one that holds the table, with what _sheet_header says of it. Others may be notes or
    summaries, but one with much the same columns has records that would be lost."""
    if manifest.sheet:
        titles = ", ".join(sheet.title for sheet in sheets)
        if not (sheets := [s for s in sheets if normal(s.title) == normal(manifest.sheet)]):
            raise ValueError(f"{path} has no sheet {manifest.sheet!r} (it has {titles})")
    elif manifest.revision:
        sheets = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    found, failures = [], []
    for sheet in sheets:
        sheet.reset_dimensions()  # some programs write them wrongly
        first = list(sheet.iter_rows(max_row=headers.SAMPLED_ROWS, values_only=True))
        try:
            found.append((sheet, *_sheet_header(path, first, wanted, naming_of(manifest))))
        except (NoHeader, ValueError) as failure:
            if not found and not isinstance(failure, NoHeader):
                raise
            failures.append(failure)
    if not found:
        raise failures[0] if failures else NoHeader("it shows no sheet")
    if not manifest.revision:
        return found[0]
    names = [{*filter(None, map(normal, header))} for _, header, _ in found]
    widest = max(names, key=len)
    alike = [
        own for own, its in zip(found, names, strict=True) if len(its & widest) > len(widest) / 2
    ]
    if len(alike) > 1:
        raise ValueError(
            f"{path} has such a table on each of the sheets {', '.join(s.title for s, *_ in alike)}"
            ": choose one with --sheet NAME, or copy their rows into one"
        )
    return alike[0] if alike else found[0]


def _workbook(path: Path, wanted: Sequence[str], manifest: Manifest) -> Table:
    import zipfile

    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        spill.check_fits(2 * size, f"{path}, once parsed,")
        with warnings.catch_warnings(action="ignore"):  # of styles and the like
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        sheet, header, before = _chosen_sheet(path, book.worksheets, wanted, manifest)
        body = sheet.iter_rows(before + 1, max_col=len(header), values_only=True)
        rows = {i: row for i, row in enumerate(body) if row.count(None) < len(row)}
        book.close()
    except (zipfile.BadZipFile, KeyError, SyntaxError, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is damaged, or not an .xlsx workbook: {error}") from error
    check_header(path, header)
    columns: Any = {
        name: typed([row[i] for row in rows.values()]) for i, name in enumerate(header) if name
    }
    numbers = np.fromiter(rows, int, len(rows))
    return Table(str(path), columns, numbers, numbers + before + 1)


def naming_of(manifest: Manifest) -> Naming:
    labels = [manifest.label or "", *(manifest.label or "").split(",")]
    return Naming(manifest.header or (), [*map(normal, labels)], [*manifest.columns])


def read(
    paths: Sequence[Path], where: Path, wanted: Sequence[str], manifest: Manifest, strict: bool
) -> Table:
    """Raises NoHeader if a file has none of the `wanted` columns."""
    naming = naming_of(manifest)

    def one(path: Path) -> Table:
        if suffix(path) in PARQUET:
            return _parquet(path, where if where.is_dir() else path.parent)
        if suffix(path) in WORKBOOKS:
            return _workbook(path, wanted, manifest)
        if suffix(path) in JSON_LINES:
            return _json_lines(path, manifest.encoding)
        content = text(path, manifest.encoding)
        return delimited.read(content, str(path), wanted, manifest.multiline, strict, naming)

    table = joined(where, [*map(one, paths)])
    table.version = manifest.version
    if not strict and len(table.columns) > MOST_COLUMNS:
        raise ValueError(f"{where} has over the limit of {MOST_COLUMNS} keys")
    return table
