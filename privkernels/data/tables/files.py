"""The formats that a table comes in."""

import codecs
import functools
import gzip
import io
import json
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from .. import spill
from ..examples import Problem
from ..legacy import conventions_of
from ..manifest import Manifest
from . import delimited, nested, workbooks
from .cells import normal
from .headers import Naming
from .table import MOST_COLUMNS, Table, from_arrow, joined, typed

JSON_LINES, PARQUET = (".jsonl", ".ndjson"), (".parquet", ".pq")
JSON, WORKBOOKS = (*JSON_LINES, ".json"), workbooks.SUFFIXES
# A folder's tables are those of the first of these groups that it has. Later ones are often notes.
IN_A_FOLDER = (
    (".csv", ".tsv", *JSON_LINES, *PARQUET, ".xlsx", ".xlsm"),
    (".txt",),
    (".xlsb", ".xls", ".ods", ".json"),
)
SUFFIXES = tuple(suffix for group in IN_A_FOLDER for suffix in group)
BYTES_A_LINE = 64  # of the arrays that frame it
OTHER_FORMATS = {
    b"PK\3\4": "an Excel workbook or a zip file: give it the ending .xlsx or .zip",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook: give it the ending .xls",
    b"PAR1": "a Parquet file: give it the ending .parquet",
    b"\x1f\x8b": "compressed: give it the ending .csv.gz",
}


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _inflated(file: IO[bytes], where: Path) -> bytes:
    """Reads the whole file, but stops as soon as it is past a size limit, since a small archive can
    hold a great deal."""
    content, lines, zipped = io.BytesIO(), 0, isinstance(file, gzip.GzipFile)
    while part := file.read(delimited.LONGEST_LINE):
        if len(part) == delimited.LONGEST_LINE and b"\n" not in part and b"\r" not in part:
            raise ValueError(f"{where}: over the limit of 16 MB for a line")
        content.write(part)
        spill.check_unpacked(content.tell() if zipped else 0, where)
        lines += part.count(b"\n")
        spill.check_fits(3 * content.tell() + BYTES_A_LINE * lines, f"{where}, once parsed,")
    return content.getvalue()


def text(path: Path, encoding: str | None = None, *, checked: bool = True) -> bytes:
    """The file in UTF-8, with a line feed at the end of every line. Without `checked` or an
    `encoding`, it is assumed to be valid UTF-8 already."""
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
    if not encoding and b"\0" in content[:256].partition(b"\n")[0]:
        raise ValueError(
            f"cannot read {path}: give a table as text, JSON, Parquet or a workbook, an .npz or "
            ".zip file, or a folder. For UTF-16 with no byte-order mark, pass --encoding utf-16-le"
        )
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


def _json_array(path: Path, content: bytes) -> tuple[dict[int, Any], list[Problem]]:
    try:
        items = json.loads(content)
    except RecursionError:
        raise ValueError(f"{path} is nested over the limit of {nested.DEEPEST} levels") from None
    except ValueError as error:
        raise ValueError(f"cannot read {path} as JSON: {error}") from error
    if isinstance(items, dict) and "data" not in items and {*map(type, items.values())} != {dict}:
        items = [items]  # one record, and none of pandas' other layouts
    if not isinstance(items, list):
        raise ValueError(
            f"{path} must hold an array of records, or one record on each line. pandas writes "
            'the first with to_json(orient="records")'
        )
    records = {row: item for row, item in enumerate(items) if isinstance(item, dict)}
    others = sorted({*range(len(items))} - records.keys())
    return records, [Problem(f"{path}, row {row + 1}", "no JSON object", row) for row in others]


def json_records(
    path: Path, encoding: str | None, *, checked: bool = True
) -> tuple[dict[int, Any], list[Problem]]:
    """Each line's object by the line's index, and the lines that hold none. The file may
    instead have them in one array."""
    content = text(path, encoding, checked=checked)
    in_lines = suffix(path) in JSON_LINES or re.match(rb"\s*\{.*\}\s*\n\s*\S", content)
    if not in_lines or re.match(rb"\s*\[(\s*\n|\{.*\]\s*\Z)", content):
        return _json_array(path, content)
    records, malformed = dict[int, Any](), []
    for row, line in enumerate(io.BytesIO(content)):
        try:
            if (
                line.count(b"[") + line.count(b"{") > nested.DEEPEST
                and _depth(line) > nested.DEEPEST
            ):
                raise ValueError(f"it is nested over the limit of {nested.DEEPEST} levels")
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


def _json(path: Path, manifest: Manifest) -> Table:
    (records, malformed), whole = json_records(path, manifest.encoding), nested.kept_whole(manifest)
    found: dict[str, dict[int, Any]] = {}
    name_of = functools.cache(lambda key: normal(key.encode(errors="replace").decode()))
    for place, record in enumerate(records.values()):
        for key, value in record.items():
            if isinstance(value, dict | list):
                for name, cell in nested.cells(name_of(key), value, whole):
                    found.setdefault(name, {})[place] = cell
            else:
                found.setdefault(name_of(key), {})[place] = value
    rows = np.fromiter(records, int, len(records))
    owners = np.fromiter((place for cells in found.values() for place in cells), int)
    keys = np.repeat(np.arange(len(found)), [len(cells) for cells in found.values()])

    def column(cells: dict[int, Any]) -> pa.Array:
        return typed([*map(cells.get, range(len(rows)))])

    columns: Any = {name: functools.partial(column, cells) for name, cells in found.items()}
    lines = rows + 1 if suffix(path) in JSON_LINES else None
    return Table(str(path), columns, rows, lines, malformed, keys=(owners, keys))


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


def naming_of(manifest: Manifest) -> Naming:
    labels = [*map(normal, manifest.possible_labels)]
    return Naming(manifest.header or (), labels, [*manifest.columns])


def read(
    paths: Sequence[Path], where: Path, wanted: Sequence[str], manifest: Manifest, strict: bool
) -> Table:
    """Raises NoHeader if a file has none of the `wanted` columns."""
    naming, conventions = naming_of(manifest), conventions_of(manifest)

    def one(path: Path) -> Table:
        if suffix(path) in PARQUET:
            return _parquet(path, where if where.is_dir() else path.parent)
        if suffix(path) in WORKBOOKS:
            return workbooks.read(
                path, wanted, manifest, naming, first_sheet=conventions.first_sheet
            )
        if suffix(path) in JSON:
            return _json(path, manifest)
        content = text(path, manifest.encoding)
        return delimited.read(content, str(path), wanted, manifest.multiline, strict, naming)

    table = joined(where, [*map(one, paths)])
    if not strict and len(table.columns) > MOST_COLUMNS:
        raise ValueError(f"{where} has over the limit of {MOST_COLUMNS} keys")
    return table
