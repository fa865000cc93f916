"""The records of the language task, from tables, JSON or Python."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from . import chats, people, reading
from .examples import Problem
from .ids import number_units
from .legacy import conventions_of
from .manifest import Manifest
from .source import Options, Source
from .tables import files, headers
from .tables.cells import Cells, normal
from .tables.headers import NoHeader
from .tables.table import check_header, typed

Encode = Callable[[chats.Record], Any]
# What a table's reader adds to a workbook's numbers and days, so that they are never misread.
ADDED_TO_A_CELL = re.compile(r"^(-?\d+\.\d{3})e0$|^(\d{4}-\d\d-\d\d) 00:00:00$")


@dataclass
class Framed:
    """Records that have been split from each other but not yet parsed, each with the fields that
    are needed."""

    where: str
    header: list[str] | None = None  # None where each record names its own fields
    fields: list[dict[str, Any]] = field(default_factory=list)
    places: list[tuple[str, int]] = field(default_factory=list)  # for messages, and the row's index
    malformed: list[Problem] = field(default_factory=list)
    first_rows: list[headers.Row] = field(default_factory=list)  # from the header on

    def add(self, place: str, row: int, record: Mapping[Any, Any], wanted: Sequence[str]) -> None:
        own = {name: value for key, value in record.items() if (name := normal(key)) in wanted}
        self.fields.append(people.short_fields(record) | own)
        self.places.append((place, row))

    def rename(self, old: str, new: str) -> None:
        """Renames a field. A record that has the field `old` loses its other fields."""
        old = normal(old)
        self.header = self.header and [new if name == old else name for name in self.header]
        self.fields = [{new: own[old]} if old in own else own for own in self.fields]


def _file(path: Path, where: Path, wanted: list[str], manifest: Manifest, strict: bool) -> Framed:
    suffix = files.suffix(path)
    if suffix in files.JSON:
        unit = "line" if suffix in files.JSON_LINES else "row"
        records, malformed = files.json_records(path, manifest.encoding, checked=False)
        found = Framed(str(path), malformed=malformed)
        for row, record in records.items():
            found.add(f"{path}, {unit} {row + 1}", row, record, wanted)
        return found
    try:
        table = files.read([path], where, wanted, manifest, strict)
    except NoHeader as error:
        raise ValueError(_lacks(path, str(error))) from None
    found = Framed(str(path), [*table.spellings], malformed=table.malformed)
    found.first_rows = headers.sample(table)
    # Not by Table.column, which would flatten a Parquet file's lists of messages.
    arrays: dict[str, Any] = table.columns
    columns = {
        name: array.to_pylist()
        for name, array in arrays.items()
        if name in wanted or not any(bulky in str(array.type) for bulky in ("list<", "binary"))
    }
    if suffix in files.WORKBOOKS and conventions_of(manifest).plain_texts:
        for name in [name for name in columns if normal(name) in chats.FIELDS]:
            columns[name] = [cell and ADDED_TO_A_CELL.sub(r"\1\2", cell) for cell in columns[name]]
    for i, row in enumerate(table.rows.tolist()):
        found.add(table.place(i), row, {name: cells[i] for name, cells in columns.items()}, wanted)
    return found


def _joined(where: Path, parts: list[Framed]) -> Framed:
    whole, start = Framed(str(where), parts[0].header, first_rows=parts[0].first_rows), 0
    for part in parts:
        if set(part.header or ()) != set(whole.header or ()):
            raise ValueError(
                f"{parts[0].where} and {part.where} have no common header: name one file"
            )
        whole.fields += part.fields
        whole.places += [(place, start + row) for place, row in part.places]
        whole.malformed += [each._replace(row=start + each.row) for each in part.malformed]
        rows = [*(row for _, row in part.places), *(each.row for each in part.malformed)]
        start += max(rows, default=-1) + 1
    return whole


def _given(data: Any, where: str, wanted: list[str]) -> Framed:
    found = Framed(where)
    if reading.is_table(data):
        columns = data.to_pydict() if hasattr(data, "to_pydict") else dict(data.items())
        check_header(where, [*map(str, columns)])
        if len(set(map(len, columns.values()))) != 1:
            raise ValueError(f"{where} must have columns, all of one length")
        found.header = [*map(normal, columns)]
        rows = itertools.islice(zip(*columns.values(), strict=True), headers.SAMPLED_ROWS)
        found.first_rows = [found.header, *rows]
        data = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    elif not isinstance(data, Iterable):
        raise ValueError(f"{where} must be a DataFrame, or records that are dicts")
    for row, record in enumerate(data):
        if isinstance(record, Mapping):
            found.add(f"{where}, row {row}", row, record, wanted)
        else:
            found.malformed.append(Problem(f"{where}, row {row}", "it is not a dict", row))
    return found


def frame(
    data: Any, name: str, manifest: Manifest, options: Options, also: Sequence[str] = ()
) -> tuple[Framed, Framed | None]:
    """A path's records for training and for testing, or those of the Python object `name`."""
    wanted = [
        *map(normal, filter(None, [*chats.FIELDS, manifest.unit, options.text_column, *also]))
    ]
    if not isinstance(data, str | Path):
        return _given(data, name, wanted), None
    if not (path := Path(data).expanduser()).exists():
        raise ValueError(f"{data} is not a path: the task language needs a file of chats or texts")
    tables = reading.table_files(path, conventions_of(manifest)) if path.is_dir() else [path]
    if not tables or files.suffix(tables[0]) not in files.SUFFIXES:
        raise ValueError(f"cannot read {data}: give chats or texts as JSON, CSV or Parquet")
    train, test = reading.table_parts(path, tables) if path.is_dir() else (tables, [])

    def read(paths: list[Path]) -> Framed:
        parts = [_file(p, path, wanted, manifest, options.strict) for p in paths]
        for part, owner in zip(parts, reading.owners(paths, path, manifest), strict=False):
            part.header = part.header and [*dict.fromkeys([*part.header, "path"])]
            part.fields = [{"path": owner} | fields for fields in part.fields]
        return _joined(path, parts)

    return read(train), read(test) if test else None


