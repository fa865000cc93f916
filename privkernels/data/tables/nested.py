"""Objects and vectors within a record, as the columns NAME.KEY and NAME.0, NAME.1 and so on.

A column that the manifest names stays whole, so a label may be a list, and "ignore" takes all of
an object.
"""

import dataclasses
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..manifest import Manifest
from .cells import normal
from .table import Column, Table, check_header, typed

DEEPEST = 64
ITEM = r"-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan)"
WRITTEN = rf"^\[\s*{ITEM}(?:(?:,\s*|\s+){ITEM})+\s*\]$"  # a vector, by pandas in a CSV file


def kept_whole(manifest: Manifest, text_column: str | None = None) -> set[str]:
    names = [*manifest.columns, *manifest.possible_labels, manifest.unit, text_column]
    return set(map(normal, names)) - {""}


def _is_vector(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biuf"
    return isinstance(value, list | tuple) and all(v is None or isinstance(v, Real) for v in value)


def cells(
    name: str, value: object, whole: Container[str], depth: int = 0
) -> Iterator[tuple[str, object]]:
    """Flattens one record's value into pairs of a column's name and a cell."""
    if isinstance(value, Mapping) and name not in whole and depth < DEEPEST:
        for key, inner in value.items():
            own = normal(str(key).encode(errors="replace").decode())
            yield from cells(f"{name}.{own}", inner, whole, depth + 1)
    elif _is_vector(value) and name not in whole:
        items: Any = value.ravel().tolist() if isinstance(value, np.ndarray) else value
        yield from ((f"{name}.{i}", item) for i, item in enumerate(items))
    else:
        yield name, value


def _refuse_ragged(where: str, name: str, lengths: np.ndarray) -> None:
    """The columns are published, so the longest list must not decide how many there are."""
    if len(found := np.unique(lengths[lengths > 0])) > 1:
        raise ValueError(
            f"{where}: the vectors of {name!r} have from {found[0]} to {found[-1]} numbers. Give "
            'them one length, or give the column the rule "text" or "ignore" in --schema'
        )


def _of_objects(
    where: str, name: str, values: list[object], whole: Container[str]
) -> dict[str, Column]:
    vectors = [np.asarray(value, float).ravel() for value in values if _is_vector(value)]
    _refuse_ragged(where, name, lengths := np.array([*map(len, vectors)]))
    if len(vectors) == len(values) and lengths.all():
        return {f"{name}.{i}": pa.array(own) for i, own in enumerate(np.stack(vectors, 1))}
    found: dict[str, dict[int, object]] = {}
    for row, value in enumerate(values):
        for key, cell in cells(name, value, whole):
            if cell is not None:
                found.setdefault(key, {})[row] = cell
    check_header(where, [*found])
    return {key: typed([*map(own.get, range(len(values)))]) for key, own in found.items()}


def _of_arrow(where: str, name: str, column: Column, whole: Container[str]) -> dict[str, Column]:
    kind = column.type
    if normal(name) in whole or not pa.types.is_nested(kind):
        return {name: column}
    if pa.types.is_struct(kind):
        fields = zip(kind, column.flatten(), strict=True)
        parts = (_of_arrow(where, f"{name}.{field.name}", own, whole) for field, own in fields)
        return {key: own for part in parts for key, own in part.items()}
    if pa.types.is_map(kind):
        objects: list[object] = [dict(pairs or ()) for pairs in column.to_pylist()]
        return _of_objects(where, normal(name), objects, whole)
    if "list" not in str(kind) or not (
        pa.types.is_integer(kind.value_type) or pa.types.is_floating(kind.value_type)
    ):
        return {name: column}
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    _refuse_ragged(where, name, lengths)
    names = [f"{name}.{i}" for i in range(lengths.max(initial=0))]
    check_header(where, names)
    items, starts = pc.list_flatten(column), lengths.cumsum() - lengths
    return {own: items.take(pa.array(starts + i, mask=lengths == 0)) for i, own in enumerate(names)}


def _of_texts(where: str, name: str, column: Column, *, known: bool) -> Column:
    """Parses a column of texts such as "[1, 2]" into lists, if they are `known` to be vectors or
    all look so. A borderline column is refused, so that no one record decides what the columns
    are."""
    if not (known or pc.any(pc.starts_with(column, "[")).as_py()):
        return column
    texts = pc.if_else(pc.match_substring_regex(column, WRITTEN), column, None)
    items = pc.split_pattern_regex(pc.utf8_trim(texts, "[] \t\n"), r"[,\s]+")
    lengths = pc.list_value_length(items).fill_null(0).to_numpy()
    alike = np.bincount(lengths)[1:].max(initial=0)
    filled = pc.sum(pc.greater(pc.binary_length(column), 0)).as_py()
    if not known and alike <= 0.8 * filled:
        return column
    if not known and (alike < filled or 2 * alike < len(column)):
        raise ValueError(
            f"{where}: not every cell of {name!r} is a vector of the same length. Make them so, or "
            'give the column the rule "text" or "ignore" in --schema'
        )
    return items.cast(pa.list_(pa.float64()))


def flattened(table: Table, whole: Collection[str], *, every: bool) -> Table:
    """Flattens the nested columns of a table that has a header. Unless `every` column is wanted,
    only those that contain one of `whole` are flattened."""
    columns: list[tuple[str, Column | Callable[[], Column]]] = []
    parents = {name[:i] for name in whole for i, letter in enumerate(name) if letter == "."}
    for name, column in table.columns.items():
        if normal(name) in whole or not (every or normal(name) in parents):
            columns.append((name, column))
        elif name in table.objects:
            columns += _of_objects(table.where, normal(name), table.objects[name], whole).items()
        else:
            own = column() if callable(column) else column
            if own.type in (pa.string(), pa.large_string()):
                own = _of_texts(table.where, name, own, known=f"{normal(name)}.0" in whole)
            parts = _of_arrow(table.where, name, own, whole)
            columns += parts.items() if pa.types.is_nested(own.type) else [(name, column)]
    check_header(table.where, [name for name, _ in columns])
    return dataclasses.replace(table, columns=dict(columns), objects={})
