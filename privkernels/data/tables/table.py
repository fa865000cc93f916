"""Named columns, from whichever format, with each record's place in its file."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
from torch import Tensor

from ..examples import Problem
from .cells import Cells, as_text, normal

MOST_COLUMNS = 20_000
Column: TypeAlias = pa.Array | pa.ChunkedArray
NESTED = (Mapping, list, tuple, np.ndarray, Tensor)
T = TypeVar("T")


@dataclass
class Table:
    where: str
    columns: dict[str, Column | Callable[[], Column]]  # by the names as the file spells them
    rows: np.ndarray  # counted from 0 below the header, empty and unreadable ones too
    lines: np.ndarray | None = None
    malformed: list[Problem] = field(default_factory=list)
    delimiter: str | None = None
    # Where there is no header, the keys that the records have: rows, and places in `columns`.
    keys: tuple[np.ndarray, np.ndarray] | None = None
    cell_reader: type[Cells] = Cells
    notes: list[str] = field(default_factory=list)  # of what the file has beside this table
    # The values of those columns of a DataFrame that hold dicts or lists.
    objects: dict[str, list[object]] = field(default_factory=dict)
    index: dict[str, Cells] = field(default_factory=dict)  # a DataFrame's index; never features
    inferred: bool = False  # another program chose each column's type, by looking at all its cells
    sizes: list[int] = field(default_factory=list)  # of its files, if it has several

    def __post_init__(self) -> None:
        self.spellings = {normal(name): name for name in self.columns}
        self.cells = functools.cache(lambda name: self.cell_reader(self.column(name)))

    def __len__(self) -> int:
        return len(self.rows)

    def stored(self, name: str) -> Column:
        """The column as it is stored, even if it is nested."""
        found = self.columns[self.spellings[name]]
        return found() if callable(found) else found

    def column(self, name: str) -> Column:
        if name not in self.spellings:  # a key that no record has
            return pa.nulls(len(self), pa.large_string())
        found = self.stored(name)
        if pa.types.is_nested(found.type) or "binary" in str(found.type):
            if "list" not in str(found.type):
                raise ValueError(f"{self.where}: column {name} holds {found.type}, not cells")
            return typed(found.to_pylist())
        return found

    def first_cells(self, name: str, count: int) -> list[object]:
        found = self.stored(name)[:count]
        if pa.types.is_temporal(found.type):  # Python's own have no nanoseconds
            found = as_text(found)
        return found.to_pylist()

    def place(self, record: int) -> str:
        if self.lines is None:
            return f"{self.where}, row {self.rows[record] + 1}"
        return f"{self.where}, line {self.lines[record]}"


def in_threads(function: Callable[..., T], *arguments: Iterable[Any]) -> list[T]:
    """Maps in a few threads, since Arrow and NumPy release the GIL. More would only take more
    memory."""
    with ThreadPoolExecutor(min(4, pa.cpu_count())) as pool:
        return [*pool.map(function, *arguments)]


def check_header(where: object, header: Sequence[str]) -> None:
    if len(header) > MOST_COLUMNS:
        raise ValueError(f"{where} has {len(header)} columns, over the limit of {MOST_COLUMNS}")
    names = sorted(filter(None, map(normal, header)))
    if twice := [a for a, b in itertools.pairwise(names) if a == b]:
        raise ValueError(f"{where} has two columns named {twice[0]!r}: rename one of them")


def unnamed(where: object, places: Sequence[int]) -> list[str]:
    return [f"{where}: column {place + 1} has no name, and is left out." for place in places[:5]]


def _text(value: Any) -> str | None:
    if isinstance(value, float):  # with an exponent, its point cannot be taken for a separator
        text = repr(float(value))  # NumPy's own would name its type
        return f"{text}e0" if text[-4:-3] == "." and "e" not in text else text
    if isinstance(value, list | tuple | np.ndarray):
        return ";".join(str(item) for item in value)
    return None if value is None else str(value)


def typed(values: Sequence[Any]) -> pa.Array:
    """Converts Python values of mixed types to texts, each of which parses back to its own
    value."""
    texts = (text and text.encode(errors="replace") for text in map(_text, values))
    return pa.array(texts, pa.large_string(), size=len(values))


def from_arrow(where: object, table: pa.Table) -> Table:
    check_header(where, table.column_names)
    filled = np.zeros(len(table), bool)
    for column in table.columns:
        filled |= column.is_valid().to_numpy()
    table = table if filled.all() else table.filter(filled)
    columns = dict(zip(table.column_names, table.columns, strict=True))
    return Table(str(where), columns, np.flatnonzero(filled), inferred=True)


def from_python(where: str, data: Any) -> Table:
    """A DataFrame, an Arrow table or a dict of columns. Every row is kept."""
    if not hasattr(data, "items"):
        data = pa.table(data)
        data = dict(zip(data.column_names, data.columns, strict=True))

    objects: dict[str, list[object]] = {}

    def column(name: object, values: Any) -> Any:
        if isinstance(values, Column):
            return values
        if hasattr(values, "sparse"):
            values = values.sparse.to_dense()
        dtype = getattr(values, "dtype", "object")
        if str(getattr(getattr(dtype, "categories", None), "dtype", "")).startswith("interval"):
            # By their numbers, since pd.cut and pd.qcut may take the ends from single records.
            return typed([None if code < 0 else f"bin {code}" for code in values.array.codes])
        if getattr(getattr(dtype, "categories", None), "inferred_type", "").startswith("mixed"):
            values, dtype = values.astype(object), "object"  # which Arrow cannot take
        if (
            str(dtype).startswith(("object", "interval", "period"))
            or getattr(values, "ndim", 1) > 1
        ):
            blank = values.isna() if hasattr(values, "isna") else [False] * len(values)
            cells = [None if gap else v for v, gap in zip(values, blank, strict=True)]
            if any(issubclass(kind, NESTED) for kind in set(map(type, cells))):
                objects[str(name)] = [c.tolist() if isinstance(c, Tensor) else c for c in cells]
                return functools.partial(typed, cells)
            return typed(cells)
        return pa.array(values, from_pandas=True)

    check_header(where, [str(name) for name, _ in data.items()])
    columns: dict[str, Any] = {str(name): column(name, values) for name, values in data.items()}
    if len(lengths := {len(values) for _, values in data.items()}) != 1:
        raise ValueError(f"{where} must have columns, all of one length")
    table = Table(where, columns, np.arange(lengths.pop()), inferred=True, objects=objects)
    index = getattr(next(values for _, values in data.items()), "index", None)
    for level, name in enumerate(getattr(index, "names", ())):
        if name is not None and normal(name) not in table.spellings:
            own = column(name, index.get_level_values(level))  # type: ignore[union-attr]
            table.index[normal(name)] = Cells(own() if callable(own) else own)
    return table


def joined(where: object, parts: list[Table]) -> Table:
    """Files of one table, end to end."""
    first = parts[0]
    if len(parts) == 1:
        return first
    for part in parts:
        if part.spellings.keys() != first.spellings.keys() or part.keys:
            raise ValueError(f"{first.where} and {part.where} have no common header: name one file")

    def column(name: str) -> Column:
        own = [part.stored(name) for part in parts]
        if len({c.type for c in own}) > 1:
            own = [as_text(part.column(name)) for part in parts]
        return pa.chunked_array([a for c in own for a in getattr(c, "chunks", [c])], own[0].type)

    starts = np.cumsum([0, *(part.rows.max(initial=-1) + 1 for part in parts)])
    return Table(
        str(where),
        {spelled: functools.partial(column, name) for name, spelled in first.spellings.items()},
        np.concatenate([part.rows + start for part, start in zip(parts, starts, strict=False)]),
        malformed=[problem for part in parts for problem in part.malformed],
        delimiter=first.delimiter,
        notes=first.notes,
        sizes=[*map(len, parts)],
        inferred=any(part.inferred for part in parts),
    )