def _whole(value: Any) -> Any:
    """Turns 3.0 back into 3. One missing cell makes pandas convert a whole column to floats, and no
    record may change another's text."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _lacks(where: object, instead: str) -> str:
    return (
        f"{where} has no column messages, conversations or text, and neither prompt with "
        f"completion nor instruction with output ({instead}): name the texts' column with "
        "--text-column, or for a classifier the labels' with --label"
    )


@dataclass(kw_only=True)
class Corpus(Source):
    """The language task's records. Each input is `encode(record)`, and a record for which that
    raises ValueError is left out."""

    places: list[tuple[str, int]]
    encoded: np.ndarray  # of objects
    causes: dict[int, str]

    @classmethod
    def of(cls, framed: Framed, manifest: Manifest, options: Options, encode: Encode) -> "Corpus":
        unit = normal(manifest.unit) if options.labelled else ""
        only, header = normal(options.text_column), framed.header
        if only and only == unit:
            raise ValueError("unit and text_column must be two columns, but they name the same one")
        named = set(map(normal, manifest.header or ()))
        if options.training and named and not named & set(header or ()):
            raise ValueError(f"{framed.where} names its own fields: leave out --columns")
        if header is not None:
            if only and options.strict:  # its name is published
                naming = files.naming_of(manifest)
                headers.refuse_record_as_names(framed.where, framed.first_rows, naming)
            listed = headers.listing(framed.first_rows)
            layouts = [own if options.labelled else own[:1] for own in chats.LAYOUTS]
            if not any({*own} <= {*header} for own in ([(only,)] if only else layouts)):
                raise ValueError(_lacks(framed.where, listed))
            if unit and not {unit, unit.partition(".")[0]} & {*header} and options.training:
                raise ValueError(
                    f"{framed.where} has no column {unit!r}, which --unit names ({listed})"
                )
        encoded, causes = np.empty(len(framed.fields), object), {}
        conventions = conventions_of(manifest)
        for i, fields in enumerate(framed.fields):
            if header is not None and conventions.plain_texts:
                fields = {name: _whole(value) for name, value in fields.items()}
            try:
                encoded[i] = encode(
                    conventions.parse_chat({"text": fields.get(only)} if only else fields)
                )
            except ValueError as error:
                causes[i] = str(error)
            except RecursionError:
                causes[i] = "it is nested too deeply"
        id_columns = people.id_columns(framed.fields, but=[only, *chats.FIELDS])
        ids = [fields.get(unit) for fields in framed.fields]
        if options.training and options.strict:
            units = number_units(ids) if unit else None
            found = people.undecided(id_columns, manifest.columns, unit, units)
            people.refuse_undecided(framed.where, found)
        return cls(
            where=framed.where,
            labels=None,
            ids=Cells(typed(ids)) if unit and options.training else None,
            id_columns=id_columns | ({unit: Cells(typed(ids))} if unit else {}),
            problems=framed.malformed,
            places=framed.places,
            encoded=encoded,
            causes=causes,
        )

    def __len__(self) -> int:
        return len(self.encoded)

    def problem(self, record: int, cause: str) -> Problem:
        return Problem(self.places[record][0], cause, self.places[record][1])

    def unusable(self) -> dict[int, str]:
        return self.causes

    def left_out(self) -> list[Problem]:
        return [*self.problems, *(self.problem(*each) for each in self.causes.items())]

    def inputs(self, manifest: Manifest, rows: np.ndarray) -> np.ndarray:
        return self.encoded[rows]
